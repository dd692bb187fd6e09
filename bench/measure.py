"""Time a command and take its peak memory. Linux only."""

import os
import subprocess
import sys
import time
from typing import Any


def python(*arguments: Any, stdout: Any = subprocess.DEVNULL, stderr: Any = None) -> dict[str, float]:
    start = time.monotonic()
    job = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=stdout, stderr=stderr)
    _, status, usage = os.wait4(job.pid, 0)
    if status:
        raise ChildProcessError(f"python {' '.join(map(str, arguments))} failed")
    return {"seconds": round(time.monotonic() - start, 1), "peak_mb": usage.ru_maxrss // 1024}
