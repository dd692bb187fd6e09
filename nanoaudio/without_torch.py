"""Transcribe a file of any length with an ONNX export. Of nanoaudio, this example needs only the reading of audio.

pip install onnxruntime soundfile soxr av tqdm
python nanoaudio/without_torch.py model.onnx talk.wav
"""

import json
import sys
import unicodedata
from itertools import groupby
from pathlib import Path

import onnxruntime

sys.path.insert(0, str(Path(__file__).parent.parent))  # installing the package would bring torch
from nanoaudio.audiofiles import read_audio, silence  # noqa: E402

CONTEXT = 0.15  # the share of a window, at each end, that is heard but left to its neighbour to write


def transcribe(model: str, recording: str) -> str:
    about = json.loads(Path(model).with_suffix(".vocab.json").read_bytes())
    session = onnxruntime.InferenceSession(model)
    hop = about["hop"]
    audio = read_audio(recording)
    audio = silence.join(audio, silence.sounding_spans(audio, hop))
    if silence.is_silent(audio):
        return ""

    # Attention's memory grows with the square of the length, so go window by window. Sizes are in frames.
    window = about["window"] // hop
    context = round(CONTEXT * window)
    stride = window - 2 * context
    n_frames = len(audio) // hop
    best: list[int] = []  # each frame's likeliest symbol
    while len(best) < n_frames:
        start = max(0, len(best) - context)
        is_last = start + window + stride >= n_frames  # it takes the remainder too
        end = len(audio) if is_last else (start + window) * hop
        log_probs, _ = session.run(None, {"audio": audio[None, start * hop : end]})
        symbols = log_probs[0].argmax(1).tolist()
        best += symbols[len(best) - start : None if is_last else window - context]
        if is_last:
            break

    text = "".join(about["symbols"][symbol] for symbol, _ in groupby(best))  # the blank is the empty string
    return " ".join(unicodedata.normalize("NFC", text).split())  # NFC joins Hangul's letters into syllables


if __name__ == "__main__":
    print(transcribe(*sys.argv[1:]))
