"""Which split a name stands for. In doubt, clips are held out."""

import os
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from nanoaudio.corpora.clips import Found, clips_of
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.paths import entries
from nanoaudio.textfiles.lines import unpacked
from nanoaudio.textfiles.rows import column_name

DEVELOPMENT = "development"  # Clotho's and DCASE's training set, and everyone else's validation set
_WORDS = {  # a name with several of these stands for the first: train_dev is for validation
    "test": "test|testing|tst|eval|evaluation|holdout|heldout|devtest",
    "val": "val|valid|validation|dev",
    "train": "train|training|trainval",
    DEVELOPMENT: DEVELOPMENT,
}
_PATTERNS = {split: re.compile(rf"(?<![a-z])({words})(set|data|split)?(?![a-z])") for split, words in _WORDS.items()}
_PERSON = re.compile(r"(?<![a-z])(dev|val)(?![a-z]|[_ -]?(set|data|split))", re.IGNORECASE)
_DENIED = re.compile(r"(?<![a-z])(no|not|non|without)_[a-z]+")  # train_no_dev
_VALIDATED = re.compile(r"valid_(?=train)")  # Common Voice's cv-valid-train


@lru_cache(maxsize=1024)
def split_of(name: str) -> str:
    """train, val, test, DEVELOPMENT, or nothing."""
    name = column_name(name).replace("held_out", "heldout").replace("hold_out", "holdout")
    name = _VALIDATED.sub("", _DENIED.sub("", name))
    return next((split for split, pattern in _PATTERNS.items() if pattern.search(name)), "")


def _name_of(path: Path) -> str:
    """Of a folder, only the first word counts: `reading test` is no test set."""
    return path.name.split(" ")[0] if path.is_dir() else unpacked(path).stem


def _siblings(path: Path) -> list[str]:
    """The splits that the folders beside a folder name, or the files of its kind beside a file."""
    with suppress(OSError):
        others = [other for other in entries(path.parent) if other.name != path.name]
        alike = [other for other in others if (other.is_dir() if path.is_dir() else other.suffix == path.suffix)]
        return [split_of(_name_of(other)) for other in alike]
    return []


def _by_rule(split: str, path: Path, context: Context) -> str:
    return split if split and context.may("split-names", os.path.abspath(path), "no split", split) else ""


def split_of_path(path: Path, context: Context) -> str:
    """The split that the name of a folder or a table stands for. Dev and Val may be people, if no `train` is there."""
    split = split_of(_name_of(path))
    if split == "val" and (word := _PERSON.search(_name_of(path))):
        siblings = _siblings(path)
        is_among_names = path.is_dir() and siblings.count("") > 1 and "test" not in siblings
        is_a_name = is_among_names or (word[0].istitle() and set(siblings) != {"test"})
        if is_a_name and "train" not in siblings and context.may("dev-as-a-name", path, "val", "no split"):
            return ""
    return _by_rule(split, path, context)


def split_among_siblings(folder: Path, context: Context) -> str:
    """A folder that is given by name is held out if that is all its name says, or if it lies beside a training set."""
    folder = Path(os.path.abspath(folder))
    if _PATTERNS["test"].fullmatch(column_name(folder.name).replace("_", "")):
        return _by_rule("test", folder, context)
    split = split_of(_name_of(folder))
    return _by_rule(split, folder, context) if split in ("val", "test") and "train" in _siblings(folder) else ""


def filled(found: list[Found], home: Path, split: str, context: Context) -> list[Found]:
    """Give a split to clips that have none: that of their audio's innermost folder below `home`, or else `split`."""
    clips = [clip for clip in clips_of(found) if not clip.split and not clip.embedded]
    folders = {name: Path(name) for name in {os.path.dirname(clip.audio) for clip in clips}}
    home = Path(os.path.abspath(home))
    elsewhere = [name + os.sep for name, folder in folders.items() if not folder.is_relative_to(home)]
    shared = Path(os.path.dirname(os.path.commonprefix(elsewhere)))  # only names that tell them apart, not /home/dev
    splits = {}
    for name, folder in folders.items():
        top = home if folder.is_relative_to(home) else folder if split else shared
        between = [folder, *folder.parents][: len(folder.parts) - len(top.parts)]
        splits[name] = next(filter(None, (split_of_path(path, context) for path in between)), "")
    for clip in clips:
        clip.split = splits[os.path.dirname(clip.audio)]
    for item in found:
        item.split = item.split or split
    return found
