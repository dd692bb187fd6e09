"""What can be checked of a GPU's code without one."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch
from helpers import ROOT

pytestmark = pytest.mark.slow

TRITON_AGREES = """
import torch
from nanoaudio.nn import triton_kernels

for kernel, padding in (31, 15), (7, 0):
    x, taps = torch.randn(2, 70, 66), torch.randn(66, 1, kernel, requires_grad=True)
    y = torch.nn.functional.conv1d(x.mT, taps, padding=padding, groups=66).mT
    upstream = torch.randn(y.shape)
    (gradient,) = torch.autograd.grad(y, taps, upstream)
    assert torch.allclose(triton_kernels.depthwise(x, taps.detach(), padding), y, atol=1e-3)
    assert torch.allclose(triton_kernels.taps_gradient(x, upstream, padding, kernel), gradient, atol=1e-3)
"""


@pytest.mark.skipif(not torch.version.cuda or torch.cuda.is_available(), reason="needs torch for CUDA, and no GPU")
def test_the_cuda_branches():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/on_a_pretended_gpu.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_the_depthwise_kernels_in_tritons_interpreter():
    subprocess.run(
        [sys.executable, "-c", TRITON_AGREES], cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True
    )
