"""Join a source's clips into one recording, and compare decoding and aligning it with the clips one by one.

    python -m bench.long MODEL SOURCE              # errors, and the share of cuts that fall in the pauses
    python -m bench.long MODEL SOURCE --hours 2    # time and memory on the recording repeated to that length

A pause runs from the last word of one clip to the first of the next, as timed when each is decoded alone.
"""

import argparse
import json
import math
import tempfile
from pathlib import Path

import numpy as np
import soundfile

from bench.measure import python
from nanoaudio import infer, preprocess
from nanoaudio.corpora import Corpus


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("source")
    parser.add_argument("--hours", type=float)
    args = parser.parse_args()
    clips = Corpus().add(args.source)
    audios, texts = [preprocess.read_audio(clip.audio) for clip in clips], [clip.texts[0] for clip in clips]
    joined = np.concatenate(audios)
    if args.hours:
        repeats = math.ceil(args.hours * 3600 * 16_000 / len(joined))
        with tempfile.TemporaryDirectory() as folder:
            audio, text = Path(folder, "long.flac"), Path(folder, "long.txt")
            with soundfile.SoundFile(audio, "w", 16_000, 1) as file:
                for _ in range(repeats):
                    file.write(joined)
            text.write_text("\n".join(texts * repeats))
            transcribe, align = (python("infer.py", args.model, audio, *flags) for flags in ([], ["--align", text]))
        return print(
            json.dumps({"hours": repeats * len(joined) / 16_000 / 3600, "transcribe": transcribe, "align": align})
        )
    model = infer.load(args.model)
    references, alone = list(map(model.network.vocab.normalise, texts)), list(model.apply(audios))
    scores = {
        "clip_by_clip": preprocess.error_rates(references, [result["text"] for result in alone])["wer"],
        "joined": preprocess.error_rates([" ".join(references)], [model.transcribe(joined)])["wer"],
    }
    if hasattr(model, "align"):
        rows, starts = model.align(joined, "\n".join(texts), math.inf), np.cumsum([0, *map(len, audios)]) / 16_000
        hits = 0
        for i in range(1, len(clips)):
            if alone[i - 1]["words"] and alone[i]["words"] and "end" in rows[i - 1] and "start" in rows[i]:
                low, high = starts[i - 1] + alone[i - 1]["words"][-1]["end"], starts[i] + alone[i]["words"][0]["start"]
                hits += bool(low <= rows[i - 1]["end"] <= rows[i]["start"] <= high)
        scores |= {"boundaries": len(clips) - 1, "cut_in_the_pause": hits}
    return print(json.dumps(scores))


if __name__ == "__main__":
    main()
