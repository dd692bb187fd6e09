"""Connectionist temporal classification, with symbol 0 as the blank.

Graves et al. 2006, sections 3 and 4: https://www.cs.toronto.edu/~graves/icml_2006.pdf
"""

from collections.abc import Sequence
from itertools import chain, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from nanoaudio import preprocess


def frames_needed(labels: Sequence[int]) -> int:
    """CTC takes a frame for each label, and a blank between repeats."""
    n_repeats = sum(a == b for a, b in pairwise(labels))
    return len(labels) + n_repeats


def summed_ctc(log_probs: Tensor, lengths: Tensor, labels: list[list[int]]) -> Tensor:
    """The loss, summed over clips. One too short for its labels adds nothing: count those with frames_needed."""
    device = log_probs.device
    if device.type == "mps":  # it has no CTC loss
        log_probs = log_probs.cpu()
    targets = torch.tensor(list(chain(*labels)), dtype=torch.long)
    targets = preprocess.send(targets, log_probs.device)
    n_labels = torch.tensor([len(row) for row in labels])
    loss = F.ctc_loss(log_probs.transpose(0, 1), targets, lengths, n_labels, reduction="sum", zero_infinity=True)
    return loss.to(device)
