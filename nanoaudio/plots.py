"""The pictures: a corpus at a glance, the curves of a run or a sweep, and a captioner's attention."""

import math
import warnings
from collections.abc import Sequence
from itertools import product
from typing import IO, Any

import numpy as np

from nanoaudio import SAMPLE_RATE

_WINDOW = 512  # samples
_MAX_COLUMNS = 800  # of a spectrogram: about one a pixel
_RANGE_DB = 90
_CURVES_IN_A_ROW = 4
_N_BARS = 40
_TITLE_CHARACTERS = 130


def _figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure  # not pyplot, which would look for a display

    return Figure((width, height), dpi=80, layout="constrained")


def _save(figure: Any, file: IO[bytes]) -> None:
    with warnings.catch_warnings(action="ignore"):  # the font lacks many scripts
        figure.savefig(file, format="png", pil_kwargs={"compress_level": 1})


def _spectrogram(audio: np.ndarray) -> np.ndarray:
    """Loudness from 0 to 1, as an image: (frequencies, columns), with the highest frequency on top."""
    hop = max(_WINDOW // 4, len(audio) // _MAX_COLUMNS)
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(audio, _WINDOW // 2), _WINDOW)[::hop]
    magnitudes = np.abs(np.fft.rfft(frames * np.hanning(_WINDOW))).T[::-1]
    decibels = 20 * np.log10(magnitudes + 1e-9)
    return (1 + (decibels - decibels.max()) / _RANGE_DB).clip(0, 1)


def _show_spectrogram(axes: Any, audio: np.ndarray) -> None:
    extent = (0, len(audio) / SAMPLE_RATE, 0, SAMPLE_RATE / 2)
    axes.imshow(_spectrogram(audio), cmap="magma", aspect="auto", extent=extent)
    axes.set_yticks([0, 4000, 8000], ["0", "4", "8 kHz"])


def overview(
    file: IO[bytes], seconds: np.ndarray, n_characters: Sequence[int], clips: list[tuple[np.ndarray, str]]
) -> None:
    """Histograms of the clips' lengths and speeds, and under them a few clips with their text."""
    n_rows = 1 + len(clips)
    figure = _figure(11, 2.2 * n_rows)
    histograms = {"seconds": seconds, "characters a second": np.array(n_characters) / seconds}
    for column, (name, values) in enumerate(histograms.items(), 1):
        axes = figure.add_subplot(n_rows, 2, column, title=f"clips by {name}")
        axes.hist(values, _N_BARS, range=(0, values.max() + 0.1), histtype="stepfilled")
    for row, (audio, text) in enumerate(clips, 2):
        axes = figure.add_subplot(n_rows, 1, row)
        title = text if len(text) <= _TITLE_CHARACTERS else f"{text[:_TITLE_CHARACTERS]}..."
        axes.set_title(title, loc="left", fontsize=9, parse_math=False)
        _show_spectrogram(axes, audio)
    _save(figure, file)


def curves(file: IO[bytes], settings: dict[str, list[list[dict[str, Any]]]]) -> None:
    """Each setting has a colour, and a list of runs. A panel shows a metric, with dots for its `val_` twin."""
    runs = [(f"C{number % 10}", rows) for number, repeats in enumerate(settings.values()) for rows in repeats]
    keys = [key for _, rows in runs for row in rows for key in row if row[key]]  # not those that are always 0
    panels = dict.fromkeys(key.removeprefix("val_") for key in keys if key not in ("step", "epoch", "seconds"))
    n_rows = max(1, math.ceil(len(panels) / _CURVES_IN_A_ROW))
    figure = _figure(13, 2.5 * n_rows + 0.25 * len(settings))
    for i, name in enumerate(panels, 1):
        scale = "log" if name == "loss" else "linear"
        axes = figure.add_subplot(n_rows, _CURVES_IN_A_ROW, i, title=name.replace("$", ""), xlabel="step", yscale=scale)
        for (colour, rows), (key, style) in product(runs, [(name, "-"), (f"val_{name}", "o:")]):
            logged = [row for row in rows if row.get(key) is not None]
            axes.plot([row["step"] for row in logged], [row[key] for row in logged], colour + style, markersize=4)
    for number, label in enumerate(settings):
        axes.plot([], [], f"C{number % 10}", label=label.replace("$", "") or "training")
    axes.plot([], [], "ko:", label="validation")
    figure.legend(loc="outside lower left")
    _save(figure, file)


def attention(file: IO[bytes], audio: np.ndarray, words: list[str], weights: np.ndarray) -> None:
    """The spectrogram, and under it where each word looked. `weights` is (words, frames)."""
    figure = _figure(11, 3 + 0.25 * len(words))
    above, below = figure.subplots(2, sharex=True, height_ratios=[10, len(words)])
    seconds = len(audio) / SAMPLE_RATE
    _show_spectrogram(above, audio)
    extent = (0, seconds, len(words) - 0.5, -0.5)
    brightness = weights / weights.max(1, keepdims=True)
    below.imshow(brightness, aspect="auto", interpolation="nearest", extent=extent)
    below.set_yticks(range(len(words)), words, parse_math=False)
    below.set_xlabel("seconds")
    _save(figure, file)
