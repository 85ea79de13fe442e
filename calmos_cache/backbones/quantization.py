"""int8 linear layers. Each frame has its own scale, so that a clip's features do not depend on its batch."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from calmos_cache.backbones.products import PREPACK_ROW_COUNT
from calmos_cache.runtime.capabilities import has_onednn_int8, has_vnni

_INT8_MAX, _UINT8_MAX = 127, 255
_MIN_RANGE = 1e-30
_ROUNDING_OFFSET = 1.5 * 2**23  # adding it rounds a float32 and leaves the integer in its lowest byte


def build_int8_linear(weight: Tensor, bias: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a float32 [rows, in] -> [rows, out] layer, with a scale for each row and each output channel."""
    if has_vnni(weight.device):
        return _build_symmetric_linear(_build_vnni_product(weight), bias)
    if has_onednn_int8(weight.device):
        return _build_avx2_linear(weight, bias)
    return _build_symmetric_linear(_build_signed_product(weight), bias)


def _compute_peaks(x: Tensor) -> Tensor:
    """[rows, 1]: each row's largest magnitude."""
    return torch.maximum(x.amax(1, keepdim=True), x.amin(1, keepdim=True).neg_()).clamp_min_(_MIN_RANGE)


def _quantize_weight(weight: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 [out, in] in which `peaks` [out, 1] map to 127, and the scales [out]."""
    scales = peaks / _INT8_MAX
    return (weight / scales).round_().to(torch.int8), scales[:, 0]


def _build_symmetric_linear(multiply: Callable[[Tensor, Tensor], Tensor], bias: Tensor) -> Callable[[Tensor], Tensor]:
    """`multiply` is (x, gain) -> round(x * gain) @ weight.T in float32."""

    def apply_linear(x: Tensor) -> Tensor:
        scale = _compute_peaks(x).div_(_INT8_MAX)
        y = multiply(x, scale.reciprocal())
        return torch.addcmul(bias, y, scale, out=y)

    return apply_linear


def _build_signed_product(weight: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    quantized, scales = _quantize_weight(weight, _compute_peaks(weight))

    def multiply(x: Tensor, gain: Tensor) -> Tensor:
        rounded = (x * gain).round_().to(torch.int8)
        padded = functional.pad(rounded, (0, 0, 0, -len(x) % 32))  # CUDA refuses 16 rows or fewer
        return torch._int_mm(padded, quantized.T)[: len(x)] * scales

    return multiply


def _build_vnni_product(weight: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    quantized, scales = _quantize_weight(weight, _compute_peaks(weight))
    packed = torch.ops.onednn.qlinear_prepack(quantized, [PREPACK_ROW_COUNT, weight.shape[1]])
    # The fast kernel takes unsigned inputs, so they are shifted by 128 and the bias subtracts that again.
    shift, correction = torch.full(weight.shape[1:], _ROUNDING_OFFSET + 128), -128 * quantized.sum(1) * scales
    zero_points = torch.zeros(len(weight), dtype=torch.long)

    def multiply(x: Tensor, gain: Tensor) -> Tensor:
        rounded = torch.addcmul(shift, x, gain).view(torch.int32).to(torch.uint8)
        return torch.ops.onednn.qlinear_pointwise(
            rounded, 1.0, 0, packed, scales, zero_points, correction, 1.0, 0, torch.float32, "none", [], ""
        )

    return multiply


def _build_avx2_linear(weight: Tensor, bias: Tensor) -> Callable[[Tensor], Tensor]:
    """Without VNNI, vpmaddubsw adds the products of inputs 2i and 2i + 1 in 16 bits, and saturates.

    So the scale also maps the largest sum of such a pair of weights to 127. Rounded, a pair sums to 128 at most, and
    255 * 128 < 2**15. That costs up to half a bit, which the inputs recover by spanning each row's own range.
    """
    pairs = weight[:, : weight.shape[1] // 2 * 2].unflatten(1, (-1, 2))
    peaks = torch.maximum(_compute_peaks(weight), _compute_peaks(pairs[..., 0] + pairs[..., 1]))
    quantized, scales = _quantize_weight(weight, peaks)
    weight_sums, zero_points = quantized.sum(1) * scales, torch.zeros(len(weight), dtype=torch.long)
    # As a 1 x 1 convolution: on AVX2, oneDNN's matrix product would repack the weights in each call.
    geometry = [1, 1], [0, 0], [1, 1], 1  # stride, padding, dilation, groups
    input_shape = [1, weight.shape[1], 1, PREPACK_ROW_COUNT]
    packed = torch.ops.onednn.qconv_prepack(quantized[..., None, None], scales, 1.0, 0, *geometry, input_shape)
    shift = torch.full(weight.shape[1:], _ROUNDING_OFFSET)

    def apply_linear(x: Tensor) -> Tensor:
        # The range includes zero, which stays exact: many outputs of an activation are close to it.
        lowest = x.amin(1, keepdim=True).clamp_max_(0)
        scale = x.amax(1, keepdim=True).clamp_min_(_MIN_RANGE).sub_(lowest).div_(_UINT8_MAX - 1)
        zero_point = lowest.div_(scale).neg_().add_(0.5).round_()  # the spare step keeps both ends within 0 to 255
        rounded = torch.addcmul(shift, x, scale.reciprocal()).view(torch.int32).to(torch.uint8)
        image = rounded.add_(zero_point.to(torch.uint8))[None, None].permute(0, 3, 1, 2)  # both wrap modulo 256
        y = torch.ops.onednn.qconv_pointwise(
            image, 1.0, 0, packed, scales, zero_points, None, *geometry, 1.0, 0, torch.float32, "none", [], ""
        )[0, :, 0].T
        return torch.addcmul(bias, y.addcmul_(zero_point, weight_sums, value=-1), scale, out=y)

    return apply_linear
