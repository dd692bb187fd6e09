"""The depthwise convolution for a GPU, in Triton, which comes with torch's CUDA builds for Linux.

Sequences are (B, T, D) and contiguous. Each program takes some frames and channels of one clip.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_FRAMES = 32
_CHANNELS = 64
_SUMMED_FRAMES = 64  # by one program, towards the taps' gradient


@triton.jit(do_not_specialize=["n_in", "n_out"])
def _convolve(  # type: ignore[no-untyped-def]
    x, taps, y, n_in, n_out, dim, padding, KERNEL: tl.constexpr, FRAMES: tl.constexpr, CHANNELS: tl.constexpr
):
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    frame = tl.program_id(1) * FRAMES + tl.arange(0, FRAMES)[:, None]
    clip = tl.program_id(2).to(tl.int64)
    x += clip * n_in * dim
    y += clip * n_out * dim
    total = tl.zeros((FRAMES, CHANNELS), tl.float32)
    for k in tl.static_range(KERNEL):
        source = frame + k - padding
        values = tl.load(x + source * dim + channel, (source >= 0) & (source < n_in) & (channel < dim), 0)
        total += values.to(tl.float32) * tl.load(taps + k * dim + channel, channel < dim, 0)
    tl.store(y + frame * dim + channel, total, (frame < n_out) & (channel < dim))


@triton.jit(do_not_specialize=["n_in", "n_out"])
def _correlate(  # type: ignore[no-untyped-def]
    x, upstream, sums, n_in, n_out, dim, padding, TAPS: tl.constexpr, FRAMES: tl.constexpr, CHANNELS: tl.constexpr
):
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    k = tl.arange(0, TAPS)[:, None]
    clip = tl.program_id(2).to(tl.int64)
    x += clip * n_in * dim
    upstream += clip * n_out * dim
    sums += (clip * tl.num_programs(1) + tl.program_id(1)) * TAPS * dim
    total = tl.zeros((TAPS, CHANNELS), tl.float32)
    for i in tl.range(0, FRAMES, loop_unroll_factor=4):
        frame = tl.program_id(1) * FRAMES + i
        source = frame + k - padding
        values = tl.load(x + source * dim + channel, (source >= 0) & (source < n_in) & (channel < dim), 0)
        gradients = tl.load(upstream + frame * dim + channel, (frame < n_out) & (channel < dim), 0)
        total += values.to(tl.float32) * gradients.to(tl.float32)
    tl.store(sums + k * dim + channel, total, channel < dim)


def depthwise(x: Tensor, taps: Tensor, padding: int) -> Tensor:
    n_clips, n_in, dim = x.shape
    kernel = taps.shape[2]
    n_out = n_in + 2 * padding - kernel + 1
    y = x.new_empty(n_clips, n_out, dim)
    grid = triton.cdiv(dim, _CHANNELS), triton.cdiv(n_out, _FRAMES), n_clips
    by_tap = taps[:, 0].T.float().contiguous()
    _convolve[grid](x.contiguous(), by_tap, y, n_in, n_out, dim, padding, kernel, _FRAMES, _CHANNELS)
    return y


def taps_gradient(x: Tensor, upstream: Tensor, padding: int, kernel: int) -> Tensor:
    n_clips, n_in, dim = x.shape
    n_out = upstream.shape[1]
    n_taps = triton.next_power_of_2(kernel)
    grid = triton.cdiv(dim, _CHANNELS), triton.cdiv(n_out, _SUMMED_FRAMES), n_clips
    sums = x.new_empty(n_clips * grid[1], n_taps, dim, dtype=torch.float32)
    _correlate[grid](
        x.contiguous(), upstream.contiguous(), sums, n_in, n_out, dim, padding, n_taps, _SUMMED_FRAMES, _CHANNELS
    )
    return sums.sum(0)[:kernel].T[:, None].contiguous()
