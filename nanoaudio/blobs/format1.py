"""Blobs of format 1, whose shards are torch files, and whose index has no digests and does not name the recordings."""

import json
from pathlib import Path
from typing import Any

from nanoaudio import SAMPLE_RATE
from nanoaudio.console import say


def origins(manifest: Path, texts: list[str], splits: list[str], lengths: list[int]) -> list[dict[str, Any]]:
    """Where each clip came from. Only the manifest knows, and it is believed only if it still matches the index."""
    expected = [(text, split, n / SAMPLE_RATE) for text, split, n in zip(texts, splits, lengths, strict=True)]
    names = [f"{manifest.parent}:{i + 1}" for i in range(len(texts))]
    try:
        rows = [json.loads(line) for line in manifest.read_bytes().splitlines()]
        if [(row["text"], row["split"], row["seconds"]) for row in rows] == expected:
            kept = [{key: row[key] for key in ("audio", "start", "end", "speaker")} for row in rows]
            return [{"source": name, **row} for name, row in zip(names, kept, strict=True)]
    except (OSError, ValueError, KeyError, TypeError):
        pass
    say(f"warning: {manifest} is missing or edited, so clips go by number; run preprocess.py again to name them")
    return [{"source": name, "audio": name} for name in names]
