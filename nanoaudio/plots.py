"""The pictures: a corpus at a glance, a run's curves, and a captioner's attention."""

import textwrap
import warnings
from collections.abc import Sequence
from typing import IO, Any

import numpy as np


def _figure(width: float, height: float, layout: Any = "constrained") -> Any:
    from matplotlib.figure import Figure  # not pyplot, which would look for a display

    return Figure((width, height), dpi=80, layout=layout)


def _save(figure: Any, file: IO[bytes]) -> None:
    with warnings.catch_warnings(action="ignore"):  # the font lacks many scripts
        figure.savefig(file, format="png", pil_kwargs={"compress_level": 1})


def _spectrogram(axes: Any, audio: np.ndarray) -> None:
    with np.errstate(divide="ignore"):
        axes.specgram(np.pad(audio, (0, 512)), NFFT=512, Fs=16_000, noverlap=256, cmap="magma", vmin=-120)
    axes.set_yticks([0, 4000, 8000], ["0", "4", "8 kHz"])


def overview(
    file: IO[bytes], seconds: np.ndarray, n_characters: Sequence[int], clips: list[tuple[np.ndarray, str]]
) -> None:
    figure = _figure(11, 2.2 * (1 + len(clips)), layout=None)  # finding a layout would double the time
    figure.subplots_adjust(0.06, 0.04, 0.98, 0.98, hspace=0.5)
    panels = figure.subplot_mosaic([["seconds", "characters a second"], *([str(i)] * 2 for i in range(len(clips)))])
    for name, values in ("seconds", seconds), ("characters a second", np.array(n_characters) / seconds):
        panels[name].stairs(*np.histogram(values, 40, (0, values.max() + 0.1)), fill=True)
        panels[name].set(xlabel=name, ylabel="clips")
    for i, (audio, text) in enumerate(clips):
        _spectrogram(panels[str(i)], audio)
        panels[str(i)].set_title(textwrap.shorten(text, 140), loc="left", fontsize=10, parse_math=False)
    _save(figure, file)


def curves(file: IO[bytes], rows: list[dict[str, Any]]) -> None:
    """One panel for each metric; `x` and `val_x` share theirs."""
    panels: dict[str, list[str]] = {}
    for key in dict.fromkeys(key for row in rows for key in row if key not in ("step", "epoch", "seconds")):
        panels.setdefault(key.removeprefix("val_"), []).append(key)
    n_rows = max(1, -(-len(panels) // 4))
    figure = _figure(13, 2.5 * n_rows)
    for i, (name, keys) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(n_rows, 4, i, title=name, xlabel="step", yscale="log" if name == "loss" else "linear")
        for key in keys:
            points = [(row["step"], row[key]) for row in rows if row.get(key) is not None]
            axes.plot(*zip(*points, strict=True), "C1.-" if key.startswith("val_") else "C0-", label=key)
        if len(keys) > 1:
            axes.legend()
    _save(figure, file)


def attention(file: IO[bytes], audio: np.ndarray, words: list[str], weights: np.ndarray) -> None:
    """The spectrogram, and under it where each word looked. `weights` is (words, frames)."""
    figure = _figure(11, 3 + 0.25 * len(words))
    above, below = figure.subplots(2, sharex=True, height_ratios=[10, len(words)])
    _spectrogram(above, audio)
    extent = (0, len(audio) / 16_000, len(words) - 0.5, -0.5)
    below.imshow(weights / weights.max(1, keepdims=True), aspect="auto", interpolation="nearest", extent=extent)
    below.set_yticks(range(len(words)), words, parse_math=False)
    below.set_xlabel("seconds")
    _save(figure, file)
