"""Floating-point matrix products, on the device's fastest kernel."""

from typing import Any

import torch
from torch import Tensor

from calmos_cache.runtime.capabilities import has_bfloat16, has_onednn

PREPACK_ROW_COUNT = 1024  # oneDNN lays weights out for a row count, and keeps that layout for others


def multiply_transposed(a: Tensor, b: Tensor) -> Tensor:
    """a @ b.T, for two matrices or two stacks of them."""
    if a.ndim == 3 and len(a) == 1:
        return multiply_transposed(a[0], b[0])[None]  # the batched kernel would first copy a transposed operand
    needs_gradient = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)  # which oneDNN's lacks
    is_float32_matrix = a.ndim == 2 and a.dtype == torch.float32
    if is_float32_matrix and has_onednn(a.device) and a.numel() and b.numel() and not needs_gradient:
        return torch.ops.mkldnn._linear_pointwise(a.contiguous(), b, None, "none", [], "")
    return a @ b.mT


def compute_gram(x: Tensor, step: int = 256) -> Tensor:
    """x @ x.T. Mirroring its upper triangle saves up to half the work."""
    x, result = x.contiguous(), x.new_empty(len(x), len(x))
    for start in range(0, len(x), step):
        end = start + step
        result[:end, start:end] = block = multiply_transposed(x[:end], x[start:end])
        result[start:end, :start] = block[:start].T
    return result


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        x, weight = x.to(dtype), weight.to(dtype)
        x_needs_gradient, weight_needs_gradient, _ = context.needs_input_grad
        context.save_for_backward(x if weight_needs_gradient else None, weight if x_needs_gradient else None)
        context.dtype = x.dtype
        return multiply_transposed(x, weight).float()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight = context.saved_tensors
        gradient = gradient.to(context.dtype)
        x_gradient = None if weight is None else multiply_transposed(gradient, weight.mT).float()
        weight_gradient = None if x is None else multiply_transposed(gradient.mT, x.mT).float()
        return x_gradient, weight_gradient, None


def apply_linear(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """[members, rows, in] by [members, out, in], in `dtype` if it is native. The result and gradients are float32."""
    is_emulated = dtype == torch.bfloat16 and not has_bfloat16(x.device)
    return _Linear.apply(x, weight, torch.float32 if is_emulated else dtype)
