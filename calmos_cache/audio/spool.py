"""Decoded samples in an anonymous temporary file, for random access to audio that cannot be seeked exactly."""

import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

from calmos_cache.audio.decoders import open_audio
from calmos_cache.audio.recordings import Recording
from calmos_cache.audio.samples import mix_to_mono
from calmos_cache.common.errors import CalmosError
from calmos_cache.common.files import is_disk_full

_SAMPLE_BYTES = 4
_BLOCK_SAMPLES = 1 << 20
_FREE_SPACE_FRACTION = 0.25  # a spool that outgrows this fraction of the free space is replaced
_creation_lock = threading.Lock()


class _Spool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the process)
        self._max_bytes = shutil.disk_usage(tempfile.gettempdir()).free * _FREE_SPACE_FRACTION
        self._offsets: dict[tuple[Path, tuple[int, int]], int] = {}

    def read_block(self, recording: Recording, start: int, stop: int) -> np.ndarray:
        key = recording.path, recording.size_and_mtime
        with self._lock:
            if key not in self._offsets:
                self._offsets[key] = self._append_file(recording.path)
            self._file.seek(self._offsets[key] + start * _SAMPLE_BYTES)
            return np.frombuffer(bytearray(self._file.read((stop - start) * _SAMPLE_BYTES)), np.float32)

    def _append_file(self, path: Path) -> int:
        if self._file.seek(0, os.SEEK_END) > self._max_bytes:
            self._offsets.clear()
            self._file.truncate(0)
        offset = self._file.seek(0, os.SEEK_END)
        try:
            with open_audio(path) as decoder:
                self._file.writelines(mix_to_mono(block).data for block in decoder.blocks)
            self._file.flush()
        except OSError as error:
            if not is_disk_full(error):
                raise
            message = f"No space in {tempfile.gettempdir()} for decoded audio. Set TMPDIR to a larger file system."
            raise CalmosError(message) from error
        return offset


def read_spooled_range(recording: Recording, start: int, stop: int) -> Iterator[np.ndarray]:
    """Mono blocks of frames `start` to `stop` of the recording's file, which is decoded once for all its segments."""
    with _creation_lock:
        spool = _get_spool(os.getpid())
    for block_start in range(start, stop, _BLOCK_SAMPLES):
        yield spool.read_block(recording, block_start, min(block_start + _BLOCK_SAMPLES, stop))


@cache
def _get_spool(process_id: int) -> _Spool:
    """Cached by `process_id`, because a forked child shares its parent's file offset."""
    return _Spool()
