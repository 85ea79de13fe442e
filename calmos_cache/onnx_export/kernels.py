"""The encoders' kernels for one clip of symbolic length, in operators that ONNX has."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from calmos_cache.backbones.attention import AttentionFunction, PositionBias
from calmos_cache.backbones.autograd import FrozenKernels
from calmos_cache.backbones.kernels import IDENTITY, Activation, Block, Layer
from calmos_cache.backbones.packing import Packing
from calmos_cache.backbones.positions import GatedOffsetBias, RelativeKeyBias


class SingleClip(Packing):
    """The packing of one clip. `row_count` may be symbolic, so it has none of the host's arrays."""

    def __init__(self, row_count: int) -> None:
        self.row_count, self.device = row_count, torch.device("cpu")

    @cached_property
    def device_lengths(self) -> Tensor:
        return torch.full((1,), self.row_count)

    @cached_property
    def positions(self) -> Tensor:
        return torch.arange(self.row_count)

    def sum(self, x: Tensor) -> Tensor:
        return x.sum(0, keepdim=True)

    def broadcast(self, x: Tensor) -> Tensor:
        return x


class ExportKernels(FrozenKernels):
    """The weights become the graph's constants."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))

    def build_affine(self, activation: Activation) -> Callable[[Tensor, Tensor, Tensor, int], Tensor]:
        return lambda x, gains, shifts, size: activation.function(x * gains + shifts)

    def build_linear(
        self, weight: Tensor, bias: Tensor | None, activation: Activation = IDENTITY, dtype: torch.dtype | None = None
    ) -> Layer:
        weight, bias = self.copy_weight(weight), bias if bias is None else self.copy_weight(bias)
        return lambda x: activation.function(functional.linear(x, weight, bias))

    def build_attention(self, position: PositionBias | None, dropout: float) -> AttentionFunction:
        return partial(_compute_attention, position)

    def build_grouped_conv(self, module: Any, causal: bool = False) -> Block:
        size = module.kernel_size[0]
        padding = (size - 1, 0) if causal else (size // 2, (size - 1) // 2)
        convolve = self._build_convolution(module, padding)
        return lambda x, packing: convolve(x)

    def build_strided_conv(
        self, module: Any, activation: Activation = IDENTITY, dtype: torch.dtype | None = None
    ) -> Layer:
        convolve = self._build_convolution(module, (0, 0))
        return lambda x: activation.function(convolve(x))

    def _build_convolution(self, module: Any, padding: tuple[int, int]) -> Layer:
        """On [time, channels] or [1, time, channels]. ONNX Runtime's fast convolutions are two-dimensional."""
        weight = self.copy_weight(module.weight[:, :, None])
        bias = None if module.bias is None else self.copy_weight(module.bias)

        def convolve(x: Tensor) -> Tensor:
            new_axes = (None,) * (4 - x.ndim)
            image = functional.pad(x[new_axes].permute(0, 3, 1, 2), padding)
            y = functional.conv2d(image, weight, bias, (1, module.stride[0]), groups=module.groups)
            return y.permute(0, 2, 3, 1).squeeze(tuple(range(len(new_axes))))

        return convolve


def _compute_attention(position: PositionBias | None, qkv: Tensor, terms: Tensor | None, packing: Packing) -> Tensor:
    queries, keys, values = qkv.permute(1, 2, 0, 3).unbind()
    scores = queries @ keys.mT
    if terms is not None:
        scores = scores + _compute_position_bias(position, terms.transpose(0, 1), packing)
    return (scores.softmax(-1) @ values).transpose(0, 1)


def _compute_position_bias(position: PositionBias | None, terms: Tensor, packing: Packing) -> Tensor:
    """[heads, time, any] -> [heads, time, time]. The exporter merges the blocks' equal index computations."""
    offsets = packing.positions - packing.positions[:, None]  # of each key from each query
    if isinstance(position, RelativeKeyBias):
        columns = offsets.clamp(-position.left, position.right) + position.left
        return terms.gather(2, columns.expand(terms.shape[0], -1, -1))
    assert isinstance(position, GatedOffsetBias)
    columns = offsets.flatten() + position.offsets.max_length - 1
    return position.offsets.values.index_select(1, columns).unflatten(1, offsets.shape) * terms
