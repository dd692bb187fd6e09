"""Rows from the manifests of Lhotse and fairseq, which spread a clip over several objects or files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nanoaudio.console import InputError
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.paths import is_audio
from nanoaudio.textfiles.json_values import Value, json_values
from nanoaudio.textfiles.rows import Row

# ---- Lhotse


def _lhotse_cells(supervision: dict[str, Any], recording: dict[str, Any], offset: float) -> dict[str, Any]:
    if recording.get("transforms"):
        raise InputError("its recording is transformed; export the cuts before they are perturbed or resampled")
    channel = supervision.get("channel", "0")
    channels = channel if isinstance(channel, list) else [channel]
    source = next(source for source in recording["sources"] if channels[0] in source["channels"])
    if source["type"] != "file":
        raise InputError(f"its audio is a {source['type']}, and only files are read; save the audio as files")
    cells = {"audio": source["source"], "start": offset + float(supervision["start"])}
    cells |= {key: supervision[key] for key in ("duration", "text", "speaker") if key in supervision}
    if len(channels) == 1 and len(source["channels"]) > 1:
        cells["channel_index"] = source["channels"].index(channels[0])
    return cells


def is_lhotse(path: Path, first: Any) -> bool:
    if not isinstance(first, dict):
        return False
    is_cut = "supervisions" in first or first.get("type") == "MixedCut"
    return is_cut or "recording_id" in first and "supervisions" in path.name


def lhotse_rows(path: Path, values: list[Value], context: Context) -> Iterator[Row]:
    """A row for each supervision, whether in a cut or on its own. A cut with none is unlabelled audio."""
    beside = path.with_name(path.name.replace("supervisions", "recordings"))
    listed = json_values(context.read_lines(beside), beside) if beside != path and beside.is_file() else []
    recordings = {str(value.get("id")): value for _, value, _ in listed if isinstance(value, dict)}
    for line, value, fault in values:
        try:
            if "recording_id" in value:
                yield Row(line, _lhotse_cells(value, recordings[value["recording_id"]], 0))
                continue
            for supervision in value["supervisions"] or [value | {"start": 0}]:
                yield Row(line, _lhotse_cells(supervision, value["recording"], float(value["start"])))
        except InputError as error:
            yield Row(line, fault=str(error))
        except (LookupError, TypeError, ValueError, AttributeError, StopIteration):
            yield Row(line, fault=fault or "not a Lhotse cut or supervision of one recording; export unmixed cuts")


# ---- fairseq: a line with the audio's folder, then files and their lengths. The text is in a second file.


def is_fairseq(lines: list[str]) -> bool:
    if len(lines) < 2 or "\t" in lines[0].strip() or is_audio(lines[0].strip()):
        return False
    name, _, n_samples = lines[1].strip().partition("\t")
    return is_audio(name) and n_samples.isdecimal()


def fairseq_rows(path: Path, lines: list[str], context: Context) -> list[Row]:
    root = Path(lines[0].strip())
    listed = [(number, line.split("\t")[0]) for number, line in enumerate(lines[1:], 2) if line.strip()]
    rows = [Row(number, {"audio": str(root / name)}) for number, name in listed]
    if labels := next(filter(Path.is_file, map(path.with_suffix, (".wrd", ".ltr"))), None):
        texts = context.read_lines(labels)
        if len(texts) < len(rows) or any(map(str.strip, texts[len(rows) :])):
            raise InputError(f"{labels}: it must have a line for each of the {len(rows)} rows of {path.name}")
        for row, text in zip(rows, texts, strict=False):  # letters are written as F O U R | S T A R T |
            row.cells["text"] = text.replace(" ", "").replace("|", " ").strip() if labels.suffix == ".ltr" else text
    return rows
