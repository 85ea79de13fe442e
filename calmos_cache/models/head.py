"""The interface of every head. Training, saving, the model card and scoring use nothing else."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from calmos_cache.backbones.autograd import TrainingKernels
from calmos_cache.backbones.packing import Packing
from calmos_cache.common.constants import SAMPLE_RATE
from calmos_cache.common.progress import ProgressCallback, scale_progress
from calmos_cache.models.config import ModelConfig
from calmos_cache.store.features import Features
from calmos_cache.training.batches import BatchLoader
from calmos_cache.training.loop import TrainableModel, train_members
from calmos_cache.training.task import FitResult, TrainingTask

_BLOCK_VALUES = 1 << 23

HeadFactory = Callable[[int, int], nn.Module]  # a user's: (layer_count, width) -> a new module
HeadFactories = Mapping[str, HeadFactory]  # by method name


@dataclass(frozen=True)
class InputSpec:
    frames: Literal["none", "one", "all"] = "none"  # the layers whose frames are read; "none" reads means
    requires_every_frame: bool = False  # a cached sample of each clip's frames does not suffice
    max_training_seconds: int | None = None  # per clip
    max_scoring_seconds: int | None = None
    layers: tuple[int, ...] = ()  # if not empty, "all" stands for these

    def get_frame_layers(self, layer: int | None, layer_count: int) -> tuple[int, ...]:
        """Return the layers whose frames are read. For a single layer, `layer` defaults to the last."""
        single_layer = layer_count - 1 if layer is None else layer
        return {"none": (), "one": (single_layer,), "all": self.layers or tuple(range(layer_count))}[self.frames]

    def find_length_error(self, method: str, sample_count: int) -> str | None:
        """Return the reason why a clip of `sample_count` samples cannot be scored, or None."""
        seconds, limit = sample_count / SAMPLE_RATE, self.max_scoring_seconds
        if limit and seconds > limit:
            return f"it lasts {seconds:.1f} s, and {method} scores at most {limit} s (split it)"
        return None


class Head(TrainableModel):
    """Maps features to raw outputs. For means, `forward` maps each backbone's [layers, clips, width] to [1, clips].

    The constructor takes the backbone's `layer_count` and `width`, and a `generator` for the initial weights.
    """

    input_spec = InputSpec()  # a custom head sets it per instance
    supports_fine_tuning: ClassVar[bool] = False
    is_affine: ClassVar[bool] = False  # in the time means, so a clip's output is the mean of its frames' outputs

    @classmethod
    def from_tensors(cls, config: ModelConfig, tensors: dict[str, Tensor]) -> Self:
        """Rebuild a head from its `state_dict`. A head with another constructor overrides this."""
        backbone = config.backbones[0]
        head = cls(config.get_layer_count(backbone), backbone.width, torch.Generator())
        head.load_state_dict(tensors)
        return head

    @classmethod
    def describe_limits(cls, config: ModelConfig) -> list[str]:
        """Return additional Markdown items for the model card."""
        return []

    def apply_paper_initialization(self) -> None:
        """Override this if `Recipe.paper_initialization` changes the initial weights."""

    def score_clip(self, windows: Iterable[Tensor]) -> Tensor:
        """Return one clip's output from each window's [layers, frames, width]. Required if the head reads frames."""
        raise NotImplementedError

    def transform_frames(self, frames: Tensor, packing: Packing, kernels: TrainingKernels) -> Tensor:
        """For fine-tuning: map the backbone's packed [frames, width] to the states that are averaged over time."""
        return frames

    def score_means(self, means: Tensor, dropout: Tensor | None) -> Tensor:
        """For fine-tuning: map the averaged states [clips, width] to [1, clips]."""
        return self(means[None], dropout)


def iterate_means(features: Features, rows: np.ndarray, layers: Sequence[int] | None = None) -> Iterator[Tensor]:
    """Yield [clips, layers, width] for each block of `rows`, in bounded memory."""
    block_size = max(1, _BLOCK_VALUES // (features.layers * features.width))
    for start in range(0, len(rows), block_size):
        yield torch.from_numpy(features.read_means(layers, rows[start : start + block_size]))


@torch.no_grad()
def compute_outputs(
    head: Head, features: Features, rows: np.ndarray, layers: Sequence[int] | None = None
) -> np.ndarray:
    """Return the float64 outputs for `rows`, of a head on the CPU that reads the means of `layers`."""
    outputs = (head(means.transpose(0, 1))[0].numpy() for means in iterate_means(features, rows, layers))
    return np.concatenate([np.empty(0), *outputs])


def create_head[H: Head](head_class: type[H], task: TrainingTask, seed: int) -> H:
    (features,) = task.features
    head = head_class(features.layers, features.width, torch.Generator().manual_seed(seed))
    if task.recipe.paper_initialization:
        head.apply_paper_initialization()
    return head


def train_heads(
    head_class: type[Head],
    loader: BatchLoader,
    task: TrainingTask,
    seeds: Sequence[int],
    report_progress: ProgressCallback,
) -> Iterator[FitResult]:
    """Train a new head for each seed in turn."""
    for seed in seeds:
        head = create_head(head_class, task, seed)
        head.set_precision(task.recipe.compute_precision)
        yield from train_members(head, loader, task, [seed], scale_progress(report_progress, len(seeds)))
