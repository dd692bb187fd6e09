"""Batches in a few shapes. Libraries make a plan for each shape."""

from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanoaudio.nn.kernels import ALIGNED, round_up


def in_few_shapes(upper: Any) -> Any:
    """Around Encoder.upper, in training or on a GPU: add clips and frames of padding, and cut them from the result."""

    @wraps(upper)
    def padded(encoder: Any, x: Tensor, lengths: Tensor, masked: Tensor | None = None) -> Any:
        if x.is_cpu and (encoder.has_lora or not (encoder.training and torch.is_grad_enabled())):
            return upper(encoder, x, lengths, masked)
        n_clips, n_frames, _ = x.shape
        stride = max(1, encoder.hop // encoder.lower_hop)
        multiple = (2 if x.is_cpu else ALIGNED) * stride
        more_frames = round_up(n_frames, multiple) - n_frames
        more_clips = round_up(n_clips) - n_clips if len(encoder.blocks) else 0  # a batch norm would count them
        x = F.pad(x, (0, 0, 0, more_frames, 0, more_clips))
        if masked is not None:
            masked = F.pad(masked, (0, more_frames, 0, more_clips))
        states, lengths = upper(encoder, x, F.pad(lengths, (0, more_clips), value=stride), masked)
        lengths = lengths[:n_clips]
        longest = int(lengths.max())
        return [state[:n_clips, :longest] for state in states], lengths

    return padded
