"""Buffers segments into shards, and writes them in threads while the encoder runs."""

import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from calmos_cache.common.files import create_temporary_name, write_atomically
from calmos_cache.store.files import write_at_offset
from calmos_cache.store.layout import FeatureSpec, Tier
from calmos_cache.store.shards import Segment, write_shard

SHARD_BYTES = 256 << 20
SHARD_SECONDS = 50  # bounds the work that a crash loses
_MIN_SHARD_BYTES = 8 << 20
# A disk needs concurrent requests for its full rate. The limit bounds memory, and the wait after Ctrl-C.
MAX_PENDING_WRITES = 4


def get_max_shard_bytes(tier: Tier) -> int:
    # Means are copied once more before writing, and smaller shards reuse memory that is already mapped.
    return SHARD_BYTES // 4 if tier == Tier.MEANS else SHARD_BYTES


class ShardWriter(AbstractContextManager["ShardWriter"]):
    """On exit, including by an exception or Ctrl-C, it writes every segment that was added."""

    def __init__(self, directory: Path, spec: FeatureSpec, expected_bytes: int) -> None:
        self.directory, self.spec = directory, spec
        self._segments: list[Segment] = []
        self._buffered_bytes, self._remaining_bytes = 0, expected_bytes
        self._max_bytes = get_max_shard_bytes(spec.tier)
        self._start_time = time.monotonic()
        self._executor = ThreadPoolExecutor(MAX_PENDING_WRITES)
        self._writes: set[Future[Path]] = set()

    def add(self, segments: list[Segment]) -> None:
        for segment in segments:
            self._segments.append(segment)
            self._buffered_bytes += segment.values.nbytes
            self._remaining_bytes -= segment.values.nbytes
            # Shards halve towards the end of a job, since no encoding overlaps the last write.
            if self._buffered_bytes >= min(self._max_bytes, max(self._remaining_bytes, _MIN_SHARD_BYTES)):
                self._flush_segments()
        if time.monotonic() - self._start_time >= SHARD_SECONDS:
            self._flush_segments()
        self._collect_writes(timeout=0)

    def _collect_writes(self, timeout: float | None) -> None:
        """Wait up to `timeout` seconds for any write to finish, and raise the error of one that failed."""
        for write in wait(self._writes, timeout, FIRST_COMPLETED).done:
            self._writes.remove(write)
            write.result()

    def _flush_segments(self) -> None:
        if len(self._writes) >= MAX_PENDING_WRITES:
            self._collect_writes(timeout=None)
        if self._segments:
            self._writes.add(self._executor.submit(write_shard, self.directory, self.spec, self._segments))
        self._segments, self._buffered_bytes, self._start_time = [], 0, time.monotonic()

    def __exit__(self, *exception: object) -> None:
        with self._executor:
            self._flush_segments()
            for write in self._writes:
                write.result()


def measure_write_rate(directory: Path, byte_count: int) -> float:
    """Return bytes per second for about `byte_count` bytes of temporary files, written as concurrent shards are."""
    block = np.frombuffer(np.random.default_rng(0).bytes(1 << 20), np.uint8)  # a file system may compress zeros
    block_count = -(-byte_count // (MAX_PENDING_WRITES * len(block)))

    def write_file(path: Path) -> None:
        with write_atomically(path) as temporary_path:
            temporary_path.touch()
            write_at_offset(temporary_path, 0, [block] * block_count)

    paths = [directory / create_temporary_name() for _ in range(MAX_PENDING_WRITES)]
    try:
        start_time = time.perf_counter()
        with ThreadPoolExecutor(MAX_PENDING_WRITES) as threads:
            list(threads.map(write_file, paths))
        return len(paths) * block_count * len(block) / (time.perf_counter() - start_time)
    finally:
        for path in paths:
            path.unlink(missing_ok=True)
