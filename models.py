"""What the training scripts share: the networks and their presets, the CTC loss, the optimiser, and starting a run.

Shapes: B clips, T frames, D channels, H heads, V symbols. Sequences are (B, T, D) and travel with their lengths,
which stay on the CPU. In a `valid` mask, (B, T), True marks a real frame. Padding never changes a clip's result.

To add an encoder, write a subclass of Encoder and give it a preset: see docs/hacking.md.
"""

import inspect
import math
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from itertools import chain, pairwise
from typing import Any, ClassVar, Self, cast

import torch
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, OneCycleLR

from nanoaudio import preprocess
from nanoaudio.checkpoints import (
    Checkpoint,
    Spec,
    interpreting_spec,
    is_adapter,
    load_checkpoint,
    load_weights,
    uninitialised,
)
from nanoaudio.console import InputError, as_a_command
from nanoaudio.nn import convolutions, hardware, kernels, shapes, spectra
from nanoaudio.nn.int8_product import ProductWithGradient
from nanoaudio.nn.layers import (
    Block,
    Dropout,
    Frames,
    LayerNorm,
    MaskedBatchNorm,
    PositionalConv,
    RelativeBias,
    RelativeKeyAttention,
    SelfAttention,
    ToleratesBf16,
    attend,
    conv_lengths,
    convolve,
    feed_forward,
    masked_mean,
    pool_frames,
    split_heads,
    standardise,
    upsample,
    valid_mask,
)
from nanoaudio.nn.randomness import evaluating
from nanoaudio.training import launching, optimisers, ranks
from nanoaudio.training.feature_cache import frozen_features
from nanoaudio.training.history import History
from nanoaudio.training.muon import Muon
from nanoaudio.training.run import Run
from nanoaudio.training.settings import Defaults, RunConfig, chosen_layers, chosen_sizes, option, parse

# Passed on, so that a training script needs only this file and preprocess.py: layers, and what starts a run.
__all__ = ["Block", "Dropout", "Frames", "PositionalConv", "RelativeBias", "SelfAttention", "attend", "feed_forward"]
__all__ += ["LayerNorm", "masked_mean", "split_heads", "valid_mask"]
__all__ += ["Defaults", "Run", "RunConfig", "Spec", "chosen_layers", "frozen_features", "option"]

_STABLE = dict(conv_norm="layer", pre_norm=True, conv_bias=True)  # the variant of wav2vec 2.0 large, XLS-R and MMS
_NARROW = dict(conv_dims=[32, 32, 64, 64, 96, 96, 96], position_kernel=32)
_RESIDUAL = dict(width=128, dim=256, bands=64, residual=True, kernels=[12, 7, 3], stride=4)
_LEAN = dict(dim=144, layers=4, heads=4, hidden=256, kernel=9, planes=24, bands=40, convs=3)
PRESETS: dict[str, dict[str, Any]] = {
    "conformer-tiny": dict(kind="conformer", dim=128, layers=4, heads=4, hidden=256, kernel=15, planes=24),
    "conformer-lean": dict(kind="conformer", **_LEAN),
    "conformer-lean-waveform": dict(kind="conformer", waveform=True, **_LEAN),
    "conformer-small": dict(kind="conformer", dim=144, layers=16, heads=4, hidden=576, kernel=31, planes=64),
    "conformer-medium": dict(kind="conformer", dim=256, layers=16, heads=4, hidden=1024, kernel=31, planes=64),
    "conformer-large": dict(kind="conformer", dim=512, layers=16, heads=8, hidden=2048, kernel=31, planes=64),
    "wav2letter": dict(kind="wav2letter", width=250, dim=2000, waveform=False),
    "wav2letter-waveform": dict(kind="wav2letter", width=250, dim=2000, waveform=True),
    "wav2letter-tiny": dict(kind="wav2letter", width=96, dim=192, waveform=False),
    "wav2letter-tiny-waveform": dict(kind="wav2letter", width=96, dim=192, waveform=True),
    "wav2letter-residual": dict(kind="wav2letter", waveform=False, **_RESIDUAL),
    "wav2letter-residual-waveform": dict(kind="wav2letter", waveform=True, **_RESIDUAL),
    "wav2vec2-tiny": dict(kind="wav2vec2", dim=128, layers=4, heads=4, hidden=384, **_NARROW, **_STABLE),
    "wav2vec2-small": dict(kind="wav2vec2", dim=256, layers=6, heads=4, hidden=1024, conv_dims=[192] * 7, **_STABLE),
    "wav2vec2-base": dict(kind="wav2vec2", dim=768, layers=12, heads=12, hidden=3072),
    "wav2vec2-large": dict(kind="wav2vec2", dim=1024, layers=24, heads=16, hidden=4096, **_STABLE),
    "musicnn": dict(kind="musicnn", timbral=204, temporal=51, width=64, stride=1, pool=187),
    "musicnn-msd": dict(kind="musicnn", timbral=204, temporal=51, width=512, stride=1, pool=187),
    "musicnn-tiny": dict(kind="musicnn", timbral=16, temporal=8, width=96, stride=2, pool=4, keep_pitch=True),
}
TEN_MS = preprocess.SAMPLE_RATE // 100  # the usual hop of speech features, in samples
SMALL_CORPUS_HOURS = 20
WIDEST_TIME_MASK = 0.16 * preprocess.SAMPLE_RATE  # in samples: a letter or two

ENCODERS: dict[str, type["Encoder"]] = {}  # every subclass, by its kind
NETWORKS: dict[str, type["Network"]] = {}  # and by its name


class Lora(nn.Module):
    """A frozen linear layer, W x, plus a change of low rank that learns, B A x. Loading a checkpoint adds B A to W.

    Hu et al. 2021, section 4.1: https://arxiv.org/abs/2106.09685
    """

    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__()
        self.frozen = frozen
        self.lora_a = nn.Parameter(torch.randn(rank, frozen.in_features) / frozen.in_features**0.5)
        self.lora_b = nn.Parameter(torch.zeros(frozen.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.frozen, ProductWithGradient):  # the same, with W in int8
            return self.frozen(x, self.lora_a, self.lora_b)
        return kernels.add_product(self.frozen(x), F.linear(x, self.lora_a), self.lora_b)


class Encoder(nn.Module):
    """(audio, lengths) -> (frames, lengths), in three stages: features, a stem, and any number of blocks.

    Training calls `lower`, augments its output, and calls `upper`. If `lower` is frozen, its output can be cached.
    """

    kind: ClassVar[str]  # its name in presets and checkpoints
    config: dict[str, Any]  # all that build_encoder needs to make it again
    dim: int
    hop: int  # samples from one output frame to the next
    feature_hop: int  # and from one frame of the features to the next
    mel = False  # whether the features have a frequency axis
    denser: dict[str, Any] = {}  # a change to the preset that gives more frames, for dense text
    best_depths: Sequence[float] = ()  # how far up a new head should listen; none if it is better to fine-tune it
    stays_mapped = False  # whether it is too large to copy: it is read from its file, and saved once if frozen

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            ENCODERS[cls.kind] = cls

    def __init__(self) -> None:
        super().__init__()
        self.blocks: Any = nn.ModuleList()
        self.final_norm: nn.Module = nn.Identity()
        self.frozen_layers = 0
        self.has_frozen_bottom = False  # whether `lower` never changes
        self.has_lora = False
        self.layer_drop = 0.0

    # -- What each encoder supplies

    def features(self, audio: Tensor, lengths: Tensor) -> Frames:
        """From (B, samples) to what augmentation acts on."""
        raise NotImplementedError

    def stem(self, x: Tensor, lengths: Tensor, masked: Tensor | None) -> Frames:
        """From the features to the first block's input. It must hide the frames where `masked`, (B, T), is True."""
        raise NotImplementedError

    def n_frames(self, n_samples: Tensor) -> Tensor:
        """The lengths that `forward` would return."""
        raise NotImplementedError

    def context(self, x: Tensor, lengths: Tensor) -> tuple[Tensor | None, ...]:
        """What every block takes beside its input."""
        return (valid_mask(x, lengths),)

    def first_convolutions(self) -> nn.Module:
        """What --freeze-convs freezes."""
        return nn.Identity()

    def heavy_part(self) -> "Encoder":
        """What int8 is for."""
        return self

    def calibrate(self, features: Iterable[Frames]) -> None:
        """Before training, learn what needs learning from a sample of the output of `lower`."""

    # -- The same for all

    @property
    def kinds(self) -> set[str]:
        """Its own kind, and those that it is derived from."""
        return {kind for kind, encoder in ENCODERS.items() if isinstance(self, encoder)}

    @property
    def n_parameters(self) -> int:
        return sum(weight.numel() for weight in self.parameters())

    @property
    def lower_hop(self) -> int:
        """Samples from one frame of `lower` to the next."""
        return self.hop if self.frozen_layers else self.feature_hop

    def train(self, mode: bool = True) -> Self:
        """An encoder that is wholly frozen has no dropout, and keeps the statistics of its batch norms."""
        return super().train(mode and any(weight.requires_grad for weight in self.parameters()))

    def through(self, blocks: Any, x: Tensor, lengths: Tensor, layer_drop: float = 0) -> list[Tensor]:
        """`x`, and the output of each block."""
        context = self.context(x, lengths)
        states = [x]
        for block in blocks:
            x = block.apply_to(x, *context, drop=layer_drop)
            states.append(x)
        return states

    def lower(self, audio: Tensor, lengths: Tensor) -> Frames:
        """The features; with frozen layers, the output of those."""
        with evaluating(self) if self.has_frozen_bottom and self.training else nullcontext():
            x, lengths = self.features(audio, lengths)
            if self.frozen_layers:
                x, lengths = self.stem(x, lengths, None)
                x = self.through(self.blocks[: self.frozen_layers], x, lengths)[-1]
        return x, lengths

    def mask(self, x: Tensor, lengths: Tensor, time_share: float, channel_share: float) -> tuple[Tensor, Tensor]:
        """SpecAugment on the output of `lower`: zero spans of channels, and choose spans of frames for `upper`.

        Park et al. 2019, section 2: https://arxiv.org/abs/1904.08779
        """
        _, n_frames, n_channels = x.shape
        widths = torch.full_like(lengths, n_channels)
        channels = preprocess.random_spans(widths, n_channels, channel_share, n_channels / 6)
        frames = preprocess.random_spans(lengths, n_frames, time_share, WIDEST_TIME_MASK / self.lower_hop)
        shown = ~preprocess.send(channels, x.device)
        return x * shown[:, None], preprocess.send(frames, x.device)

    @shapes.in_few_shapes
    def upper(self, x: Tensor, lengths: Tensor, masked: Tensor | None = None) -> tuple[list[Tensor], Tensor]:
        """The input of the remaining blocks, and the output of each. Frames are hidden where `masked` is True."""
        if not self.frozen_layers:
            x, lengths = self.stem(x, lengths, masked)
        elif masked is not None:
            x = x * ~masked[..., None]
        layer_drop = self.layer_drop if self.training else 0
        states = self.through(self.blocks[self.frozen_layers :], x, lengths, layer_drop)
        states[-1] = self.final_norm(states[-1])
        return states, lengths

    def forward(self, audio: Tensor, lengths: Tensor) -> Frames:
        x, lengths = self.lower(audio, lengths)
        states, lengths = self.upper(x, lengths)
        return states[-1], lengths

    def freeze(self, layers: int) -> None:
        """Stop the first convolutions from learning; with `layers` > 0, also the stem and that many blocks."""
        if layers > len(self.blocks):
            raise InputError(f"--freeze-layers {layers}: this encoder has {len(self.blocks)} layers; give fewer")
        self.frozen_layers = layers
        self.has_frozen_bottom = True
        self.first_convolutions().requires_grad_(False)
        if layers:
            self.requires_grad_(False)
            self.blocks[layers:].requires_grad_(True)
            self.final_norm.requires_grad_(True)

    def add_lora(self, rank: int) -> None:
        """Freeze it all, and give each linear layer of the blocks a change that learns."""
        if not self.blocks:
            raise InputError("--lora adapts Conformer and Transformer blocks, and this encoder has none; leave it out")
        self.requires_grad_(False)
        self.has_lora = True
        for name, layer in list(self.blocks.named_modules()):
            if isinstance(layer, nn.Linear):
                self.blocks.set_submodule(name, Lora(layer, rank))


def subtract_band_means(log_mel: Tensor, lengths: Tensor) -> Frames:
    """Take from each band its mean over the clip, which is mostly the microphone and the room."""
    x, sounding = spectra.top_80_db(log_mel, valid_mask(log_mel, lengths))
    return (x - masked_mean(x, sounding)) / preprocess.LOG_MEL_SPREAD, lengths


# ---- Conformer


class ConformerBlock(Block):
    """Gulati et al. 2020, section 2.4: https://arxiv.org/abs/2005.08100

    Here convolution comes before attention, and layer norm stands in for batch norm.
    """

    def __init__(self, dim: int, heads: int, hidden: int, kernel: int) -> None:
        super().__init__()
        self.before_norm = LayerNorm(dim)
        self.convolution_norm = LayerNorm(dim)
        self.depthwise_norm = LayerNorm(dim)
        self.attention_norm = LayerNorm(dim)
        self.after_norm = LayerNorm(dim)
        self.final_norm = LayerNorm(dim)
        self.before = feed_forward(dim, hidden, nn.SiLU())
        self.after = feed_forward(dim, hidden, nn.SiLU())
        self.expand = nn.Linear(dim, 2 * dim)
        self.project = nn.Linear(dim, dim)
        self.depthwise = nn.Conv1d(dim, dim, kernel, padding=kernel // 2, groups=dim)
        self.attention = SelfAttention(dim, heads)
        self.dropout = Dropout()

    def convolution(self, x: Tensor, valid: Tensor) -> Tensor:
        x = F.glu(self.expand(x))  # (B, T, 2 D) and back
        x = convolve(self.depthwise, x, valid)
        x = F.silu(self.depthwise_norm(x))
        return self.project(x)

    def forward(self, x: Tensor, valid: Tensor, bias: Tensor) -> Tensor:
        x = x.add(self.dropout(self.before(self.before_norm(x))), alpha=0.5)  # (B, T, D)
        x = x + self.dropout(self.convolution(self.convolution_norm(x), valid))
        x = x + self.dropout(self.attention(self.attention_norm(x), bias))
        x = x.add(self.dropout(self.after(self.after_norm(x))), alpha=0.5)
        return self.final_norm(x)


def distance_bias(valid: Tensor, heads: int) -> Tensor:
    """(B, H, T, T): each head pays for distance at its own rate, which holds at lengths that training never saw.

    ALiBi, section 3: https://arxiv.org/abs/2108.12409
    """
    positions = torch.arange(valid.shape[1], device=valid.device)
    distance = (positions - positions[:, None]).abs()
    slopes = 2 ** torch.linspace(-1, -5, heads, device=valid.device)
    bias = kernels.autocast(-slopes[:, None, None] * distance)  # once, and not in every block
    return torch.where(valid[:, None, None], bias, -math.inf)


class Conformer(Encoder):
    """Log-mels, two strided convolutions, then Conformer blocks: the paper's figure 1.

    With `waveform`, bands that learn take the place of the mels. Any further `convs` halve the bands again.
    """

    kind = "conformer"
    mel = True
    feature_hop = TEN_MS
    denser = {"stride": 2}

    def __init__(
        self,
        dim: int,
        layers: int,
        heads: int,
        hidden: int,
        kernel: int,
        planes: int,
        stride: int = 4,
        bands: int = 80,
        waveform: bool = False,
        convs: int = 2,
    ) -> None:
        super().__init__()
        self.bands = bands
        self.dim = dim
        self.heads = heads
        self.hop = stride * TEN_MS
        self.log_mel = LearnedBands(bands, anchored=True) if waveform else spectra.LogMel(bands, 512, 400, TEN_MS)
        first = nn.Conv2d(1, planes, 5, stride=2, padding=2)
        second = nn.Conv2d(planes, planes, 3, stride=(stride // 2, 2), padding=1)
        self.convs = nn.ModuleList([first, second])
        for _ in range(convs - 2):
            self.convs.append(nn.Conv2d(planes, 2 * planes, 3, stride=(1, 2), padding=1))
            planes *= 2
        self.project = nn.Linear(math.ceil(bands / 2**convs) * planes, dim)
        self.blocks.extend(ConformerBlock(dim, heads, hidden, kernel) for _ in range(layers))

    def features(self, audio: Tensor, lengths: Tensor) -> Frames:
        return subtract_band_means(*self.log_mel(audio, lengths))  # (B, T, mels)

    def stem(self, x: Tensor, lengths: Tensor, masked: Tensor | None) -> Frames:
        shown = valid_mask(x, lengths)
        if masked is not None:
            shown = shown & ~masked
        x = (x * shown[..., None])[..., None]  # (B, T, mels, planes)
        for conv in self.convs:
            x = convolutions.convolve_2d(conv, x)
            lengths = conv_lengths([conv], lengths)
            valid = valid_mask(x, lengths).to(x.dtype)
            x = (x * valid[..., None, None]).relu_()
        x = x.flatten(2)  # (B, T / stride, mels / 4 * planes)
        return F.layer_norm(self.project(x), [self.dim]), lengths

    def n_frames(self, n_samples: Tensor) -> Tensor:
        return conv_lengths(self.convs, n_samples // TEN_MS + 1)

    def context(self, x: Tensor, lengths: Tensor) -> tuple[Tensor | None, ...]:
        valid = valid_mask(x, lengths)
        return valid, distance_bias(valid, self.heads)

    def first_convolutions(self) -> nn.Module:
        return nn.ModuleList([self.log_mel, self.convs])


# ---- Wav2Letter


class LearnedBands(nn.Module):
    """Log-energies of filters that learn from the waveform: (B, samples) to (B, T, bands), like log-mels.

    The energy of a few filters, unlike the ReLU of one, does not swing with the phase at which a window falls.
    After Zeghidour et al. 2018: https://arxiv.org/abs/1806.07098

    At the other weights' rate and decay, the filters shrink and fill with noise. `anchored` ones learn a small change.
    """

    WINDOW = 400
    FILTERS_A_BAND = 4  # at first, a cosine and a sine at each of two frequencies
    ANCHORED_RATE = 0.02
    window: Tensor
    anchor: Tensor | None

    def __init__(self, bands: int, anchored: bool) -> None:
        super().__init__()
        highest_mel = math.log1p(preprocess.SAMPLE_RATE / 2 / 700)
        hertz = 700 * torch.linspace(0, highest_mel, 2 * bands + 2)[1:-1].expm1()
        angles = 2 * math.pi * hertz[:, None] * torch.arange(self.WINDOW) / preprocess.SAMPLE_RATE
        waves = torch.stack([angles.cos(), angles.sin()], 1).flatten(0, 1)
        self.filters = nn.Parameter(torch.zeros_like(waves) if anchored else waves)
        self.register_buffer("anchor", waves if anchored else None)
        self.register_buffer("window", torch.hann_window(self.WINDOW))

    def forward(self, audio: Tensor, lengths: Tensor) -> Frames:
        with torch.autocast(audio.device.type, enabled=False):
            audio = audio - 0.97 * F.pad(audio, (1, -1))  # pre-emphasis, or low tones leak into every band
            audio = audio * valid_mask(audio, lengths)
            filters = self.filters if self.anchor is None else self.anchor + self.ANCHORED_RATE * self.filters
            filters = (filters * self.window)[:, None]
            responses = F.conv1d(audio[:, None], filters, stride=TEN_MS, padding=self.WINDOW // 2).mT
            energy = responses.square().unflatten(2, (-1, self.FILTERS_A_BAND)).sum(3)  # (B, T, bands)
            return (energy + 1e-9).log(), lengths // TEN_MS + 1


class Wav2Letter(Encoder):
    """A stack of convolutions, on MFCCs or on the waveform.

    Collobert et al. 2016, section 2.2: https://arxiv.org/abs/1609.03193
    Two things are not in the paper. With `bands`, it hears that many log-energies: mels, or learned from the waveform.
    With `residual`, each convolution has a layer norm and dropout, and those of one width a shortcut.
    """

    kind = "wav2letter"
    feature_hop = TEN_MS
    N_MFCCS = 13
    MIDDLE = range(1, 8)  # the convolutions that keep the shape of their input
    front: nn.Module
    dct: Tensor

    def __init__(
        self,
        width: int,
        dim: int,
        waveform: bool,
        bands: int = 0,
        residual: bool = False,
        kernels: Sequence[int] = (48, 7, 32),
        stride: int = 2,
        anchored: bool = False,
    ) -> None:
        super().__init__()
        self.dim = dim
        self.waveform = waveform
        self.mel = bands > 0
        self.residual = residual
        self.hop = stride * TEN_MS
        self.denser = {"stride": 2} if stride > 2 else {}
        self.dropout = Dropout()
        if bands:
            self.front = LearnedBands(bands, anchored) if waveform else spectra.LogMel(bands, 512, 400, TEN_MS)
        elif waveform:
            self.front = nn.Conv1d(1, width, 250, stride=TEN_MS, padding=45)
        else:
            self.front = spectra.LogMel(self.N_MFCCS, n_fft=400, window_samples=400, hop=TEN_MS)
        self.register_buffer("dct", spectra.cosine_transform(self.N_MFCCS))

        n_features = bands or (width if waveform else self.N_MFCCS)
        first, middle, last = kernels
        self.convs = nn.ModuleList()
        self.convs.append(nn.Conv1d(n_features, width, first, stride, padding=(first - 1) // 2))
        self.convs.extend(nn.Conv1d(width, width, middle, padding=middle // 2) for _ in self.MIDDLE)
        self.convs.append(nn.Conv1d(width, dim, last, padding=last // 2))
        self.convs.append(nn.Conv1d(dim, dim, 1))
        widths = [width] * (1 + len(self.MIDDLE)) + [dim, dim]
        self.norms = nn.ModuleList(LayerNorm(size) for size in widths if residual)
        for conv in self.modules():
            if isinstance(conv, nn.Conv1d):  # with no norms or shortcuts, the default lets the signal die out
                nn.init.kaiming_normal_(conv.weight)

    def features(self, audio: Tensor, lengths: Tensor) -> Frames:
        if self.mel:
            return subtract_band_means(*self.front(audio, lengths))  # (B, T, bands)
        if self.waveform:
            valid = valid_mask(audio, lengths)
            x = standardise(audio[..., None], valid, eps=1e-7)  # (B, samples, 1)
            return convolve(self.front, x, valid).relu(), lengths // TEN_MS
        x, lengths = self.front(audio, lengths)  # (B, T, 13)
        x, sounding = spectra.top_80_db(x, valid_mask(x, lengths))
        return standardise(x @ self.dct, sounding), lengths

    def stem(self, x: Tensor, lengths: Tensor, masked: Tensor | None) -> Frames:
        if masked is not None:
            x = x * ~masked[..., None]
        for i, conv in enumerate(self.convs):
            y = convolve(conv, x, valid_mask(x, lengths))  # (B, T / stride, width), and at last D
            lengths = conv_lengths([conv], lengths)
            if self.residual:
                y = self.dropout(self.norms[i](y).relu())
                x = x + y if i in self.MIDDLE else y
            else:
                x = y.relu()
        return x if self.residual else self.dropout(x), lengths

    def n_frames(self, n_samples: Tensor) -> Tensor:
        is_centred = self.mel or not self.waveform
        n_features = n_samples // TEN_MS + 1 if is_centred else n_samples // TEN_MS
        return conv_lengths(self.convs, n_features)

    def first_convolutions(self) -> nn.Module:
        return self.front


# ---- wav2vec 2.0, HuBERT and WavLM


class TransformerBlock(Block):
    """Vaswani et al. 2017, section 3.1: https://arxiv.org/abs/1706.03762"""

    def __init__(
        self,
        dim: int,
        heads: int,
        hidden: int,
        pre_norm: bool,
        gated: bool = False,
        eps: float = 1e-5,
        adapter_dim: int = 0,
    ) -> None:
        super().__init__()
        self.pre_norm = pre_norm
        self.dropout = Dropout()
        self.attention = SelfAttention(dim, heads)
        self.attention_norm = LayerNorm(dim, eps)
        self.mlp = feed_forward(dim, hidden, nn.GELU())
        self.mlp_norm = LayerNorm(dim, eps)
        if gated:
            self.gate = nn.Linear(dim // heads, 8)
            self.gate_scale = nn.Parameter(torch.ones(1, heads, 1, 1))
        self.adapter = None
        if adapter_dim:  # one for each language. MMS, section 5.2: https://arxiv.org/abs/2305.13516
            self.adapter_norm = LayerNorm(dim)
            self.adapter = feed_forward(dim, adapter_dim, nn.ReLU())

    def gated(self, x: Tensor, bias: Tensor) -> Tensor:
        """Each frame decides how much distance matters to it. WavLM, section IV-A: https://arxiv.org/abs/2110.13900"""
        per_head = x.unflatten(2, (self.attention.heads, -1)).transpose(1, 2)  # (B, H, T, D / H)
        gates = self.gate(per_head).unflatten(3, (2, 4)).sum(4).sigmoid()
        a, b = gates.chunk(2, 3)  # each (B, H, T, 1)
        return (a * (b * self.gate_scale - 1) + 2) * bias

    def attend(self, x: Tensor, valid: Tensor, bias: Tensor | None) -> Tensor:
        mask = valid[:, None, None]
        if bias is not None:
            mask = torch.where(mask, self.gated(x, bias), -math.inf)
        return self.dropout(self.attention(x, mask))

    def forward(self, x: Tensor, valid: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.pre_norm:
            x = x + self.attend(self.attention_norm(x), valid, bias)  # (B, T, D)
            x = x + self.dropout(self.mlp(self.mlp_norm(x)))
            return x + self.adapter(self.adapter_norm(x)) if self.adapter else x
        x = self.attention_norm(x + self.attend(x, valid, bias))
        return self.mlp_norm(x + self.dropout(self.mlp(x)))


class WaveformConvs(ToleratesBf16):
    """wav2vec 2.0's feature encoder: (B, samples, 1) to (B, T, D).

    With the "layer" norm, every convolution is followed by a layer norm. With "group", only the first has a norm,
    which standardises each channel over the clip. int8 would spoil it: later filters take small differences of earlier.
    """

    def __init__(self, dims: Sequence[int], sizes: Sequence[int], strides: Sequence[int], bias: bool, norm: str):
        super().__init__()
        self.norm = norm
        self.hop = 1
        self.field = 1  # the samples that one frame sees
        self.convs: Any = nn.ModuleList()
        for dim_in, dim_out, size, stride in zip([1, *dims[:-1]], dims, sizes, strides, strict=True):
            self.convs.append(convolutions.StridedConv(dim_in, dim_out, size, stride, bias=bias))
            self.field += (size - 1) * self.hop
            self.hop *= stride
        normed_dims = dims if norm == "layer" else dims[:1]
        self.norms = nn.ModuleList(LayerNorm(dim) for dim in normed_dims)

    def with_layer_norms(self, x: Tensor) -> Tensor:
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = F.gelu(norm(conv(x)))
        return x

    def with_group_norm(self, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
        first, *others = self.convs
        x = F.gelu(first.scaled(x, shift, scale))
        for conv in others:
            x = F.gelu(conv(x))
        return x

    def forward(self, audio: Tensor, lengths: Tensor) -> Tensor:
        first = self.convs[0]
        stack: Any = self.with_layer_norms
        if self.norm == "group":
            valid = valid_mask(first.windows(audio), conv_lengths([first], lengths))
            shift, scale = convolutions.channel_norm_terms(first, self.norms[0], audio, valid)
            stack = partial(self.with_group_norm, shift=shift, scale=scale)
        with self.precision():
            return convolutions.in_pieces(stack, audio, self.hop, self.field, first.out_channels).to(audio.dtype)


class Wav2Vec2(Encoder):
    """Convolutions on the waveform, then a Transformer. HuBERT is the same; WavLM adds `buckets` of distance.

    Baevski et al. 2020, section 2: https://arxiv.org/abs/2006.11477
    """

    kind = "wav2vec2"

    def __init__(
        self,
        dim: int,
        layers: int,
        heads: int,
        hidden: int,
        conv_dims: Sequence[int] = (512,) * 7,
        conv_kernels: Sequence[int] = (10, 3, 3, 3, 3, 2, 2),
        conv_strides: Sequence[int] = (5, 2, 2, 2, 2, 2, 2),
        conv_bias: bool = False,
        conv_norm: str = "group",
        pre_norm: bool = False,
        feature_norm: bool = True,
        position_kernel: int = 128,
        position_groups: int = 16,
        buckets: int = 0,
        max_distance: int = 800,
        eps: float = 1e-5,
        standardise: bool = True,
        family: str = "wav2vec2",
        adapter_dim: int = 0,
        whole: bool = True,
    ) -> None:
        super().__init__()
        self.dim = dim
        self.standardise = standardise
        self.family = family  # its model_type at Hugging Face
        self.front = WaveformConvs(conv_dims, conv_kernels, conv_strides, conv_bias, conv_norm)
        self.hop = self.feature_hop = self.front.hop
        self.feature_norm = LayerNorm(conv_dims[-1], eps) if feature_norm else nn.Identity()
        self.project = nn.Linear(conv_dims[-1], dim)
        self.dropout = Dropout()
        self.mask_vector = nn.Parameter(torch.rand(dim))
        self.positions = PositionalConv(dim, position_kernel, position_groups)
        self.first_norm = nn.Identity() if pre_norm else LayerNorm(dim, eps)
        self.final_norm = LayerNorm(dim, eps) if pre_norm and whole else nn.Identity()
        self.bias = RelativeBias(buckets, max_distance, heads) if buckets else None
        for _ in range(layers):
            self.blocks.append(TransformerBlock(dim, heads, hidden, pre_norm, buckets > 0, eps, adapter_dim))
        self.initialise()

    def initialise(self) -> None:
        linears = [module for module in self.blocks.modules() if isinstance(module, nn.Linear)]
        for conv in self.front.convs:
            fan_in = conv.weight[0].numel()
            nn.init.normal_(conv.weight, std=(2 / fan_in) ** 0.5)
        for linear in linears:
            nn.init.normal_(linear.weight, std=0.02)
        for layer in [*self.front.convs, *linears]:
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
        # Equal taps average, so the features start as loudness in bands and not as unpredictable phase.
        for conv in self.front.convs[1:]:
            taps = conv.weight.data
            taps[:] = taps[..., :1] / taps.shape[2] ** 0.5

    def features(self, audio: Tensor, lengths: Tensor) -> Frames:
        x = audio[..., None]  # (B, samples, 1)
        if self.standardise:
            x = standardise(x, valid_mask(x, lengths), eps=1e-7)
        return self.front(x, lengths), self.n_frames(lengths)

    def stem(self, x: Tensor, lengths: Tensor, masked: Tensor | None) -> Frames:
        x = self.dropout(self.project(self.feature_norm(x)))  # (B, T, D)
        if masked is None:  # DDP expects a gradient for the mask vector all the same
            masked = torch.zeros_like(x[..., 0], dtype=torch.bool)
        x = torch.where(masked[..., None], self.mask_vector, x)  # before the positions, which would leak what is hidden
        x = self.positions(x, valid_mask(x, lengths))
        return self.dropout(self.first_norm(x)), lengths

    def n_frames(self, n_samples: Tensor) -> Tensor:
        return conv_lengths(self.front.convs, n_samples)

    def context(self, x: Tensor, lengths: Tensor) -> tuple[Tensor | None, ...]:
        bias = self.bias.between(x.shape[1]) if self.bias else None
        return valid_mask(x, lengths), bias

    def first_convolutions(self) -> nn.Module:
        return self.front


# ---- w2v-BERT 2.0 and Whisper. With `whole` False, an encoder lacks what stands above its last block.


class W2vBertBlock(Block):
    """A Conformer block in the published order, with a convolution that looks only backwards."""

    def __init__(self, dim: int, heads: int, hidden: int, kernel: int, left: int, right: int) -> None:
        super().__init__()
        self.before_norm = LayerNorm(dim)
        self.before = feed_forward(dim, hidden, nn.SiLU(inplace=True))
        self.attention_norm = LayerNorm(dim)
        self.attention = RelativeKeyAttention(dim, heads, left, right)
        self.convolution_norm = LayerNorm(dim)
        self.expand = nn.Linear(dim, 2 * dim, bias=False)
        self.depthwise = nn.Conv1d(dim, dim, kernel, groups=dim, bias=False)
        self.depthwise_norm = LayerNorm(dim)
        self.project = nn.Linear(dim, dim, bias=False)
        self.after_norm = LayerNorm(dim)
        self.after = feed_forward(dim, hidden, nn.SiLU(inplace=True))
        self.final_norm = LayerNorm(dim)

    def convolution(self, x: Tensor) -> Tensor:
        x = F.glu(self.expand(x))
        x = F.pad(x, (0, 0, self.depthwise.kernel_size[0] - 1, 0))  # all on the left, so padding cannot leak
        x = F.silu(self.depthwise_norm(convolve(self.depthwise, x)))
        return self.project(x)

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        x = x.add(self.before(self.before_norm(x)), alpha=0.5)  # (B, T, D)
        x = x + self.attention(self.attention_norm(x), valid)
        x = x + self.convolution(self.convolution_norm(x))
        x = x.add(self.after(self.after_norm(x)), alpha=0.5)
        return self.final_norm(x)


class LengthAdapter(nn.Module):
    """A Transformer block that halves the frames. Fine-tuned releases of w2v-BERT often end with one."""

    def __init__(self, dim: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.shortcut_norm = LayerNorm(dim)
        self.shortcut_conv = nn.Conv1d(dim, 2 * dim, 3, stride=2, padding=1)
        self.attention_norm = LayerNorm(dim)
        self.attention_conv = nn.Conv1d(dim, 2 * dim, 3, stride=2, padding=1)
        self.attention = SelfAttention(dim, heads)
        self.mlp_norm = LayerNorm(dim)
        self.mlp = feed_forward(dim, hidden, nn.ReLU())

    def forward(self, x: Tensor, lengths: Tensor) -> Frames:
        valid = valid_mask(x, lengths)
        shortcut = F.glu(convolve(self.shortcut_conv, self.shortcut_norm(x), valid))  # (B, T / 2, D)
        x = F.glu(convolve(self.attention_conv, self.attention_norm(x), valid))
        lengths = conv_lengths([self.shortcut_conv], lengths)
        x = shortcut + self.attention(x, valid_mask(x, lengths)[:, None, None])
        return x + self.mlp(self.mlp_norm(x)), lengths


class W2vBert(Encoder):
    """Pairs of filterbank frames, then Conformer blocks. Seamless, section 3.2.1: https://arxiv.org/abs/2312.05187"""

    kind = "w2v-bert"
    best_depths = (10 / 24, 12 / 24, 14 / 24, 16 / 24)  # lower, the sounds are less clear, and higher they fade fast
    stays_mapped = True
    mel = True
    feature_hop = TEN_MS
    N_MELS = 80

    def __init__(
        self,
        dim: int,
        layers: int,
        heads: int,
        hidden: int,
        kernel: int,
        left: int,
        right: int,
        adapters: int = 0,
        whole: bool = True,
    ) -> None:
        super().__init__()
        self.dim = dim
        self.log_mel = spectra.KaldiLogMel(self.N_MELS)
        self.feature_norm = LayerNorm(2 * self.N_MELS)
        self.project = nn.Linear(2 * self.N_MELS, dim)
        self.blocks.extend(W2vBertBlock(dim, heads, hidden, kernel, left, right) for _ in range(layers))
        self.adapters = nn.ModuleList(LengthAdapter(dim, heads, hidden) for _ in range(adapters if whole else 0))
        self.hop = 2 * TEN_MS * 2 ** len(self.adapters)

    @property
    def lower_hop(self) -> int:
        return 2 * TEN_MS if self.frozen_layers else TEN_MS

    def features(self, audio: Tensor, lengths: Tensor) -> Frames:
        x, lengths = self.log_mel(audio, lengths)  # (B, 2 T, mels)
        n_frames = preprocess.send(lengths, x.device)[:, None, None]
        x = standardise(x, valid_mask(x, lengths), eps=1e-7) * (1 - 1 / n_frames).sqrt()  # by the unbiased deviation
        return x, lengths

    def stem(self, x: Tensor, lengths: Tensor, masked: Tensor | None) -> Frames:
        if masked is not None:
            x = x * ~masked[..., None]
        firsts = 2 * torch.arange(x.shape[1] // 2, device=x.device)
        pairs = torch.cat([x[:, firsts], x[:, firsts + 1]], 2)  # (B, T, 2 mels)
        return self.project(self.feature_norm(pairs)), lengths // 2

    def upper(self, x: Tensor, lengths: Tensor, masked: Tensor | None = None) -> tuple[list[Tensor], Tensor]:
        states, lengths = super().upper(x, lengths, masked)
        for adapter in self.adapters:
            x, lengths = adapter(states[-1], lengths)
            states = [x]  # the others have other lengths
        return states, lengths

    def n_frames(self, n_samples: Tensor) -> Tensor:
        n_pairs = self.log_mel.n_frames(n_samples) // 2
        return conv_lengths([adapter.shortcut_conv for adapter in self.adapters], n_pairs)


class Whisper(Encoder):
    """Whisper's encoder. Radford et al. 2022, section 2.2: https://arxiv.org/abs/2212.04356

    It was trained on clips padded to 30 seconds. Its middle layers work as well unpadded, at a fraction of the cost.
    """

    kind = "whisper"
    best_depths = (3 / 4,)
    stays_mapped = True
    mel = True
    feature_hop = TEN_MS
    hop = 2 * TEN_MS

    def __init__(
        self, dim: int, layers: int, heads: int, hidden: int, n_mels: int, n_positions: int, whole: bool = True
    ) -> None:
        super().__init__()
        self.dim = dim
        self.log_mel = spectra.WhisperLogMel(n_mels)
        first = nn.Conv1d(n_mels, dim, 3, padding=1)
        second = nn.Conv1d(dim, dim, 3, stride=2, padding=1)
        self.convs = nn.ModuleList([first, second])
        self.positions = nn.Embedding(n_positions, dim)
        self.blocks.extend(TransformerBlock(dim, heads, hidden, pre_norm=True) for _ in range(layers))
        self.final_norm = LayerNorm(dim) if whole else nn.Identity()

    def features(self, audio: Tensor, lengths: Tensor) -> Frames:
        return self.log_mel(audio, lengths)

    def stem(self, x: Tensor, lengths: Tensor, masked: Tensor | None) -> Frames:
        if masked is not None:
            x = x * ~masked[..., None]
        for conv in self.convs:
            x = F.gelu(convolve(conv, x, valid_mask(x, lengths)))
            lengths = conv_lengths([conv], lengths)
        places = torch.arange(x.shape[1], device=x.device) % self.positions.num_embeddings  # 30 seconds, then again
        return x + self.positions(places), lengths  # (B, T / 2, D)

    def n_frames(self, n_samples: Tensor) -> Tensor:
        return conv_lengths(self.convs, n_samples // TEN_MS)

    def first_convolutions(self) -> nn.Module:
        return self.convs


# ---- A small encoder on top of a large, frozen one


class Head(Encoder):
    """A small network on the mean of some layers of a pretrained `base`, pooled in time.

    After SUPERB, section 3: https://arxiv.org/abs/2105.01051
    """

    stays_mapped = True
    SIZES: ClassVar[dict[str, int]]

    def __init__(self, base: dict[str, Any], taps: list[int], pool: int) -> None:
        super().__init__()
        with uninitialised():  # its weights always come from a checkpoint
            self.base = build_encoder(base).requires_grad_(False)
        self.taps = taps
        self.pool = pool
        self.has_frozen_bottom = True
        self.is_new = False  # if so, it needs calibrating
        self.feature_hop = self.base.hop * pool

    @classmethod
    def over(cls, base: Encoder, taps: list[int], layers: int, **changes: Any) -> Any:
        config = {"kind": cls.kind, "base": base.config, "taps": taps, "layers": layers, **cls.SIZES}
        head: Any = build_encoder(config, **changes)
        load_weights(head.base, base.state_dict(), mapped=True)
        head.is_new = True
        return head

    def heavy_part(self) -> Encoder:
        return self.base

    def add_lora(self, rank: int) -> None:
        """The base then learns too, so what is augmented is its input."""
        self.base.add_lora(rank)
        self.base.blocks[max(self.taps) :].requires_grad_(False)
        self.has_lora, self.has_frozen_bottom = True, False
        self.mel, self.feature_hop = self.base.mel, self.base.feature_hop

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.base.eval()  # --dropout is the head's
        return self

    def tapped(self, x: Tensor, lengths: Tensor, masked: Tensor | None = None) -> Frames:
        """From the base's features to the pooled mean of its chosen layers."""
        x, lengths = self.base.stem(x, lengths, masked)
        states = self.base.through(self.base.blocks[: max(self.taps)], x, lengths)
        mean: Any = sum(F.layer_norm(states[layer], [self.base.dim]) / len(self.taps) for layer in self.taps)
        return pool_frames(mean, lengths, self.pool)

    def features(self, audio: Tensor, lengths: Tensor) -> Frames:
        """All that is frozen."""
        x, lengths = self.base.features(audio, lengths)
        return (x, lengths) if self.has_lora else self.tapped(x, lengths)

    def mix(self, x: Tensor, lengths: Tensor, masked: Tensor | None = None) -> Frames:
        """From `features` to the tapped frames, less their mean over the clip: the voice and the room."""
        if self.has_lora:
            x, lengths = self.tapped(x, lengths, masked)
        x = x - masked_mean(x, valid_mask(x, lengths))
        return x if masked is None or self.has_lora else x * ~masked[..., None], lengths

    def sample_frames(self, features: Iterable[Frames]) -> Tensor:
        """(frames, D) to calibrate on."""
        mixed = (self.mix(x, lengths) for x, lengths in features)
        return torch.cat([x[valid_mask(x, lengths)] for x, lengths in mixed])

    def freeze(self, layers: int) -> None:
        raise InputError("a head's encoder is frozen already; leave out --freeze-layers and --freeze-convs")

    def n_frames(self, n_samples: Tensor) -> Tensor:
        return (self.base.n_frames(n_samples) + self.pool - 1) // self.pool


class Probe(Head):
    """A head of a few Conformer blocks."""

    kind = "probe"
    denser = {"pool": 1}
    SIZES = dict(dim=192, heads=4, hidden=384, kernel=7, pool=2)
    deviation: Tensor

    def __init__(
        self, base: dict[str, Any], taps: list[int], pool: int, dim: int, layers: int, heads: int, **block: int
    ) -> None:
        super().__init__(base, taps, pool)
        self.dim = dim
        self.heads = heads
        self.hop = self.base.hop * pool
        self.register_buffer("deviation", torch.ones(self.base.dim))
        self.project = nn.Linear(self.base.dim, dim)
        self.dropout = Dropout()
        self.blocks.extend(ConformerBlock(dim, heads, **block) for _ in range(layers))

    @torch.no_grad()
    def calibrate(self, features: Iterable[Frames]) -> None:
        """Learn each channel's deviation from a sample. A few channels are far larger than the rest."""
        if self.is_new:
            self.deviation.copy_(self.sample_frames(features).std(0, correction=0) + 1e-4)

    def stem(self, x: Tensor, lengths: Tensor, masked: Tensor | None) -> Frames:
        x, lengths = self.mix(x, lengths, masked)
        x = self.project(x / self.deviation)  # (B, T, D)
        return self.dropout(F.layer_norm(x, [self.dim])), lengths

    def context(self, x: Tensor, lengths: Tensor) -> tuple[Tensor | None, ...]:
        valid = valid_mask(x, lengths)
        return valid, distance_bias(valid, self.heads)


class GatedBlock(Block):
    """A depthwise convolution, then a gated feed-forward layer."""

    def __init__(self, dim: int, hidden: int, kernel: int) -> None:
        super().__init__()
        self.norm = LayerNorm(dim)
        self.depthwise = nn.Conv1d(dim, dim, kernel, padding=kernel // 2, groups=dim)
        self.expand = nn.Linear(dim, 2 * hidden)
        self.project = nn.Linear(hidden, dim)
        self.dropout = Dropout()

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        y = self.norm(x)  # (B, T, D)
        value, gate = self.expand(y + convolve(self.depthwise, y, valid)).chunk(2, 2)
        return x + self.dropout(self.project(value * F.silu(gate)))


class ConvHead(Head):
    """A head of a few convolutional blocks, on the principal components of the base's frames.

    Its last block runs at the base's full rate, which fast speech needs.
    """

    kind = "conv-head"
    SIZES = dict(components=384, dim=192, hidden=384, kernel=11, pool=2)
    components: Tensor

    def __init__(
        self, base: dict[str, Any], taps: list[int], pool: int, components: int, dim: int, layers: int, **block: int
    ) -> None:
        super().__init__(base, taps, pool)
        self.dim = dim
        self.hop = self.base.hop
        self.register_buffer("components", torch.eye(self.base.dim)[:, :components].clone())
        self.project = nn.Linear(self.components.shape[1], dim)
        self.dropout = Dropout()
        self.blocks.extend(GatedBlock(dim, **block) for _ in range(layers))
        self.final_norm = LayerNorm(dim)

    @torch.no_grad()
    def calibrate(self, features: Iterable[Frames]) -> None:
        if self.is_new:
            self.components.copy_(self.principal_components(self.sample_frames(features).float().cpu()))

    @torch.autocast("cpu", enabled=False)
    def principal_components(self, frames: Tensor) -> Tensor:
        """Rotated, so that each channel has some of all, and can be dropped."""
        deviation = frames.std(0, correction=0) + 1e-4
        frames /= deviation
        n_kept = self.components.shape[1]
        _, axes = torch.linalg.eigh(frames.T @ frames / len(frames))
        rotation, _ = torch.linalg.qr(torch.randn(n_kept, n_kept, generator=torch.Generator().manual_seed(0)))
        components = axes[:, -n_kept:] @ rotation  # not whitened: the strong ones generalise best
        return components / deviation[:, None] / ((frames @ components).std() + 1e-4)

    def stem(self, x: Tensor, lengths: Tensor, masked: Tensor | None) -> Frames:
        x, lengths = self.mix(x, lengths, masked)
        x = x @ self.components  # (B, T, components)
        x = self.dropout(x) * self.dropout(torch.ones_like(x[:, :1]))  # single values, and whole channels
        return self.dropout(F.layer_norm(self.project(x).float(), [self.dim])), lengths

    @shapes.in_few_shapes
    def upper(self, x: Tensor, lengths: Tensor, masked: Tensor | None = None) -> tuple[list[Tensor], Tensor]:
        x, lengths = self.stem(x, lengths, masked)
        states = self.through(self.blocks[:-1], x, lengths)
        x, lengths = upsample(states[-1], lengths, self.pool)
        x = self.through(self.blocks[-1:], x, lengths)[-1]
        return [*(state.repeat_interleave(self.pool, 1) for state in states), self.final_norm(x)], lengths

    def n_frames(self, n_samples: Tensor) -> Tensor:
        return self.pool * super().n_frames(n_samples)


# ---- musicnn


class Musicnn(Encoder):
    """Tall filters for timbre, wide ones for rhythm, then residual convolutions. Loudness is not normalised away.

    Pons et al. 2018, section 3: https://arxiv.org/abs/1711.02520
    """

    kind = "musicnn"
    mel = True
    feature_hop = 256
    N_MELS = 96

    def __init__(self, timbral: int, temporal: int, width: int, stride: int, pool: int, keep_pitch: bool = False):
        super().__init__()
        self.stride = stride
        self.pool = pool
        self.hop = self.feature_hop * stride * pool
        n_fft = 1024 if keep_pitch else 512
        self.log_mel = spectra.LogMel(self.N_MELS, n_fft, window_samples=n_fft, hop=self.feature_hop)
        self.timbral = nn.ModuleList(nn.Conv2d(1, timbral, (7, height), stride, (3, 0)) for height in (67, 38))
        self.temporal = nn.ModuleList(nn.Conv1d(1, temporal, size, stride, size // 2) for size in (129, 65, 33))
        n_front = len(self.timbral) * timbral + len(self.temporal) * temporal
        self.pitch = None
        if keep_pitch:  # the timbral filters' maximum over frequency drops it
            self.pitch = nn.Conv1d(self.N_MELS, width, 3, stride, padding=1)
            n_front += width + spectra.N_PITCH_MOTIONS
        self.convs = nn.ModuleList(nn.Conv1d(dim, width, 7, padding=3) for dim in (n_front, width, width))
        self.mel_norm = MaskedBatchNorm(1, affine=False)
        self.norms: Any = nn.ModuleList(MaskedBatchNorm(dim) for dim in (n_front, width, width, width))
        self.dim = n_front + 3 * width

    def features(self, audio: Tensor, lengths: Tensor) -> Frames:
        return self.log_mel(audio, lengths)

    def filter(self, log_mel: Tensor, lengths: Tensor, masked: Tensor | None) -> Tensor:
        """The front end: every filter's response, (B, T / stride, filters)."""
        values = log_mel.flatten(1)[..., None]  # one norm for all the mels
        x = self.mel_norm.over(values, lengths * self.N_MELS).view_as(log_mel)
        if masked is not None:
            x = x * ~masked[..., None]
        timbre = [conv(x[:, None]).max(3).values.mT for conv in self.timbral]
        rhythm = [convolve(conv, x.mean(2, keepdim=True)) for conv in self.temporal]
        if not self.pitch:
            return torch.cat([*timbre, *rhythm], 2)
        motion = spectra.pitch_motion(log_mel)[:, :: self.stride]
        return torch.cat([motion, *timbre, *rhythm, convolve(self.pitch, x)], 2)

    def stem(self, x: Tensor, lengths: Tensor, masked: Tensor | None) -> Frames:
        x = self.filter(x, lengths, masked)
        lengths = (lengths - 1) // self.stride + 1
        front_norm, *conv_norms = self.norms
        x = front_norm.over(x, lengths).relu()
        outputs = [x]
        for conv, norm in zip(self.convs, conv_norms, strict=True):
            y = norm.over(convolve(conv, x), lengths).relu()  # (B, T, width)
            x = y if conv is self.convs[0] else y + x
            outputs.append(x)
        x = torch.cat(outputs, 2)  # (B, T, D)
        x = F.pad(x, (0, 0, 0, -x.shape[1] % self.pool))  # zeros, and no value is below those
        pooled = x.unflatten(1, (-1, self.pool)).max(2).values
        return pooled, (lengths - 1) // self.pool + 1

    def n_frames(self, n_samples: Tensor) -> Tensor:
        return n_samples // self.hop + 1


# ---- Making an encoder


def encoder_class(kind: str) -> type[Encoder]:
    if kind not in ENCODERS:
        raise InputError(
            f"an encoder of the kind {kind!r} is unknown; put its class in models.py, or upgrade nanoaudio"
        )
    return ENCODERS[kind]


def build_encoder(config: str | dict[str, Any], **changes: Any) -> Encoder:
    """A fresh encoder, from the name of a preset or from a checkpoint's description."""
    if isinstance(config, str):
        if config not in PRESETS:
            raise InputError(f"--model {config} is unknown; choose from {', '.join(PRESETS)}")
        config = PRESETS[config]
    config = config | changes
    sizes = dict(config)
    encoder = encoder_class(sizes.pop("kind"))(**sizes)
    encoder.config = config
    return encoder


def usual_preset(hours: float) -> str:
    """A Conformer of a size that suits so much audio."""
    return "conformer-tiny" if hours < SMALL_CORPUS_HOURS else "conformer-small"


def fresh_encoder(cfg: RunConfig, **changes: Any) -> Encoder:
    """The preset --model, as `changes` and then --sizes alter it."""
    if not cfg.sizes or cfg.model not in PRESETS:
        return build_encoder(cfg.model, **changes)
    known = inspect.signature(encoder_class(PRESETS[cfg.model]["kind"])).parameters
    sizes = changes | chosen_sizes(cfg.sizes, known)
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            build_encoder(cfg.model, **sizes).eval()(*preprocess.pad([torch.randn(preprocess.SAMPLE_RATE)]))
    except (TypeError, ValueError, RuntimeError, ArithmeticError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"--sizes {cfg.sizes}: they do not fit {cfg.model} ({cause:.150}); change them") from error
    return build_encoder(cfg.model, **sizes)


def pretrained_encoder(
    name: str,
    preset: str | None = None,
    layers: str | None = "last",
    cuttable: Sequence[type] = (W2vBert, Whisper, Wav2Vec2),
    merge_lora: bool = True,
) -> tuple[Encoder, Checkpoint]:
    """For --init: the encoder of any checkpoint, and that checkpoint, with the numbers of the `layers` as `taps`.

    An encoder of a `cuttable` kind ends there. With `layers` None, the encoder's kind chooses, and may choose none.
    """
    taps: list[int] = []

    def shorten(config: dict[str, Any]) -> dict[str, Any]:
        if preset and not (preset in PRESETS and PRESETS[preset].items() <= config.items()):
            raise InputError(f"--init {name} brings its own encoder; leave out --model {preset}")
        kind, n_layers = encoder_class(config["kind"]), config.get("layers", 0)
        is_whole = config.get("whole", True)
        if layers:
            taps[:] = chosen_layers(layers, n_layers)
        elif kind.best_depths:
            best = {math.ceil(round(depth * n_layers, 6)) for depth in kind.best_depths}
            taps[:] = sorted(best) if is_whole else [n_layers]
        if taps and layers != "last" and issubclass(kind, tuple(cuttable)):
            return config | {"layers": max(taps), "whole": False}
        return config

    saved = load_checkpoint(name, shorten, merge_lora)
    weights = {key.removeprefix("encoder."): w for key, w in saved["weights"].items() if key.startswith("encoder.")}
    with interpreting_spec(name):
        with uninitialised():
            encoder = build_encoder(saved["spec"]["encoder"])
        load_weights(encoder, weights, encoder.stays_mapped, is_cut=not encoder.config.get("whole", True))
    return encoder, saved | {"taps": taps}


# ---- Whole networks


class Network(nn.Module):
    """What a script trains, and a checkpoint holds. Its `spec` is plain data, from which `from_spec` builds it again.

    infer.py uses a subclass's `transcribe(audio, lengths) -> list[str]`, if it has one.
    """

    task: ClassVar[str]  # ctc, ssl, diffusion, caption, or a name of your own

    def __init_subclass__(cls) -> None:
        NETWORKS[cls.__name__] = cls

    def __init__(self, encoder: Encoder, **description: Any) -> None:
        super().__init__()
        self.encoder: Any = encoder
        self.spec = Spec(task=self.task, network=type(self).__name__, encoder=encoder.config)
        self.spec.update(cast(Spec, description))

    @classmethod
    def from_spec(cls, encoder: Encoder, spec: Spec) -> Self:
        raise NotImplementedError(f"{cls.__name__} has no from_spec")


class CTC(Network):
    """An encoder under a linear head: (audio, lengths) -> (log-probabilities (B, T, V), lengths)."""

    task = "ctc"

    def __init__(self, encoder: Encoder, vocab: preprocess.Vocab) -> None:
        super().__init__(encoder, vocab=asdict(vocab))
        self.vocab = vocab
        self.head = nn.Linear(encoder.dim, len(vocab))

    @classmethod
    def from_spec(cls, encoder: Encoder, spec: Spec) -> Self:
        return cls(encoder, preprocess.Vocab(**spec["vocab"]))

    def emit(self, frames: Tensor) -> Tensor:
        return self.head(frames).float().log_softmax(2)

    def forward(self, audio: Tensor, lengths: Tensor) -> Frames:
        frames, lengths = self.encoder(audio, lengths)  # (B, T, D)
        return self.emit(frames), lengths


@torch.no_grad()
def keep_head_rows(head: nn.Linear, vocab: preprocess.Vocab, saved: Checkpoint) -> list[str]:
    """Copy a CTC checkpoint's output rows by symbol, in either letter case. Returns the symbols that have none."""
    if saved["spec"]["task"] != "ctc":
        return list(vocab.symbols)
    old_symbols = saved["spec"]["vocab"]["symbols"]
    old_rows = {symbol.swapcase(): row for row, symbol in enumerate(old_symbols)}
    old_rows |= {symbol: row for row, symbol in enumerate(old_symbols)}
    for row, symbol in enumerate(vocab.symbols):
        if symbol in old_rows:
            head.weight[row] = saved["weights"]["head.weight"][old_rows[symbol]]
            head.bias[row] = saved["weights"]["head.bias"][old_rows[symbol]]
    new_rows = [row for row, symbol in enumerate(vocab.symbols) if symbol not in old_rows]
    if len(new_rows) <= len(vocab) / 2:  # a few new letters start as unlikely ones, and change no text
        head.weight[new_rows] = saved["weights"]["head.weight"].mean(0)
        head.bias[new_rows] = saved["weights"]["head.bias"].mean() - 1
    return [vocab.symbols[row] for row in new_rows]


# ---- The CTC loss, with symbol 0 as the blank
# Graves et al. 2006, sections 3 and 4: https://www.cs.toronto.edu/~graves/icml_2006.pdf


def frames_needed(labels: Sequence[int]) -> int:
    """CTC takes a frame for each label, and a blank between repeats."""
    n_repeats = sum(a == b for a, b in pairwise(labels))
    return len(labels) + n_repeats


def summed_ctc(log_probs: Tensor, lengths: Tensor, labels: list[list[int]], per_label: bool = False) -> Tensor:
    """The loss, summed over clips; with `per_label`, each clip's is first divided by the number of its labels.

    A clip that is too short for its labels adds nothing: count those with frames_needed.
    """
    device = log_probs.device
    if device.type == "mps":  # before torch 2.14, it has no CTC loss
        log_probs = log_probs.cpu()
    targets = torch.tensor(list(chain(*labels)), dtype=torch.long)
    targets = preprocess.send(targets, log_probs.device)
    n_frames: Any = lengths.tolist()
    n_labels: Any = list(map(len, labels))
    reduction = "mean" if per_label else "sum"
    loss = F.ctc_loss(log_probs.transpose(0, 1), targets, n_frames, n_labels, reduction=reduction, zero_infinity=True)
    return loss.to(device) * len(labels) if per_label else loss.to(device)


# ---- The optimiser and the schedule: fused AdamW and OneCycle, unless a flag says otherwise

_ADADELTA_LR = 0.6  # Wav2Letter's
_SGD_OVER_ADAM = 20  # their usual rates
_NARROWEST_FOR_MUON = 32


def _hidden_matrices(model: nn.Module) -> set[nn.Parameter]:
    """The weights that suit Muon: not those of the model's own top-level layers, nor any under `out`."""
    hidden: set[Any] = set()
    for name, layer in model.named_modules():
        is_inner = "." in name and not name.startswith("out.")
        if is_inner and isinstance(layer, (nn.Linear, nn.Conv1d)):
            if min(layer.weight.shape[:2]) >= _NARROWEST_FOR_MUON:
                hidden.add(layer.weight)
    return hidden


def _groups(model: nn.Module, cfg: RunConfig, lora_lr: float) -> list[dict[str, Any]]:
    hidden = _hidden_matrices(model) if cfg.optimizer == "muon" else set()
    adapters = [weight for name, weight in model.named_parameters() if is_adapter(name) and weight.requires_grad]
    learning = [weight for name, weight in model.named_parameters() if weight.requires_grad and not is_adapter(name)]
    matrices = [weight for weight in learning if weight.ndim > 1 and weight not in hidden]
    biases_and_norms = [weight for weight in learning if weight.ndim <= 1]
    for_muon = [weight for weight in learning if weight in hidden]
    groups = [
        {"params": matrices, "weight_decay": cfg.weight_decay},
        {"params": biases_and_norms, "weight_decay": 0.0},
    ]
    if for_muon:
        groups.append({"params": for_muon, "weight_decay": cfg.weight_decay, "hidden": True})
    if adapters:
        groups.append({"params": adapters, "weight_decay": 0.01, "lr": lora_lr})
    return groups


def build_optimizer(model: nn.Module, cfg: RunConfig, lora_lr: float = 0) -> Optimizer:
    """For a model that is on its device already."""
    adam = {"betas": (cfg.momentum, cfg.beta2), "eps": cfg.eps}
    kinds: dict[str, tuple[Any, dict[str, Any]]] = {
        "adamw": (torch.optim.AdamW, adam | {"fused": True}),
        "adam": (torch.optim.Adam, adam | {"fused": True}),
        "muon": (Muon, adam | {"fused": True}),
        "sgd": (torch.optim.SGD, {"momentum": cfg.momentum}),  # the fused one cannot start a momentum late
        "adadelta": (torch.optim.Adadelta, {"rho": 0.95, "eps": 1e-8}),
    }
    kind, options = kinds[cfg.optimizer]
    device = next(model.parameters()).device
    if cfg.optimizer in ("adamw", "adam") and (fused_adam := optimisers.apex_fused_adam(device)):
        kind, options = fused_adam, adam | {"adam_w_mode": cfg.optimizer == "adamw"}
    if cfg.shard_optimizer and torch.distributed.is_initialized():
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(_groups(model, cfg, lora_lr), kind, lr=cfg.lr, **options)
    return kind(_groups(model, cfg, lora_lr), lr=cfg.lr, **options)


class Schedule:
    """The learning rate. It is built and never loaded, so a run's length may change on resuming, or by --minutes."""

    def __init__(self, optimizer: Optimizer, cfg: RunConfig, history: History) -> None:
        self.optimizer = optimizer
        self.cfg = cfg
        self.history = history
        self.peaks = [group.get("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self.n_steps = cfg.steps
        self.scheduler = self.build(last_step=-1)  # writes the starting rates into the optimiser
        self.scheduler = self.build(history.step - 1)

    def build(self, last_step: int) -> LRScheduler:
        cfg = self.cfg
        warmup_steps = max(2, round(cfg.warmup * self.n_steps))  # OneCycleLR divides by zero on a warm-up of one step
        total_steps = max(self.n_steps, warmup_steps + 1)
        last_step = min(last_step, total_steps - 1)
        if cfg.schedule == "onecycle":
            return OneCycleLR(
                self.optimizer,
                self.peaks,
                total_steps + 1,
                pct_start=warmup_steps / (total_steps + 1),
                anneal_strategy="linear",
                cycle_momentum=cfg.cycle_momentum,
                last_epoch=last_step,
            )

        def factor(step: int) -> float:
            decays = {
                "linear": min(1, (total_steps - step) / (total_steps - warmup_steps)),
                "exponential": cfg.lr_decay ** (step / total_steps),
                "plateau": cfg.lr_decay**self.history.plateaus,
            }
            rise = min(1, (step + 1) / warmup_steps) if cfg.warmup else 1
            return rise * decays[cfg.schedule]

        return LambdaLR(self.optimizer, factor, last_step)

    def step(self) -> None:
        if self.n_steps == self.cfg.steps:
            self.scheduler.step()
        else:
            self.n_steps = self.cfg.steps
            self.scheduler = self.build(self.history.step - 1)


# ---- Starting a run


def fill_defaults(cfg: RunConfig, table: dict[str, Defaults], encoder: Encoder, traits: dict[str, Any]) -> None:
    """Give the open settings their values from a script's table, of which later rows win.

    A row applies if all its words are true of the run: the script's own `traits`, and those below.
    """
    traits = traits | {kind: kind in encoder.kinds for kind in ENCODERS}
    traits |= {f"over-{millions}M": encoder.n_parameters > millions * 1e6 for millions in (3, 20, 50)}
    traits |= {"any": True, "new": not cfg.init, "pretrained": cfg.init, "overfit": cfg.overfit}
    traits |= {"head": isinstance(encoder, Head), "narrow": encoder.heavy_part().dim < 512}
    chosen: dict[str, Any] = {"weight_decay": (0.05, "any")}  # each value, and its row
    for words, row in table.items():
        _check_row(words, row, traits, cfg)
        if all(traits[word] for word in words.split()):
            chosen |= {name: (value, words) for name, value in row.items()}

    for_muon = chosen.pop("muon_lr", None)
    if "lr" in chosen:  # that is Adam's
        adam, words = chosen["lr"]
        others = {"muon": for_muon, "sgd": (_SGD_OVER_ADAM * adam, "sgd"), "adadelta": (_ADADELTA_LR, "adadelta")}
        chosen["lr"] = others.get(cfg.optimizer or chosen["optimizer"][0]) or (adam, words)
    for name, (value, words) in chosen.items():
        cfg.use_defaults({name: value}, "default" if words == "any" else f'default for "{words}"')


def _check_row(words: str, row: Defaults, traits: dict[str, Any], cfg: RunConfig) -> None:
    needs = set(words.split())
    unknown = [*(needs - traits.keys()), *(name for name in row if name != "muon_lr" and not hasattr(cfg, name))]
    if unknown:
        raise InputError(f'the defaults for "{words}": {unknown[0]} is no setting, and none of {", ".join(traits)}')
    kinds = [ENCODERS[word] for word in needs & ENCODERS.keys()]
    is_possible = any(all(issubclass(encoder, kind) for kind in kinds) for encoder in ENCODERS.values())
    if not is_possible or needs >= {"new", "pretrained"}:
        raise InputError(f'the defaults for "{words}" can never apply; give each of those words a row of its own')


def launch(train: launching.Train, config: type[RunConfig], description: str | None, argv: list[str] | None) -> None:
    """Read the settings, and train: under torchrun, right here, or in a process for each GPU."""
    with as_a_command():
        cfg = parse(config, description, argv)
        hardware.tune_process(from_scratch=not cfg.init)  # before anything starts CUDA
        for folder in cfg.folders:
            preprocess.load(folder)  # make the demo once, and fail before any process starts
        if launching.is_under_torchrun():
            return launching.join_torchrun(train, cfg)
        n_ranks = cfg.nprocs or launching.default_ranks(cfg.device)
        if n_ranks == 1:
            return launching.run_rank(train, cfg, 0)
        with ranks.Supervisor(partial(launching.run_rank, train, cfg), n_ranks) as supervisor:
            supervisor.wait(mp.spawn(supervisor.work_of_a_rank, nprocs=n_ranks, join=False))
