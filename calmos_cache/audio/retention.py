"""The samples that a scan retains within a memory budget, so that encoding need not decode their files again."""

import threading

import numpy as np

from calmos_cache.audio.recordings import count_samples
from calmos_cache.audio.resampling import resample_file_blocks

# Only a GPU encodes fast enough for a second decoding to matter much. An hour of audio takes 230 MB.
CPU_BUDGET_BYTES, GPU_BUDGET_BYTES = 256 << 20, 2 << 30
MAX_RETAINED_SECONDS = 120  # of one clip, so that memory does not grow with a clip's duration
_SAMPLE_BYTES = 4


class SampleBudget:
    """The bytes of samples that may still be retained. Threads can share it."""

    def __init__(self, byte_count: int) -> None:
        self.remaining_bytes = byte_count
        self.is_enabled = True  # a caller clears it while the scanned clips need no encoding
        self._lock = threading.Lock()

    @classmethod
    def for_device(cls, is_gpu: bool) -> "SampleBudget":
        return cls(GPU_BUDGET_BYTES if is_gpu else CPU_BUDGET_BYTES)

    def reserve_bytes(self, byte_count: int, allow_fewer: bool = False) -> int:
        """Return the number of bytes reserved, which is 0 if too few remain."""
        with self._lock:
            available_bytes = self.remaining_bytes if self.is_enabled else 0
            if byte_count > available_bytes:
                byte_count = available_bytes if allow_fewer else 0
            self.remaining_bytes -= byte_count
        return byte_count

    def release_bytes(self, byte_count: int) -> None:
        with self._lock:
            self.remaining_bytes += byte_count


class SampleCollector:
    """Collects one clip's mono blocks. After `finish`, `samples` has them at 16 kHz if they fit in the budget."""

    def __init__(self, rate: int, budget: SampleBudget | None) -> None:
        self.samples: np.ndarray | None = None
        self._rate, self._frame_count = rate, 0
        self._budget = budget if budget and budget.is_enabled and budget.remaining_bytes else None
        self._blocks: list[np.ndarray] = []

    def add_block(self, mono: np.ndarray) -> None:
        self._frame_count += len(mono)
        if self._budget and self._frame_count <= MAX_RETAINED_SECONDS * self._rate:
            self._blocks.append(mono)
        else:
            self._blocks.clear()

    def finish(self) -> None:
        blocks, self._blocks = self._blocks, []
        sample_count = count_samples(self._frame_count / self._rate)
        if blocks and self._budget and self._budget.reserve_bytes(sample_count * _SAMPLE_BYTES):
            # Always a copy: a segment's block is a view, which would retain the rest of the decoded block.
            self.samples = np.concatenate(list(resample_file_blocks(blocks, self._rate)))[:sample_count]
