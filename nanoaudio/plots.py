"""The pictures: a corpus at a glance, a run's curves, and a captioner's attention."""

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from nanoaudio.audiofiles import SAMPLE_RATE

_WINDOW = 512  # samples
_MAX_COLUMNS = 800  # of a spectrogram: about one a pixel
_RANGE_DB = 90
_CURVES_IN_A_ROW = 4
_N_BARS = 40
_TITLE_CHARACTERS = 130
_BARS = {"low": "whitesmoke", "high": "steelblue"}
_HEAT = {"low": "black", "middle": "mediumvioletred", "high": "lightyellow"}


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


class _Sheet:
    """Rows of simple panels, drawn with Pillow: matplotlib takes as long for them as decoding an hour of FLAC."""

    WIDTH = 880  # pixels
    ROW_HEIGHT = 176
    MARGIN = 24
    FONT = "fonts/ttf/DejaVuSans.ttf"  # matplotlib's, which has more scripts than Pillow's own

    def __init__(self, n_rows: int) -> None:
        from matplotlib import get_data_path
        from PIL import Image, ImageDraw, ImageFont

        self.image = Image.new("RGB", (self.WIDTH, n_rows * self.ROW_HEIGHT), "white")
        self._draw = ImageDraw.Draw(self.image)
        self._font = ImageFont.truetype(Path(get_data_path(), self.FONT), 11)

    def panel(self, levels: np.ndarray, colours: dict[str, str], row: int, span: slice, title: str, end: float) -> None:
        """Show `levels`, from 0 to 1, over an axis from 0 to `end`. `span` is the part of the row, in pixels."""
        from PIL import Image, ImageOps

        left = span.start + self.MARGIN
        top = row * self.ROW_HEIGHT + self.MARGIN
        width = span.stop - span.start - 2 * self.MARGIN
        height = self.ROW_HEIGHT - 2 * self.MARGIN
        grey = Image.fromarray((255 * levels).astype(np.uint8)).resize((width, height), Image.Resampling.BOX)
        coloured = ImageOps.colorize(grey, colours["low"], colours["high"], colours.get("middle"))
        self.image.paste(coloured, (left, top))
        self._draw.text((left, top - 4), title, "black", self._font, anchor="ld")
        step = 10 ** math.floor(math.log10(end / 2))
        for tick in np.arange(0, end, step if end < 10 * step else 2 * step):
            x = left + width * tick / end
            self._draw.line([x, top + height, x, top + height + 3], "black")
            self._draw.text((x, top + height + 4), f"{tick:g}", "black", self._font, anchor="ma")


def overview(
    file: IO[bytes], seconds: np.ndarray, n_characters: Sequence[int], clips: list[tuple[np.ndarray, str]]
) -> None:
    """Histograms of the clips' lengths and speeds, and under them a few clips with their text."""
    sheet = _Sheet(1 + len(clips))
    histograms = {"seconds": seconds, "characters a second": np.array(n_characters) / seconds}
    for column, (name, values) in enumerate(histograms.items()):
        end = values.max() + 0.1
        counts, _ = np.histogram(values, _N_BARS, (0, end))
        heights = np.linspace(counts.max(), 0, sheet.ROW_HEIGHT // 2)[:, None]
        half = slice(column * sheet.WIDTH // 2, (column + 1) * sheet.WIDTH // 2)
        sheet.panel(heights < counts, _BARS, 0, half, f"clips by {name} (the tallest bar is {counts.max()})", end)
    for row, (audio, text) in enumerate(clips, 1):
        title = text if len(text) <= _TITLE_CHARACTERS else f"{text[:_TITLE_CHARACTERS]}..."
        sheet.panel(_spectrogram(audio), _HEAT, row, slice(0, sheet.WIDTH), title, len(audio) / SAMPLE_RATE)
    sheet.image.save(file, "png", compress_level=1)


def curves(file: IO[bytes], rows: list[dict[str, Any]]) -> None:
    """One panel for each metric; `x` and `val_x` share theirs."""
    panels = defaultdict(list)
    for key in dict.fromkeys(key for row in rows for key in row):
        if key not in ("step", "epoch", "seconds"):
            panels[key.removeprefix("val_")].append(key)
    n_rows = max(1, math.ceil(len(panels) / _CURVES_IN_A_ROW))
    figure = _figure(13, 2.5 * n_rows)
    for i, (name, keys) in enumerate(panels.items(), 1):
        scale = "log" if name == "loss" else "linear"
        axes = figure.add_subplot(n_rows, _CURVES_IN_A_ROW, i, title=name, xlabel="step", yscale=scale)
        for key in keys:
            logged = [row for row in rows if row.get(key) is not None]
            style = "C1.-" if key.startswith("val_") else "C0-"
            axes.plot([row["step"] for row in logged], [row[key] for row in logged], style, label=key)
        if len(keys) > 1:
            axes.legend()
    _save(figure, file)


def attention(file: IO[bytes], audio: np.ndarray, words: list[str], weights: np.ndarray) -> None:
    """The spectrogram, and under it where each word looked. `weights` is (words, frames)."""
    figure = _figure(11, 3 + 0.25 * len(words))
    above, below = figure.subplots(2, sharex=True, height_ratios=[10, len(words)])
    seconds = len(audio) / SAMPLE_RATE
    above.imshow(_spectrogram(audio), cmap="magma", aspect="auto", extent=(0, seconds, 0, SAMPLE_RATE / 2))
    above.set_yticks([0, 4000, 8000], ["0", "4", "8 kHz"])
    extent = (0, seconds, len(words) - 0.5, -0.5)
    brightness = weights / weights.max(1, keepdims=True)
    below.imshow(brightness, aspect="auto", interpolation="nearest", extent=extent)
    below.set_yticks(range(len(words)), words, parse_math=False)
    below.set_xlabel("seconds")
    _save(figure, file)
