"""Cached frames on a device. Those within a memory budget stay resident, and threads read the others from disk."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain, pairwise

import numpy as np
import torch
from joblib import cpu_count
from torch import Tensor

from calmos_cache.runtime.devices import copy_to_device
from calmos_cache.store.features import FrameReader

_UPLOAD_BLOCK_BYTES = 64 << 20
_MAX_READ_THREADS = 8


class FrameStore:
    """Reads return [layers, frames, width], with the same values and strides whether or not frames are resident."""

    def __init__(self, reader: FrameReader, device: torch.device, rows: np.ndarray, max_bytes: float) -> None:
        """The longest prefix of the clips `rows` that fits in `max_bytes` becomes resident."""
        self.reader, self.device, self._dtype = reader, device, getattr(torch, reader.dtype)
        self._frame_shape = len(reader.layers), reader.width
        self._window_pool = ThreadPoolExecutor(min(cpu_count(), _MAX_READ_THREADS))
        self._sample_pool = ThreadPoolExecutor(1)  # reads of single frames are so short that more contend for the GIL

        frame_bytes = len(reader.layers) * reader.width * self._dtype.itemsize
        rows = rows[np.sort(np.unique(rows, return_index=True)[1])]
        rows = rows[np.cumsum(reader.clip_frame_counts[rows]) * frame_bytes <= max_bytes]
        rows = rows[reader.argsort_clips(rows)]
        windows = np.fromiter(chain.from_iterable(map(reader.get_window_indices, rows.tolist())), np.int64)
        lengths = reader.window_frame_counts[windows]
        starts = np.cumsum(lengths) - lengths
        self._resident_starts = np.full(len(reader.window_frame_counts), -1)  # by window; -1 if it is not resident
        self._resident_starts[windows] = starts
        # Frames are the first axis, so that a sampled frame's layers are one contiguous copy.
        self.resident = torch.empty(int(lengths.sum()), *self._frame_shape, dtype=self._dtype, device=device)
        block_edges = np.flatnonzero(np.diff(starts * frame_bytes // _UPLOAD_BLOCK_BYTES)) + 1
        self._upload_blocks(np.split(windows, block_edges))

    def read_windows(self, windows: Sequence[int]) -> Tensor:
        """Return the windows' concatenated frames."""
        starts, lengths = self._resident_starts[windows], self.reader.window_frame_counts[windows]
        indices = np.arange(lengths.sum()) + np.repeat(starts - np.cumsum(lengths) + lengths, lengths)
        indices[np.repeat(starts < 0, lengths)] = -1
        if starts.min() >= 0:
            return self._gather_frames(indices)
        return self._gather_frames(indices, *self._submit_windows(np.array(windows)[starts < 0]))

    def prefetch_samples(self, clips: np.ndarray, frame_indices: np.ndarray) -> Callable[[], Tensor]:
        """Start reading the ascending `frame_indices` [clips, frames], and return a function that awaits them."""
        starts = self._resident_starts[self.reader.first_windows[clips], None]
        indices, is_missing = np.where(starts < 0, -1, starts + frame_indices).ravel(), starts[:, 0] < 0
        if not is_missing.any():
            return partial(self._gather_frames, indices)
        clips, frame_indices = clips[is_missing], frame_indices[is_missing]
        buffer = self._allocate_buffer(frame_indices.size)
        clip_buffers = buffer.numpy().reshape(*frame_indices.shape, *self._frame_shape)

        def read_samples() -> None:
            for index in self.reader.argsort_clips(clips):
                clip_buffers[index] = self.reader.read_clip(clips[index], frame_indices[index]).swapaxes(0, 1)

        return partial(self._gather_frames, indices, buffer, [self._sample_pool.submit(read_samples)])

    def _upload_blocks(self, blocks: list[np.ndarray]) -> None:
        """Fill `resident`. Each block's reads are queued before the previous block is awaited."""
        start = 0
        for (buffer, reads), _ in pairwise(map(self._submit_windows, [*blocks, blocks[0][:0]])):
            _await_reads(reads)
            self.resident[start : start + len(buffer)].copy_(buffer, non_blocking=self.device.type == "cuda")
            start += len(buffer)

    def _submit_windows(self, windows: np.ndarray) -> tuple[Tensor, list[Future[None]]]:
        """Return a buffer [frames, layers, width], and the reads that fill it."""
        lengths = self.reader.window_frame_counts[windows]
        buffer = self._allocate_buffer(int(lengths.sum()))
        window_buffers = np.split(buffer.numpy(), np.cumsum(lengths)[:-1])

        def read_run(run: np.ndarray) -> None:
            for index, frames in zip(run, self.reader.read_adjacent_windows(windows[run]), strict=True):
                window_buffers[index][:] = frames.swapaxes(0, 1)

        return buffer, [self._window_pool.submit(read_run, run) for run in self.reader.group_adjacent_windows(windows)]

    def _allocate_buffer(self, frame_count: int) -> Tensor:
        """Call it on the training thread: pinning memory on another would initialize GPU 0."""
        return torch.empty(frame_count, *self._frame_shape, dtype=self._dtype, pin_memory=self.device.type == "cuda")

    def _gather_frames(
        self, indices: np.ndarray, buffer: Tensor | None = None, reads: Sequence[Future[None]] = ()
    ) -> Tensor:
        """`indices` index `resident`. Each -1 stands for the next frame of `buffer`."""
        _await_reads(reads)
        uploaded = None if buffer is None else buffer.to(self.device, non_blocking=self.device.type == "cuda")
        if uploaded is not None and len(uploaded) == len(indices):
            return uploaded.transpose(0, 1)
        frames = self.resident.index_select(0, copy_to_device(indices.clip(0), self.device))
        if uploaded is not None:
            frames.index_copy_(0, copy_to_device(np.flatnonzero(indices < 0), self.device), uploaded)
        return frames.transpose(0, 1)


def _await_reads(reads: Sequence[Future[None]]) -> None:
    for read in reads:
        read.result()
