"""Greedy decoding, our beam search and pyctcdecode's, on the same emissions, language model, weights and beam.

    python -m venv /tmp/peer && /tmp/peer/bin/pip install pyctcdecode kenlm     # it needs an older NumPy
    python -m bench.decoders MODEL SOURCE LM [/tmp/peer/bin/python [SOURCE_TO_TUNE_ON]]

Times are the best of three, and leave out loading the language model.
"""

import json
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nanoaudio import infer
from nanoaudio.audiofiles import read_audio
from nanoaudio.corpora import Corpus
from nanoaudio.inference import analysis
from nanoaudio.search import arpa, viterbi
from nanoaudio.search.beam import Emissions

PEER = """
import json, sys, timeit, numpy, pyctcdecode

folder = sys.argv[1]
symbols, weight, bonus, width = json.load(sys.stdin)
decoder = pyctcdecode.build_ctcdecoder(symbols, folder + "/lm.arpa", alpha=weight, beta=bonus)
clips = list(numpy.load(folder + "/emissions.npz").values())

def decode():
    return [decoder.decode(clip, beam_width=width) for clip in clips]

print(json.dumps([decode(), min(timeit.repeat(decode, number=1, repeat=3))]))
"""
UNLISTED = -100  # the log-probability of a symbol that a frame does not list


class Timed(NamedTuple):
    texts: list[str]
    seconds: float


def timed(decode: Callable[[Emissions], str], clips: list[Emissions]) -> Timed:
    def decode_all() -> list[str]:
        return [decode(clip) for clip in clips]

    return Timed(decode_all(), min(timeit.repeat(decode_all, number=1, repeat=3)))


def timed_peer(peer_python: str, search: Any, clips: list[Emissions]) -> Timed:
    matrices = []
    for clip in clips:
        matrix = np.full((len(clip.ids), len(search.symbols)), UNLISTED, np.float32)
        np.put_along_axis(matrix, clip.ids, clip.log_p, 1)
        matrices.append(matrix)
    settings = json.dumps([search.symbols, search.weight, search.word_bonus, search.width])
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "emissions.npz"), *matrices)
        Path(folder, "lm.arpa").write_text("\n".join(arpa.lines_of(search.lm.as_one())), "utf-8")
        answer = subprocess.check_output([peer_python, "-c", PEER, folder], input=settings.encode())
    return Timed(*json.loads(answer))


def main(name: str, source: str, lm: str, peer_python: str = "", tune: str = "") -> None:
    model: Any = infer.load(name)
    model.use_search(lm)
    if tune:
        model.tune(tune)
    vocab = model.network.vocab
    clips = Corpus().add(source)
    emissions = model.emissions([read_audio(clip.audio) for clip in clips])

    def greedy(clip: Emissions) -> str:
        return vocab.decode(token.label for token in viterbi.greedy(clip))

    def search(clip: Emissions) -> str:
        return vocab.decode(model.search(clip))

    results = {"greedy": timed(greedy, emissions), "nanoaudio": timed(search, emissions)}
    if peer_python:
        results["pyctcdecode"] = timed_peer(peer_python, model.search, emissions)
    references = [vocab.normalise(clip.texts[0]) for clip in clips]
    for decoder, (texts, seconds) in results.items():
        report = analysis.report(references, texts, [], [])
        scores = {key: report[key] for key in ("errors", "wer", "cer")}
        print(json.dumps({"decoder": decoder, **scores, "seconds": seconds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
