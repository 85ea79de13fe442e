"""The row range of each clip in a matrix of concatenated frames, and per-clip operations on that matrix."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from calmos_cache.runtime.devices import copy_to_device


class Packing:
    """Clips of `lengths` rows, concatenated. Indices are computed on the host, once for all layers."""

    def __init__(self, lengths: Sequence[int] | np.ndarray, device: torch.device) -> None:
        self.lengths = np.asarray(lengths, np.int64)
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.row_count = int(self.lengths.sum())
        self.device = device

    @property
    def spans(self) -> list[slice]:
        return [slice(int(start), int(start + length)) for start, length in zip(self.starts, self.lengths, strict=True)]

    def get_row_indices(self, starts: np.ndarray) -> Tensor:
        """[rows]: each row's index in another matrix, in which the clips begin at `starts`."""
        return copy_to_device(np.arange(self.row_count) + np.repeat(starts - self.starts, self.lengths), self.device)

    @cached_property
    def _row_range(self) -> Tensor:
        return torch.arange(self.row_count, device=self.device)

    @cached_property
    def device_lengths(self) -> Tensor:
        return copy_to_device(self.lengths, self.device)

    @cached_property
    def device_starts(self) -> Tensor:
        return copy_to_device(self.starts, self.device)

    @cached_property
    def clip_indices(self) -> Tensor:
        """[rows]: each row's clip."""
        return self.broadcast(torch.arange(len(self.lengths), device=self.device))

    @cached_property
    def positions(self) -> Tensor:
        """[rows]: each row's index within its clip."""
        return self._row_range - self.device_starts[self.clip_indices]

    @cached_property
    def is_ragged(self) -> bool:
        return bool(np.ptp(self.lengths))

    @cached_property
    def padded_grid(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.build_grid(int(self.lengths.max()))

    def build_grid(self, length: int) -> tuple[Tensor, Tensor, Tensor]:
        """For a [clips, length] grid: each cell's row index, the mask of valid cells, and each row's cell index.

        A clip is padded with its last row, so no value, NaN included, can leak from another clip.
        """
        steps, lengths = torch.arange(length, device=self.device), self.device_lengths[:, None]
        rows = self.device_starts[:, None] + torch.minimum(steps, lengths - 1)
        return rows, steps < lengths, self.get_row_indices(np.arange(len(self.lengths)) * length)

    def sum(self, x: Tensor) -> Tensor:
        """[rows, width] -> [clips, width]."""
        return functional.embedding_bag(self._row_range, x, self.device_starts, mode="sum")

    def max(self, x: Tensor) -> Tensor:
        return torch.segment_reduce(x, "max", lengths=self.device_lengths, unsafe=True, initial=0)

    def mean(self, x: Tensor) -> Tensor:
        return self.sum(x) / self.device_lengths[:, None]

    def broadcast(self, x: Tensor) -> Tensor:
        """[clips, ...] -> [rows, ...], each clip's value on all its rows."""
        return x.repeat_interleave(self.device_lengths, dim=0, output_size=self.row_count)
