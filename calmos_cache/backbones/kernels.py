"""The operations that encoders are built from, prepared once for a device and a precision."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from calmos_cache.backbones import attention
from calmos_cache.backbones.attention import AttentionFunction, Dropout, PositionBias
from calmos_cache.backbones.convolutions import build_fft_conv, build_winograd_conv
from calmos_cache.backbones.packing import Packing
from calmos_cache.backbones.products import PREPACK_ROW_COUNT
from calmos_cache.backbones.quantization import build_int8_linear
from calmos_cache.common.precision import Precision
from calmos_cache.runtime.capabilities import has_bfloat16, has_onednn
from calmos_cache.runtime.devices import select_float64_device

Layer = Callable[[Tensor], Tensor]
Block = Callable[[Tensor, Packing], Tensor]

# Frames in a chunk of the front end. Its first convolution yields 130 kB a frame, which should fit in a CPU's cache.
_CPU_FRONT_END_FRAMES, _GPU_FRONT_END_FRAMES = 64, 8192
_MIN_FFT_KERNEL_SIZE = 16


@dataclass(frozen=True)
class Activation:
    name: str  # oneDNN's
    function: Layer
    in_place: Layer


IDENTITY = Activation("none", lambda x: x, lambda x: x)
_GELU = Activation("gelu", functional.gelu, torch.ops.aten.gelu_)
_SWISH = Activation("swish", functional.silu, partial(functional.silu, inplace=True))
ACTIVATIONS = {"gelu": _GELU, "relu": Activation("relu", torch.relu, torch.relu_), "silu": _SWISH, "swish": _SWISH}


class Norm:
    """A layer norm in float32, then an activation."""

    def __init__(self, kernels: "Kernels", module: Any, activation: Activation) -> None:
        self.weight = None if module.weight is None else kernels.copy_weight(module.weight)
        self.bias = None if module.bias is None else kernels.copy_weight(module.bias)
        self.eps, self.activate = module.eps, kernels.build_activation(activation)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = x.float() if residual is None else x + residual
        return self.activate(functional.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.eps))

    def add_and_normalize(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Return x + residual, and its norm."""
        x = x + residual
        return x, self(x)


class Kernels:
    """Portable layers, which subclasses fuse or make differentiable. Norms and residuals are always float32."""

    is_differentiable = False

    def __init__(self, device: str | torch.device, precision: Precision) -> None:
        self.device = torch.device(device)
        self.float64_device = select_float64_device(device)
        self.is_quantized = precision == Precision.INT8
        self.dtype = torch.bfloat16 if precision != Precision.FP32 and has_bfloat16(device) else torch.float32
        self.front_end_frames = _CPU_FRONT_END_FRAMES if self.is_cpu else _GPU_FRONT_END_FRAMES

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    def _is_mkl_inference(self, dtype: torch.dtype) -> bool:
        """Whether to use the operators that multiply with MKL and have no gradient."""
        return self.is_cpu and dtype == torch.float32 and not has_onednn(self.device) and not self.is_differentiable

    def to_high_precision(self) -> "Kernels":
        """Return kernels with float32 products, for a small module that is sensitive to rounding."""
        kernels = copy(self)
        kernels.is_quantized, kernels.dtype = False, torch.float32
        return kernels

    def select_device(self, dtype: torch.dtype) -> torch.device:
        return self.float64_device if dtype == torch.float64 else self.device

    def copy_weight(self, weight: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Copy to the device. A view would keep the entire checkpoint mapped in memory."""
        return weight.detach().to(self.select_device(dtype), dtype, copy=True, memory_format=torch.contiguous_format)

    def _copy_bias(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.copy_weight(torch.zeros(len(weight)) if bias is None else bias)

    def build_activation(self, activation: Activation) -> Layer:
        return activation.in_place

    def build_dropout(self, rate: float) -> Dropout:
        return Dropout()

    def wrap_checkpoint(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Mark a function whose activations training may recompute instead of storing."""
        return function

    def build_norm(self, module: Any, activation: Activation = IDENTITY, low_precision: bool = False) -> Norm:
        """With `low_precision`, only products read the result, so it may have their dtype."""
        return Norm(self, module, activation)

    def build_affine(self, activation: Activation) -> Callable[[Tensor, Tensor, Tensor, int], Tensor]:
        """(x, gains, shifts, size) -> a product's input. Each group of `size` rows has one gain and shift.

        Unless the kernels are differentiable, `x` is overwritten.
        """

        def apply_affine_in_place(x: Tensor, gains: Tensor, shifts: Tensor, size: int) -> Tensor:
            count = len(x) // size
            groups, tail = x[: count * size].unflatten(0, (count, size)), x[count * size :]
            torch.addcmul(shifts[:count, None], groups, gains[:count, None], out=groups)
            torch.addcmul(shifts[-1], tail, gains[-1], out=tail)
            return activation.in_place(x).to(self.dtype)

        def apply_affine(x: Tensor, gains: Tensor, shifts: Tensor, size: int) -> Tensor:
            groups, tail = x.split([len(x) - len(x) % size, len(x) % size])
            count = len(groups) // size
            scaled = torch.addcmul(shifts[:count, None], groups.view(count, size, -1), gains[:count, None])
            outputs = scaled.flatten(0, 1), torch.addcmul(shifts[-1], tail, gains[-1])
            return torch.cat([self.build_activation(activation)(y).to(self.dtype) for y in outputs])

        return apply_affine if self.is_differentiable else apply_affine_in_place

    def build_linear(
        self, weight: Tensor, bias: Tensor | None, activation: Activation = IDENTITY, dtype: torch.dtype | None = None
    ) -> Layer:
        """[rows, in] -> [rows, out], in floating point for every precision."""
        dtype = dtype or self.dtype
        if has_onednn(self.device):
            bias = bias if bias is None else self.copy_weight(bias)
            return self._build_onednn_linear(self.copy_weight(weight, dtype), bias, activation)
        # MKL is faster with the weight stored as [in, out].
        weight = self.copy_weight(weight.T, dtype).T if self.is_cpu else self.copy_weight(weight, dtype)
        bias = bias if bias is None else self.copy_weight(bias, dtype)
        activate = self.build_activation(activation)
        return lambda x: activate(functional.linear(x.to(dtype), weight, bias))

    def _build_onednn_linear(self, weight: Tensor, bias: Tensor | None, activation: Activation) -> Layer:
        packed, dtype = torch.ops.mkldnn._reorder_linear_weight(weight, PREPACK_ROW_COUNT), weight.dtype
        multiply, algorithm = torch.ops.mkldnn._linear_pointwise, "none" if activation.name == "gelu" else ""
        return lambda x: multiply(x.to(dtype).contiguous(), packed, bias, activation.name, [], algorithm)

    def build_block_linear(self, weight: Tensor, bias: Tensor | None, activation: Activation = IDENTITY) -> Layer:
        """A linear layer inside a block: the only kind that int8 applies to."""
        if not self.is_quantized:
            return self.build_linear(weight, bias, activation)
        linear = build_int8_linear(weight.detach().to(self.device, torch.float32), self._copy_bias(weight, bias))
        return lambda x: activation.in_place(linear(x.float()))

    def build_attention(self, position: PositionBias | None, dropout: float) -> AttentionFunction:
        if self._is_mkl_inference(self.dtype):
            return partial(attention.compute_fused_clip_attention, position)
        implementation = attention.compute_clip_attention if self.is_cpu else attention.compute_padded_attention
        return partial(implementation, position, self.build_dropout(dropout))

    def build_grouped_conv(self, module: Any, causal: bool = False) -> Block:
        """A convolution over time that keeps the length, with zeros beyond each clip's ends."""
        size, groups = module.kernel_size[0], module.groups
        padding = size - 1 if causal else size // 2
        is_depthwise = groups == module.in_channels
        if size >= _MIN_FFT_KERNEL_SIZE and not is_depthwise and self._is_mkl_inference(self.dtype):
            return build_fft_conv(self.copy_weight(module.weight), self._copy_bias(module.weight, module.bias), padding)
        # A depthwise one is as fast in float32, and oneDNN's bfloat16 kernel for it can hang on narrow models.
        dtype = torch.float32 if is_depthwise else self.dtype
        weight = self.copy_weight(module.weight[:, :, None], dtype).to(memory_format=torch.channels_last)
        bias = None if module.bias is None else self.copy_weight(module.bias, dtype)

        def convolve(x: Tensor, packing: Packing) -> Tensor:
            # A row of a channels-last image for each clip: the frames need no transposing, and the kernel
            # skips the taps that fall outside it, which are many in a short clip.
            max_length = int(packing.lengths.max())
            round_up = self.is_cpu and not is_depthwise  # oneDNN takes 7 ms and 2 MB to prepare for each new length
            rows, _, cells = packing.build_grid(max_length + -max_length % 16) if round_up else packing.padded_grid
            grid = x.new_zeros(rows.numel(), x.shape[1], dtype=dtype).index_copy_(0, cells, x.to(dtype))
            image = grid.view(1, *rows.shape, -1).permute(0, 3, 1, 2)
            y = functional.conv2d(image, weight, bias, padding=(0, padding), groups=groups).permute(0, 2, 3, 1)
            return y[0, :, : rows.shape[1]].flatten(0, 1).index_select(0, cells)

        return convolve

    def build_strided_conv(
        self, module: Any, activation: Activation = IDENTITY, dtype: torch.dtype | None = None
    ) -> Layer:
        """An unpadded convolution of [..., time, channels], as a linear layer on overlapping rows."""
        size, stride, dtype = module.kernel_size[0], module.stride[0], dtype or self.dtype
        if (size, stride) == (3, 2) and self._is_mkl_inference(dtype):
            taps, bias = self.copy_weight(module.weight.permute(2, 1, 0)), self._copy_bias(module.weight, module.bias)
            winograd = build_winograd_conv(taps, bias)
            return lambda x: activation.in_place(winograd(x))
        linear = self.build_linear(module.weight.transpose(1, 2).flatten(1), module.bias, activation, dtype)

        def convolve(x: Tensor) -> Tensor:
            patches = self.extract_patches(x.to(dtype), size, stride)
            return linear(patches.flatten(0, -2)).unflatten(0, patches.shape[:-1])

        return convolve

    def extract_patches(self, x: Tensor, size: int, stride: int) -> Tensor:
        """[..., time, channels] -> [..., steps, size * channels]."""
        return x.unfold(-2, size, stride).mT.flatten(-2)

    def sum(self, x: Tensor, packing: Packing) -> Tensor:
        """[rows, width] -> [clips, width]."""
        return packing.sum(x)
