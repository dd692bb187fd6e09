"""The record of a model's training data: the identities of clips and their speakers, with no path, text or sound."""

from dataclasses import dataclass, field, fields
from typing import Any

from nanoaudio.blobs import identity
from nanoaudio.blobs.identity import Sounds


@dataclass(frozen=True)
class DataRecord:
    """It includes that of any model of ours which this one was started from."""

    trained: Sounds = field(default_factory=Sounds)  # with their text
    pretrained: Sounds = field(default_factory=Sounds)  # as unlabelled audio
    validated: Sounds = field(default_factory=Sounds)  # they chose its best checkpoint
    is_complete: bool = True  # not if it, or a model that it was started from, is of version 0.2 or before
    speakers: frozenset[str] = frozenset()  # of the clips that it was trained on

    def __or__(self, other: "DataRecord") -> "DataRecord":
        sets = {name: getattr(self, name) | getattr(other, name) for name in _SETS}
        is_complete = self.is_complete and other.is_complete
        return DataRecord(**sets, is_complete=is_complete, speakers=self.speakers | other.speakers)

    def packed(self) -> dict[str, Any]:
        """As a run's data record holds it."""
        sets = {name: identity.pack(getattr(self, name)) for name in _SETS}
        return sets | {"is_complete": self.is_complete, "speakers": sorted(self.speakers)}

    @classmethod
    def of(cls, checkpoint: dict[str, Any]) -> "DataRecord":
        packed = checkpoint.get("experience")
        if packed is None:
            return cls(is_complete=False)
        sets = {name: Sounds(identity.unpack(packed[name])) for name in _SETS}
        return cls(**sets, is_complete=packed["is_complete"], speakers=frozenset(packed.get("speakers", ())))


_SETS = [part.name for part in fields(DataRecord) if part.type is Sounds]
