"""The build step that copies the root's scripts and the demo sets into the package. pyproject.toml names it."""

from pathlib import Path

from setuptools.command.build_py import build_py


def _root_files() -> list[Path]:
    return [*Path().glob("*.py"), *Path().glob("data/embedded/*/*.*")]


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
