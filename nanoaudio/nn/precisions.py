"""Choose the fastest sound precision for a device and a network's size, and convert the network to it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from nanoaudio.console import InputError, say
from nanoaudio.nn import hardware, int8, int8_product, kernels

# In narrower networks, converting the numbers costs about what the faster products save.
_BF16_FROM_WIDTH = 132  # conformer-tiny gains nothing, and conformer-small 40%
_INT8_FROM_WIDTH = 512
_HALF_ON_A_GPU_FROM_WIDTH = 200
PRECISIONS = ["auto", "fp32", "bf16", "fp16", "int8"]


def width_of(weights: Iterable[Tensor]) -> float:
    """The shorter side of the matrices among them, averaged by size."""
    matrices = [weight.flatten(1) for weight in weights if weight.ndim > 1]
    total = sum(matrix.numel() for matrix in matrices)
    return sum(min(matrix.shape) * matrix.numel() for matrix in matrices) / max(1, total)


def for_training(device: torch.device, width: float) -> str:
    if device.type == "cuda":
        return "bf16" if hardware.has_bf16(device) else "fp16"
    if hardware.has_bf16(device) and width >= _BF16_FROM_WIDTH:
        return "bf16"
    return "fp32"


def for_applying(device: torch.device, width: float) -> str:
    """Small networks stay exact: they are fast anyway."""
    if width < (_HALF_ON_A_GPU_FROM_WIDTH if device.type == "cuda" else _INT8_FROM_WIDTH):
        return "fp32"
    if device.type == "cpu" and hardware.cpu_has("avx2") and int8_product.is_available():
        return "int8"
    return for_training(device, width)


def apply(network: Any, device: torch.device, precision: str) -> str:
    """Convert a network in place for a precision. Returns that, and the way to it, in words."""
    for name, layer in network.named_modules():
        if name.endswith(".frozen") and precision in hardware.HALVES:  # under LoRA: once, and not in every step
            layer.to(hardware.HALVES[precision])
    if device.type != "cpu":
        return f"{precision} on {torch.cuda.get_device_name(device) if device.type == 'cuda' else device.type}"
    n_threads = torch.get_num_threads()
    threads = "1 thread" if n_threads == 1 else f"{n_threads} threads"
    where = f"on {threads} of {hardware.cpu_name()}"
    # torch's default library leaves AMD's AVX-512 unused.
    is_native = precision in ("fp32", "int8") or (precision == "bf16" and hardware.cpu_has_bf16())
    if is_native and "AMD" in hardware.cpu_name() and hardware.cpu_has("avx512_f"):
        kernels.multiply_through_onednn(network)
    if precision == "int8":
        n_changed, n_large = int8.quantise(network.encoder.heavy_part())
        if not n_large:
            return f"fp32 {where}, since no layer is wide enough for int8"
        if 2 * n_changed < n_large:
            return f"int8 {where}, but mostly in fp32, which is slower: this encoder would lose accuracy"
    return f"{precision} {where}"


def choose_device(device: str, precision: str) -> torch.device:
    """Check both choices. Call it before the slow loading."""
    if precision not in PRECISIONS:
        raise InputError(f"--precision {precision} is unknown; choose from {', '.join(PRECISIONS)}")
    if precision != "int8":
        return hardware.pick_device(device)
    if device not in ("auto", "cpu"):
        raise InputError(f"--precision int8 is for a CPU; leave out --device {device}, or use bf16")
    return torch.device("cpu")


def prepare(network: Any, device: torch.device, precision: str) -> str:
    """Move and convert `network` in place. Returns the precision to give hardware.autocast."""
    network.to(device)
    is_our_choice = precision == "auto"
    if is_our_choice:
        precision = for_applying(device, width_of(network.encoder.parameters()))
    how = apply(network, device, precision)
    if is_our_choice:
        say(f"computing in {how}")
    return precision
