"""Audio files as blocks of float32 [samples, channels]. The content selects the decoder: libsndfile, else FFmpeg."""

import os
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import BinaryIO

import numpy as np
from soundfile import LibsndfileError, __libsndfile_version__

from calmos_cache.audio import ffmpeg, libsndfile
from calmos_cache.audio.streams import HEADER_BYTES, Decoder, StreamReader, UnusableAudioError, find_streams, read_bytes

_DECODER_REVISION = "4"  # increment when a file's samples or rejection change, to invalidate cached digests
_HEADERLESS_SUFFIXES = (".gsm", ".vox", ".vox6", ".vox8")  # libsndfile identifies these by extension


@cache
def get_decoder_versions() -> str:
    """Another version may decode a lossy file to other samples."""
    av_versions = [distribution.version for distribution in distributions(name="av")]
    return " ".join([_DECODER_REVISION, __libsndfile_version__, *av_versions])


def read_size_and_mtime(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


@contextmanager
def open_audio(path: Path) -> Iterator[Decoder]:
    """Open `path` as one signal: concatenated streams are decoded in order."""
    with _translate_errors(), path.open("rb", buffering=0) as file, closing(_open_streams(file, path)) as decoders:
        first = next(decoders)
        yield first._replace(blocks=_concatenate_streams(first, decoders))


def read_frame_range(path: Path, start: int, stop: int) -> Iterator[np.ndarray]:
    """Blocks of frames `start` to `stop` of a file whose decoder `is_seekable`."""
    with _translate_errors(), path.open("rb", buffering=0) as file, libsndfile.open_sound_file(file) as stream:
        stream.seek(start)
        yield from libsndfile.read_blocks(stream, stop - start)


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except LibsndfileError as error:
        raise UnusableAudioError(f"it cannot be decoded ({error.error_string.rstrip('.')})") from error


def _concatenate_streams(first: Decoder, decoders: Iterator[Decoder]) -> Iterator[np.ndarray]:
    yield from first.blocks
    for decoder in decoders:
        if (decoder.rate, decoder.channels) != (first.rate, first.channels):
            raise UnusableAudioError(
                f"it concatenates streams that differ in sample rate or channel count ({first.rate} Hz with "
                f"{first.channels}, then {decoder.rate} Hz with {decoder.channels})"
            )
        yield from decoder.blocks


def _open_streams(file: BinaryIO, path: Path) -> Generator[Decoder]:
    """A decoder for each stream, and at least one. Exhaust its blocks before requesting the next."""
    size, header = os.fstat(file.fileno()).st_size, file.read(HEADER_BYTES)
    ranges = find_streams(file, size, header)
    for start, stop in ranges:
        header = read_bytes(file, start, min(HEADER_BYTES, stop - start)) if start else header
        repaired_header = libsndfile.repair_streamed_header(file, header, start, stop)
        is_plain = len(ranges) == 1 and not repaired_header
        reader = file if is_plain else StreamReader(file, start, stop, repaired_header)
        try:
            stream = libsndfile.open_sound_file(reader)
        except LibsndfileError as error:
            yield from _open_unrecognized(file, path, start, stop, error)
            continue
        with stream:
            if stream.format == "MP3":
                yield from libsndfile.open_mpeg_streams(file, start, stop)
            else:
                yield libsndfile.create_decoder(stream, reader, stop - start, header, len(ranges) == 1)


def _open_unrecognized(file: BinaryIO, path: Path, start: int, stop: int, error: LibsndfileError) -> Iterator[Decoder]:
    """Decoders for a stream that libsndfile rejected with `error`."""
    if path.suffix.lower() in _HEADERLESS_SUFFIXES:
        yield from libsndfile.open_headerless(path)
        return
    try:
        yield from ffmpeg.open_with_ffmpeg(StreamReader(file, start, stop))
    except ffmpeg.UnsupportedFormatError as unsupported:
        # MP3 has no file header, so padding or a partial frame may precede the first frame.
        offset = libsndfile.find_mpeg_stream(file, 0, stop) if path.suffix.lower() == ".mp3" and not start else None
        if offset is None:
            raise UnusableAudioError(f"it cannot be decoded ({error.error_string.rstrip('.')}{unsupported})") from error
        yield from libsndfile.open_mpeg_streams(file, offset, stop)
