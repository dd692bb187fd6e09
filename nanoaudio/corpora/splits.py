"""Which split a name stands for."""

import re

_WORDS = {
    "train": {"train", "training", "development"},
    "val": {"val", "valid", "validation", "dev"},
    "test": {"test", "testing", "eval", "evaluation"},
}


def split_of(name: str) -> str:
    """train, val or test, or nothing."""
    words = set(re.findall("[a-z]+", name.lower()))
    return next((split for split, names in _WORDS.items() if words & names), "")


def split_of_folder(name: str) -> str:
    """Only the first word counts: `reading test` is no test set."""
    return split_of(name.split(" ")[0])
