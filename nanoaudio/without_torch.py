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


def transcribe(model: str, recording: str) -> str:
    about = json.loads(Path(model).with_suffix(".vocab.json").read_bytes())
    session = onnxruntime.InferenceSession(model)
    audio = read_audio(recording)
    audio = silence.join(audio, silence.sounding_spans(audio, about["hop"]))
    texts = []
    for span in silence.quiet_spans(audio, about["window"]):  # attention's memory grows with the square of the length
        if not silence.is_silent(audio[span]):
            log_probs, _ = session.run(None, {"audio": audio[None, span]})
            path = log_probs[0].argmax(1).tolist()
            texts.append("".join(about["symbols"][symbol] for symbol, _ in groupby(path)))  # the blank is empty
    text = (" " if " " in about["symbols"] else "").join(texts)
    return " ".join(unicodedata.normalize("NFC", text).split())  # NFC joins Hangul's letters into syllables


if __name__ == "__main__":
    print(transcribe(*sys.argv[1:]))
