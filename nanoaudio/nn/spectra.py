"""Waveforms to spectral features, always in fp32. Shapes and masks are as in layers.py."""

import math

import torch
import torch.nn.functional as F
import torchaudio
from torch import Tensor, nn

from nanoaudio import SAMPLE_RATE
from nanoaudio.nn import kernels
from nanoaudio.nn.layers import Frames, valid_mask

_NO_POWER = 1e-9
_LOG_NO_POWER = math.log(1.01 * _NO_POWER)  # in a quiet clip, digital silence is less than 80 dB down
_LOG_80_DB = 8 * math.log(10)
_BELOW_ANY_SOUND = -100  # as a log power


def _power(frames: Tensor, n_fft: int) -> Tensor:
    if torch.compiler.is_exporting():  # every ONNX runtime has products, and not every one a Fourier transform
        turns = torch.arange(frames.shape[2])[:, None] * torch.arange(n_fft // 2 + 1) % n_fft / n_fft
        angles = 2 * math.pi * turns
        real = frames @ angles.cos()
        imaginary = frames @ angles.sin()
        return real.square() + imaginary.square()
    spectrum = kernels.fourier(frames, n_fft)
    return spectrum.real.square() + spectrum.imag.square()  # abs() would take a slow square root first


class Spectrogram(nn.Module):
    """Power, (B, bins, T), in frames centred every `hop` samples."""

    window: Tensor

    def __init__(self, n_fft: int, window_samples: int, hop: int) -> None:
        super().__init__()
        self.n_fft = n_fft
        self.hop = hop
        self.register_buffer("window", torch.hann_window(window_samples))

    def forward(self, audio: Tensor) -> Tensor:
        reach = len(self.window) // 2
        frames = F.pad(audio, (reach, reach)).unfold(1, len(self.window), self.hop)
        return _power(frames * self.window, self.n_fft).mT


class LogMel(nn.Module):
    """The natural log of mel power."""

    filters: Tensor

    def __init__(self, n_mels: int, n_fft: int, window_samples: int, hop: int) -> None:
        super().__init__()
        self.hop = hop
        self.spectrogram = Spectrogram(n_fft, window_samples, hop)
        n_bins = n_fft // 2 + 1
        filters = torchaudio.functional.melscale_fbanks(n_bins, 0, SAMPLE_RATE / 2, n_mels, SAMPLE_RATE)
        self.register_buffer("filters", filters)

    def forward(self, audio: Tensor, lengths: Tensor) -> Frames:
        with torch.autocast(audio.device.type, enabled=False):
            power = self.spectrogram(audio).mT @ self.filters  # (B, T, mels)
            return (power + _NO_POWER).log(), lengths // self.hop + 1


def top_80_db(log_power: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Floor log powers 80 dB under each clip's peak, and mark the frames above it: digital silence has none."""
    loudest = log_power.amax(2).masked_fill(~valid, _BELOW_ANY_SOUND)  # (B, T)
    floor = loudest.amax(1, keepdim=True) - _LOG_80_DB
    return log_power.maximum(floor[..., None]), loudest > floor.clamp(min=_LOG_NO_POWER)


def cosine_transform(size: int) -> Tensor:
    """The matrix that turns log-mels into MFCCs."""
    return torchaudio.functional.create_dct(size, size, "ortho")


PITCH_LAGS = (4, 12, 32)  # in frames
PITCH_REACH = 6  # in mels, up and down
N_PITCH_MOTIONS = len(PITCH_LAGS) * (2 * PITCH_REACH + 1)


def pitch_motion(log_mel: Tensor) -> Tensor:
    """How well each frame's partials match those of a few earlier frames, moved up or down the mel axis.

    This shows note changes and their direction whatever the instrument, which filters take long to learn.
    """
    loudness = (log_mel / 4).exp()
    surroundings = F.avg_pool1d(loudness, 7, 1, 3, count_include_pad=False)
    peaks = F.normalize(loudness - surroundings, dim=2)  # (B, T, mels)
    moved = F.pad(peaks, (PITCH_REACH, PITCH_REACH)).unfold(2, peaks.shape[2], 1)  # (B, T, moves, mels)
    earlier = [F.pad(peaks, (0, 0, lag, 0))[:, :-lag] for lag in PITCH_LAGS]
    return (moved @ torch.stack(earlier, 3)).flatten(2)


class WhisperLogMel(nn.Module):
    """Whisper's features, as if silence followed the clip: (B, samples / 160, mels), from about -1 to 1."""

    N_FFT = 400
    HOP = 160
    filters: Tensor

    def __init__(self, n_mels: int) -> None:
        super().__init__()
        self.spectrogram = Spectrogram(self.N_FFT, self.N_FFT, self.HOP)
        self.spectrogram.register_buffer("window", self.spectrogram.window, persistent=False)
        n_bins = self.N_FFT // 2 + 1
        filters = torchaudio.functional.melscale_fbanks(n_bins, 0, 8000, n_mels, SAMPLE_RATE, "slaney", "slaney")
        self.register_buffer("filters", filters, persistent=False)

    def forward(self, audio: Tensor, lengths: Tensor) -> Frames:
        lead = 2  # frames of mirrored audio before the clip, which cover the first window's reach
        with torch.autocast(audio.device.type, enabled=False):
            mirrored = audio[:, 1 : lead * self.HOP + 1].flip(1)
            power = self.spectrogram(torch.cat([mirrored, audio], 1)).mT[:, lead:-1] @ self.filters
            lengths = lengths // self.HOP
            floored, _ = top_80_db(power.clamp(min=1e-10).log(), valid_mask(power, lengths))
            return (floored / math.log(10) + 4) / 4, lengths


class KaldiLogMel(nn.Module):
    """Kaldi's filterbank, which w2v-BERT was trained on: a frame for each whole window, (B, T, mels)."""

    WINDOW = 400
    HOP = 160
    N_FFT = 512
    PRE_EMPHASIS = 0.97
    LOWEST_HZ = 20
    FLOOR = 1.192092955078125e-07
    window: Tensor
    filters: Tensor

    def __init__(self, n_mels: int) -> None:
        super().__init__()
        povey = torch.hann_window(self.WINDOW, periodic=False, dtype=torch.float64) ** 0.85
        self.register_buffer("window", 2**15 * povey.float(), persistent=False)
        bins = self.mel(torch.linspace(0, SAMPLE_RATE / 2, self.N_FFT // 2 + 1, dtype=torch.float64))
        lowest = self.mel(torch.tensor(self.LOWEST_HZ, dtype=torch.float64))
        spacing = (bins[-1] - lowest) / (n_mels + 1)
        centres = lowest + spacing * torch.arange(1, n_mels + 1)
        triangles = (1 - (bins[:, None] - centres).abs() / spacing).clamp(min=0)
        self.register_buffer("filters", triangles.float(), persistent=False)

    @staticmethod
    def mel(hertz: Tensor) -> Tensor:
        return 1127 * torch.log1p(hertz / 700)

    def n_frames(self, n_samples: Tensor) -> Tensor:
        return (n_samples - self.WINDOW) // self.HOP + 1

    def forward(self, audio: Tensor, lengths: Tensor) -> Frames:
        with torch.autocast(audio.device.type, enabled=False):
            frames = audio.unfold(1, self.WINDOW, self.HOP)
            frames = frames - frames.mean(2, keepdim=True)
            previous = torch.cat([frames[..., :1], frames[..., :-1]], 2)
            power = _power((frames - self.PRE_EMPHASIS * previous) * self.window, self.N_FFT) @ self.filters
            return power.clamp(min=self.FLOOR).log(), self.n_frames(lengths)
