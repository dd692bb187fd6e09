"""Read word vectors from a GloVe text file."""

from collections.abc import Iterable

import torch
from torch import Tensor

from nanoaudio.console import InputError

_REST_OF_A_KEY = (". ", "name@")  # a few keys of the 840B release hold spaces, such as ". . ."


def read_glove(path: str, words: Iterable[str]) -> dict[str, Tensor]:
    """The vectors of those `words` that the file has."""
    wanted = set(words)
    vectors: dict[str, Tensor] = {}
    sizes = set()
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            word, _, rest = line.strip().partition(" ")
            if word not in wanted or " " not in rest or rest.startswith(_REST_OF_A_KEY):
                continue
            fault = InputError(f"{path}:{number}: not a word and its vector; give GloVe text")
            try:
                vectors[word] = torch.tensor([float(value) for value in rest.split()])
            except ValueError:
                raise fault from None
            sizes.add(len(vectors[word]))
            if len(sizes) > 1:
                raise fault
    if not vectors:
        raise InputError(f"{path}: it has none of the captions' words; check its language and format")
    return vectors
