"""A custom head: each clip chooses its own mixture of layers, and training minimizes the Huber loss.

calmos-cache probe CORPUS --head attention=examples/attention_head.py:LayerAttention --out runs/attention
"""

import torch
from torch import nn


class LayerAttention(nn.Module):
    def __init__(self, layer_count: int, width: int) -> None:
        super().__init__()
        self.normalize = nn.LayerNorm(width)  # layers differ in scale
        self.query = nn.Linear(width, 1)
        self.layer_bias = nn.Parameter(torch.zeros(layer_count, 1))
        self.regressor = nn.Sequential(nn.Linear(width, 256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, 1))

    def forward(self, means: torch.Tensor) -> torch.Tensor:
        """[batch, layers, width] -> [batch]."""
        states = self.normalize(means)
        weights = (self.query(states) + self.layer_bias).softmax(dim=1)
        return 3 + self.regressor((weights * states).sum(dim=1)).squeeze(-1)  # targets are from 1 to 5

    def loss(self, predictions: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Optional. The default is the mean squared error."""
        return nn.functional.huber_loss(predictions, targets, delta=0.5)
