"""The blob: its format, and its batches. Only these are passed on here, since training loads this file.

The other files are the steps of preprocess.py from listed clips to a blob.
"""

from nanoaudio.blobs.batches import Batch, Plan, group, in_halves_if_need_be, pad, pad_samples, send
from nanoaudio.blobs.blob import INDEX, Blob, open_blob
