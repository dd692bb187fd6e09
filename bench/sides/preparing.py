"""Sides that turn a table of FLAC files into training data."""

import json
import os
from multiprocessing import Pool
from pathlib import Path

import soundfile

from bench.sides import Job, Result, timed


def ours(job: Job) -> Result:
    import matplotlib.backends.backend_agg  # noqa: F401
    import matplotlib.figure  # noqa: F401
    from nanoaudio.preprocess import main

    return timed(job, lambda: main([job.table, "--out", job.out]))


def _texts(job: Job) -> dict[str, str]:
    """By file."""
    rows = map(json.loads, Path(job.table).read_text().splitlines())
    return {f"{job.folder}/{row['audio']}": row["text"] for row in rows}


def _decode(file: str) -> None:
    soundfile.read(file, dtype="float32")


def decoding_alone(job: Job) -> Result:
    """The floor: decode every file, a process a core, and keep nothing."""

    def work() -> None:
        pool.map(_decode, _texts(job))

    with Pool() as pool:
        return timed(job, work)


def lhotse(job: Job) -> Result:
    """Manifests, then shards of 16-bit samples: lhotse's counterpart of a blob."""
    from lhotse import CutSet, RecordingSet, SupervisionSegment, SupervisionSet

    def work() -> None:
        texts = {Path(file).stem: text for file, text in _texts(job).items()}
        recordings = RecordingSet.from_dir(job.folder, "*.flac", num_jobs=job.threads)
        segments = (SupervisionSegment(r.id, r.id, 0, r.duration, text=texts[r.id]) for r in recordings)
        cuts = CutSet.from_manifests(recordings, SupervisionSet.from_segments(segments))
        os.mkdir(job.out)
        cuts.to_shar(job.out, {"recording": "wav"}, shard_size=250, num_jobs=job.threads)

    return timed(job, work)
