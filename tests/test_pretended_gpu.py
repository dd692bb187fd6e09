"""What can be checked of a GPU's code without one."""

import subprocess
import sys

import pytest
import torch
from helpers import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.skipif(not torch.version.cuda or torch.cuda.is_available(), reason="needs torch for CUDA, and no GPU")
def test_the_cuda_branches():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/on_a_pretended_gpu.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stdout
