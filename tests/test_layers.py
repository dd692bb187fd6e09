"""The parts of networks."""

import torch
from helpers import beeps

from nanoaudio import models, preprocess
from nanoaudio.nn import layers, spectra


def test_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    dropout = models.Dropout()
    dropout.p = 0.25
    out = dropout(torch.ones(10_000, 8))
    assert ((out == 0).float().mean(0) - 0.25).abs().max() < 0.02 and abs(out.mean() - 1) < 0.01


def test_a_last_frame_that_stands_alone_is_its_own_mean():
    pooled, lengths = layers.pool_frames(torch.tensor([[[1.0], [3.0], [8.0]]]), torch.tensor([3]), 2)
    assert pooled[0, : lengths[0], 0].tolist() == [2, 8]


def test_upsampling_interpolates_and_ignores_padding():
    x, lengths = layers.upsample(torch.tensor([[[4.0], [8.0], [99.0]]]), torch.tensor([2]), 2)
    assert x[0, : lengths[0], 0].tolist() == [3, 5, 7, 6]


def test_digital_silence_beside_quiet_speech_is_no_sound():
    audio = torch.cat([0.01 * torch.tensor(beeps("ab cd")), torch.zeros(16_000)])
    x, lengths = spectra.LogMel(80, 512, 400, 160)(*preprocess.pad([audio]))
    _, sounding = spectra.top_80_db(x, models.valid_mask(x, lengths))
    assert sounding[0, 15] and not sounding[0, -20:].any()
