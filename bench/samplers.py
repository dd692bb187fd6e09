"""WER against network calls, for the samplers of each diffusion model given.

python -m bench.samplers SOURCE MODEL...
"""

import json
import sys
import time
from typing import Any

from nanoaudio import infer

STRIDED: list[dict[str, Any]] = [{"steps": steps} for steps in (1, 2, 4, 8, 16)]
# For uniform noise only. Each adds to the one before.
PAPER: list[dict[str, Any]] = [{"steps": 200}, {"guidance": 1.5}, {"resample": 10}, {"progressive": True}]


def network_calls(sampler: Any) -> int:
    n_denoising_steps = sum(1 for now, then, _ in sampler.path() if then < now)
    calls_a_step = 1 if sampler.guidance == 1 else 2
    return n_denoising_steps * calls_a_step


def main(source: str, *names: str) -> None:
    for name in names:
        model: Any = infer.load(name, batch_seconds=100)
        changes = STRIDED if model.network.absorbing else STRIDED + PAPER
        for change in changes:
            model.use_sampler(**change)
            start = time.monotonic()
            wer = model.score(source)["wer"]
            seconds = round(time.monotonic() - start, 1)
            row = {"model": name, **change, "calls": network_calls(model.sampler), "wer": wer, "seconds": seconds}
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
