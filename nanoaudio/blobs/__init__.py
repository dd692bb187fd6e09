"""The machinery behind preprocess.py: each step from listed clips to a blob, and from a blob to batches."""

from nanoaudio.blobs.batches import Batch, Plan, fetch, group, in_halves_if_need_be, pad, pad_samples, send
from nanoaudio.blobs.blob import INDEX, Blob, open_blob
from nanoaudio.blobs.decoding import MIN_SECONDS, SILENCE, clip_reader, cut, store_audio
from nanoaudio.blobs.labels import merge_captions, normalise_labels
from nanoaudio.blobs.notes import Notes
from nanoaudio.blobs.report import check_losses
from nanoaudio.blobs.splits import drop_leaked_tracks, hold_out
from nanoaudio.blobs.writing import publish, writing

__all__ = [
    "INDEX",
    "MIN_SECONDS",
    "SILENCE",
    "Batch",
    "Blob",
    "Notes",
    "Plan",
    "check_losses",
    "clip_reader",
    "cut",
    "drop_leaked_tracks",
    "fetch",
    "group",
    "in_halves_if_need_be",
    "hold_out",
    "merge_captions",
    "normalise_labels",
    "open_blob",
    "pad",
    "pad_samples",
    "publish",
    "send",
    "store_audio",
    "writing",
]
