"""Randomness that depends on where a run is, and not on how it got there. This is what makes resuming exact."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn


def seed_from(*numbers: int) -> int:
    sequence = np.random.SeedSequence([len(numbers), *numbers])
    return int(sequence.generate_state(1)[0])


@contextmanager
def evaluating(network: nn.Module, seed: int = 0) -> Iterator[None]:
    """Evaluation mode, no gradients, and CPU randomness of its own that leaves training's undisturbed."""
    modes = {module: module.training for module in network.modules()}
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network.eval()
        try:
            yield
        finally:
            for module, mode in modes.items():
                module.training = mode
