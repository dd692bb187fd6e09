"""The networks, then how to run one: place, optimise, log, save and restore.

Shapes: B clips, T frames, D channels, V symbols. Sequences are (B, T, D) and travel with their lengths, which stay
on the CPU. In a `valid` mask True marks a real frame. Padding never changes a clip's result.
"""

import json
import math
import os
import re
import signal
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchaudio
from nanoaudio.preprocess import SAMPLE_RATE, Batch, Vocab, send
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nanoaudio import preprocess
from nanoaudio.checkpoints import RunFolder, State, load_checkpoint
from nanoaudio.console import InputError, command, say
from nanoaudio.devices import autocast, pick_device, tune_process
from nanoaudio.optimisers import build_optimizer, build_schedule
from nanoaudio.ranks import spawn
from nanoaudio.settings import RunConfig, option, parse
from nanoaudio.trackers import Trackers

__all__ = ["CTC", "PRESETS", "RunConfig", "build_encoder", "command", "load_checkpoint", "option"]

_PIECE = 50_000  # frames times channels that a CPU takes through the waveform convolutions at once
Frames = tuple[Tensor, Tensor]  # (B, T, D) and the B lengths

_STABLE = {"conv_norm": "layer", "pre_norm": True, "conv_bias": True}  # the variant of large, XLS-R and MMS
_NARROW = {"conv_dims": [32, 32, 64, 64, 96, 96, 96], "position_kernel": 32}
PRESETS: dict[str, dict[str, Any]] = {
    "conformer-tiny": dict(kind="conformer", dim=128, layers=4, heads=4, hidden=256, kernel=15, planes=24),
    "conformer-small": dict(kind="conformer", dim=144, layers=16, heads=4, hidden=576, kernel=31, planes=64),
    "conformer-medium": dict(kind="conformer", dim=256, layers=16, heads=4, hidden=1024, kernel=31, planes=64),
    "wav2letter": dict(kind="wav2letter", width=250, dim=2000, waveform=False),
    "wav2letter-waveform": dict(kind="wav2letter", width=250, dim=2000, waveform=True),
    "wav2letter-tiny": dict(kind="wav2letter", width=96, dim=192, waveform=False),
    "wav2letter-tiny-waveform": dict(kind="wav2letter", width=96, dim=192, waveform=True),
    "wav2vec2-tiny": dict(kind="wav2vec2", dim=128, layers=4, heads=4, hidden=384, **_NARROW, **_STABLE),
    "wav2vec2-small": dict(kind="wav2vec2", dim=256, layers=6, heads=4, hidden=1024, conv_dims=[192] * 7, **_STABLE),
    "wav2vec2-base": dict(kind="wav2vec2", dim=768, layers=12, heads=12, hidden=3072),
    "wav2vec2-large": dict(kind="wav2vec2", dim=1024, layers=24, heads=16, hidden=4096, **_STABLE),
    "musicnn": dict(kind="musicnn", timbral=204, temporal=51, width=64, stride=1, pool=187),
    "musicnn-msd": dict(kind="musicnn", timbral=204, temporal=51, width=512, stride=1, pool=187),
    "musicnn-tiny": dict(kind="musicnn", timbral=16, temporal=8, width=96, stride=2, pool=4, keep_pitch=True),
}  # fmt: skip


# ---- Parts


def valid_mask(x: Tensor, lengths: Tensor) -> Tensor:
    return torch.arange(x.shape[1], device=x.device) < send(lengths, x.device)[:, None]


def masked_mean(x: Tensor, valid: Tensor) -> Tensor:
    """The mean over each clip's own frames: (B, 1, D)."""
    return (x * (valid / valid.sum(1, keepdim=True).clamp(min=1))[..., None]).sum(1, keepdim=True)


def _standardise(x: Tensor, valid: Tensor, eps: float = 1e-5) -> Tensor:
    x = x - masked_mean(x, valid)
    return x * (masked_mean(x.square(), valid) + eps).rsqrt()


def convolve(conv: Any, x: Tensor, valid: Tensor | None = None) -> Tensor:
    """Apply a Conv1d to (B, T, D), zeroing the padding first. Channels-last 2-D is the fast layout, with no copies."""
    x = x if valid is None else x * valid[..., None]
    x = F.pad(x, (0, 0, conv.padding[0], conv.padding[0])) if conv.padding[0] else x
    x = x[:, None].permute(0, 3, 1, 2)  # (B, D, 1, T); with time on the other axis, oneDNN is wrong on some Xeons
    return F.conv2d(x, conv.weight[:, :, None], conv.bias, (1, conv.stride[0]), groups=conv.groups)[:, :, 0].mT


def _convolve_by_fft(conv: Any, x: Tensor, valid: Tensor) -> Tensor:
    """`convolve` for a wide kernel with stride 1, by overlap-save: three times as fast on a CPU. It may run long."""
    size, groups, left = conv.kernel_size[0], (conv.groups, -1), conv.padding[0]
    hop = size // 2
    x = F.pad(x.float() * valid[..., None], (0, 0, left, size - left + -x.shape[1] % hop))
    blocks = torch.fft.rfft(x.unfold(1, size + hop, hop)).flatten(0, 1).unflatten(1, groups)  # (blocks, G, D / G, F)
    taps = torch.fft.rfft(conv.weight.float(), size + hop).unflatten(0, groups).permute(3, 0, 2, 1)
    spectra = (blocks.conj().permute(3, 1, 0, 2) @ taps).conj()  # conjugating the taps instead would copy far more
    y = torch.fft.irfft(spectra.permute(2, 1, 3, 0), size + hop)[..., :hop]
    return y.flatten(1, 2).mT.reshape(len(x), -1, x.shape[2]) + conv.bias


def _conv_lengths(convs: Any, lengths: Tensor) -> Tensor:
    for conv in convs:
        lengths = (lengths + 2 * conv.padding[0] - conv.kernel_size[0]) // conv.stride[0] + 1
    return lengths


class Dropout(nn.Module):
    """Dropout at the run's --dropout. Random numbers are slow on a CPU, so there one serves eight elements."""

    p = 0.0

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p and x.is_cpu) or torch.compiler.is_compiling():
            return F.dropout(x, self.p, self.training)
        noise = torch.empty(x.numel() // 8 + 1, dtype=torch.int64).random_(-(2**63), None).view(torch.uint8)
        level = min(255, round(256 * self.p))
        return x * (noise[: x.numel()].view(x.shape) >= level).to(x.dtype).mul_(256 / (256 - level))


class Block(nn.Module):
    """A repeated layer: the unit that --compile compiles and --recompute leaves out of memory."""

    recompute = False

    def apply_to(self, *args: Any) -> Tensor:
        return checkpoint(self, *args, use_reentrant=False) if self.recompute and self.training else self(*args)


class SelfAttention(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """`mask` broadcasts to (B, heads, T, T): booleans, True where a frame may look, or a bias to add."""
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)  # (B, heads, T, D / heads)
        mask = mask.to(q.dtype) if mask.is_floating_point() else mask
        return self.out(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))


def feed_forward(dim: int, hidden: int, activation: nn.Module) -> nn.Sequential:
    return nn.Sequential(nn.Linear(dim, hidden), activation, nn.Linear(hidden, dim))


class PositionalConv(nn.Module):
    """wav2vec 2.0's positions: add a wide grouped convolution, with one weight norm for each tap."""

    def __init__(self, dim: int, kernel: int, groups: int) -> None:
        super().__init__()
        conv = nn.Conv1d(dim, dim, kernel, padding=kernel // 2, groups=groups)
        nn.init.normal_(conv.weight, std=2 / math.sqrt(kernel * dim))
        self.conv = nn.utils.parametrizations.weight_norm(conv, dim=2)

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        by_fft = x.is_cpu and self.conv.kernel_size[0] >= 32 and not torch.compiler.is_exporting()
        return x + F.gelu((_convolve_by_fft if by_fft else convolve)(self.conv, x, valid)[:, : x.shape[1]])


class RelativeBias(nn.Embedding):
    """WavLM's attention bias, by buckets of distance: exact when near, logarithmic when far."""

    def __init__(self, buckets: int, max_distance: int, heads: int) -> None:
        super().__init__(buckets, heads)
        self.max_distance = max_distance

    def between(self, n_frames: int) -> Tensor:
        positions = torch.arange(n_frames, device=self.weight.device)
        offset, half = positions - positions[:, None], self.num_embeddings // 2
        distance, near = offset.abs(), half // 2
        far = near + torch.log(distance.clamp(min=1) / near) / math.log(self.max_distance / near) * (half - near)
        bucket = half * (offset > 0) + torch.where(distance < near, distance, far.long().clamp(max=half - 1))
        return self(bucket).permute(2, 0, 1)  # (heads, T, T)


class _Power(torchaudio.transforms.Spectrogram):
    def forward(self, audio: Tensor) -> Tensor:
        spectrum = super().forward(audio)
        return spectrum.real.square() + spectrum.imag.square()  # abs() would take a slow square root first


class _LogMel(nn.Module):
    """The natural log of mel power, in fp32 under any autocast."""

    filters: Tensor

    def __init__(self, n_mels: int, n_fft: int, window: int, hop: int) -> None:
        super().__init__()
        self.hop, self.spectrogram = hop, _Power(n_fft, window, hop, power=None, pad_mode="constant")
        filters = torchaudio.functional.melscale_fbanks(n_fft // 2 + 1, 0, SAMPLE_RATE / 2, n_mels, SAMPLE_RATE)
        self.register_buffer("filters", filters)

    def forward(self, audio: Tensor, lengths: Tensor) -> Frames:
        with torch.autocast(audio.device.type, enabled=False):
            return (self.spectrogram(audio).mT @ self.filters + 1e-9).log(), lengths // self.hop + 1


def _top_80_db(x: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Floor log powers 80 dB under each clip's peak, and mark the frames above it: digital silence has none."""
    loudest = x.amax(2).masked_fill(~valid, -100)
    floor = loudest.amax(1, keepdim=True) - 8 * math.log(10)
    return x.maximum(floor[..., None]), loudest > floor


# ---- Encoders: (audio, lengths) -> (frames, lengths)


class Encoder(nn.Module):
    """features, then stem, then blocks. Training augments between `lower` and `upper`, and may cache `lower`."""

    config: dict[str, Any]  # all that build_encoder needs to make it again
    dim: int
    hop: int  # samples from one output frame to the next
    feature_hop: int
    mel = False  # whether the features have a frequency axis

    def __init__(self) -> None:
        super().__init__()
        self.blocks: Any = nn.ModuleList()
        self.final_norm: nn.Module = nn.Identity()
        self.frozen_layers, self.layer_drop = 0, 0.0

    def features(self, audio: Tensor, lengths: Tensor) -> Frames:
        raise NotImplementedError

    def stem(self, x: Tensor, lengths: Tensor, masked: Tensor | None) -> Frames:
        raise NotImplementedError

    def n_frames(self, n_samples: Tensor) -> Tensor:
        raise NotImplementedError

    def _context(self, x: Tensor, lengths: Tensor) -> tuple[Tensor | None, ...]:
        """What every block takes beside its input."""
        return (valid_mask(x, lengths),)

    def _through(self, blocks: Any, x: Tensor, lengths: Tensor, layer_drop: float = 0) -> list[Tensor]:
        states, context = [x], self._context(x, lengths)
        for block in blocks:
            skip = layer_drop and torch.rand(()) < layer_drop
            states.append(states[-1] if skip else block.apply_to(states[-1], *context))
        return states

    def lower(self, audio: Tensor, lengths: Tensor) -> Frames:
        """The features; with frozen layers, the output of those."""
        x, lengths = self.features(audio, lengths)
        if self.frozen_layers:
            x, lengths = self.stem(x, lengths, None)
            x = self._through(self.blocks[: self.frozen_layers], x, lengths)[-1]
        return x, lengths

    def upper(self, x: Tensor, lengths: Tensor, masked: Tensor | None = None) -> tuple[list[Tensor], Tensor]:
        """The input of the remaining blocks, and the output of each. Frames are hidden where `masked` is True."""
        if not self.frozen_layers:
            x, lengths = self.stem(x, lengths, masked)
        elif masked is not None:
            x = x * ~masked[..., None]
        states = self._through(self.blocks[self.frozen_layers :], x, lengths, self.layer_drop * self.training)
        return [*states[:-1], self.final_norm(states[-1])], lengths

    def forward(self, audio: Tensor, lengths: Tensor) -> Frames:
        states, lengths = self.upper(*self.lower(audio, lengths))
        return states[-1], lengths

    def first_convolutions(self) -> nn.Module:
        return getattr(self, "front", nn.Identity())

    def freeze(self, layers: int) -> None:
        """Stop the first convolutions from learning, and with `layers` > 0 the stem and that many blocks."""
        if layers > len(self.blocks):
            raise InputError(f"--freeze-layers {layers}: this encoder has {len(self.blocks)} layers; give fewer")
        self.frozen_layers = layers
        self.first_convolutions().requires_grad_(False)
        if layers:
            self.requires_grad_(False)
            self.blocks[layers:].requires_grad_(True)
            self.final_norm.requires_grad_(True)


class _ConformerBlock(Block):
    """Convolution comes before attention, and layer norm stands in for batch norm."""

    def __init__(self, dim: int, heads: int, hidden: int, kernel: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(dim) for _ in range(6))
        self.before, self.after = feed_forward(dim, hidden, nn.SiLU()), feed_forward(dim, hidden, nn.SiLU())
        self.expand, self.project = nn.Linear(dim, 2 * dim), nn.Linear(dim, dim)
        self.depthwise = nn.Conv1d(dim, dim, kernel, padding=kernel // 2, groups=dim)
        self.attention, self.dropout = SelfAttention(dim, heads), Dropout()

    def forward(self, x: Tensor, valid: Tensor, bias: Tensor) -> Tensor:
        x = x.add(self.dropout(self.before(self.norms[0](x))), alpha=0.5)
        local = convolve(self.depthwise, F.glu(self.expand(self.norms[1](x))), valid)
        x = x + self.dropout(self.project(F.silu(self.norms[2](local))))
        x = x + self.dropout(self.attention(self.norms[3](x), bias))
        x = x.add(self.dropout(self.after(self.norms[4](x))), alpha=0.5)
        return self.norms[5](x)


class _Conformer(Encoder):
    mel, feature_hop = True, 160

    def __init__(self, dim: int, layers: int, heads: int, hidden: int, kernel: int, planes: int, stride: int = 4):
        super().__init__()
        self.dim, self.hop, self.log_mel = dim, 160 * stride, _LogMel(80, 512, 400, 160)
        self.convs = nn.ModuleList([nn.Conv2d(1, planes, 5, 2, 2), nn.Conv2d(planes, planes, 3, (stride // 2, 2), 1)])
        self.project, self.heads = nn.Linear(20 * planes, dim), heads
        self.blocks.extend(_ConformerBlock(dim, heads, hidden, kernel) for _ in range(layers))

    def n_frames(self, n_samples: Tensor) -> Tensor:
        return _conv_lengths(self.convs, n_samples // 160 + 1)

    def first_convolutions(self) -> nn.Module:
        return self.convs

    def features(self, audio: Tensor, lengths: Tensor) -> Frames:
        x, lengths = self.log_mel(audio, lengths)
        x, sounding = _top_80_db(x, valid_mask(x, lengths))
        return (x - masked_mean(x, sounding)) / 3, lengths  # 3 is about the spread of speech

    def stem(self, x: Tensor, lengths: Tensor, masked: Tensor | None) -> Frames:
        shown = valid_mask(x, lengths) if masked is None else valid_mask(x, lengths) & ~masked
        x = (x * shown[..., None])[..., None].permute(0, 3, 1, 2)  # (B, planes, T, mels), stored channels last
        for conv in self.convs:
            x, lengths = conv(x), _conv_lengths([conv], lengths)
            x = x.mul_(valid_mask(x[:, 0], lengths)[:, None, :, None].to(x.dtype)).relu_()  # large, so in place
        return F.layer_norm(self.project(x.permute(0, 2, 3, 1).flatten(2)), [self.dim]), lengths

    def _context(self, x: Tensor, lengths: Tensor) -> tuple[Tensor | None, ...]:
        """Each head pays for distance at its own rate (ALiBi), which holds at lengths that training never saw."""
        valid, frames = valid_mask(x, lengths), torch.arange(x.shape[1], device=x.device)
        slopes = 2 ** torch.linspace(-1, -5, self.heads, device=x.device)[:, None, None]
        return valid, torch.where(valid[:, None, None], -slopes * (frames - frames[:, None]).abs(), -math.inf)


class _Wav2Letter(Encoder):
    hop, feature_hop = 320, 160
    dct: Tensor

    def __init__(self, width: int, dim: int, waveform: bool) -> None:
        super().__init__()
        self.dim, self.waveform, self.dropout = dim, waveform, Dropout()
        self.front = nn.Conv1d(1, width, 250, 160, 45) if waveform else _LogMel(13, 400, 400, 160)
        self.register_buffer("dct", torchaudio.functional.create_dct(13, 13, "ortho"))
        shapes = [(width if waveform else 13, width, 48, 2, 23), *[(width, width, 7, 1, 3)] * 7]
        self.convs = nn.ModuleList(nn.Conv1d(*s) for s in [*shapes, (width, dim, 32, 1, 16), (dim, dim, 1, 1, 0)])
        for conv in self.modules():
            if isinstance(conv, nn.Conv1d):  # with no norms or shortcuts, the default lets the signal die out
                nn.init.kaiming_normal_(conv.weight)

    def n_frames(self, n_samples: Tensor) -> Tensor:
        return _conv_lengths(self.convs, n_samples // 160 + (not self.waveform))

    def features(self, audio: Tensor, lengths: Tensor) -> Frames:
        if self.waveform:
            valid = valid_mask(audio, lengths)
            return convolve(self.front, _standardise(audio[..., None], valid, 1e-7), valid).relu(), lengths // 160
        x, lengths = self.front(audio, lengths)
        x, sounding = _top_80_db(x, valid_mask(x, lengths))
        return _standardise(x @ self.dct, sounding), lengths

    def stem(self, x: Tensor, lengths: Tensor, masked: Tensor | None) -> Frames:
        x = x if masked is None else x * ~masked[..., None]
        for conv in self.convs:
            x, lengths = convolve(conv, x, valid_mask(x, lengths)).relu(), _conv_lengths([conv], lengths)
        return self.dropout(x), lengths


class _TransformerBlock(Block):
    def __init__(self, dim: int, heads: int, hidden: int, pre_norm: bool, gated: bool, eps: float) -> None:
        super().__init__()
        self.pre_norm, self.dropout = pre_norm, Dropout()
        self.attention, self.attention_norm = SelfAttention(dim, heads), nn.LayerNorm(dim, eps)
        self.mlp, self.mlp_norm = feed_forward(dim, hidden, nn.GELU()), nn.LayerNorm(dim, eps)
        if gated:
            self.gate, self.gate_scale = nn.Linear(dim // heads, 8), nn.Parameter(torch.ones(1, heads, 1, 1))

    def _attend(self, x: Tensor, valid: Tensor, bias: Tensor | None) -> Tensor:
        if bias is not None:  # WavLM: each frame decides how much distance matters to it
            per_head = x.unflatten(2, (self.attention.heads, -1)).transpose(1, 2)
            a, b = self.gate(per_head).unflatten(3, (2, 4)).sum(4).sigmoid().chunk(2, 3)
            bias = torch.where(valid[:, None, None], (a * (b * self.gate_scale - 1) + 2) * bias, -math.inf)
        return self.dropout(self.attention(x, valid[:, None, None] if bias is None else bias))

    def forward(self, x: Tensor, valid: Tensor, bias: Tensor | None) -> Tensor:
        if self.pre_norm:
            x = x + self._attend(self.attention_norm(x), valid, bias)
            return x + self.dropout(self.mlp(self.mlp_norm(x)))
        x = self.attention_norm(x + self._attend(x, valid, bias))
        return self.mlp_norm(x + self.dropout(self.mlp(x)))


class StridedConv(nn.Conv1d):
    """An unpadded convolution of (B, T, D) as a matrix product, whose gradient a CPU finds three times as fast."""

    def windows(self, x: Tensor) -> Tensor:
        """(B, new T, kernel * D)"""
        return x.flatten(1).unfold(1, self.kernel_size[0] * self.in_channels, self.stride[0] * self.in_channels)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(self.windows(x).contiguous(), self.weight.mT.flatten(1), self.bias)


def _group_norm(x: Tensor, lengths: Tensor, conv: StridedConv, norm: nn.LayerNorm) -> tuple[Tensor, Tensor]:
    """Base norms each channel of conv(x) over time. Returns the shift and scale that do it, for valid frames only.

    conv(x) is huge, but its mean and variance follow from those of the ten samples in a window.
    """
    with torch.autocast(x.device.type, enabled=False):
        windows = conv.windows(x if x.is_mps else x.double())
        valid, weight = valid_mask(windows, _conv_lengths([conv], lengths)), conv.weight[:, 0].T.to(windows.dtype)
        mean = masked_mean(windows, valid)
        centred = (windows - mean) * valid[..., None]
        variance = (centred.mT @ centred @ weight * weight).sum(1, keepdim=True) / valid.sum(1)[:, None, None]
        scale = norm.weight * (variance.float().clamp(min=0) + norm.eps).rsqrt()
        return norm.bias - scale * F.linear(mean.float(), conv.weight[:, 0], conv.bias), scale


class Wav2Vec2(Encoder):
    """wav2vec 2.0 and HuBERT; with `buckets`, WavLM."""

    def __init__(
        self, dim: int, layers: int, heads: int, hidden: int, conv_dims: Sequence[int] = (512,) * 7,
        conv_kernels: Sequence[int] = (10, 3, 3, 3, 3, 2, 2), conv_strides: Sequence[int] = (5, 2, 2, 2, 2, 2, 2),
        conv_bias: bool = False, conv_norm: str = "group", pre_norm: bool = False, feature_norm: bool = True,
        position_kernel: int = 128, position_groups: int = 16, buckets: int = 0, max_distance: int = 800,
        eps: float = 1e-5, standardise: bool = True, family: str = "wav2vec2",
    ) -> None:  # fmt: skip
        super().__init__()
        self.dim, self.conv_norm, self.standardise, self.family = dim, conv_norm, standardise, family
        self.hop = self.feature_hop = math.prod(conv_strides)
        self.field = 1 + sum((k - 1) * math.prod(conv_strides[:i]) for i, k in enumerate(conv_kernels))  # in samples
        shapes = zip([1, *conv_dims[:-1]], conv_dims, conv_kernels, conv_strides, strict=True)
        convs = nn.ModuleList(StridedConv(*shape, bias=conv_bias) for shape in shapes)
        norms = nn.ModuleList(map(nn.LayerNorm, conv_dims if conv_norm == "layer" else conv_dims[:1]))
        self.front: Any = nn.ModuleDict({"convs": convs, "norms": norms})
        self.feature_norm = nn.LayerNorm(conv_dims[-1], eps) if feature_norm else nn.Identity()
        self.project, self.dropout = nn.Linear(conv_dims[-1], dim), Dropout()
        self.mask_vector = nn.Parameter(torch.rand(dim))
        self.positions = PositionalConv(dim, position_kernel, position_groups)
        self.first_norm = nn.Identity() if pre_norm else nn.LayerNorm(dim, eps)
        self.final_norm = nn.LayerNorm(dim, eps) if pre_norm else nn.Identity()
        self.bias = RelativeBias(buckets, max_distance, heads) if buckets else None
        self.blocks.extend(_TransformerBlock(dim, heads, hidden, pre_norm, buckets > 0, eps) for _ in range(layers))
        for module in [*convs, *self.blocks.modules()]:
            if isinstance(module, (nn.Conv1d, nn.Linear)):
                nn.init.normal_(
                    module.weight, std=0.02 if module.weight.ndim == 2 else (2 / module.weight[0].numel()) ** 0.5
                )
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
        for conv in convs[1:]:  # equal taps average: features start as loudness in bands, not as unpredictable phase
            weight: Any = conv.weight
            weight.data[:] = weight.data[..., :1] / weight.shape[2] ** 0.5

    def n_frames(self, n_samples: Tensor) -> Tensor:
        return _conv_lengths(self.front.convs, n_samples)

    def _context(self, x: Tensor, lengths: Tensor) -> tuple[Tensor | None, ...]:
        return valid_mask(x, lengths), self.bias.between(x.shape[1]) if self.bias else None

    def features(self, audio: Tensor, lengths: Tensor) -> Frames:
        x, convs, norms = audio[..., None], self.front.convs, self.front.norms
        x = _standardise(x, valid_mask(x, lengths), 1e-7) if self.standardise else x
        if self.conv_norm == "group":
            shift, scale = _group_norm(x, lengths, convs[0], norms[0])
            norms = [lambda x: torch.addcmul(shift.to(x.dtype), x, scale.to(x.dtype))]
        pieces = [x]
        if x.is_cpu and not torch.compiler.is_exporting():  # the early layers are huge: work on what fits the cache
            step = self.hop * max(10, _PIECE // (len(x) * convs[0].out_channels))
            pieces = [
                x[:, at : at + step - self.hop + self.field] for at in range(0, x.shape[1] - self.field + 1, step)
            ]
        for n, piece in enumerate(pieces):
            for i, conv in enumerate(convs):
                piece = F.gelu(norms[i](conv(piece)) if i < len(norms) else conv(piece))
            pieces[n] = piece
        return torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0], self.n_frames(lengths)

    def stem(self, x: Tensor, lengths: Tensor, masked: Tensor | None) -> Frames:
        x = self.dropout(self.project(self.feature_norm(x)))
        masked = torch.zeros_like(x[..., 0], dtype=torch.bool) if masked is None else masked
        x = torch.where(masked[..., None], self.mask_vector, x)  # before the positions, which would leak what is hidden
        return self.dropout(self.first_norm(self.positions(x, valid_mask(x, lengths)))), lengths


class _MaskedBatchNorm(nn.BatchNorm1d):
    """Batch norm over the real frames of (B, T, D). The padding comes out as zeros."""

    def over(self, x: Tensor, lengths: Tensor) -> Tensor:
        real = send((torch.arange(x.shape[1]) < lengths[:, None]).flatten().nonzero()[:, 0], x.device)
        flat = x.flatten(0, 1)
        return torch.zeros_like(flat).index_copy(0, real, self(flat.index_select(0, real)).to(x.dtype)).view_as(x)


def _pitch_motion(log_mel: Tensor) -> Tensor:
    """How well each frame's partials match those of 3 earlier frames, moved by 13 distances along the mel axis.

    This shows note changes and their direction whatever the instrument, which filters take long to learn.
    """
    peaks = (log_mel / 4).exp()
    peaks = F.normalize(peaks - F.avg_pool1d(peaks, 7, 1, 3, count_include_pad=False), dim=2)
    moved = F.pad(peaks, (6, 6)).unfold(2, peaks.shape[2], 1)  # (B, T, 13, mels)
    earlier = torch.stack([F.pad(peaks, (0, 0, lag, 0))[:, :-lag] for lag in (4, 12, 32)], 3)
    return (moved @ earlier).flatten(2)


class _Musicnn(Encoder):
    """Tall filters for timbre, wide ones for rhythm, then residual convolutions. Loudness is not normalised away."""

    mel, feature_hop = True, 256

    def __init__(self, timbral: int, temporal: int, width: int, stride: int, pool: int, keep_pitch: bool = False):
        super().__init__()
        self.stride, self.pool, self.hop = stride, pool, 256 * stride * pool
        self.log_mel = _LogMel(96, 1024, 1024, 256) if keep_pitch else _LogMel(96, 512, 512, 256)
        self.timbral = nn.ModuleList(nn.Conv2d(1, timbral, (7, height), stride, (3, 0)) for height in (67, 38))
        self.temporal = nn.ModuleList(nn.Conv1d(1, temporal, size, stride, size // 2) for size in (129, 65, 33))
        self.pitch = nn.Conv1d(96, width, 3, stride, 1) if keep_pitch else None  # the maximum over frequency drops it
        front = 2 * timbral + 3 * temporal + keep_pitch * (width + 3 * 13)
        self.convs = nn.ModuleList(nn.Conv1d(size, width, 7, padding=3) for size in (front, width, width))
        self.mel_norm = _MaskedBatchNorm(1, affine=False)
        self.norms: Any = nn.ModuleList(map(_MaskedBatchNorm, (front, width, width, width)))
        self.dim = front + 3 * width

    def n_frames(self, n_samples: Tensor) -> Tensor:
        return n_samples // self.hop + 1

    def features(self, audio: Tensor, lengths: Tensor) -> Frames:
        return self.log_mel(audio, lengths)

    def stem(self, x: Tensor, lengths: Tensor, masked: Tensor | None) -> Frames:
        parts = [_pitch_motion(x)[:, :: self.stride]] if self.pitch else []
        x = self.mel_norm.over(x.flatten(1)[..., None], lengths * x.shape[2]).view_as(x)
        x = x if masked is None else x * ~masked[..., None]
        parts += [conv(x[:, None]).max(3).values.mT for conv in self.timbral]
        parts += [convolve(conv, x.mean(2, keepdim=True)) for conv in self.temporal]
        parts += [convolve(self.pitch, x)] if self.pitch else []
        lengths = (lengths - 1) // self.stride + 1
        layers = [self.norms[0].over(torch.cat(parts, 2), lengths).relu()]
        for i, conv in enumerate(self.convs):
            layers.append(self.norms[i + 1].over(convolve(conv, layers[-1]), lengths).relu() + (layers[-1] if i else 0))
        x = F.pad(torch.cat(layers, 2), (0, 0, 0, -layers[0].shape[1] % self.pool))  # no value is below the padding
        return x.unflatten(1, (-1, self.pool)).max(2).values, (lengths - 1) // self.pool + 1


def build_encoder(config: str | dict[str, Any], **changes: Any) -> Encoder:
    """A fresh encoder, from the name of a preset or from a checkpoint's description."""
    if isinstance(config, str) and config not in PRESETS:
        raise InputError(f"--model {config} is unknown; choose from {', '.join(PRESETS)}")
    config = (PRESETS[config] if isinstance(config, str) else config) | changes
    kinds = {"conformer": _Conformer, "wav2letter": _Wav2Letter, "wav2vec2": Wav2Vec2, "musicnn": _Musicnn}
    encoder: Encoder = kinds[config["kind"]](**{key: value for key, value in config.items() if key != "kind"})
    encoder.config = config
    return encoder


class CTC(nn.Module):
    """An encoder under a linear head: (audio, lengths) -> (log-probabilities (B, T, V), lengths)."""

    def __init__(self, encoder: Encoder, vocab: Vocab) -> None:
        super().__init__()
        self.encoder, self.vocab, self.head = encoder, vocab, nn.Linear(encoder.dim, len(vocab))
        self.spec = {"task": "ctc", "encoder": encoder.config, "vocab": asdict(vocab)}

    def emit(self, frames: Tensor) -> Tensor:
        return self.head(frames).float().log_softmax(2)

    def forward(self, audio: Tensor, lengths: Tensor) -> Frames:
        frames, lengths = self.encoder(audio, lengths)
        return self.emit(frames), lengths


def frames_needed(labels: Sequence[int]) -> int:
    """CTC takes a frame for each label, and a blank between repeats."""
    return len(labels) + sum(a == b for a, b in zip(labels, labels[1:], strict=False))


def summed_ctc(log_probs: Tensor, lengths: Tensor, labels: list[list[int]]) -> Tensor:
    """The CTC loss, summed over clips. One too short for its labels adds nothing: count those with frames_needed."""
    device = log_probs.device
    log_probs = log_probs.cpu() if device.type == "mps" else log_probs
    flat = torch.tensor([label for row in labels for label in row], dtype=torch.long)
    flat, sizes = send(flat, log_probs.device), torch.tensor(list(map(len, labels)))
    return F.ctc_loss(log_probs.transpose(0, 1), flat, lengths, sizes, reduction="sum", zero_infinity=True).to(device)


def augment(encoder: Encoder, x: Tensor, lengths: Tensor, time_mask: float, channel_mask: float) -> Frames:
    """Zero spans of channels, and choose spans of frames: returns the features and `masked`, for encoder.upper."""
    n_frames, n_channels = x.shape[1:]
    channels = preprocess.random_spans(torch.full_like(lengths, n_channels), n_channels, channel_mask, n_channels / 6)
    hop = encoder.hop if encoder.frozen_layers else encoder.feature_hop
    masked = preprocess.random_spans(lengths, n_frames, time_mask, 0.16 * SAMPLE_RATE / hop)
    return x * ~send(channels, x.device)[:, None], send(masked, x.device)


# ======== Running a network ========
# ---- Starting from a checkpoint


class uninitialised(torch.overrides.TorchFunctionMode):
    """Build networks without drawing the random weights that a checkpoint is about to replace."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__.endswith(("uniform_", "normal_")):
            return args[0] if args else kwargs["tensor"]
        with torch.random.fork_rng(devices=[], enabled=func.__name__.startswith("rand")):
            return func(*args, **(kwargs or {}))


def pretrained_encoder(name: str, preset: str | None = None) -> tuple[Encoder, dict[str, Any]]:
    """For --init: the encoder of any checkpoint, and that checkpoint."""
    if preset:
        raise InputError(f"--init {name} brings its own encoder; leave out --model {preset}")
    saved = load_checkpoint(name)
    with uninitialised():
        encoder = build_encoder(saved["spec"]["encoder"])
    weights = {key.removeprefix("encoder."): w for key, w in saved["weights"].items() if key.startswith("encoder.")}
    encoder.load_state_dict(weights)
    return encoder, saved


@torch.no_grad()
def keep_head_rows(head: nn.Linear, vocab: Vocab, saved: dict[str, Any]) -> list[str]:
    """Copy a checkpoint's output rows by symbol, in either letter case. Returns the symbols that have none."""
    old = saved["spec"]["vocab"]["symbols"] if saved["spec"]["task"] == "ctc" else []
    rows = {symbol.swapcase(): i for i, symbol in enumerate(old)} | {symbol: i for i, symbol in enumerate(old)}
    for i, symbol in enumerate(vocab.symbols):
        if symbol in rows:
            head.weight[i] = saved["weights"]["head.weight"][rows[symbol]]
            head.bias[i] = saved["weights"]["head.bias"][rows[symbol]]
    return [symbol for symbol in vocab.symbols if symbol not in rows]


class FrozenCache:
    """Remember what a frozen network makes of each clip, within a memory bound.

    Clips are computed alone, in fp32, and kept in fp16, so a result is the same whether it was cached or not.
    """

    def __init__(self, network: nn.Module, compute: Callable[..., Frames], gigabytes: float) -> None:
        self.network, self.compute, self.room = network, compute, gigabytes * 2**30
        self.kept: dict[tuple[int, ...], Tensor] = {}

    def __call__(self, batch: Batch, *variant: int) -> Frames:
        rows = []
        for i, audio, length in zip(batch.ids, batch.audio, batch.lengths, strict=True):
            if (row := self.kept.get((i, *variant))) is None:
                with (
                    evaluating(self.network, seed=_seed(i, *variant)),
                    torch.autocast(audio.device.type, enabled=False),
                ):
                    row = self.compute(audio[None, :length], length[None], *variant)[0][0].half().cpu()
                if row.nbytes <= self.room:
                    self.kept[i, *variant], self.room = row, self.room - row.nbytes
            rows.append(row)
        x, lengths = preprocess.pad(rows, batch.audio.device)
        return x.float(), lengths


def _seed(*numbers: int) -> int:
    return int(np.random.SeedSequence([len(numbers), *numbers]).generate_state(1)[0])


@contextmanager
def evaluating(network: nn.Module, seed: int = 0) -> Iterator[None]:
    """Evaluation mode, no gradients, and CPU randomness of its own that leaves training's undisturbed."""
    modes = [(module, module.training) for module in network.modules()]
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network.eval()
        yield
    for module, mode in modes:
        module.training = mode


# ---- Placing and optimising


class _Objective(nn.Module):
    """Lets DDP wrap a plain function of the model."""

    def __init__(self, model: nn.Module, loss: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, *args: Any) -> Any:
        return self.loss(self.model, *args)


# ---- One rank's run


class Run:
    """All that the training scripts must do alike. Each keeps its own loss, update and validation.

    The clips of a step depend on seed and step alone; ranks and accumulation only divide them.
    """

    MAX_STREAK = 20

    def __init__(self, cfg: RunConfig, device: torch.device, cleanup: ExitStack) -> None:
        self.cfg, self.device, self.state, self._cleanup = cfg, device, State(), cleanup
        self.rank, self.world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.data = preprocess.load(cfg.data)
        self.signal = 0
        if cfg.precision == "auto":
            has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
            cfg.precision = "bf16" if has_bf16 else "fp16" if device.type == "cuda" else "fp32"
        self.scaler = torch.amp.GradScaler(device.type, enabled=cfg.precision == "fp16")
        self._tally: dict[str, Any] = defaultdict(float)
        self._scores: dict[str, Any] = {}
        torch.manual_seed(cfg.seed)

    def say(self, message: str) -> None:
        if self.rank == 0:
            say(message)

    def gather(self, items: list[Any]) -> list[Any]:
        """Every rank's items, on every rank."""
        if self.world == 1:
            return items
        parts: list[Any] = [None] * self.world
        dist.all_gather_object(parts, items)
        return [item for part in parts for item in part]

    def plan(self, ids: list[int], epochs: float, min_steps: int, max_seconds: float | None = None) -> None:
        """Choose the batches, and whichever of their size and number the user left open."""
        cfg, self._max_samples = self.cfg, int(max_seconds * SAMPLE_RATE) if max_seconds else None
        self._lengths = self.data.lengths.clip(max=self._max_samples or 2**62)
        cfg.fill(batch_seconds=float(round(min(640, max(12, 28 * self.data.hours(ids) ** 0.5)))))
        self._plan = preprocess.Plan(ids, self._lengths[ids], cfg.batch_seconds * SAMPLE_RATE, cfg.seed)
        self.clip_seconds = float(np.percentile(self._lengths[ids], 95)) / SAMPLE_RATE
        if cfg.epochs:
            cfg.steps, cfg.epochs = math.ceil(cfg.epochs * len(self._plan)), None
        cfg.fill(steps=300 if cfg.overfit else max(min_steps, round(epochs * len(self._plan))))
        self.epochs = cfg.steps / len(self._plan)
        cfg.fill(val_every=min(5000, max(50, math.ceil(cfg.steps / 10))), log_every=min(100, max(10, cfg.steps // 100)))
        self.say(f"{len(ids)} clips, {self.data.hours(ids):.2f} hours: {cfg.steps} steps, {len(self._plan)} an epoch")

    def prepare(self, model: Any, loss: Callable[..., Any], unused: bool = False) -> tuple[Any, torch.optim.Optimizer]:
        """Place the model and restore the run. Returns `loss` bound to the model under DDP, and the optimiser.

        `unused` says that a step may leave some parameters out, as LayerDrop does.
        """
        cfg, self.model = self.cfg, model.to(self.device)
        for module in model.modules():
            if isinstance(module, Dropout):
                module.p = cfg.dropout
            if isinstance(module, Block):
                module.recompute = cfg.recompute
                if cfg.compile:
                    module.compile(dynamic=True)
        if (cfg.recompute or cfg.compile) and not any(isinstance(module, Block) for module in model.modules()):
            self.say("warning: --recompute and --compile act on Conformer and Transformer blocks; this model has none")
        self._norms = [b for m in model.modules() if isinstance(m, nn.BatchNorm1d) for b in m.buffers()]
        self.optimizer = build_optimizer(model, cfg, self.device)
        self.local_optimizer: Any = getattr(self.optimizer, "optim", self.optimizer)  # differs if it is sharded
        self._folder = RunFolder(self, self._cleanup)
        self._folder.restore()
        self.objective: Any = _Objective(model, loss)
        if self.world > 1:
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # broadcast_buffers has a newer name
                self.objective = nn.parallel.DistributedDataParallel(
                    self.objective, broadcast_buffers=False, find_unused_parameters=unused, gradient_as_bucket_view=True
                )
        size = sum(p.numel() for p in model.parameters()) / 1e6
        self.say(f"{size:.2f}M parameters on {self.world} x {self.device.type} in {cfg.precision}")
        return self.objective, self.optimizer

    # -- The step

    def steps(self) -> Iterator[int]:
        """Count the steps that remain. Between them: schedule, log, save, and stop when asked."""
        cfg, state = self.cfg, self.state
        if self.finished():
            self.say(
                f"{cfg.resume or cfg.out} has finished, at step {state.step}; raise --steps or --patience to train on"
            )
            return
        schedule = build_schedule(self.optimizer, cfg, state.step, lambda: state.plateaus)
        settings = {key: value for key, value in asdict(cfg).items() if value is not None}
        trackers = self._cleanup.enter_context(closing(Trackers(settings, state.rows, state.tracker_id, not self.rank)))
        for number in signal.SIGINT, signal.SIGTERM:
            before = signal.signal(number, lambda received, _: setattr(self, "signal", received))
            self._cleanup.callback(signal.signal, number, before)
        saved_at = clock = time.monotonic()
        while not self.finished():
            self._scores, self._improved = {}, False
            self._norms_before = [buffer.clone() for buffer in self._norms]
            yield state.step
            self.optimizer.zero_grad()
            state.step += 1
            state.seconds -= clock - (clock := time.monotonic())
            if self._scores or state.step % cfg.log_every == 0:
                trackers.log(self._row())
            with warnings.catch_warnings(action="ignore"):  # of a skipped optimiser step
                schedule.step()
            orders = torch.tensor([self.signal, time.monotonic() - saved_at >= 60 * cfg.save_minutes])
            if self.world > 1:
                dist.all_reduce(orders, dist.ReduceOp.MAX)
            stop, overdue = orders.tolist()
            if stop or overdue or self._scores or self.finished():
                trackers.draw(final=stop or self.finished())
                self._save()
                saved_at = time.monotonic()
            if stop and not self.finished():
                self.say(f"stopped at step {state.step}; to resume, run the same command with --out {cfg.out}")
                raise SystemExit(128 + stop)
        why = "finished" if state.step >= cfg.steps else f"stopped early, {cfg.patience} validations after the best"
        self.say(f"{why}: {cfg.out}, {state.step} steps in {state.seconds / 60:.1f} minutes")

    def finished(self) -> bool:
        return self.state.step >= self.cfg.steps or 0 < self.cfg.patience <= self.state.stale

    def batches(self) -> Iterator[Batch]:
        """This rank's part of the step, in --accumulate pieces. Only the last exchanges gradients."""
        cfg, step = self.cfg, self.state.step
        ids, n_parts = self._plan[0 if cfg.overfit else step], self.world * cfg.accumulate
        for part in range(self.rank, n_parts, self.world):
            torch.manual_seed(_seed(cfg.seed, step, part))
            last = part + self.world >= n_parts
            if part < len(ids) or (last and self.world > 1):
                batch = self.data.batch(ids[part::n_parts] or ids[:1], self.device, self._max_samples)
                self._weight = float(part < len(ids))  # with no clip left, a stand-in of no weight keeps DDP in step
                self._tally["audio"] += self._weight * int(batch.lengths.sum()) / SAMPLE_RATE
                with nullcontext() if last or self.world == 1 else self.objective.no_sync():
                    yield batch

    def autocast(self) -> Any:
        return autocast(self.device, self.cfg.precision)

    def scaled(self, loss: Tensor, count: Any, **logged: Any) -> Tensor:
        """What to call backward() on, given a `loss` summed over `count` labels, tokens or frames.

        `logged` sums are divided by the count too, except for names that start with n_, which are totals.
        """
        for name, value in {"loss": loss, "count": count, **logged}.items():
            self._tally[name] += self._weight * (value.detach() if isinstance(value, Tensor) else value)
        return self.scaler.scale(loss * (self._weight / (10 * self.cfg.batch_seconds)))  # near the mean, for fp16

    def averaged(self) -> list[Tensor]:
        """The parameters, once their gradients are those of the mean loss over all ranks and pieces."""
        names, self._tally = self._tally, defaultdict(float)
        totals = torch.stack([send(torch.as_tensor(v).float(), self.device) for v in names.values()])
        if self.world > 1:
            dist.all_reduce(totals)
        self._totals = dict(zip(names, totals, strict=True))
        self.scaler.unscale_(self.optimizer)
        parameters = [p for p in self.model.parameters() if p.grad is not None]
        factor = 10 * self.cfg.batch_seconds * self.world / self._totals["count"].clamp(min=1)
        torch._foreach_mul_([p.grad for p in parameters], factor)
        return parameters

    def may_step(self, grad_norm: Tensor) -> bool:
        """Guard optimizer.step() against a non-finite loss or gradient. All ranks see the same numbers."""
        state, ok = self.state, (grad_norm + self._totals["loss"]).isfinite()
        state.skipped, state.streak = state.skipped + ~ok, (state.streak + 1) * ~ok
        for name, value in (self._totals | {"grad_norm": grad_norm, "steps": ok.float()}).items():
            state.sums[name] = state.sums.get(name, 0) + torch.where(ok, value, 0)
        for buffer, before in zip(self._norms, self._norms_before, strict=True):
            buffer.copy_(torch.where(ok, buffer, before))
        self.scaler.update()
        if (self.device.type == "cpu" or state.step % self.cfg.log_every == 0) and state.streak >= self.MAX_STREAK:
            raise self._diverged()
        if self.device.type != "mps" and getattr(self.local_optimizer, "_step_supports_amp_scaling", False):
            self.local_optimizer.found_inf = (~ok).float()
            return True  # a fused optimiser skips by itself, and nobody waits for the GPU
        return bool(ok)

    def _diverged(self) -> InputError:
        return InputError(
            f"{self.cfg.out}: the loss or the weights are no longer finite at step {self.state.step}, and were not "
            "saved; lower --lr, lengthen --warmup or use --precision fp32, then run again"
        )

    # -- Validating and logging

    def validation_ids(self, kind: str | None = None) -> list[int]:
        return [] if self.cfg.overfit else self.data.split("val", kind)

    def validation_due(self) -> bool:
        return (self.state.step + 1) % self.cfg.val_every == 0 or self.state.step + 1 == self.cfg.steps

    def evaluate(self, ids: list[int], measure: Callable[[Batch], list[Any]]) -> list[Any]:
        """All that `measure` returns, over ranks, with each clip seen once and the same randomness every time."""
        for buffer in self._norms if self.world > 1 else []:
            dist.broadcast(buffer, 0)
        ids = self._plan[0] if self.cfg.overfit else ids
        budget = self.cfg.batch_seconds * SAMPLE_RATE / self.cfg.accumulate / self.world
        groups = list(enumerate(preprocess.group(self._lengths[ids], budget)))
        results = []
        for number, members in groups[self.rank :: self.world]:
            with evaluating(self.model, seed=number), self.autocast():
                batch = self.data.batch([ids[i] for i in members], self.device, self._max_samples)
                results.append((number, measure(batch)))
        return [item for _, items in sorted(self.gather(results), key=lambda pair: pair[0]) for item in items]

    def show(self, references: Sequence[str], outputs: Sequence[str]) -> None:
        for i in sorted({len(outputs) * k // 4 for k in (1, 2, 3)}):
            self.say(f"  ref: {references[i]:.110}\n  got: {outputs[i]:.110}")

    def report(self, scores: dict[str, Any], score: float) -> None:
        """Record a validation. The lowest finite `score` makes best.pt."""
        state, self._scores = self.state, {f"val_{name}": value for name, value in scores.items()}
        self._improved = math.isfinite(score + scores["loss"]) and [score, scores["loss"]] < state.best
        state.best, state.stale = ([score, scores["loss"]], 0) if self._improved else (state.best, state.stale + 1)
        state.plateaus += state.stale > 0 and state.stale % self.cfg.plateau_patience == 0

    def _row(self) -> dict[str, Any]:
        state, sums = self.state, {name: float(value) for name, value in self.state.sums.items()}
        count, n_steps, audio, norm = (sums.pop(name) for name in ("count", "steps", "audio", "grad_norm"))
        row = {"step": state.step, "epoch": state.step / len(self._plan)}
        row |= {name: value if name[:2] == "n_" else value / (count or math.nan) for name, value in sums.items()}
        row |= {"lr": self.optimizer.param_groups[0]["lr"], "grad_norm": norm / (n_steps or math.nan)}
        since = state.seconds - (json.loads(state.rows[-1])["seconds"] if state.rows else 0)
        row |= {"skipped": int(state.skipped), "seconds": state.seconds, "audio_seconds_per_second": audio / since}
        state.sums = {}
        return row | self._scores

    def _save(self) -> None:
        cfg, state = self.cfg, self.state
        if not all(weight.isfinite().all() for weight in self.model.parameters()):
            raise self._diverged()
        suspect = not math.isfinite(self._scores.get("val_loss", 0)) or (state.streak > 1 and cfg.precision != "fp16")
        if suspect:  # finite weights that compute NaN are poisoned too
            if self.finished():
                raise self._diverged()
            self.say(f"step {state.step} is not saved: its loss is not finite")
        else:
            self._folder.save(best=self._improved)


# ---- Processes


def _run_rank(train: Callable[..., None], cfg: RunConfig, local_rank: int, **group: Any) -> None:
    """Join the process group if there is one, and train."""
    if group and cfg.device == "mps":
        raise InputError("--device mps runs one process; leave out --nprocs and torchrun, or use --device cpu")
    avoid_mps = group and cfg.device == "auto" and not torch.cuda.is_available()
    device = pick_device("cpu" if avoid_mps else cfg.device, local_rank)
    tune_process()
    with ExitStack() as cleanup:
        if device.type == "cpu":  # some parallel sums would otherwise add in any order
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
            cleanup.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
            torch.use_deterministic_algorithms(True)
        if group:
            dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", **group)
        try:
            train(Run(cfg, device, cleanup), cfg)
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, RuntimeError) and not re.search("out of memory|t allocate memory", str(error)):
                raise
            raise InputError(
                f"out of memory; lower --batch-seconds (now {cfg.batch_seconds}), or keep it and raise --accumulate "
                "or add --recompute"
            ) from error
    if group:
        dist.destroy_process_group()


def launch(
    train: Callable[..., None], config: type[RunConfig], description: str | None, argv: list[str] | None
) -> None:
    """Read the settings, and call train(run, cfg) in each rank: under torchrun, spawned, or right here."""
    cfg = parse(config, description, argv)
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        store, rank, world = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)  # no stale addresses
        return _run_rank(train, cfg, int(os.environ.get("LOCAL_RANK", 0)), store=store, rank=rank, world_size=world)
    world = cfg.nprocs or (torch.cuda.device_count() if cfg.device in ("auto", "cuda") else 0) or 1
    if world == 1:
        return _run_rank(train, cfg, 0)
    preprocess.load(cfg.data)  # make the demo once, and fail before any process starts
    return spawn(partial(_run_rank, train, cfg), world)
