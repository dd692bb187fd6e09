"""An MP3 is frames end to end, with no container to say where they lie or whether some are missing."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice, pairwise
from typing import Any

from nanoaudio.audiofiles.source import Source

_ID3_HEADER_BYTES = 10
_XING = re.compile(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(?P<bytes>.{4})", re.DOTALL)  # flags, frames, bytes
_TAG = re.compile(rb"ID3[\x02-\x04]\0|APETAGEX|LYRICSBEGIN|\ATAG")
_SYNC = b"\xff\xe0"  # a frame starts with eleven set bits
_RATE_BITS = 0b1100  # of its third byte
_FRAMES_TO_TRUST = 3  # so many of one kind in a row are no chance


def lacks_bytes(source: Source) -> bool:
    """Whether a Xing header counts more bytes than follow it. If not, FFmpeg's duration may be a guess."""
    start = 0
    while source.read(start, 3) == b"ID3":
        tag_bytes = 0
        for byte in source.read(start + 6, 4):  # seven bits in each
            tag_bytes = tag_bytes << 7 | byte
        start += _ID3_HEADER_BYTES + tag_bytes
    xing = _XING.search(source.read(start, 4096))
    return xing is not None and int.from_bytes(xing["bytes"]) > source.size - start


def _kind(packet: Any) -> bytes:
    """What a stream's frames have in common: version, layer and sample rate. Empty if it starts as no frame does."""
    start = bytes(packet)[:3]
    if len(start) < 3 or start < _SYNC:
        return b""
    return start[:2] + bytes([start[2] & _RATE_BITS])


def _frames_within(strays: bytes, kind: bytes, frame_bytes: float) -> Iterator[Any]:
    """The frames of this kind, after a None for each further one that these bytes could have held."""
    import av

    third_bytes = bytes(byte for byte in range(256) if byte & _RATE_BITS == kind[2])
    header = re.compile(re.escape(kind[:2]) + b"[" + re.escape(third_bytes) + b"]")
    starts = [found.start() for found in header.finditer(strays)] + [len(strays)]
    n_lost = round(len(strays) / frame_bytes) - (len(starts) - 1)
    if _TAG.search(strays):  # it holds no audio, however long it is
        n_lost = 0
    yield from [None] * max(n_lost, bool(starts[0]))
    for start, end in pairwise(starts):
        yield av.Packet(strays[start:end])


def resynchronised(packets: Iterable[Any]) -> Iterator[Any]:
    """FFmpeg's packets, with None for each frame that is lost.

    After damage it takes chance bytes for headers, and so swallows sound frames too. Those are found again.
    """
    trusted = b""
    strays = bytearray()
    n_frames = n_bytes = 0  # of the sound ones
    for kind, run in groupby(packets, _kind):
        first = list(islice(run, _FRAMES_TO_TRUST))
        members = chain(first, run)  # noqa: B031
        is_sound = kind and (kind == trusted or not trusted or len(first) == _FRAMES_TO_TRUST)
        if not is_sound:
            strays += b"".join(map(bytes, members))
            continue
        if strays:
            yield from _frames_within(bytes(strays), kind, n_bytes / n_frames if kind == trusted else first[0].size)
            strays.clear()
        trusted = kind
        for packet in members:
            n_frames += 1
            n_bytes += packet.size
            yield packet
    if strays:  # as a rule padding or a tag
        yield from _frames_within(bytes(strays), trusted, len(strays)) if trusted else [None]
