"""bfloat16 on a GPU. Its products are so fast that the operations between them dominate unless they are fused."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from calmos_cache.backbones import triton_kernels
from calmos_cache.backbones.attention import AttentionFunction, PositionBias
from calmos_cache.backbones.kernels import IDENTITY, Activation, Block, Kernels, Norm
from calmos_cache.backbones.packing import Packing
from calmos_cache.backbones.positions import GatedOffsetBias, RelativeKeyBias

_NORM_VALUE_COUNT = 2048  # for each program
_ATTENTION_CONFIG = {"ROWS": 64, "KEYS": 64, "num_warps": 4, "num_stages": 2}
_CONV_CONFIG = {"ROWS": 128, "num_warps": 4, "num_stages": 3}
_WIDE_CONV_CONFIG = {"ROWS": 64, "num_warps": 4, "num_stages": 2}  # within 100 kB of shared memory
_DEPTHWISE_CONFIG = {"ROWS": 32, "num_warps": 4, "num_stages": 1}
_MAX_CHANNELS = 128  # for each program of a convolution


class FusedKernels(Kernels):
    def to_high_precision(self) -> Kernels:
        """float16 has three more bits than bfloat16 at the same speed, where float32 takes ten times as long."""
        kernels = copy(self)
        kernels.dtype = torch.float16
        return kernels

    def build_norm(self, module: Any, activation: Activation = IDENTITY, low_precision: bool = False) -> Norm:
        return _FusedNorm(self, module, activation, self.dtype if low_precision else torch.float32)

    def build_affine(self, activation: Activation) -> Callable[[Tensor, Tensor, Tensor, int], Tensor]:
        return lambda x, gains, shifts, group_size: _launch_norm(
            x, gains.contiguous(), shifts.contiguous(), activation, self.dtype, group_size=group_size
        )

    def build_attention(self, position: PositionBias | None, dropout: float) -> AttentionFunction:
        return partial(_launch_attention, position)

    def build_grouped_conv(self, module: Any, causal: bool = False) -> Block:
        (width, group, taps), depthwise = module.weight.shape, module.groups == module.in_channels
        if group > _MAX_CHANNELS:  # a tile of its weights would not fit in shared memory
            return super().build_grouped_conv(module, causal)
        if depthwise:
            group, weight = _MAX_CHANNELS, self.copy_weight(module.weight[:, 0].T)
        else:
            pad = _get_tile_size(group) - group
            tiles = functional.pad(module.weight.unflatten(0, (-1, group)).permute(0, 3, 2, 1), (0, pad, 0, pad))
            weight = self.copy_weight(tiles, self.dtype)
        bias = None if module.bias is None else self.copy_weight(module.bias)
        config = _DEPTHWISE_CONFIG if depthwise else _CONV_CONFIG if group <= 64 else _WIDE_CONV_CONFIG
        padding = taps - 1 if causal else taps // 2

        def convolve(x: Tensor, packing: Packing) -> Tensor:
            out = torch.empty_like(x, dtype=torch.float32)
            triton_kernels.convolve_clips[_get_grid(packing, config["ROWS"], cdiv(width, group))](
                x.to(self.dtype), weight, bias, out, packing.device_starts, packing.device_lengths,
                width, group, _get_tile_size(group), TAPS=taps, PADDING=padding, DEPTHWISE=depthwise, **config,
            )  # fmt: skip
            return out

        return convolve

    def extract_patches(self, x: Tensor, size: int, stride: int) -> Tensor:
        if x.shape[-1] * x.itemsize % 16:
            return super().extract_patches(x, size, stride)
        # torch copies a strided tensor element-wise, so view it as the widest dtype.
        return super().extract_patches(x.view(torch.complex128), size, stride).contiguous().view(x.dtype)

    def sum(self, x: Tensor, packing: Packing) -> Tensor:
        clip_count, width = len(packing.lengths), x.shape[1]
        out = x.new_empty(clip_count, width)
        triton_kernels.sum_clips[clip_count, cdiv(width, 32)](
            x, out, packing.device_starts, packing.device_lengths, width, COLUMNS=32, ROWS=64
        )
        return out


class _FusedNorm(Norm):
    def __init__(self, kernels: Kernels, module: Any, activation: Activation, dtype: torch.dtype) -> None:
        super().__init__(kernels, module, activation)
        self._apply = partial(
            _launch_norm, gain=self.weight, shift=self.bias, activation=activation, dtype=dtype, eps=self.eps
        )

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._apply(x, residual=residual)

    def add_and_normalize(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        total = torch.empty_like(x)
        return total, self._apply(x, residual=residual, total=total)


def _launch_norm(
    x: Tensor, gain: Tensor | None, shift: Tensor | None, activation: Activation, dtype: torch.dtype,
    eps: float = 0.0, residual: Tensor | None = None, total: Tensor | None = None, group_size: int = 0,
) -> Tensor:  # fmt: skip
    (rows, width), out = x.shape, x.new_empty(x.shape, dtype=dtype)
    step = max(1, _NORM_VALUE_COUNT // _get_tile_size(width))
    triton_kernels.normalize_rows[(cdiv(rows, step),)](
        x.contiguous(), residual, total, out, gain, shift, rows, eps,
        width, _get_tile_size(width), step, group_size, activation.name,
    )  # fmt: skip
    return out


def _launch_attention(position: PositionBias | None, qkv: Tensor, terms: Tensor | None, packing: Packing) -> Tensor:
    rows, _, heads, size = qkv.shape
    out = qkv.new_empty(rows, heads, size)
    table = position.offsets.get_table(int(packing.lengths.max())) if isinstance(position, GatedOffsetBias) else None
    left, right = (position.left, position.right) if isinstance(position, RelativeKeyBias) else (0, 0)
    triton_kernels.compute_attention[_get_grid(packing, _ATTENTION_CONFIG["ROWS"], heads)](
        qkv, terms, table, out, packing.device_starts, packing.device_lengths, 0 if table is None else table.shape[1],
        heads, size, _get_tile_size(size), TERMS=0 if terms is None else terms.shape[2], LEFT=left, RIGHT=right,
        **_ATTENTION_CONFIG,
    )  # fmt: skip
    return out


def _get_grid(packing: Packing, rows: int, group_count: int) -> tuple[int, int, int]:
    return cdiv(int(packing.lengths.max()), rows), group_count, len(packing.lengths)


def _get_tile_size(size: int) -> int:
    return max(16, next_power_of_2(size))
