"""python -m bench.sides FILE.FUNCTION JOB_AS_JSON"""

import json
import re
import sys
from importlib import import_module
from pathlib import Path

from bench.sides import Job


def peak_mb(on_gpu: bool) -> int:
    if on_gpu:
        import torch

        return torch.cuda.max_memory_allocated() >> 20
    status = Path("/proc/self/status").read_text()  # getrusage would count the process that started this one
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", status)
    return int(kilobytes) >> 10


def main(name: str, job_as_json: str) -> None:
    job = Job(**json.loads(job_as_json))
    on_gpu = job.device == "cuda"
    if on_gpu:
        import torch

        torch.set_float32_matmul_precision("high")
    file, function = name.split(".")
    result = getattr(import_module(f"bench.sides.{file}"), function)(job)
    print(json.dumps(result | {"peak_mb": peak_mb(on_gpu)}))


main(*sys.argv[1:])
