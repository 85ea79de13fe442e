"""Padding of clips' frames into one batch, for a DataLoader."""

import math
import weakref
from collections import UserList, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils.data import get_worker_info

from calmos_cache.common.errors import CalmosError
from calmos_cache.store.features import FrameReader

Item = tuple[torch.Tensor, torch.Tensor]  # a clip's features and score


class BufferPool:
    """Reuses the memory of batches that nothing refers to any more. Page faults would double the time of an epoch."""

    def __init__(self) -> None:
        self._free_buffers: deque[np.ndarray] = deque(maxlen=2)  # a loop holds one batch while the next is filled

    def allocate_array(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return uninitialized float32. Keep the returned object itself alive, as `torch.from_numpy` does."""
        size, buffer = math.prod(shape), np.empty(0, np.float32)
        with suppress(IndexError):
            buffer = self._free_buffers.pop()
        if len(buffer) < size:
            buffer = np.empty(size + size // 2, np.float32)  # for longer batches; unused pages take no memory
        array = buffer[:size].reshape(shape)
        weakref.finalize(array, self._free_buffers.append, buffer)
        return array

    def __reduce__(self) -> tuple[Any, ...]:
        return BufferPool, ()


class FrameItems(UserList[Item]):
    """A list of items whose frames are read on first access.

    If nothing has accessed it, `collate_frames` reads each clip into the padded batch, which saves a copy.
    """

    reader: FrameReader
    rows: list[int]  # of `reader`'s clips
    scores: torch.Tensor
    pool: BufferPool

    @classmethod
    def from_reader(cls, reader: FrameReader, rows: list[int], scores: torch.Tensor, pool: BufferPool) -> "FrameItems":
        items = cls.__new__(cls)  # `__init__` would assign `data`
        items.reader, items.rows, items.scores, items.pool = reader, rows, scores, pool
        return items

    @cached_property
    def data(self) -> list[Item]:  # type: ignore[override]
        return list(zip((clip.float().contiguous() for clip in self.read_clips()), self.scores, strict=True))

    def read_clips(self) -> Iterator[torch.Tensor]:
        """Yield [layers, frames, width] for each item, as float16 if it is stored so."""
        return (torch.from_numpy(self.reader.read_clip(row)) for row in self.rows)

    def __copy__(self) -> Any:
        return self.data.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return list, (self.data,)
        except (CalmosError, OSError) as error:  # a worker's queue would drop the batch, and its DataLoader would hang
            return _raise_error, (error,)


def _raise_error(error: Exception) -> NoReturn:
    raise error


def collate_frames(items: Sequence[Item]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The `collate_fn` for a FeatureDataset of frames, whose `items` are ([layers, frames, width], score).

    Returns float32 frames [batch, layers, frames, width], padded with zeros at the end of each clip; int64 lengths
    [batch], the frame counts before padding; and float32 scores [batch], or [batch, targets].
    """
    if isinstance(items, FrameItems) and "data" not in vars(items) and items.rows:
        lengths = items.reader.clip_frame_counts[items.rows].tolist()
        shape = len(lengths), len(items.reader.layers), max(lengths), items.reader.width
        batch = _allocate_batch(shape, items.pool)
        return _fill_batch(batch, items.read_clips()), torch.tensor(lengths), items.scores.clone()
    clips = [torch.as_tensor(clip) for clip, _ in items]
    if not clips or any(clip.ndim != 3 or clip.shape[::2] != clips[0].shape[::2] for clip in clips):
        shapes = sorted({tuple(clip.shape) for clip in clips})
        raise CalmosError(
            f"collate_frames needs items of shape [layers, frames, width] with equal layers and width, not {shapes}. "
            'Pass tier="frames" to FeatureDataset. Means need no collate_fn.'
        )
    lengths = [clip.shape[1] for clip in clips]
    scores = torch.stack([torch.as_tensor(score, dtype=torch.float32) for _, score in items])
    layer_count, _, width = clips[0].shape
    batch = _allocate_batch((len(clips), layer_count, max(lengths), width), None)
    return _fill_batch(batch, clips), torch.tensor(lengths), scores


def _allocate_batch(shape: tuple[int, ...], pool: BufferPool | None) -> torch.Tensor:
    """Return uninitialized float32. A worker gets shared memory, as in default_collate, so sending it needs no copy."""
    if get_worker_info():
        storage = torch.UntypedStorage._new_shared(math.prod(shape) * torch.float32.itemsize)
        return torch.empty(0, dtype=torch.float32, device="cpu").set_(storage).view(shape)
    # Unlike torch, NumPy requests huge pages, which saves most of the page faults.
    return torch.from_numpy(pool.allocate_array(shape) if pool else np.empty(shape, np.float32))


def _fill_batch(batch: torch.Tensor, clips: Iterable[torch.Tensor]) -> torch.Tensor:
    for row, clip in zip(batch.numpy(), clips, strict=True):
        length = clip.shape[1]
        torch.from_numpy(row[:, :length]).copy_(clip)  # torch converts float16 with SIMD instructions
        row[:, length:] = 0
    return batch
