"""Decoding with libsndfile, and the checks for truncated and trailing audio that it lacks."""

import ctypes
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np
import soundfile

from calmos_cache.audio import streams
from calmos_cache.audio.streams import ByteStream, Decoder, StreamReader, UnusableAudioError, read_bytes

BLOCK_VALUES = 1 << 20  # decoded at a time, over all channels
_INTEGER_SUBTYPES = ("PCM_S8", "PCM_U8", "PCM_16", "PCM_24", "PCM_32", "ULAW", "ALAW")
_LOSSLESS_SUBTYPES = (*_INTEGER_SUBTYPES, "FLOAT", "DOUBLE")
_SIZED_FORMATS = ("WAV", "WAVEX", "RF64", "AIFF", "AU", "CAF")  # libsndfile stops at their declared data size
_UNKNOWN_FRAME_COUNT = 1 << 62
_UNBOUNDED_BYTES = 1 << 40
_MAX_OGG_PAGE_BYTES = 1 << 16
_PLACEHOLDER_SIZES = (10**9, 1 << 30, 2 * 10**9, 0x7F000000, 1 << 31, 4 * 10**9, 1 << 32)  # bytes, from streaming
_MAX_WAV_HEADER_BYTES = 1 << 16  # Core Audio pads the header to 4 kB
_MAX_TRAILING_BYTES = 4096  # after the samples; so few may be padding or a tag
_MAX_MPEG_PADDING = 2 * 1152  # samples in the frames that follow a gapless stream's end
_READ_AHEAD_BYTES = 1 << 14  # exceeds that of the FLAC, Ogg and MPEG decoders

# libsndfile decodes the available frames of a truncated file, and reports it only in its log.
_LOGGED_SIZES = re.compile(r"\n *(?:data|SSND|BODY|riff|Riff size|Data Size|Data length)[ :]+(\d+) \(?should be (\d+)")
_LOGGED_TRUNCATION = re.compile(r"lacks an end-of-stream|be (?:a )?truncated|short read", re.IGNORECASE)
_LOGGED_FRAME_COUNTS = {"AVR": r"Frames +: (\d+)", "MPC2K": r"Frames +: (\d+)", "MAT5": r"(?s).*Cols : (\d+)"}

_stderr_lock = threading.Lock()
_saved_stderr_streams: list[int | None] = []  # one for each active context; the first is the original


class _SoundFile(soundfile.SoundFile):
    # soundfile searches its tables on every access.
    format = cached_property(soundfile.SoundFile.format.fget)
    subtype = cached_property(soundfile.SoundFile.subtype.fget)

    def seekable(self) -> bool:
        # soundfile otherwise seeks after every read, which restarts an MP3 decoder and changes the samples.
        return False

    def flush(self) -> None:
        """Nothing is written. Threads pay for each call into C, which hands over the GIL."""


@contextmanager
def _suppress_c_stderr() -> Iterator[None]:
    """libsndfile cannot silence libmpg123. Redirecting descriptor 2 would drop other threads' Python output too."""
    with _stderr_lock:
        variable, null_stream = _load_c_streams()
        _saved_stderr_streams.append(variable.value)
        variable.value = null_stream
    try:
        yield
    finally:
        with _stderr_lock:
            variable.value = _saved_stderr_streams.pop()


@cache
def _load_c_streams() -> tuple[ctypes.c_void_p, int | None]:
    """C's `stderr` variable and a stream on the null device. Only glibc and macOS permit the assignment."""
    if sys.platform != "win32":
        libc = ctypes.CDLL(None)
        if sys.platform == "darwin" or hasattr(libc, "gnu_get_libc_version"):
            libc.fopen.restype = ctypes.c_void_p
            if null_stream := libc.fopen(os.fsencode(os.devnull), b"w"):
                return ctypes.c_void_p.in_dll(libc, "__stderrp" if sys.platform == "darwin" else "stderr"), null_stream
    return ctypes.c_void_p(), None


def open_sound_file(file: ByteStream) -> _SoundFile:
    """Not by path: libsndfile would then let the extension override the content."""
    file.seek(0)
    with _suppress_c_stderr():
        # libsndfile closes a descriptor if it fails, so it gets a duplicate. The two share their offset.
        return _SoundFile(file if isinstance(file, StreamReader) else os.dup(file.fileno()))


def create_decoder(stream: _SoundFile, file: ByteStream, size: int, header: bytes, is_alone: bool) -> Decoder:
    """`stream` reads `size` bytes from `file`. `is_alone` is whether its file has no other stream."""
    declared = stream.frames / stream.samplerate if stream.frames < _UNKNOWN_FRAME_COUNT else 0
    blocks = _read_checked_blocks(stream, file, size, header)
    is_seekable = not isinstance(file, StreamReader) and declared > 0 and stream.subtype in _LOSSLESS_SUBTYPES
    is_integer = is_alone and stream.subtype in _INTEGER_SUBTYPES
    return Decoder(stream.samplerate, stream.channels, declared, blocks, is_seekable, is_integer)


def open_headerless(path: Path) -> Iterator[Decoder]:
    with _SoundFile(path) as stream:
        yield Decoder(stream.samplerate, stream.channels, 0, read_blocks(stream, stream.frames))


def read_blocks(stream: _SoundFile, frame_count: int) -> Iterator[np.ndarray]:
    block_frames = max(1, BLOCK_VALUES // stream.channels)
    # libsndfile reads int16 in one system call, but converts to float in 8 kB reads. The scaling is exact.
    dtype = "int16" if stream.subtype == "PCM_16" and stream.format == "WAV" else "float32"
    while frame_count and len(block := stream.read(min(block_frames, frame_count), dtype, always_2d=True)):
        frame_count -= len(block)
        yield block * np.float32(2**-15) if dtype == "int16" else block


def repair_streamed_header(file: BinaryIO, header: bytes, start: int, stop: int) -> bytes:
    """A WAV header with the largest sizes if it declares 0 bytes of data yet data follow, else empty."""
    is_finalized = int.from_bytes(header[4:8], "little") + 8 == stop - start and b"data\0\0\0\0" not in header
    if not header.startswith(b"RIFF") or is_finalized:
        return b""
    header = read_bytes(file, start, min(_MAX_WAV_HEADER_BYTES, stop - start))
    offset = 12
    while offset < len(header) and not header.startswith(b"data", offset):
        chunk_size = int.from_bytes(header[offset + 4 : offset + 8], "little")
        offset += 8 + chunk_size + chunk_size % 2
    if not header.startswith(b"data\0\0\0\0", offset) or _is_metadata(file, start + offset + 8, stop):
        return b""
    return b"RIFF\xff\xff\xff\xff" + header[8:offset] + b"data\xff\xff\xff\xff"


def _is_metadata(file: ByteStream, start: int, stop: int) -> bool:
    """Whether a tag or a chunk, rather than samples, begins at `start`."""
    data = read_bytes(file, start, 16)
    if re.match(rb"\0?(?:ID3[\x02-\x04]|TAG|APETAGEX)", data):
        return True
    chunk = re.match(rb"\0?[\w ()]{4}(....)", data, re.DOTALL)
    return bool(chunk and min(int.from_bytes(chunk[1], "little"), int.from_bytes(chunk[1], "big")) <= stop - start)


def _read_checked_blocks(stream: _SoundFile, file: ByteStream, size: int, header: bytes) -> Iterator[np.ndarray]:
    frame_count = 0
    for block in read_blocks(stream, stream.frames):
        frame_count += len(block)
        yield block
    if frame_count < stream.frames < _UNKNOWN_FRAME_COUNT or _is_truncated(stream, header):
        raise UnusableAudioError(streams.TRUNCATED)
    if stream.format in ("FLAC", "OGG") and streams.has_appended_frames(file, file.tell() - _READ_AHEAD_BYTES, size):
        raise UnusableAudioError(streams.APPENDED_FRAMES)
    if stream.format == "OGG" and _has_incomplete_page(file, size):
        raise UnusableAudioError(streams.INCOMPLETE_PACKET)
    if stream.format in _SIZED_FORMATS and _has_trailing_samples(stream, file, size):
        raise UnusableAudioError("it is longer than its header says")


def _is_truncated(stream: _SoundFile, header: bytes) -> bool:
    log, audio_format = stream.extra_info, stream.format
    if "should be" in log and (sizes := _LOGGED_SIZES.search(log)):
        declared_size = int(sizes[1])
        is_placeholder = any(-(1 << 16) <= declared_size - size <= 128 for size in _PLACEHOLDER_SIZES)
        if header.startswith(b"RIFF"):  # a real RIFF size exceeds the data size
            is_placeholder |= declared_size >= int.from_bytes(header[4:8], "little")
        return int(sizes[2]) < declared_size and not is_placeholder
    if audio_format == "NIST":
        sample_count = re.search(rb"\nsample_count -i (\d+)", header)
        return bool(sample_count and stream.frames < int(sample_count[1]))
    if pattern := _LOGGED_FRAME_COUNTS.get(audio_format):
        logged_count = re.search(pattern, log)
        return bool(logged_count and stream.frames < int(logged_count[1]))
    return audio_format in ("OGG", "VOC", "MAT4", "SDS") and bool(_LOGGED_TRUNCATION.search(log))


def _has_incomplete_page(file: ByteStream, size: int) -> bool:
    """Whether an Ogg stream ends within a page. libsndfile's log does not distinguish that from a trailing tag."""
    tail = read_bytes(file, max(0, size - _MAX_OGG_PAGE_BYTES), _MAX_OGG_PAGE_BYTES)
    _, signature, page = tail.rpartition(b"OggS\0")
    segment_count = int.from_bytes(page[21:22])  # followed by each segment's size
    return bool(signature) and len(page) < 22 + segment_count + sum(page[22 : 22 + segment_count])


def _has_trailing_samples(stream: _SoundFile, file: ByteStream, size: int) -> bool:
    """Whether samples follow the declared end, as after a recorder crashed. `file` is positioned at that end."""
    if stream.subtype not in _LOSSLESS_SUBTYPES:  # block codecs read ahead, so only the log has the offset
        marker = re.search(r"\ndata : .*\n\*\*\* Unknown chunk marker .* at position (\d+)", stream.extra_info)
        return bool(marker and size - int(marker[1]) > _MAX_TRAILING_BYTES)
    data_end = file.tell()
    if size - data_end <= _MAX_TRAILING_BYTES:
        return False
    if _is_metadata(file, data_end, size):  # an appended MP3 file also begins with a tag
        return streams.has_appended_frames(file, data_end, size)
    file.seek(data_end)
    return any(chunk.strip(b"\0") for chunk in iter(lambda: file.read(BLOCK_VALUES), b""))


def open_mpeg_streams(file: BinaryIO, start: int | None, size: int) -> Iterator[Decoder]:
    """libsndfile stops at the length in a Xing header and at a change of format, so decoding resumes there."""
    while start is not None:
        reader = _create_mpeg_reader(file, start, size)
        stream = open_sound_file(reader)
        has_length_header = _has_length_header(stream)
        uses_descriptor = has_length_header and start == 0
        if uses_descriptor:  # faster, since it needs no Python callback for each frame
            stream.close()
            stream = open_sound_file(file)
        with stream:
            declared = stream.frames / stream.samplerate if has_length_header else 0
            blocks = _read_mpeg_blocks(stream, reader, stream.frames if has_length_header else 0)
            yield Decoder(stream.samplerate, stream.channels, declared, blocks)
        data_end = file.tell() if uses_descriptor else start + reader.tell()
        start = find_mpeg_stream(file, data_end, size)
        if streams.has_appended_frames(file, data_end - _READ_AHEAD_BYTES, start or size, adts_only=True):
            raise UnusableAudioError(streams.APPENDED_FRAMES)


def _create_mpeg_reader(file: BinaryIO, start: int, size: int) -> StreamReader:
    """Without a Xing header, libsndfile stops at a length estimated from the file size. This one overstates it."""
    reader = StreamReader(file, start, size)
    reader.reported_size = _UNBOUNDED_BYTES
    reader.padding = range(_UNBOUNDED_BYTES - 128, _UNBOUNDED_BYTES)  # where libmpg123 looks for an ID3v1 tag
    return reader


def _has_length_header(stream: _SoundFile) -> bool:
    """`stream` reads from `_create_mpeg_reader`, so an estimated length is near `_UNBOUNDED_BYTES`."""
    return stream.frames < _UNBOUNDED_BYTES >> 4


def find_mpeg_stream(file: BinaryIO, start: int, size: int) -> int | None:
    for offset, stop in streams.find_mpeg_candidates(file, start, size):
        reader = _create_mpeg_reader(file, offset, stop)
        with suppress(soundfile.LibsndfileError), _suppress_c_stderr(), _SoundFile(reader) as stream:
            if _has_length_header(stream) or len(stream.read(_MAX_MPEG_PADDING + 1, "float32")) > _MAX_MPEG_PADDING:
                return offset
    return None


def _read_mpeg_blocks(stream: _SoundFile, reader: StreamReader, declared_frames: int) -> Iterator[np.ndarray]:
    blocks, frame_count = read_blocks(stream, stream.frames), 0
    read_next_block = _suppress_c_stderr()(next)  # stderr is restored between blocks
    try:
        while (block := read_next_block(blocks, None)) is not None:
            frame_count += len(block)
            yield block
    except soundfile.LibsndfileError as error:
        if reader.largest_short_read > 4:  # more than a frame header
            raise UnusableAudioError(streams.INCOMPLETE_PACKET) from error
        raise UnusableAudioError("it cannot be decoded (invalid MPEG frames)") from error
    if frame_count < declared_frames:
        raise UnusableAudioError(streams.TRUNCATED)
