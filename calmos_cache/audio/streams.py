"""The streams of an audio file, located by signature. A concatenation of files has several."""

import io
import re
from collections.abc import Buffer, Iterator
from itertools import chain, islice, pairwise
from typing import BinaryIO, NamedTuple

import numpy as np

from calmos_cache.common.errors import CalmosError

HEADER_BYTES = 1024
TRUNCATED = "it is shorter than its header says (truncated)"
INCOMPLETE_PACKET = "its last packet is incomplete (truncated)"
APPENDED_FRAMES = "it has MP3 or AAC audio appended in another format (convert each stream, then concatenate them)"

_CHUNK_BYTES = 1 << 20
_MAX_MPEG_CANDIDATES = 32
_MAX_MPEG_PADDING_BYTES = 4096

# Pattern, and its offset from the start of the stream. Each is too long to occur in samples by chance.
_SIGNATURES = [
    (re.compile(pattern, re.DOTALL), offset)
    for pattern, offset in [
        (rb"RIFF(?<!riffRIFF)....WAVE", 0),  # FLAC can store a WAV header in a block named riff
        (rb"fLaC[\0\x80]\0\0\x22", 0),
        (rb"OggS\0\x02\0{8}", 0),
        (rb"ftyp(?<=\0\0\0.ftyp)(?!hei|mif|avi)[ -~]{4}", 4),  # not an embedded HEIF or AVIF image
        (rb"\x1a\x45\xdf\xa3.{1,40}?\x42\x82.{1,8}?(?:webm|matroska)", 0),
        (rb"RF64....WAVE", 0),
        (rb"riff\x2e\x91\xcf\x11\xa5\xd6", 0),
        (rb"FORM....AIF[FC]", 0),
        (rb"caff\0\x01\0\0desc", 0),
        (rb"NIST_1A\n", 0),
        (rb"\.snd\0\0......\0\0\0[\x01-\x1b]\0", 0),
        (rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11", 0),  # ASF
    ]
]
_WAV, _FLAC, _OGG, _MP4, _MATROSKA = _SIGNATURES[:5]
_ID3_TAG = re.compile(rb"ID3[\x02-\x04]\0")
_MPEG_START = re.compile(_ID3_TAG.pattern + rb"|\xff[\xe2-\xe7\xf2-\xf7\xfa-\xff](?=[\x10-\xef])")
_MPEG_LENGTH_HEADER = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]..\0{9,32}(?:Xing|Info)", re.DOTALL)
_ADTS_SYNC = re.compile(rb"\xff[\xf1\xf9]")
_ADTS_OR_MP3_SYNC = re.compile(rb"\xff[\xf1\xf9\xe2\xe3\xf2\xf3\xfa\xfb]")
_MIN_FRAME_RUN = 6  # consecutive frames, too many to occur by chance
_MPEG1_KBPS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MPEG2_KBPS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)


class UnusableAudioError(CalmosError):
    """The reason alone, with no path. Revisions store it, so rewording it changes their content."""


class Decoder(NamedTuple):
    rate: int
    channels: int
    declared_duration: float  # seconds, by the first stream's header; 0 if it has none
    blocks: Iterator[np.ndarray]  # float32 [samples, channels]; raises at its end if the file is incomplete
    is_seekable: bool = False  # whether `read_frame_range` gives the same samples
    is_integer: bool = False  # if so, every sample is finite


class StreamReader(io.RawIOBase):
    """Bytes `start` to `stop` of `file`, as a read-only file. `header` replaces the first of them."""

    def __init__(self, file: BinaryIO, start: int, stop: int, header: bytes = b"") -> None:
        self._file, self._start, self._header, self._position = file, start, header, 0
        self.size = stop - start
        self.reported_size = self.size  # what a seek to the end reports
        self.padding = range(0)  # offsets past `size` that read as zeros
        self.largest_short_read = 0  # bytes requested

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self.reported_size)[whence])
        return self._position

    def readinto(self, buffer: Buffer) -> int:
        view, position = memoryview(buffer), self._position
        if position < len(self._header):
            data = self._header[position : position + len(view)]
            data += self._read_bytes(position + len(data), len(view) - len(data))
        elif position in self.padding:
            data = bytes(min(len(view), self.padding.stop - position))
        else:
            data = self._read_bytes(position, len(view))
        if len(data) < len(view):
            self.largest_short_read = max(self.largest_short_read, len(view))
        view[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _read_bytes(self, position: int, count: int) -> bytes:
        if position >= self.size:
            return b""
        return read_bytes(self._file, self._start + position, min(count, self.size - position))


ByteStream = BinaryIO | StreamReader


def read_bytes(file: ByteStream, offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(count)


def find_streams(file: BinaryIO, size: int, header: bytes) -> list[tuple[int, int]]:
    """Start and stop offset of each stream. `header` is the file's first bytes."""
    if header.startswith(b"RIFF") and int.from_bytes(header[4:8], "little") + 8 == size:
        return [(0, size)]
    first_offset = 0
    if header.startswith(b"ID3"):
        first_offset = 10 + sum(byte << shift for byte, shift in zip(header[6:10], (21, 14, 7, 0), strict=False))
        header = read_bytes(file, first_offset, HEADER_BYTES)
    signatures = {(pattern, offset) for pattern, offset in _SIGNATURES if pattern.match(header, offset)}
    if not signatures and not _MPEG_START.match(header):
        return [(0, size)]
    if signatures.isdisjoint([_OGG, _MATROSKA]):  # these embed the header of a FLAC track
        signatures.add(_FLAC)
    starts = {first_offset}
    for pattern, offset in signatures | {_WAV, _OGG, _MP4, _MATROSKA}:
        starts.update(match - offset for match in _search_file(file, pattern, first_offset, size))
    later_starts = [start for previous, start in pairwise(sorted(starts)) if not _is_multiplexed(file, previous, start)]
    return list(pairwise([0, *later_starts, size]))


def find_mpeg_candidates(file: BinaryIO, start: int, size: int) -> Iterator[tuple[int, int]]:
    """Ranges from `start` that may contain an MPEG stream. A sync word is short, so only decoding confirms one.

    A range ends early if another stream's tag or header follows closely, as it does after padding frames.
    """
    sync_offsets = islice(_search_file(file, _MPEG_START, start, size), _MAX_MPEG_CANDIDATES)
    for offset in chain(sync_offsets, _search_file(file, _MPEG_LENGTH_HEADER, start, size)):
        data = read_bytes(file, offset, _MAX_MPEG_PADDING_BYTES)
        next_header = _ID3_TAG.search(data, 1) or _MPEG_LENGTH_HEADER.search(data, 1)
        yield offset, offset + next_header.start() if next_header else size


def has_appended_frames(file: ByteStream, start: int, stop: int, adts_only: bool = False) -> bool:
    """Whether a run of AAC (ADTS) or MP3 frames begins between `start` and `stop`. Neither has a file signature."""
    for offset in _search_file(file, _ADTS_SYNC if adts_only else _ADTS_OR_MP3_SYNC, max(start, 0), stop):
        sync_word, frames = read_bytes(file, offset, 2), list[bytes]()
        while len(frames) < _MIN_FRAME_RUN and (size := _parse_frame_size(read_bytes(file, offset, 6), sync_word)):
            frames.append(read_bytes(file, offset, size))
            offset += size
        if len(frames) == _MIN_FRAME_RUN and len(set(frames)) > 1:  # identical ones may be periodic data
            return True
    return False


def _parse_frame_size(header: bytes, sync_word: bytes) -> int:
    """Return the bytes in the ADTS or MP3 frame that `header` begins, or 0 if it is invalid."""
    if len(header) < 6 or not header.startswith(sync_word):
        return 0
    if _ADTS_SYNC.match(header):
        return int.from_bytes(header[3:6]) >> 5 & 0x1FFF
    version, rate_index, padding = header[1] >> 3 & 3, header[2] >> 2 & 3, header[2] >> 1 & 1
    kbps = (_MPEG1_KBPS if version == 3 else _MPEG2_KBPS)[header[2] >> 4]
    if not kbps or rate_index == 3:
        return 0
    # MPEG-2 halves both the sample rate and the frame's samples. MPEG-2.5, version 0, halves the rate again.
    return (144_000 if version else 288_000) * kbps // (44_100, 48_000, 32_000)[rate_index] + padding


def _search_file(file: ByteStream, pattern: re.Pattern[bytes], start: int, stop: int) -> Iterator[int]:
    for offset in range(start, stop, _CHUNK_BYTES):
        chunk_start = max(start, offset - HEADER_BYTES)  # chunks overlap, so a match may span their boundary
        chunk = read_bytes(file, chunk_start, offset - chunk_start + _CHUNK_BYTES + HEADER_BYTES)
        match_offsets = (chunk_start + match.start() for match in pattern.finditer(chunk))
        yield from (match for match in match_offsets if offset <= match < min(offset + _CHUNK_BYTES, stop))


def _is_multiplexed(file: BinaryIO, previous_start: int, start: int) -> bool:
    """Whether two Ogg streams begin on adjacent pages, and so run in parallel."""
    return read_bytes(file, previous_start, HEADER_BYTES).find(b"OggS\0", 1) == start - previous_start
