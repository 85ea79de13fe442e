"""The input and the result of a fit. A task contains no test label."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypedDict

import msgspec
import numpy as np
from torch import Tensor, nn

from calmos_cache.backbones.checkpoints import Checkpoint
from calmos_cache.common.clip_usage import ClipUsage
from calmos_cache.corpora.ratings import Scale
from calmos_cache.evaluation.metrics import Ratings
from calmos_cache.store.features import Features
from calmos_cache.store.provenance import read_model_clip_usage
from calmos_cache.training.calibration import fit_calibration
from calmos_cache.training.recipes import Recipe

if TYPE_CHECKING:  # probing imports no audio library
    from calmos_cache.audio.recordings import Recording

# Every head trains on the papers' scale, for which their learning rate and gradient clipping were chosen.
TRAINING_SCALE = (1.0, 5.0)


def rescale_scores(scores: np.ndarray, source: Scale, target: Scale) -> np.ndarray:
    gain = (target[1] - target[0]) / (source[1] - source[0])
    return np.asarray(scores, np.float64) * gain + (target[0] - gain * source[0])


def calibrate_outputs(outputs: np.ndarray, calibration: Sequence[float], scale: Scale) -> np.ndarray:
    """Map a model's raw outputs to `scale`. Scores are clipped only here."""
    gain, offset = calibration
    return rescale_scores(gain * np.asarray(outputs, np.float64) + offset, TRAINING_SCALE, scale).clip(*scale)


@dataclass(frozen=True)
class TuningInputs:
    """What fine-tuning needs in addition to the cache."""

    checkpoint: Checkpoint
    recordings: Mapping[str, "Recording"]  # by digest, for every clip of the task
    head_directory: Path | None = None  # the model directory of --from


class FixedSettings(TypedDict, total=False):
    """What cross-validation selected for the refit on all clips."""

    layer: int
    epoch: int


@dataclass(frozen=True)
class TrainingTask:
    """`train`, `val` and `test` index `Features.ids`. Scores are on TRAINING_SCALE."""

    features: Sequence[Features]  # several only for a method that combines backbones
    train: np.ndarray
    train_mos: np.ndarray
    val: np.ndarray
    val_ratings: Ratings | None  # None in a refit on all clips, which uses `fixed_settings` instead
    test: np.ndarray
    recipe: Recipe
    device: str
    fixed_settings: FixedSettings = field(default_factory=lambda: FixedSettings())
    tuning: TuningInputs | None = None
    state_directory: Path | None = None  # exclusive to this task; a long fit saves its state there periodically
    prior_outputs: np.ndarray | None = None  # of `train`; the fit leaves their term out of its model and its outputs

    def limit_layers(self, max_layer: int | None) -> "TrainingTask":
        """Return a task whose features end at `max_layer`, so that a fit needs no limit of its own."""
        if max_layer is None:
            return self
        limited = list(map(copy, self.features))
        for features in limited:
            features.layers = max_layer + 1
        return replace(self, features=limited)

    @property
    def held_out_rows(self) -> np.ndarray:
        return np.concatenate([self.val, self.test])

    @property
    def sweep_layers(self) -> list[int]:
        return [self.fixed_settings["layer"]] if "layer" in self.fixed_settings else [*range(self.features[0].layers)]

    def compute_loss_gradient(self, outputs: Tensor, targets: Tensor, batch_size: int) -> Tensor:
        """Return the gradient of a batch's MSE at some of its `outputs`. The closed form needs no autograd nodes."""
        return (outputs - targets) * (2 / batch_size)

    def compute_selection_score(self, outputs: np.ndarray) -> float:
        """Return the selection metric, signed so that higher is better. `outputs` begin with the validation clips."""
        if self.val_ratings is None:
            return -np.inf
        return self.val_ratings.compute_selection_score(outputs[: len(self.val)], self.recipe.select)

    def select_best_fit(self, fits: Sequence["FitResult"]) -> "FitResult":
        """Return the layer's fit with the highest selection score, with every layer's outputs attached."""
        best_fit = max(fits, key=lambda fit: self.compute_selection_score(fit.outputs))
        return replace(best_fit, layer_outputs={fit.layer: fit.outputs for fit in fits if fit.layer is not None})

    def fit_calibration(self, outputs: np.ndarray) -> tuple[float, float]:
        """Return the gain and offset. `outputs` begin with the validation clips."""
        if self.val_ratings is None or self.recipe.calibration == "none":
            return 1.0, 0.0
        validation_outputs = np.asarray(outputs[: len(self.val)], np.float64)
        return fit_calibration(validation_outputs, self.val_ratings, shrink=self.recipe.calibration == "shrunk")


def merge_held_out_rows(tasks: Sequence[TrainingTask]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the union of the tasks' held-out rows, and the indices of each task's rows in it."""
    positions: dict[int, int] = {}
    indices = [[positions.setdefault(row, len(positions)) for row in task.held_out_rows.tolist()] for task in tasks]
    return np.array(list(positions), np.int64), [np.array(values, np.int64) for values in indices]


def collect_clip_usage(tasks: Iterable[TrainingTask]) -> ClipUsage:
    """Return the tasks' training and validation clips, with those of the backbone and of the --from head."""
    usage = ClipUsage()
    for task in tasks:
        features = task.features[0]
        digests = features.clips["digest"]
        usage |= ClipUsage(frozenset(digests.gather(task.train)), frozenset(digests.gather(task.val)))
        usage |= features.feature_set.clip_usage
        if task.tuning and task.tuning.head_directory:
            usage |= read_model_clip_usage(task.tuning.head_directory, features.feature_set.root)
    return usage


class TunedBackbone(Protocol):
    """Weights that a fit changed, so their features are not cached."""

    def compute_means(self, rows: np.ndarray) -> np.ndarray:
        """Return [rows, 1, width], for the fit's layer."""

    def save(self, directory: Path, /) -> None:
        """Write an ordinary transformers checkpoint."""


class FitDetails(msgspec.Struct, omit_defaults=True):
    """What a fit selected or learned. A field that does not apply to the method is not stored."""

    epoch: int | None = None  # the best, from 1
    selection_scores: list[float | None] | None = msgspec.field(default=None, name="merit_by_epoch")
    layer_weights: list[float] | None = None
    sampled_frame_count: int | msgspec.UnsetType | None = msgspec.field(default=msgspec.UNSET, name="frames")
    bandwidth: float | None = None
    penalty: float | None = None
    prior_gain: float | None = None  # the coefficient of the prior's raw output
    landmark_count: int | None = msgspec.field(default=None, name="landmarks")


@dataclass
class FitResult:
    model: nn.Module
    outputs: np.ndarray  # raw, for the task's held-out clips
    layer: int | None = None  # the only one that the model reads
    details: FitDetails = field(default_factory=FitDetails)
    layer_outputs: dict[int, np.ndarray] = field(default_factory=dict)  # every layer's outputs, if layers were compared
    tuned_backbone: TunedBackbone | None = None
