"""Which column of a table holds what."""

import re
from collections.abc import Collection

from nanoaudio.corpora.times import UNITS
from nanoaudio.textfiles.rows import column_name


def _with_units(names: str) -> list[str]:
    return [name + unit for name in names.split() for unit in UNITS]


COLUMNS = {  # the usual names for each role, in order of preference
    "audio": """audio audio_filepath audio_path audio_file audio_filename file_name filename filepath file_path path
        file wav wav_filename wav_path wav_file recording clip ytid youtube_id track_id""".split(),
    "text": """text transcript transcription sentence normalized_text normalised_text normalized_transcription
        raw_transcription wrd words orthography label text_tn text_filepath text_path transcript_path txt""".split(),
    "speaker": "speaker speaker_id client_id spk spk_id speaker_name".split(),
    "start": _with_units("start start_time begin begin_time onset tmin offset"),
    "end": _with_units("end end_time stop stop_time finish tmax"),
    "duration": _with_units("duration"),
    "split": "split partition subset set".split(),
    "channel": ["channel_index", "channel", "channel_id"],
    "tier": ["tier"],
    "model_labelled": ["model_labelled", "model_labeled"],
    "corrected_draft": ["corrected_draft"],
}
CAPTION = re.compile(r"captions?_?\d*")
_NO_COLUMN = "none"


class Columns:
    """The usual names, with the user's own in their place."""

    def __init__(self, named: dict[str, str | None]) -> None:
        self.named = {role: column_name(name) for role, name in named.items() if name}
        self.names = COLUMNS | {role: [name] for role, name in self.named.items()}
        self.named = {role: name for role, name in self.named.items() if name != _NO_COLUMN}
        self.numbered = {role: int(name) for role, name in self.named.items() if re.fullmatch("[1-9][0-9]{0,3}", name)}
        self._roles: dict[tuple[str, ...], dict[str, str]] = {}

    def without_numbers(self) -> "Columns":
        return Columns({role: name for role, name in self.named.items() if role not in self.numbered})

    def find(self, role: str, names: Collection[str]) -> str:
        """The one of `names` that plays a role, or nothing."""
        return next((name for name in self.names[role] if name in names), "")

    def roles(self, names: Collection[str]) -> dict[str, str]:
        """The column that plays each role, or nothing."""
        key = tuple(names)
        if key not in self._roles:
            roles = {role: self.find(role, names) for role in COLUMNS}
            if not roles["end"]:  # after an onset, an offset is the end
                offsets = [name for name in names if name.startswith("offset") and name != roles["start"]]
                roles["end"] = offsets[0] if offsets else ""
            self._roles[key] = roles
        return self._roles[key]

    def texts(self, names: Collection[str]) -> list[str]:
        """Every caption column, or else the one transcript column."""
        captions = [name for name in names if CAPTION.fullmatch(name)]
        if captions and "text" not in self.named:
            return captions
        transcript = self.find("text", names)
        return [transcript] if transcript else []

    def unknown(self, names: Collection[str]) -> list[str]:
        """The columns that play no role."""
        known = {"", *self.texts(names), *self.roles(names).values()}.union(*COLUMNS.values())
        return [name for name in names if name not in known]

    def is_timed_text(self, names: Collection[str]) -> bool:
        """Whether the table could be the transcript of one recording."""
        texts = self.texts(names)
        if texts == ["label"] and "text" not in self.named:  # as likely to say who speaks, or whether anyone does
            return False
        return bool(texts and (self.find("start", names) or self.find("end", names)))

    def rate_header(self, names: Collection[str]) -> int:
        """How sure it is that a line is the header: most with audio and text, least with audio alone."""
        has_audio = self.find("audio", names)
        if has_audio and self.texts(names):
            return 3
        if self.is_timed_text(names):
            return 2
        return 1 if has_audio else 0
