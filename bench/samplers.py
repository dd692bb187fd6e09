"""WER against network calls, for the samplers of each diffusion model given.

python -m bench.samplers SOURCE MODEL...
"""

import json
import sys
import time
from typing import Any

from nanoaudio import infer

STRIDED: list[dict[str, Any]] = [{"steps": steps} for steps in (1, 2, 4, 8, 16)]
PAPER: list[dict[str, Any]] = [
    {"steps": 200},
    {"guidance": 1.5},
    {"resample": 10},
    {"progressive": True},
]  # each adds to the one before


def main(source: str, *names: str) -> None:
    for name in names:
        model = infer.load(name, batch_seconds=100)
        for change in STRIDED + PAPER * (not model.network.absorbing):
            model.use_sampler(**change)
            sampler, start = model.sampler, time.monotonic()
            calls = sum(to < at for at, to, _ in sampler.path()) * (1 + (sampler.guidance != 1))
            row = {"model": name, **change, "calls": calls, "wer": model.score(source)["wer"]}
            print(json.dumps(row | {"seconds": round(time.monotonic() - start, 1)}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
