"""Batch loaders. Cached features come from the device's memory if they fit there, otherwise from disk."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from calmos_cache.backbones.autograd import DropoutSeed
from calmos_cache.runtime.devices import copy_to_device
from calmos_cache.store.features import Features, FrameReader
from calmos_cache.training.frame_store import FrameStore

RESIDENT_BYTES = 2 << 30  # on a CPU
_MIN_RESERVED_GPU_BYTES = 12 << 30  # for A+M's weights, optimizer and activations
CHUNK_FRAMES = 1024
_READ_BLOCK_CLIPS = 8192
_SHUFFLE_RUN_CLIPS = 128
HEAD_FRAME_BUDGETS = {"cpu": 4096, "cuda": 16_384}  # per micro-batch; a frame takes about 150 kB
_ATTENTION_FRAMES = 1000  # at this window length, attention takes half of the memory


def get_memory_budget(device: torch.device) -> int:
    return RESIDENT_BYTES if device.type != "cuda" else torch.cuda.get_device_properties(device).total_memory // 3


def get_frame_memory_budget(device: torch.device) -> int:
    """Unlike that of means, the residency of frames affects no result, so it can depend on the free memory."""
    if device.type != "cuda":
        return RESIDENT_BYTES
    torch.cuda.empty_cache()
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    return free_bytes - min(max(_MIN_RESERVED_GPU_BYTES, total_bytes // 5), 2 * total_bytes // 3)


class BatchLoader:
    """`rows` index `Features.ids`. `random` is passed only for a training batch."""

    prefetch_batches = 0  # training batches that are requested before they are needed, the current one included

    def shuffle_rows(self, rows: np.ndarray, random: np.random.Generator, batch_size: int) -> np.ndarray:
        """Return an epoch's permutation of `rows`."""
        return random.permutation(len(rows))

    def load_batch(self, rows: np.ndarray, random: np.random.Generator | None = None) -> Any:
        raise NotImplementedError

    def iterate_batches(self, rows: np.ndarray, random: np.random.Generator | None = None) -> Iterator[tuple[Any, Any]]:
        """Yield the micro-batches of one batch, each after its clips' indices in the batch."""
        yield slice(None), self.load_batch(rows, random)


class MeanLoader(BatchLoader):
    def __init__(self, features: Features, layers: Sequence[int], device: str) -> None:
        """`layers` has an entry for each member or, for a single model, for each layer that it reads."""
        self.features, self.device = features, torch.device(device)
        self.layers, self.layer_indices = np.unique(layers, return_inverse=True)
        self.bytes_per_clip = 4 * len(self.layers) * features.width
        self.resident: Tensor | None = None
        if len(features.ids) * self.bytes_per_clip <= get_memory_budget(self.device):
            self.resident = torch.empty(len(features.ids) * len(self.layers), features.width, device=self.device)
            # In blocks, since a GPU may have more memory than its host.
            for index, block in enumerate(self.resident.split(_READ_BLOCK_CLIPS * len(self.layers))):
                block.copy_(self._read_means(index * _READ_BLOCK_CLIPS + np.arange(len(block) // len(self.layers))))

    def shuffle_rows(self, rows: np.ndarray, random: np.random.Generator, batch_size: int) -> np.ndarray:
        """A disk is too slow for a full shuffle, so random runs of adjacent clips fill buffers that fit in memory."""
        if self.resident is not None:
            return random.permutation(len(rows))
        runs = np.array_split(self.features.argsort_by_location(rows), -(-len(rows) // _SHUFFLE_RUN_CLIPS))
        order = np.concatenate([runs[index] for index in random.permutation(len(runs))])
        buffer_size = max(RESIDENT_BYTES // (self.bytes_per_clip * batch_size), 1) * batch_size
        buffers = [random.permutation(order[start : start + buffer_size]) for start in range(0, len(rows), buffer_size)]
        self._buffers_by_first_row = {rows[buffer[0]]: np.sort(rows[buffer]) for buffer in buffers}
        return np.concatenate(buffers)

    def load_batch(self, rows: np.ndarray, random: np.random.Generator | None = None) -> Tensor:
        """rows [members or 1, clips] -> [layer entries, clips, width]. Training rows follow `shuffle_rows`."""
        means = self.resident
        if means is None:
            rows_to_read = np.unique(rows) if random is None else self._buffers_by_first_row.get(rows[0, 0])
            if rows_to_read is not None:
                self._buffer_rows, self._buffer = rows_to_read, torch.empty(0)  # frees the previous buffer first
                self._buffer = self._read_means(rows_to_read)
            means, rows = self._buffer, np.searchsorted(self._buffer_rows, rows)
        indices = rows * len(self.layers) + self.layer_indices[:, None]
        return means.index_select(0, copy_to_device(indices.ravel(), self.device)).view(*indices.shape, -1)

    def _read_means(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(self.features.read_means(self.layers.tolist(), rows)).flatten(0, 1).to(self.device)


@dataclass(frozen=True)
class FrameChunk:
    """Runs of frames, each from one clip. They are loaded on demand, so a batch need not fit in memory."""

    load: Callable[[], Tensor]  # [layers, frames, width]
    run_lengths: list[int]


@dataclass(frozen=True)
class FrameBatch:
    chunks: list[FrameChunk]
    run_counts: list[int]  # per clip, in the order of the chunks
    frame_counts: Tensor  # [clips]


class FrameLoader(BatchLoader):
    prefetch_batches = 3

    def __init__(
        self,
        reader: FrameReader,
        sample_size: int | None,
        device: str,
        rows: np.ndarray | None = None,
        max_bytes: float = math.inf,
    ) -> None:
        """Training batches have `sample_size` frames per clip, or all for None. Other batches have all.

        `rows` are the clips that may become resident, in order of priority; None selects all. `max_bytes` lowers
        their memory budget.
        """
        self.reader, self.sample_size, self.device = reader, sample_size, torch.device(device)
        self.window_lengths = reader.window_frame_counts
        rows = np.arange(len(reader.clip_frame_counts)) if rows is None else rows
        self.store = FrameStore(reader, self.device, rows, min(max_bytes, get_frame_memory_budget(self.device)))

    def get_window_indices(self, row: int) -> list[int]:
        """Omits the windows with no cached frame."""
        return [window for window in self.reader.get_window_indices(row) if self.window_lengths[window]]

    def load_batch(self, rows: np.ndarray, random: np.random.Generator | None = None) -> FrameBatch:
        """`rows` is [1, clips]."""
        clips, size = rows[0].tolist(), self.sample_size
        if random is None or size is None:
            return self._load_all_frames(clips)
        # Stratified sampling is unbiased, and has less variance than independent draws.
        fractions = (np.arange(size) + random.random((len(clips), size))) / size
        frame_counts = self.reader.clip_frame_counts[clips, None]
        frame_indices = np.minimum((fractions * frame_counts).astype(np.int64), frame_counts - 1)
        chunk = FrameChunk(self.store.prefetch_samples(rows[0], frame_indices), [size] * len(clips))
        return FrameBatch([chunk], [1] * len(clips), torch.full([len(clips)], size, device=self.device))

    def _load_all_frames(self, clips: list[int]) -> FrameBatch:
        windows_by_clip = list(map(self.get_window_indices, clips))
        groups: list[list[int]] = []
        capacity = 0
        for window in chain.from_iterable(windows_by_clip):
            if self.window_lengths[window] > capacity:
                groups.append([])
                capacity = CHUNK_FRAMES
            groups[-1].append(window)
            capacity -= self.window_lengths[window]
        chunks = [FrameChunk(partial(self.read_windows, ids), self.window_lengths[ids].tolist()) for ids in groups]
        frame_counts = copy_to_device(self.reader.clip_frame_counts[clips], self.device)
        return FrameBatch(chunks, list(map(len, windows_by_clip)), frame_counts)

    def read_windows(self, windows: list[int]) -> Tensor:
        """Return [layers, the windows' concatenated frames, width]."""
        return self.store.read_windows(windows)


@dataclass(frozen=True)
class WindowChunk:
    """Windows that are computed together."""

    load: Callable[[], Sequence[Any]]  # each window's frames [time, width], or its samples
    dropout_seed: DropoutSeed | None = None
    recompute: bool = False  # gradient checkpointing: store only the inputs of blocks
    is_full_step: bool = False  # no other chunk contributes to this step's gradient


@dataclass(frozen=True)
class WindowBatch:
    chunks: list[WindowChunk]
    window_counts: list[int]  # per clip, in the order of the chunks


class WindowLoader(BatchLoader):
    """Micro-batches of complete clips, within a frame budget, for the models that attend over time."""

    frame_budget: int
    recompute = False  # whether even micro-batches within the budget need gradient checkpointing

    def get_window_lengths(self, row: int) -> list[int]:
        """Return the frame count of each of the clip's windows."""
        raise NotImplementedError

    def load_windows(self, windows: list[tuple[int, int]]) -> Sequence[Any]:
        """Each window is a clip's row and an index within that clip."""
        raise NotImplementedError

    def iterate_batches(
        self, rows: np.ndarray, random: np.random.Generator | None = None
    ) -> Iterator[tuple[np.ndarray, WindowBatch]]:
        """Group clips of similar length. A clip that alone exceeds the budget is computed one window at a time."""
        clips = rows[0].tolist()
        step_seed = None if random is None else int(random.integers(2**63))
        costs = [[n + n * n // _ATTENTION_FRAMES for n in self.get_window_lengths(row)] for row in clips]
        groups: list[list[int]] = []
        capacity = max_cost = 0
        for index in sorted(range(len(clips)), key=lambda index: -max(costs[index])):
            if not groups or max_cost * len(costs[index]) > capacity:  # a GPU pads attention to the longest window
                groups.append([])
                capacity, max_cost = self.frame_budget, max(costs[index])
            groups[-1].append(index)
            capacity -= max_cost * len(costs[index])
        for group in groups:
            windows = [(clips[index], window) for index in group for window in range(len(costs[index]))]
            max_cost = max(costs[group[0]])
            subsets = [windows] if max_cost * len(windows) <= self.frame_budget else [[window] for window in windows]
            recompute = self.recompute or max_cost > self.frame_budget
            is_full_step = len(groups) == len(subsets) == 1 and not recompute
            chunks = []
            for subset in subsets:
                dropout_seed = None if step_seed is None else DropoutSeed(step_seed, subset)
                chunks.append(WindowChunk(partial(self.load_windows, subset), dropout_seed, recompute, is_full_step))
            yield np.array(group), WindowBatch(chunks, [len(costs[index]) for index in group])


class CachedWindowLoader(WindowLoader):
    """One layer's cached frames, by window."""

    def __init__(self, reader: FrameReader, device: str) -> None:
        # The attention heads' activations and CUDA graphs need more memory than A+M's.
        self.frames = FrameLoader(reader, None, device, max_bytes=get_memory_budget(torch.device(device)))
        self.frame_budget = HEAD_FRAME_BUDGETS.get(torch.device(device).type, HEAD_FRAME_BUDGETS["cpu"])

    def get_window_lengths(self, row: int) -> list[int]:
        return self.frames.window_lengths[self.frames.get_window_indices(row)].tolist()

    def load_windows(self, windows: list[tuple[int, int]]) -> Sequence[Tensor]:
        indices = [self.frames.get_window_indices(row)[window] for row, window in windows]
        return self.frames.read_windows(indices)[0].split(self.frames.window_lengths[indices].tolist())
