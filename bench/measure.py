"""Time a command and take its peak memory. Linux only."""

import os
import subprocess
import sys
import time
from typing import Any


def python(*arguments: Any, **streams: Any) -> dict[str, float]:
    start = time.monotonic()
    job = subprocess.Popen([sys.executable, *map(str, arguments)], **{"stdout": subprocess.DEVNULL} | streams)
    _, status, usage = os.wait4(job.pid, 0)
    if status:
        raise ChildProcessError(f"python {' '.join(map(str, arguments))} failed")
    return {"seconds": round(time.monotonic() - start, 1), "peak_mb": usage.ru_maxrss // 1024}
