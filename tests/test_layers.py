"""The parts of networks."""

import torch

from nanoaudio import models


def test_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    dropout = models.Dropout()
    dropout.p = 0.25
    out = dropout(torch.ones(10_000, 8))
    assert ((out == 0).float().mean(0) - 0.25).abs().max() < 0.02 and abs(out.mean() - 1) < 0.01
