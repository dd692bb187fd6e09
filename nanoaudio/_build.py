"""The build step that copies the root's scripts and the demo sets into the package. pyproject.toml names it."""

from pathlib import Path

from setuptools.command.build_py import build_py

# A script of your own joins the wheel by being named here. Any other file at the root stays out.
_SCRIPTS = "preprocess models train_ctc pretrain_ssl train_diffusion train_caption infer export".split()


def _root_files() -> list[Path]:
    return [*(Path(f"{script}.py") for script in _SCRIPTS), *Path().glob("data/embedded/*/*.*")]


class BuildWithScripts(build_py):
    def get_source_files(self) -> list[str]:
        """What a source distribution holds."""
        return [*super().get_source_files(), *map(str, _root_files())]

    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        for file in _root_files():
            copy = Path(self.build_lib, "nanoaudio", file)
            copy.parent.mkdir(parents=True, exist_ok=True)
            self.copy_file(str(file), str(copy))
