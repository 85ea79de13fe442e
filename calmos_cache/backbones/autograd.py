"""The encoders' kernels in differentiable form, with dropout. They are rebuilt for each pass."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from calmos_cache.backbones import products
from calmos_cache.backbones.attention import Dropout
from calmos_cache.backbones.kernels import IDENTITY, Activation, Kernels, Layer
from calmos_cache.backbones.packing import Packing
from calmos_cache.common.precision import Precision
from calmos_cache.runtime.devices import copy_to_device

_RECOMPUTED_FRONT_END_FRAMES = 1024  # which take 1 GB
_MAX_HEAD_COUNT = 256
_UNIT_BLOCK_SIZE = 8192


def _draw_keys(count: int, *seed: int) -> np.ndarray:
    return np.random.PCG64(seed).random_raw(count).astype(np.int32) | 1


_SITE_KEYS = _draw_keys(1024, 0).tolist()  # one for each dropout module of a model


@dataclass(frozen=True)
class DropoutKeys:
    """Random odd 32-bit numbers. A mask value depends on the product of a unit, a frame, a head and a site key.

    So a clip's masks do not depend on its micro-batch or device, and they cost far less than torch's dropout.
    """

    heads: Tensor
    get_frame_keys: Callable[[Packing], Tensor]  # [frames, 1]
    get_unit_keys: Callable[[int], Tensor]


@dataclass(frozen=True)
class DropoutSeed:
    """Determines a training step's dropout for some windows."""

    step: int  # a seed
    windows: list[tuple[int, int]]  # (clip index, window index)

    def get_keys(self, device: torch.device) -> DropoutKeys:
        @cache
        def get_frame_keys(packing: Packing) -> Tensor:
            windows = zip(packing.lengths, self.windows, strict=True)
            keys = [_draw_keys(length, self.step, 2, *window) for length, window in windows]
            return copy_to_device(np.concatenate(keys)[:, None], device)

        @cache
        def get_step_keys(count: int) -> Tensor:
            return copy_to_device(_draw_keys(_MAX_HEAD_COUNT + count, self.step, 1), device)

        def get_unit_keys(count: int) -> Tensor:
            return get_step_keys(count + -count % _UNIT_BLOCK_SIZE)[_MAX_HEAD_COUNT : _MAX_HEAD_COUNT + count]

        return DropoutKeys(get_step_keys(_UNIT_BLOCK_SIZE)[:_MAX_HEAD_COUNT], get_frame_keys, get_unit_keys)


class TrainingKernels(Kernels):
    """Without `keys` nothing is dropped. With `recompute`, blocks keep only their inputs for the gradient."""

    is_differentiable = True

    def __init__(
        self, device: torch.device, precision: Precision, keys: DropoutKeys | None = None, recompute: bool = False
    ) -> None:
        super().__init__(device, precision)
        self.precision, self.keys, self.recompute, self._site_keys = precision, keys, recompute, iter(_SITE_KEYS)
        if recompute:
            self.front_end_frames = min(self.front_end_frames, _RECOMPUTED_FRONT_END_FRAMES)

    def copy_weight(self, weight: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return weight.to(self.select_device(dtype), dtype)

    def build_activation(self, activation: Activation) -> Layer:
        return activation.function

    def build_dropout(self, rate: float) -> Dropout:
        return _KeyedDropout(self.keys, next(self._site_keys), rate) if self.keys and rate else Dropout()

    def wrap_checkpoint(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return wrap_checkpoint(function) if self.recompute else function

    def _build_onednn_linear(self, weight: Tensor, bias: Tensor | None, activation: Activation = IDENTITY) -> Layer:
        if weight.dtype == torch.float32:
            offset = 0 if bias is None else bias
            return lambda x: activation.function(products.apply_linear(x, weight, torch.float32) + offset)
        bias = None if bias is None else bias.to(weight.dtype)
        return lambda x: activation.function(functional.linear(x.to(weight.dtype), weight, bias))

    def extract_patches(self, x: Tensor, size: int, stride: int) -> Tensor:
        return _Patches.apply(x, size, stride)


class FrozenKernels(TrainingKernels):
    """Float32 kernels that are differentiable with respect to their inputs only. They are built once."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, Precision.FP32)

    def copy_weight(self, weight: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return Kernels.copy_weight(self, weight, dtype)

    def build_activation(self, activation: Activation) -> Layer:
        return lambda x: activation.function(x) if x.requires_grad else activation.in_place(x)

    def _build_onednn_linear(self, weight: Tensor, bias: Tensor | None, activation: Activation = IDENTITY) -> Layer:
        activate = self.build_activation(activation)

        def apply_linear(x: Tensor) -> Tensor:
            y = products.apply_linear(x, weight, torch.float32)
            return activate(y if bias is None else y.add_(bias))

        return apply_linear


def wrap_checkpoint(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Gradient checkpointing. Keyed dropout draws nothing from torch's generators."""
    return partial(checkpoint, function, use_reentrant=False, preserve_rng_state=False)


class _Patches(torch.autograd.Function):
    """unfold with a faster gradient: torch's is element-wise, and would take longer than the products."""

    @staticmethod
    def forward(context: Any, x: Tensor, size: int, stride: int) -> Tensor:
        context.layout = x.shape, size, stride
        return x.unfold(-2, size, stride).mT.contiguous().flatten(-2)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        shape, size, stride = context.layout
        x_gradient = gradient.new_zeros(shape)
        for tap, tap_gradient in enumerate(gradient.chunk(size, -1)):
            x_gradient[..., tap::stride, :][..., : tap_gradient.shape[-2], :] += tap_gradient
        return x_gradient, None, None


class _KeyedDropout(Dropout):
    def __init__(self, keys: DropoutKeys, site_key: int, rate: float) -> None:
        self.all_keys, self.site_key, self.rate = keys, site_key, rate

    def get_keys(self, packing: Packing, count: int) -> Tensor:
        keys = self.all_keys.get_frame_keys(packing) * self.site_key
        return keys if count == 1 else keys * self.all_keys.heads[:count]

    def apply_mask(self, x: Tensor, keys: Tensor) -> Tensor:
        draws = keys.contiguous() * self.all_keys.get_unit_keys(x.shape[-1])  # wraps around, to a uniform int32
        mask = torch.ge(draws, round((self.rate - 0.5) * 2**32), out=draws.new_empty(draws.shape, dtype=x.dtype))
        return _ScaledMask.apply(x, mask, 1 / (1 - self.rate))


class _ScaledMask(torch.autograd.Function):
    """x * mask * gain in one pass in each direction, without rounding the gain to bfloat16."""

    @staticmethod
    def forward(context: Any, x: Tensor, mask: Tensor, gain: float) -> Tensor:
        context.save_for_backward(mask)
        context.gain = gain
        return torch.addcmul(x.new_zeros(x.shape[-1]), x, mask, value=gain)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        zeros = gradient.new_zeros(gradient.shape[-1])
        return torch.addcmul(zeros, gradient, *context.saved_tensors, value=context.gain), None, None
