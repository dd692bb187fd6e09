"""The sides that speed.py compares. Each is a function from a job to a result, and runs in a process of its own.

A side imports only what it needs, because its whole process is timed too. Its rate, in audio-seconds a second, leaves
out imports, loading and the first training step. Linux only.
"""

import time
from collections.abc import Callable
from types import SimpleNamespace as Job
from typing import Any

Result = dict[str, Any]
SAMPLE_RATE = 16_000


def timed(job: Job, work: Callable[[], Any]) -> Result:
    start = time.perf_counter()
    texts = work() or []
    return {"rate": job.audio / (time.perf_counter() - start), "texts": texts}
