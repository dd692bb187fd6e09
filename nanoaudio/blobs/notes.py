"""What the steps of preprocessing find on their way, for the report."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Notes:
    warnings: list[str] = field(default_factory=list)
    removed_signs: Counter[str] = field(default_factory=Counter)
