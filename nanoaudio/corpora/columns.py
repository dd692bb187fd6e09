"""Which column of a table holds what."""

import re
from collections.abc import Collection

from nanoaudio.textfiles.rows import column_name

_UNITS = ("", "_s", "_sec", "_secs", "_seconds", "_ms")


def _with_units(names: str) -> list[str]:
    return [name + unit for name in names.split() for unit in _UNITS]


COLUMNS = {  # the usual names for each role, in order of preference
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
CAPTION = re.compile(r"captions?_?\d*")


class Columns:
    """The usual names, with the user's own in their place."""

    def __init__(self, named: dict[str, str | None]) -> None:
        self.named = {role: column_name(name) for role, name in named.items() if name}
        self.names = COLUMNS | {role: [name] for role, name in self.named.items()}

    def find(self, role: str, names: Collection[str]) -> str:
        """The one of `names` that plays a role, or nothing."""
        return next((name for name in self.names[role] if name in names), "")

    def texts(self, names: Collection[str]) -> list[str]:
        """Every caption column, or else the one transcript column."""
        captions = [name for name in names if CAPTION.fullmatch(name)]
        if captions and "text" not in self.named:
            return captions
        transcript = self.find("text", names)
        return [transcript] if transcript else []

    def rate_header(self, names: Collection[str]) -> int:
        """2 with audio and text, 1 with audio alone, else 0."""
        if not self.find("audio", names):
            return 0
        return 2 if self.texts(names) else 1
