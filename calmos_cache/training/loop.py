"""The training loop of every network."""

import json
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from calmos_cache.common.errors import CalmosError, format_count
from calmos_cache.common.files import write_atomically
from calmos_cache.common.precision import Precision
from calmos_cache.common.progress import ProgressCallback, log
from calmos_cache.runtime.devices import copy_to_device
from calmos_cache.training.batches import BatchLoader
from calmos_cache.training.optimizer import Optimizer
from calmos_cache.training.recipes import format_selection_score
from calmos_cache.training.task import FitDetails, FitResult, TrainingTask

DROPOUT_RATE = 0.1
MIN_IMPROVEMENT = 1e-4  # of the selection score, to reset the early-stopping count
SAVE_INTERVAL_SECONDS = 300
_SCORING_BATCH_SIZE = 256
_DIVERGENCE_MESSAGE = "Training diverged: the model's outputs are not finite. Pass a lower --lr."


class TrainableModel(nn.Module):
    """`forward(inputs, dropout=None)` maps a loader's batch to raw outputs [members, clips].

    Members are independent models, trained side by side. In training, `dropout` is a mask [members, clips, width].
    """

    width = 0
    member_count = 1
    precision = Precision.FP32  # of its matrix products

    def set_precision(self, precision: Precision) -> None:
        """Also applies to the models nested in this one."""
        self.precision = precision
        for child in self.children():
            if isinstance(child, TrainableModel):
                child.set_precision(precision)

    def backpropagate(self, inputs: Any, dropout: Tensor, compute_loss_gradient: Callable[[Tensor], Tensor]) -> None:
        """Add a micro-batch's gradients to the parameters. `compute_loss_gradient` takes the outputs."""
        outputs = self(inputs, dropout)
        outputs.backward(compute_loss_gradient(outputs.detach()))

    def compute_loss(self, inputs: Any, targets: Tensor) -> Tensor:
        """Return a batch's scalar loss, for a trainer that does not call `backpropagate`."""
        raise NotImplementedError

    def unstack_tensors(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Map a tensor for each trained parameter to views in the stored layout, which is the same on every device."""
        return tensors


@dataclass(frozen=True)
class _TrainingBatch:
    dropout: Tensor
    micro_batches: list[tuple[Any, Any]]  # from `BatchLoader.iterate_batches`
    generator_states: list[Any]  # from before this batch was drawn


class TrainingHistory(msgspec.Struct, rename={"scores": "merits", "stale_count": "stale", "reference_score": "_mark"}):
    """One member's validation results."""

    scores: list[float] = []  # the selection score after each epoch
    best_epoch: int = 0  # from 1
    stale_count: int = 0  # epochs since the score last exceeded `reference_score` by MIN_IMPROVEMENT
    reference_score: float = -math.inf

    def record_score(self, score: float) -> bool:
        """Return whether this epoch is the best so far. While no score is defined, the latest epoch is."""
        best_score = max(self.scores, default=-math.inf)
        self.scores.append(score)
        self.stale_count += 1
        if score > self.reference_score + MIN_IMPROVEMENT or best_score == -math.inf:
            self.reference_score, self.stale_count = score, 0
        if score > best_score or best_score == -math.inf:
            self.best_epoch = len(self.scores)
        return self.best_epoch == len(self.scores)

    def create_details(self) -> FitDetails:
        return FitDetails(self.best_epoch, [round(score, 6) if math.isfinite(score) else None for score in self.scores])


def train_members(
    model: TrainableModel,
    loader: BatchLoader,
    task: TrainingTask,
    seeds: Sequence[int],
    report_progress: ProgressCallback,
    trainer_class: "type[Trainer] | None" = None,
) -> list[FitResult]:
    """Train a member for each seed, restore its best epoch, and return its outputs. Progress sums to 1.

    A member's batches and dropout depend only on its seed. With `task.state_directory`, a killed run resumes from its
    last saved state, with the same result.
    """
    trainer, recipe = (trainer_class or Trainer)(model, loader, task, seeds), task.recipe
    state_path = task.state_directory / f"seed{seeds[0]}.safetensors" if task.state_directory else None
    max_steps = recipe.epochs * trainer.steps_per_epoch
    if task.tuning:
        epoch_length = format_count(trainer.steps_per_epoch, "step")
        log.info("Fine-tuning for at most %s of %s.", format_count(recipe.epochs, "epoch"), epoch_length)
    if state_path and state_path.exists():
        trainer.load_state(state_path)
        log.info("Resuming in epoch %d.", trainer.step_count // trainer.steps_per_epoch + 1)
        report_progress(trainer.step_count / max_steps)
    save_time = time.monotonic()
    while trainer.active_members:
        trainer.step()
        if not trainer.step_count % trainer.steps_per_epoch:
            trainer.validate_epoch()
            if task.tuning and len(task.val):
                scores = trainer.histories[0].scores
                metric = format_selection_score(scores[-1], recipe.select)
                log.info("Epoch %d: validation %s %s.", len(scores), recipe.select.upper(), metric)
        report_progress(1 / max_steps)
        if state_path and trainer.active_members and time.monotonic() - save_time >= SAVE_INTERVAL_SECONDS:
            trainer.save_state(state_path)
            save_time = time.monotonic()
    report_progress(1 - trainer.step_count / max_steps)
    trainer.restore_best_epoch()
    histories = trainer.histories
    del trainer  # frees the optimizer's moments before scoring
    model.set_precision(Precision.FP32)  # a saved head runs in float32, so its reported outputs do too
    outputs = predict_outputs(model, loader, task.held_out_rows)
    if not np.isfinite(outputs).all():
        raise CalmosError(_DIVERGENCE_MESSAGE)
    return [FitResult(model, outputs[index], details=histories[index].create_details()) for index in range(len(seeds))]


class Trainer:
    def __init__(self, model: TrainableModel, loader: BatchLoader, task: TrainingTask, seeds: Sequence[int]) -> None:
        self.model, self.loader, self.task, self.device = model, loader, task, torch.device(task.device)
        self.optimizer = Optimizer(model.to(self.device), model.member_count, task.recipe.paper)
        self.best_parameters = [parameter.detach().clone() for parameter in self.optimizer.parameters]
        distinct_seeds, self.seed_indices = np.unique(seeds, return_inverse=True)
        self.generators = [np.random.default_rng(seed) for seed in distinct_seeds]
        self._mask_indices = copy_to_device(self.seed_indices, self.device) if len(distinct_seeds) > 1 else slice(None)
        self.step_count, self.steps_per_epoch = 0, task.recipe.count_epoch_steps(len(task.train))
        self.histories, self.active_members = [TrainingHistory() for _ in seeds], list(range(len(seeds)))
        self._prefetched: deque[_TrainingBatch] = deque()

    def step(self) -> None:
        recipe = self.task.recipe
        start = self.step_count % self.steps_per_epoch * recipe.batch_size
        if not start:
            orders = [self.loader.shuffle_rows(self.task.train, rng, recipe.batch_size) for rng in self.generators]
            self._begin_epoch(np.stack(orders)[self.seed_indices])
        prefetch_starts = range(start, len(self.task.train), recipe.batch_size)[: self.loader.prefetch_batches]
        for first in prefetch_starts[len(self._prefetched) :]:
            self._prefetched.append(self._draw_batch(self.rows[:, first : first + recipe.batch_size]))
        batch = slice(start, start + recipe.batch_size)
        self.accumulate_gradients(self.rows[:, batch], self.targets[:, batch])
        self.optimizer.step(recipe.get_lr(self.step_count, self.steps_per_epoch))
        self.step_count += 1

    def accumulate_gradients(self, rows: np.ndarray, targets: Tensor) -> None:
        """Backpropagate each member's loss over the micro-batches of a batch [members, clips]."""
        batch = self._prefetched.popleft() if self._prefetched else self._draw_batch(rows)
        for indices, inputs in batch.micro_batches:
            clips = indices if isinstance(indices, slice) else copy_to_device(indices, self.device)
            compute_gradient = partial(
                self.task.compute_loss_gradient, targets=targets[:, clips], batch_size=rows.shape[1]
            )
            self.model.backpropagate(inputs, batch.dropout[:, clips], compute_gradient)

    def validate_epoch(self) -> None:
        task = self.task
        outputs = predict_outputs(self.model, self.loader, task.val)
        for member in list(self.active_members):
            history = self.histories[member]
            if not np.isfinite(outputs[member]).all():
                if not history.best_epoch:
                    raise CalmosError(_DIVERGENCE_MESSAGE)
                log.warning("Training diverged; restored epoch %d. Pass a lower --lr.", history.best_epoch)
                self.active_members.remove(member)
            elif history.record_score(float(task.compute_selection_score(outputs[member]))):
                index = member if self.model.member_count > 1 else ...
                for best, parameter in zip(self.best_parameters, self.optimizer.parameters, strict=True):
                    best[index] = parameter.detach()[index]
        if self.step_count >= task.fixed_settings.get("epoch", task.recipe.epochs) * self.steps_per_epoch:
            self.active_members = []
        patience = task.recipe.patience or math.inf
        self.active_members = [index for index in self.active_members if self.histories[index].stale_count < patience]

    def restore_best_epoch(self) -> None:
        for best, parameter in zip(self.best_parameters, self.optimizer.parameters, strict=True):
            parameter.data = best

    def save_state(self, path: Path) -> None:
        progress = {
            "steps": self.step_count,
            "order": self.order.tolist(),
            "courses": msgspec.to_builtins(self.histories),
            "running": self.active_members,
            "randoms": self._prefetched[0].generator_states if self._prefetched else self._get_generator_states(),
        }
        for stale_path in path.parent.glob(".*"):  # the temporary file of a killed save
            stale_path.unlink()
        with translate_write_errors(path.parent), write_atomically(path) as temporary_path:
            save_file(self._get_state_tensors(), temporary_path, {"progress": json.dumps(progress)})

    def load_state(self, path: Path) -> None:
        file: Any
        try:
            with safe_open(path, "pt") as file:
                progress = json.loads(file.metadata()["progress"])
                for name, tensor in self._get_state_tensors().items():
                    tensor.copy_(file.get_tensor(name))
        except (SafetensorError, ValueError, RuntimeError) as error:
            raise CalmosError(f"Cannot resume from {path} ({error}). Delete it to restart training.") from error
        self.step_count, self.active_members = progress["steps"], progress["running"]
        self.histories = msgspec.convert(progress["courses"], list[TrainingHistory])
        for generator, state in zip(self.generators, progress["randoms"], strict=True):
            generator.bit_generator.state = state
        self._begin_epoch(np.array(progress["order"]))

    def _get_state_tensors(self) -> dict[str, Tensor]:
        columns = self.best_parameters, *zip(*self.optimizer.states, strict=True)
        best, *states = map(self.model.unstack_tensors, columns)
        tensors = *best, self.optimizer.step_count, *chain.from_iterable(zip(*states, strict=True))
        return {str(index): tensor for index, tensor in enumerate(tensors)}

    def _get_generator_states(self) -> list[Any]:
        return [generator.bit_generator.state for generator in self.generators]

    def _draw_batch(self, rows: np.ndarray) -> _TrainingBatch:
        """Batches are drawn in the order of their steps, so prefetching changes no random number."""
        generator_states, dropout = self._get_generator_states(), self._sample_dropout_mask(rows.shape[1])
        return _TrainingBatch(dropout, list(self.loader.iterate_batches(rows, self.generators[0])), generator_states)

    def _begin_epoch(self, order: np.ndarray) -> None:
        self.order, self.rows = order, self.task.train[order]
        self.targets = copy_to_device(self.task.train_mos[order].astype(np.float32), self.device)

    def _sample_dropout_mask(self, clip_count: int) -> Tensor:
        """Return [members or 1, clips, width], from 16 raw bits per unit: torch's sampler takes 20% of a CPU step."""
        size = clip_count * self.model.width
        bits = np.stack([rng.bit_generator.random_raw(-(-size // 4)).view(np.uint16)[:size] for rng in self.generators])
        mask = copy_to_device((bits >= round(DROPOUT_RATE * 2**16)).view(np.uint8), self.device)
        return mask.view(len(bits), clip_count, self.model.width)[self._mask_indices].float().div_(1 - DROPOUT_RATE)


@torch.no_grad()
def predict_outputs(model: TrainableModel, loader: BatchLoader, rows: np.ndarray) -> np.ndarray:
    """Return raw outputs, [members, clips]."""
    if not len(rows):
        return np.empty((model.member_count, 0))
    row_indices, outputs = [], []
    for start in range(0, len(rows), _SCORING_BATCH_SIZE):
        batch = np.arange(start, min(start + _SCORING_BATCH_SIZE, len(rows)))
        for indices, inputs in loader.iterate_batches(rows[None, batch]):
            row_indices.append(batch[indices])
            outputs.append(model(inputs))
    return torch.cat(outputs, 1).cpu().numpy()[:, np.argsort(np.concatenate(row_indices))]


@contextmanager
def translate_write_errors(directory: Path) -> Iterator[None]:
    """safetensors reports a full disk as SafetensorError, not as OSError."""
    try:
        yield
    except SafetensorError as error:
        raise CalmosError(f"Cannot write in {directory} ({error}). Free disk space, and rerun the command.") from error
