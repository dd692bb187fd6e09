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


def _lhotse_recordings(path: Path, context: Context) -> dict[str, Any]:
    """The recordings that go with a file of supervisions."""
    beside = path.with_name(path.name.replace("supervisions", "recordings"))
    if beside == path or not beside.is_file():
        return {}
    values = [value for _, value, _ in json_values(context.read_lines(beside), beside)]
    return {str(value.get("id")): value for value in values if isinstance(value, dict)}


def is_lhotse(path: Path, first: Any) -> bool:
    if not isinstance(first, dict):
        return False
    is_cut = "supervisions" in first or first.get("type") == "MixedCut"
    return is_cut or "recording_id" in first and "supervisions" in path.name


def lhotse_rows(path: Path, values: list[Value], context: Context) -> Iterator[Row]:
    """A row for each supervision, whether in a cut or on its own. A cut with none is bare audio."""
    recordings = _lhotse_recordings(path, context)
    for line, value, fault in values:
        try:
            if fault:
                raise InputError(fault)
            if "recording_id" in value:
                yield Row(line, _lhotse_cells(value, recordings[value["recording_id"]], 0))
                continue
            for supervision in value["supervisions"] or [value | {"start": 0}]:
                yield Row(line, _lhotse_cells(supervision, value["recording"], float(value["start"])))
        except InputError as error:
            yield Row(line, fault=str(error))
        except (LookupError, TypeError, ValueError, AttributeError, StopIteration):
            yield Row(line, fault="not a Lhotse cut or supervision of one known recording; export unmixed cuts")


# ---- fairseq: a line with the audio's folder, then files and their lengths. The text is in a second file.


def is_fairseq(lines: list[str]) -> bool:
    if len(lines) < 2 or "\t" in lines[0].strip() or is_audio(lines[0].strip()):
        return False
    name, _, n_samples = lines[1].strip().partition("\t")
    return is_audio(name) and n_samples.isdecimal()


def _fairseq_texts(path: Path, n_rows: int, context: Context) -> list[str] | None:
    for suffix in (".wrd", ".ltr"):
        labels = path.with_suffix(suffix)
        if labels.is_file():
            texts = context.read_lines(labels)
            if len(texts) < n_rows or any(text.strip() for text in texts[n_rows:]):
                raise InputError(f"{labels}: it must have a line for each of the {n_rows} rows of {path.name}")
            if suffix == ".ltr":  # F O U R | S T A R T |
                return [text.replace(" ", "").replace("|", " ").strip() for text in texts]
            return texts
    return None


def fairseq_rows(path: Path, lines: list[str], context: Context) -> Iterator[Row]:
    root = lines[0].strip()
    listed = [(number, line) for number, line in enumerate(lines[1:], 2) if line.strip()]
    texts = _fairseq_texts(path, len(listed), context)
    for index, (number, line) in enumerate(listed):
        name = line.split("\t")[0]
        cells = {"audio": f"{root}/{name}" if root and not Path(name).is_absolute() else name}
        if texts:
            cells["text"] = texts[index]
        yield Row(number, cells)
