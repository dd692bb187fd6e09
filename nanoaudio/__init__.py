"""What the scripts rely on. The scripts are modules of this package too: `from nanoaudio import models`.

A wheel holds copies of them (see _build.py). In a checkout they lie one folder up, where the finder below looks.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # type checkers do not run the finder
    import infer as infer
    import models as models
    import preprocess as preprocess
    import pretrain_ssl as pretrain_ssl
    import train_caption as train_caption
    import train_ctc as train_ctc
    import train_diffusion as train_diffusion

SAMPLE_RATE = 16_000  # of all audio, once it has been read
SILENCE = 1e-4  # a peak below this, -80 dB, is no sound
_CHECKOUT = Path(__file__).resolve().parent.parent


class _ScriptLoader(SourceFileLoader):
    """Where `import models` gives the same file, share that module: two copies would mean two sets of classes."""

    def exec_module(self, module: ModuleType) -> None:
        script = Path(self.path)
        plain = find_spec(script.stem)
        if plain and plain.origin and Path(plain.origin).resolve() == script:
            sys.modules[module.__name__] = import_module(script.stem)
        else:
            super().exec_module(module)


class _ScriptFinder:
    """Finds nanoaudio.NAME at the root of the checkout. Python asks only after it has looked in the package."""

    @staticmethod
    def find_spec(name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, stem = name.rpartition(".")
        script = _CHECKOUT / f"{stem}.py"
        if package != __name__ or not script.is_file():
            return None
        return spec_from_file_location(name, script, loader=_ScriptLoader(name, str(script)))


if not Path(__file__).with_name("models.py").exists():
    sys.meta_path.append(_ScriptFinder)
