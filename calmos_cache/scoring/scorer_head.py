"""A saved head and its calibration, in torch operations."""

import numpy as np
from torch import Tensor, nn

from calmos_cache.models.config import ModelConfig
from calmos_cache.models.head import Head
from calmos_cache.training.task import TRAINING_SCALE, rescale_scores


class ScoreHead(nn.Module):
    def __init__(self, head: Head, config: ModelConfig) -> None:
        super().__init__()
        self.head, self.layer, self.scale = head, config.layer, config.scale
        gain, offset = config.calibration
        at_zero, at_one = rescale_scores(np.array([offset, offset + gain]), TRAINING_SCALE, config.scale).tolist()
        self.gain, self.offset = at_one - at_zero, at_zero

    def forward(self, *means: Tensor) -> Tensor:
        """Each backbone's [layers, clips, width], from layer 0 to the model's last -> scores [clips]."""
        return self.calibrate_outputs(self.head(*(x[self.layer :] for x in means))[0])

    def calibrate_outputs(self, outputs: Tensor) -> Tensor:
        """Map raw outputs to the model's scale. A clipped score keeps the gradient of the unclipped one."""
        scores = (self.gain * outputs + self.offset).float()
        return replace_values(scores, scores.detach().clamp(*self.scale))


def replace_values(x: Tensor, values: Tensor) -> Tensor:
    """Return `values` with the gradient of `x`: the straight-through estimator."""
    return values + (x - x.detach())
