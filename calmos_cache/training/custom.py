"""Training a user's plain torch module: global random generators, buffers, train mode, its loss and padded frames."""

import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from calmos_cache.runtime.devices import copy_to_device
from calmos_cache.training.batches import BatchLoader, FrameLoader
from calmos_cache.training.loop import TrainableModel, Trainer
from calmos_cache.training.task import TrainingTask

_SCORING_BATCH_VALUES = 1 << 25
_generator_lock = threading.RLock()  # the threads of a Dask worker share the global generators


@contextmanager
def fork_global_generators(seed: int, device: str = "cpu") -> Iterator[None]:
    """Seed the generators of torch, numpy and `random`, and restore their states on exit."""
    target = torch.device(device)
    accelerators = [] if target.type == "cpu" else [target]
    with _generator_lock, torch.random.fork_rng(accelerators, device_type=target.type), ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        _seed_global_generators(seed % 2**32, target)
        yield


def _seed_global_generators(seed: int, device: torch.device) -> None:
    """`device` is the CPU or the current accelerator. `torch.manual_seed` would also seed all the others."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


class PaddedFrameLoader(BatchLoader):
    """A batch is frames [clips, layers, frames, width] and lengths [clips], as from `collate_frames`."""

    def __init__(self, frames: FrameLoader) -> None:
        self.frames, self.lengths = frames, frames.reader.clip_frame_counts

    def read_clips(self, rows: np.ndarray) -> Tensor:
        """Return [layers, the clips' concatenated frames, width]."""
        return self.frames.read_windows([window for row in rows for window in self.frames.get_window_indices(row)])

    def load_batch(self, rows: np.ndarray, random: np.random.Generator | None = None) -> tuple[Tensor, Tensor]:
        lengths = self.lengths[rows[0]].astype(np.int64)
        clips = self.read_clips(rows[0]).transpose(0, 1).split(lengths.tolist())
        padded = pad_sequence(list(clips), batch_first=True).transpose(1, 2)
        return padded.contiguous().float(), copy_to_device(lengths, padded.device)

    def iterate_batches(self, rows: np.ndarray, random: np.random.Generator | None = None) -> Iterator[tuple[Any, Any]]:
        """For scoring. A batch has clips of one length, so no padding can make a score differ from `predict`'s."""
        reader, lengths = self.frames.reader, self.lengths[rows[0]]
        for length in np.unique(lengths):
            batch_size = max(1, _SCORING_BATCH_VALUES // (int(length) * len(reader.layers) * reader.width))
            for indices in map(np.array, batched(np.flatnonzero(lengths == length), batch_size)):
                yield indices, self.load_batch(rows[:, indices])


class ModuleTrainer(Trainer):
    """Trains one member by `compute_loss`, on undivided batches. Call it within `fork_global_generators`."""

    def __init__(self, model: TrainableModel, loader: BatchLoader, task: TrainingTask, seeds: Sequence[int]) -> None:
        super().__init__(model.train(), loader, task, seeds)
        self.best_buffers = self._copy_buffers()

    def step(self) -> None:
        """Skip a last batch of one clip, for which BatchNorm and losses over pairs are undefined."""
        batch_size = self.task.recipe.batch_size
        remaining_count = len(self.task.train) - self.step_count % self.steps_per_epoch * batch_size
        if remaining_count == 1 < batch_size:
            self.step_count += 1  # so that the learning rate's schedule is that of the built-in heads
        else:
            super().step()

    def accumulate_gradients(self, rows: np.ndarray, targets: Tensor) -> None:
        (generator,) = self.generators  # its state is saved, so a resumed fit draws the same dropout masks
        _seed_global_generators(int(generator.integers(2**32)), self.device)
        self.model.compute_loss(self.loader.load_batch(rows, generator), targets).backward()

    def validate_epoch(self) -> None:
        self.model.eval()
        super().validate_epoch()
        self.model.train()
        if self.histories[0].best_epoch * self.steps_per_epoch == self.step_count:
            self.best_buffers = self._copy_buffers()

    def restore_best_epoch(self) -> None:
        super().restore_best_epoch()
        for best, buffer in zip(self.best_buffers, self.model.buffers(), strict=True):
            buffer.data = best
        self.model.eval()

    def _copy_buffers(self) -> list[Tensor]:
        return [buffer.detach().clone() for buffer in self.model.buffers()]

    def _get_state_tensors(self) -> dict[str, Tensor]:
        buffers = enumerate([*self.best_buffers, *self.model.buffers()])
        return super()._get_state_tensors() | {f"buffer{index}": buffer.detach() for index, buffer in buffers}
