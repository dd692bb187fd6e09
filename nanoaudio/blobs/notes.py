"""What the steps of preprocessing find on their way, for the report."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field


@dataclass
class Notes:
    warnings: list[str] = field(default_factory=list)
    removed_signs: Counter[str] = field(default_factory=Counter)
    left_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # sound clips, by the reason
    held_out_by: str = ""  # speaker, recording or clip, if validation was split off
