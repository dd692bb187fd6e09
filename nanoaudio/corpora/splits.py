"""Which split a name stands for. In doubt, clips are held out."""

import os
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from nanoaudio.corpora.clips import Found, clips_of
from nanoaudio.corpora.context import Context
from nanoaudio.textfiles.rows import column_name

DEVELOPMENT = "development"  # Clotho's and DCASE's training set, and everyone else's validation set
_WORDS = {  # a name with several of these stands for the first: train_dev is for validation
    "test": "test|testing|tst|eval|evaluation|holdout|heldout|devtest",
    "val": "val|valid|validation|dev",
    "train": "train|training|trainval",
    DEVELOPMENT: DEVELOPMENT,
}
_PATTERNS = {split: re.compile(rf"(?<![a-z])({words})(set|data|split)?(?![a-z])") for split, words in _WORDS.items()}
_DENIED = re.compile(r"(?<![a-z])(no|not|non|without)_[a-z]+")  # train_no_dev
_VALIDATED = re.compile(r"valid_(?=train)")  # Common Voice's cv-valid-train


@lru_cache(maxsize=1024)
def split_of(name: str) -> str:
    """train, val, test, DEVELOPMENT, or nothing."""
    name = column_name(name).replace("held_out", "heldout").replace("hold_out", "holdout")
    name = _VALIDATED.sub("", _DENIED.sub("", name))
    return next((split for split, pattern in _PATTERNS.items() if pattern.search(name)), "")


def split_of_folder(name: str) -> str:
    """Only the first word counts: `reading test` is no test set."""
    return split_of(name.split(" ")[0])


def split_among_siblings(folder: Path) -> str:
    """A folder that is given by name is held out if it says so and lies beside a training set."""
    folder = Path(os.path.abspath(folder))
    split = split_of_folder(folder.name)
    if split in ("val", "test"):
        with suppress(OSError):
            if any(
                split_of_folder(name) == "train" and (folder.parent / name).is_dir()
                for name in os.listdir(folder.parent)
            ):
                return split
    return ""


def _split_below(folder: str, top: str) -> str:
    """The split that the innermost of the folders between `top` and `folder` names."""
    names = folder.removeprefix(top).split(os.sep)
    return next(filter(None, map(split_of_folder, reversed(names))), "")


def fill_splits(found: list[Found], home: Path, split: str) -> None:
    """Give a split to clips that have none: that of their audio's folder below `home`, or else `split`."""
    clips = [clip for clip in clips_of(found) if not clip.split and not clip.embedded]
    folders = {os.path.dirname(clip.audio) + os.sep for clip in clips}
    top = os.path.join(os.path.abspath(home), "")
    elsewhere = [folder for folder in folders if not folder.startswith(top)]
    shared = os.path.dirname(os.path.commonprefix(elsewhere))

    splits = {folder: _split_below(folder, top) for folder in folders}
    for folder in elsewhere:  # only the names that tell them apart count, not /home/dev
        splits[folder] = split or _split_below(folder, shared)
    for clip in clips:
        clip.split = splits[os.path.dirname(clip.audio) + os.sep]
    for item in found:
        item.split = item.split or split


def settle_development(found: list[Found], context: Context) -> None:
    """A development set is for training only where nothing else is."""
    has_train = any(item.split == "train" for item in found)
    for item in found:
        if item.split == DEVELOPMENT:
            item.split = "val" if has_train else "train"
            if has_train:
                context.warn(item.source, "the split 'development' is read as val, since there is a training split")
