"""Recognise a table, a folder or a known corpus, and list its clips. No audio is decoded here."""

import argparse
import html
import math
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nanoaudio import textfiles
from nanoaudio.audiofiles import SUFFIXES
from nanoaudio.console import InputError, say


def _with_units(names: str) -> list[str]:
    return [name + unit for name in names.split() for unit in ("", "_s", "_sec", "_secs", "_seconds", "_ms")]


COLUMNS = {  # the usual names of each column, in order of preference
    "audio": """audio audio_filepath audio_path audio_file audio_filename file_name filename filepath file_path path
        file wav wav_filename wav_path wav_file recording clip ytid youtube_id track_id""".split(),
    "text": """text transcript transcription sentence normalized_text normalised_text normalized_transcription
        raw_transcription wrd words orthography label""".split(),
    "speaker": "speaker speaker_id client_id spk spk_id speaker_name".split(),
    "start": _with_units("start start_time begin begin_time onset tmin offset"),
    "end": _with_units("end end_time stop stop_time finish tmax"),
    "duration": _with_units("duration"),
    "split": "split subset set partition".split(),
    "model_labelled": ["model_labelled"],
}
_CAPTION = re.compile(r"captions?_?\d*")
_SPLITS = {
    "train": "train|training|development",
    "val": "val|valid|validation|dev",
    "test": "test|testing|eval|evaluation",
}
TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json")
_SIDECARS = (".srt", ".vtt", ".lab", ".txt")
MISSING = "no such audio file; check the path"


@dataclass(slots=True)
class Clip:
    source: str  # where it is listed, as file:line
    audio: str
    texts: list[str] = field(default_factory=list)  # none, one transcript, or any number of captions
    start: float = 0
    end: float | None = None
    speaker: str = ""
    split: str = ""
    maybe_cut: bool = False  # start and end count in a video, of which the file may hold just that part
    channel: int | None = None  # the one to decode, counted from 0; None mixes them all
    model_labelled: bool = False  # its text is a model's guess, so it must not be validated on
    embedded: Callable[[], bytes] | None = None  # fetches audio held inside a table; `audio` is then only a unique name


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _split_of(name: str) -> str:
    words = re.findall("[a-z]+", name.lower())
    return next((split for split, names in _SPLITS.items() if set(words) & set(names.split("|"))), "")


def _is_audio(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in SUFFIXES


def _seconds(value: Any, column: str) -> float:
    """Seconds from 1.5, 1,5 or 00:00:01.500."""
    try:
        parts = [float(part) for part in str(value).replace(",", ".").split(":")]
        if len(parts) > 3 or not all(0 <= part < math.inf for part in parts):
            raise ValueError
    except ValueError:
        raise InputError(f"{column} {value!r} is not a time; write seconds, as in 12.5") from None
    return sum(part * 60**i for i, part in enumerate(reversed(parts))) / (1000 if column.endswith("_ms") else 1)


def _text(value: Any) -> str:
    if isinstance(value, dict):  # MusCaps
        value = value.get("raw", value)
    if isinstance(value, (dict, list)):
        raise InputError("the text is a list or an object; write it as one string")
    return "" if value is None else str(value)


class Corpus:
    """The clips of any number of sources, and the rows that had to be left out."""

    def __init__(self, columns: dict[str, str | None] | None = None, encoding: str | None = None) -> None:
        self.clips: list[Clip] = []
        self.skipped: list[dict[str, str]] = []
        self.skipped_splits: list[str] = []  # of those rows; empty where it is not known
        self.captions = False  # whether a table had caption columns
        self.tables: list[Path] = []
        self._named = {role: [textfiles.column_name(name)] for role, name in (columns or {}).items() if name}
        self._columns = COLUMNS | self._named
        self.encoding = encoding
        self._listings: dict[Path, dict[str, list[str]]] = {}
        self._moved: dict[Path, str] = {}
        self._sidecars: dict[Path, str] = {}
        self._videos: dict[Path, dict[str, list[Path]]] = {}

    def add(self, source: str | Path) -> list[Clip]:
        """Read one source, and return the clips that it added."""
        path, first, n_skipped = Path(source).expanduser(), len(self.clips), len(self.skipped)
        if path.is_dir():
            self._folder(path, "", set())
            labelled = {clip.audio for clip in self.clips[first:] if clip.texts}
            self.clips[first:] = [clip for clip in self.clips[first:] if clip.texts or clip.audio not in labelled]
        elif not path.is_file():
            raise InputError(f"{path}: no such file or folder; check the path")
        elif _is_audio(path.name):
            self._recording(path, "")
        elif not self._table(path, ""):
            raise InputError(
                f"{path}: found no rows under a header with an audio column ({', '.join(self._columns['audio'][:6])}); "
                "add them, or name your columns with --audio-column and --text-column"
            )
        if len(self.clips) == first and len(self.skipped) == n_skipped:
            raise InputError(f"{path}: found no clips in it; give a table with rows, or a folder with audio")
        return self.clips[first:]

    def skip(self, source: str, reason: str, split: str = "") -> None:
        self.skipped.append({"source": source, "reason": reason})
        self.skipped_splits.append(split)

    def _lines(self, path: Path) -> Iterator[tuple[str, str]]:
        lines = textfiles.read_lines(path, self.encoding)
        return ((f"{path}:{number}", line.strip()) for number, line in enumerate(lines, 1) if line.strip())

    # ---- Finding the file that a name means

    def _lookalikes(self, folder: Path, name: str) -> list[str]:
        """Entries that match but for case and Unicode form; audio also matches without its extension."""
        if folder not in self._listings:
            listing = self._listings[folder] = {}
            for entry in sorted(os.listdir(folder)) if os.path.isdir(folder) else []:
                for key in {entry, os.path.splitext(entry)[0] if _is_audio(entry) else entry}:
                    listing.setdefault(_fold(key), []).append(entry)
        return self._listings[folder].get(_fold(name), [])

    def _find(self, name: str, *folders: Path) -> Path:
        path = Path(os.path.expanduser(name.replace("\\", "/")))
        moved = path.is_absolute() or re.match("[A-Za-z]:", name)  # written on another machine: try its tails
        for parts in [path.parts[i:] for i in range(len(path.parts) if moved else 1)]:
            for found in (*folders, Path()) if parts else ():
                if os.path.isfile(found.joinpath(*parts)):
                    return self._claim(found.joinpath(*parts), name, parts != path.parts)
                for part in parts[:-1]:
                    found /= part if os.path.isdir(found / part) else next(iter(self._lookalikes(found, part)), part)
                stem = os.path.splitext(parts[-1])[0] if _is_audio(parts[-1]) else parts[-1]
                matches = self._lookalikes(found, parts[-1]) or self._lookalikes(found, stem)
                if len(matches := [match for match in matches if _is_audio(match)]) > 1:
                    raise InputError(f"{name} could be {' or '.join(matches)}; write the whole name")
                if matches:
                    return self._claim(found / matches[0], name, parts != path.parts)
        raise InputError(f"{name}: {MISSING}")

    def _claim(self, file: Path, name: str, guessed: bool) -> Path:
        if guessed and self._moved.setdefault(file, name) != name:
            raise InputError(f"{name} and {self._moved[file]} do not exist, and both could mean {file}; mend the paths")
        return file

    def _find_video(self, video: str, start: float, folder: Path) -> Path:
        """A download named after a YouTube id (11 characters), with or without a prefix or its times."""
        if folder not in self._videos:
            index = self._videos[folder] = {}
            for file in sorted(folder.rglob("*")):
                for key in {file.stem[:11], file.stem[1:12], *re.findall(r"\[(.{11})\]", file.stem)}:
                    index.setdefault(key, []).extend([file] if _is_audio(file.name) else [])
        files = self._videos[folder].get(video, [])
        times = {file: [float(n) for n in re.findall(r"\d+(?:\.\d+)?", file.stem.split(video)[-1])] for file in files}
        for file in files:
            if not times[file] or times[file][0] in (start, start * 1000):
                return file
        raise InputError(f"{video}: {MISSING}")

    def _list(self, source: str, name: str, folders: list[Path], **fields: Any) -> None:
        try:
            self.clips.append(Clip(source, os.path.abspath(self._find(name, *folders)), **fields))
        except InputError as error:
            self.skip(source, str(error), fields.get("split", ""))

    # ---- Tables

    def _rate_header(self, names: Any) -> int:
        return int(any(name in names for name in self._columns["audio"])) * (1 + bool(self._text_columns(names)))

    def _text_columns(self, names: Any) -> list[str]:
        captions = [name for name in names if _CAPTION.fullmatch(name) and "text" not in self._named]
        return captions or [name for name in self._columns["text"] if name in names][:1]

    def _rows(self, path: Path, folders: list[Path]) -> textfiles.Rows | None:
        def is_row(row: dict[str, str]) -> bool:
            name = next((row[column].strip(' "') for column in self._columns["audio"] if column in row), "")
            return _is_audio(name) or bool(name) and any(self._lookalikes(folder, name) for folder in folders)

        lines = textfiles.read_lines(path, self.encoding)
        first = next((line for line in lines if line.strip()), "")
        if path.suffix.lower() in TABLES[2:] or first.lstrip().startswith("{"):
            return textfiles.json_rows(lines, path)
        header = textfiles.find_header(lines, self._rate_header)
        if header and (self._text_columns(header[2]) or not any(map(_is_audio, first.split(header[1])))):
            index, delimiter, names = header
            used = [name for columns in self._columns.values() for name in columns if names.count(name) > 1]
            if used:
                raise InputError(f"{path}:{index + 1}: two columns are named {used[0]}; rename one")
            common_voice = delimiter == "\t" and "client_id" in names and '"' not in lines[index]
            return textfiles.delimited_rows(lines, index + 1, delimiter, names, None if common_voice else is_row)
        for delimiter in "|\t;,":  # no header: the audio, then its text. LJSpeech adds the text with numbers spelt out.
            if delimiter in first and is_row({"audio": first.split(delimiter)[0]}):
                if delimiter == "|":
                    pairs = [cells[1:] for line in lines if len(cells := line.lower().split("|")) == 3]
                    names_alone = sum(len(b.split()) == 1 and a[:2] != b[:2] and not a.isdigit() for a, b in pairs)
                    third = "speaker" if 2 * names_alone > len(pairs) else "text"
                    return textfiles.delimited_rows(lines, 0, "|", ["audio", "transcript", third], None)
                return textfiles.delimited_rows(lines, 0, delimiter, ["audio", "text"], is_row)
        if is_row({"audio": first}):  # a plain list of files
            return ((number, {"audio": line.strip()}) for number, line in enumerate(lines, 1) if line.strip())
        return None

    def _table(self, path: Path, split: str, needs_text: bool = False) -> bool:
        """Add a table's rows. False if it is not a table of audio."""
        home = path.parent
        below = ["clips", "wavs", "wav", "audio", path.stem, path.stem.rpartition("_")[2]]
        folders = [home, *(home / name for name in below if (home / name).is_dir())]
        rows = list(self._rows(path, folders) or [])
        names = list(dict.fromkeys(name for _, row in rows if isinstance(row, dict) for name in row))
        if self._rate_header(names) < 1 + needs_text:
            return False
        for role, (name,) in self._named.items():
            if name not in names:
                raise InputError(f"{path}: no column is named {name}; give --{role}-column one of {', '.join(names)}")
        texts = self._text_columns(names)
        if not texts and (others := set(names) - {"", *(name for known in COLUMNS.values() for name in known)}):
            say(f"warning: {path}: no text column; if it is one of {', '.join(sorted(others))}, use --text-column")
        self.captions |= any(map(_CAPTION.fullmatch, texts))
        self.tables.append(path)
        for number, row in rows:
            if isinstance(row, str):
                self.skip(f"{path}:{number}", row, split)
                continue
            own = _split_of(str(next(filter(None, map(row.get, COLUMNS["split"])), ""))) or split
            try:
                self.clips.append(self._row(f"{path}:{number}", row, bool(texts), folders, own))
            except InputError as error:
                self.skip(f"{path}:{number}", str(error), own)
        return True

    def _row(self, source: str, row: dict[str, Any], labelled: bool, folders: list[Path], split: str) -> Clip:
        filled = [name for name, cell in row.items() if cell not in ("", None)]
        column = {role: next((name for name in names if name in filled), "") for role, names in self._columns.items()}
        column["end"] = column["end"] or next(
            (n for n in filled if n.startswith("offset") and n != column["start"]), ""
        )
        cells = [row[name] for name in self._text_columns(row)]
        if cells == [""] and row.get("transcript"):  # LJSpeech-style sets often leave the spelt-out text empty
            cells = [row["transcript"]]
        if not column["audio"] or labelled and not cells:
            raise InputError(f"the row has no {'text' if column['audio'] else 'audio'}; fill it in")
        if self.captions and cells and isinstance(cells[0], list):
            cells = cells[0]
        start, end, duration = (
            _seconds(row[column[role]], column[role]) if column[role] else None for role in ("start", "end", "duration")
        )
        if start is None and (end or duration) and row.keys() & self._columns["start"]:
            raise InputError("the row has no start; fill it in, with 0 for the beginning")
        if end is None and start is not None and duration is not None:  # a duration alone only describes the file
            end = start + duration
        name = row[column["audio"]]
        name = str(name.get("path", "") if isinstance(name, dict) else name)
        if video := column["audio"] in ("ytid", "youtube_id"):
            audio, end = self._find_video(name, start or 0, folders[0]), end or (start or 0) + 10
        elif "is_valid_subset" in row and (folders[0] / "audio" / name.replace(".mp3", ".2min.mp3")).is_file():
            audio = folders[0] / "audio" / name.replace(".mp3", ".2min.mp3")  # Song Describer
        else:
            audio = self._find(name, *folders)
        if end is not None and end <= (start or 0):
            raise InputError(f"it ends at {end:g} s, not after its start; mend the times")
        speaker = str(row[column["speaker"]]) if column["speaker"] else ""
        clip = Clip(source, os.path.abspath(audio), list(map(_text, cells)), start or 0, end, speaker, split, video)
        clip.model_labelled = str(row.get("model_labelled")).lower() in ("true", "1", "yes")
        return clip

    # ---- Folders

    def _folder(self, folder: Path, split: str, seen: set[Path]) -> None:
        if folder.resolve() in seen:  # a link that leads back
            return
        seen.add(folder.resolve())
        entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))
        if (folder / "wav.scp").is_file():
            return self._kaldi(folder, split)
        if lists := sorted(folder.glob("etc/*.fileids")):
            return self._sphinx(folder, lists)
        if self._tables_in(folder, entries, split):
            return None
        transcripts = [entry for entry in entries if entry.name.endswith(".trans.txt")]  # LibriSpeech
        for source, line in (numbered for file in transcripts for numbered in self._lines(file)):
            name, *text = line.split(maxsplit=1)
            self._list(source, name, [folder], texts=text or [""], speaker=name.split("-")[0], split=split)
        for entry in entries:
            if entry.is_dir():
                if not (entry / "index.pt").exists():  # an earlier blob is no more data
                    self._folder(entry, _split_of(entry.name.split(" ")[0]) or split, seen)
            elif _is_audio(entry.name) and entry.suffix != ".npy" and not transcripts:
                self._recording(entry, split)
        return None

    def _tables_in(self, folder: Path, entries: list[Path], split: str) -> bool:
        """Read the tables that list a folder's audio, if it has any."""
        tables = [entry for entry in entries if entry.suffix.lower() in TABLES and entry.is_file()]
        loose = [e for e in entries if e.suffix == ".txt" and e.is_file() and not self._lookalikes(folder, e.stem)]
        validated = [table for table in tables if table.name == "validated.tsv"]  # Common Voice
        own_splits = [table for table in tables if _split_of(table.stem)]
        complete = validated or any(_split_of(table.stem) == "train" for table in own_splits)
        for choice in own_splits if complete else [], validated, tables, loose if len(loose) < 5 else []:
            read = []
            for table in choice:
                try:
                    read += [table.name] * self._table(table, _split_of(table.stem) or split, needs_text=True)
                except InputError as error:  # it may have nothing to do with the audio
                    if table in own_splits or table.stem.lower() in ("metadata", "manifest", "validated"):
                        raise
                    say(f"warning: not read: {error}")
            if read:
                unread = ", ".join(table.name for table in tables if table.name not in read)
                say(f"{folder}: read {', '.join(read)}" + f"; not {unread}" * bool(unread))
                return True
        for table in tables:
            if table.suffix.lower() in TABLES[:3]:
                say(f"warning: {table}: no audio and text columns; to use it, give --audio-column and --text-column")
        return False

    def _recording(self, audio: Path, split: str) -> None:
        """An audio file, with the text that lies beside it if there is any."""
        names = [name + suffix for suffix in _SIDECARS for name in (audio.stem, audio.name)]
        found = [match for name in names for match in self._lookalikes(audio.parent, name)]
        if not found:  # subtitles often carry their language: talk.en.vtt
            tagged = re.compile(re.escape(_fold(audio.stem)) + r"\.[a-z]{2,3}(-\w+)?\.(srt|vtt)")
            subtitles = self._listings.setdefault(audio.parent / "*.srt", {})
            if not subtitles:
                subtitles[""] = [name for name in self._listings[audio.parent] if name.endswith(_SIDECARS[:2])]
            found = [self._listings[audio.parent][name][0] for name in subtitles[""] if tagged.fullmatch(name)]
            if len(found) > 1:
                reason = f"it has subtitles {' and '.join(found)}; keep the spoken language's"
                return self.skip(str(audio), reason, split)
        if not found:
            return self.clips.append(Clip(str(audio), os.path.abspath(audio), split=split))
        sidecar = audio.parent / found[0]
        try:
            if (other := self._sidecars.setdefault(sidecar, audio.name)) != audio.name:
                raise InputError(f"it is the text of {other}, so {audio.name} is left out; rename them if they differ")
            if sidecar.suffix.lower() in _SIDECARS[:2]:
                return self._subtitles(sidecar, audio, split)
            lines = dict(self._lines(sidecar))
        except InputError as error:
            return self.skip(str(sidecar), str(error), split)
        lines = {source: line for source, line in lines.items() if not line.startswith("\\\t")}  # frequency ranges
        timed = {source: re.fullmatch(r"(\d+[.,]\d+)\s+(\d+[.,]\d+)\s*(.*)", line) for source, line in lines.items()}
        if 2 * sum(map(bool, timed.values())) > len(lines):  # Audacity's labels: start, end, text
            for source, cue in timed.items():
                if cue:
                    start, end = _seconds(cue[1], "start"), _seconds(cue[2], "end")
                    self.clips.append(Clip(source, os.path.abspath(audio), [cue[3]], start, end, split=split))
                else:
                    self.skip(source, "expected a start, an end and a label; mend the line", split)
        elif lines and all(re.match(r"\d+\s+\d{4,}\s+\D", line) for line in lines.values()):  # HTK, TIMIT
            self.skip(str(sidecar), "its lines start with times in unknown units; remove them, or write seconds", split)
        else:
            self.clips.append(Clip(str(audio), os.path.abspath(audio), [" ".join(lines.values())], split=split))
        return None

    def _subtitles(self, path: Path, audio: Path, split: str) -> None:
        lines = textfiles.read_lines(path, self.encoding)
        rolling = any(re.search(r"<\d\d:[\d:.]+><c>", line) for line in lines)  # YouTube repeats the line before
        lines = lines if rolling else [line.strip() for line in lines]
        cues = [index for index, line in enumerate(lines) if "-->" in line]
        if not cues:
            raise InputError("it has no cues; export the subtitles again")
        for index, following in zip(cues, [*cues[1:], len(lines) + 1], strict=True):
            body = lines[index + 1 : following]
            body = body[: body.index("")] if "" in body else body[:-1] if body and body[-1].isdigit() else body
            if rolling and not (body := [line for line in body[1:] if line.strip()]):
                continue
            text = html.unescape(re.sub(r"<[^>]*>|\{\\[^}]*\}|\[[^]]*\]", "", " ".join(body)))  # tags, [applause]
            start, _, end = lines[index].partition("-->")
            try:
                times = _seconds(start.strip(), "start"), _seconds("".join(end.split()[:1]), "end")
                self.clips.append(Clip(f"{path}:{index + 1}", os.path.abspath(audio), [text], *times, split=split))
            except InputError as error:
                self.skip(f"{path}:{index + 1}", str(error), split)

    def _kaldi(self, folder: Path, split: str) -> None:
        def table(name: str) -> dict[str, tuple[str, str]]:
            rows: dict[str, tuple[str, str]] = {}
            for source, line in self._lines(folder / name) if (folder / name).is_file() else []:
                key, *rest = line.split(maxsplit=1)
                if key in rows:
                    raise InputError(f"{source}: {key} is listed twice; keep one")
                rows[key] = source, "".join(rest)
            return rows

        recordings, texts, speakers, segments = map(table, ("wav.scp", "text", "utt2spk", "segments"))
        for key in sorted(texts.keys() - (segments or recordings).keys()):
            self.skip(texts[key][0], f"{key} is not in {'segments' if segments else 'wav.scp'}; add it", split)
        for key, (source, rest) in (segments or recordings).items():
            try:
                recording, *times = rest.split() if segments and rest else [key, "0", "-1"]
                if recording not in recordings or len(times) < 2:
                    raise InputError("expected an utterance, a recording from wav.scp, a start and an end")
                if (name := recordings[recording][1]).endswith("|"):
                    raise InputError("wav.scp gives a command, and commands are never run; list the file's path")
                start, end = _seconds(times[0], "start"), None if times[1] == "-1" else _seconds(times[1], "end")
            except InputError as error:
                self.skip(source, str(error), split)
                continue
            text, speaker = [texts.get(key, ("", ""))[1]] if texts else [], speakers.get(key, ("", ""))[1]
            folders = [folder, *folder.absolute().parents[:2]]  # recipes write paths from two levels up
            self._list(source, name, folders, texts=text, start=start, end=end, speaker=speaker, split=split)

    def _sphinx(self, folder: Path, lists: list[Path]) -> None:
        for fileids in lists:
            texts = {}
            for _, line in self._lines(fileids.with_suffix(".transcription")):
                text, _, name = line.rpartition("(")
                texts[name.rstrip(")").split("/")[-1]] = re.sub(r"</?s>|<sil>|\+\+\w+\+\+|\(\d\)", "", text)
            for source, name in self._lines(fileids):
                text, speaker, split = texts.get(Path(name).name, ""), Path(name).parent.name, _split_of(fileids.stem)
                self._list(source, name, [folder / "wav"], texts=[text], speaker=speaker, split=split)


def add_source_flags(parser: argparse.ArgumentParser) -> None:
    """The flags that say how to read a source, for every command that takes one."""
    group = parser.add_argument_group("reading sources")
    for role in ("audio", "text", "speaker"):
        group.add_argument(f"--{role}-column", metavar="NAME", help=f"the {role} column, if its name is unusual")
    group.add_argument("--encoding", help="of text files that are not Unicode, such as cp1251")


def open_corpus(args: argparse.Namespace) -> Corpus:
    """An empty corpus that reads its sources as the flags say."""
    columns = {role: getattr(args, f"{role}_column") for role in ("audio", "text", "speaker")}
    return Corpus(columns, args.encoding)
