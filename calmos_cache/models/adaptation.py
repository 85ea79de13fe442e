"""Adapt a saved model, the prior, to a new corpus: a multiple of its output, plus a regression on what remains."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from calmos_cache.common.clip_usage import ClipUsage
from calmos_cache.common.progress import ProgressCallback
from calmos_cache.models.config import BackboneEntry, ModelConfig, PriorEntry
from calmos_cache.models.head import Head, compute_outputs
from calmos_cache.models.linear import AllLayerLinear
from calmos_cache.models.methods import METHODS, Method
from calmos_cache.training.task import FitResult, TrainingTask


class AdaptedHead(Head):
    """`residual` reads the layers 0 to `max_layer`, and `prior` reads `prior_layers`."""

    def __init__(
        self, residual: nn.Module, max_layer: int | None, prior: Head, prior_layers: range, prior_gain: Tensor
    ) -> None:
        super().__init__()
        self.residual, self.prior, self.prior_gain = residual, prior, nn.Buffer(prior_gain)
        self._residual_layers = slice(None if max_layer is None else max_layer + 1)
        self._prior_layers = slice(prior_layers.start, prior_layers.stop)

    def forward(self, means: Tensor) -> Tensor:
        """[layers, clips, width] -> [1, clips]."""
        return self.residual(means[self._residual_layers]) + self.prior_gain * self.prior(means[self._prior_layers])


def build_head(config: ModelConfig, tensors: dict[str, Tensor]) -> Head:
    """Rebuild a head from its `state_dict`, with the priors that it contains."""
    head_class = METHODS[config.method].head_class
    if not config.prior or "prior_gain" not in tensors:  # an affine prior is merged into linear weights
        return head_class.from_tensors(config, tensors)

    def select_tensors(prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

    residual = head_class.from_tensors(config, select_tensors("residual."))
    prior = build_head(config.get_prior_config(), select_tensors("prior."))
    return AdaptedHead(residual, config.max_layer, prior, config.prior.layers, tensors["prior_gain"])


@dataclass(frozen=True, eq=False)
class Prior:
    """The model of --from. Its head reads the means of one backbone."""

    directory: Path
    entry: PriorEntry
    backbone: BackboneEntry
    head: Head
    clip_usage: ClipUsage

    def fit_adapted(
        self,
        method: Method,
        task: TrainingTask,
        max_layer: int | None,
        seeds: Sequence[int],
        report_progress: ProgressCallback,
    ) -> Iterator[FitResult]:
        """`task` has the layers of both the prior and `method`, which is closed-form and reads up to `max_layer`."""
        (features,) = task.features
        layers = self.entry.layers
        outputs = compute_outputs(self.head, features, np.concatenate([task.train, task.held_out_rows]), layers)
        train_outputs, held_out_outputs = np.split(outputs, [len(task.train)])
        (fit,) = method.fit(replace(task.limit_layers(max_layer), prior_outputs=train_outputs), [0], report_progress)
        gain = fit.details.prior_gain or 0.0
        model: Head
        if isinstance(fit.model, AllLayerLinear) and self.head.is_affine:
            model = self._merge_weights(fit.model, gain)
        else:
            model = AdaptedHead(fit.model.cpu(), max_layer, self.head, layers, torch.tensor(gain))
        return repeat(replace(fit, model=model, outputs=fit.outputs + gain * held_out_outputs), len(seeds))

    def _merge_weights(self, residual: AllLayerLinear, gain: float) -> AllLayerLinear:
        layers = self.entry.layers
        padding = 0, 0, 0, max(layers.stop - len(residual.weight), 0)
        center, weight = (functional.pad(tensor, padding) for tensor in (residual.center, residual.weight))
        weight[layers.start : layers.stop] += gain * self.head.get_buffer("weight")
        prior_output = self.head(center[layers.start : layers.stop, None])[0, 0]
        return AllLayerLinear(center, weight, residual.offset + gain * prior_output)
