"""Decode any audio or video file to 16 kHz mono. Preprocessing and inference both read through here."""

from nanoaudio.audiofiles.reading import SUFFIXES, decode, read_audio
from nanoaudio.audiofiles.source import MAX_RATE, MIN_RATE
