"""A .txt or .lab file: one transcript, or a line for each timed part."""

import re
from collections.abc import Iterator
from pathlib import Path

from nanoaudio.console import InputError
from nanoaudio.corpora.clips import Clip, Found, Skipped
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.times import seconds

_AUDACITY_LABEL = re.compile(r"(\d+[.,]\d+)\s+(\d+[.,]\d+)\s*(.*)")
_FREQUENCY_RANGE = "\\\t"  # Audacity puts one below a label
_COUNTED_TIMES = re.compile(r"\d+\s+\d{4,}\s+\D")  # HTK, TIMIT


def text_clips(path: Path, audio: str, context: Context) -> Iterator[Found]:
    lines = {source: line for source, line in context.filled_lines(path) if not line.startswith(_FREQUENCY_RANGE)}
    labels = {source: _AUDACITY_LABEL.fullmatch(line) for source, line in lines.items()}
    n_timed = sum(1 for label in labels.values() if label)
    if 2 * n_timed > len(lines):
        for source, label in labels.items():
            if label:
                yield Clip(source, audio, [label[3]], seconds(label[1], "start"), seconds(label[2], "end"))
            else:
                yield Skipped(source, "expected a start, an end and a label; mend the line")
    elif lines and all(_COUNTED_TIMES.match(line) for line in lines.values()):
        raise InputError("its lines start with times in unknown units; remove them, or write seconds")
    else:
        yield Clip(str(path.with_name(Path(audio).name)), audio, [" ".join(lines.values())])
