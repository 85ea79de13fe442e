"""Two float32 convolutions over time with fewer multiplications than their definitions, for inference on a CPU."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from calmos_cache.backbones.packing import Packing


def build_winograd_conv(taps: Tensor, bias: Tensor) -> Callable[[Tensor], Tensor]:
    """Size 3 and stride 2, unpadded: [..., time, in] -> [..., steps, out]. `taps` is [3, in, out].

    Two adjacent outputs share one input. Taking their outer inputs relative to it leaves five products of six.
    Larger tiles would save more, but an output would then depend on rows outside its window, and so on other clips.
    """
    first, middle, last = taps
    outer_sum = first + last

    def convolve(x: Tensor) -> Tensor:
        if x.ndim > 2:
            return torch.stack([convolve(clip) for clip in x])
        y = x.new_empty((len(x) - 1) // 2, len(bias))
        even, odd, shared = y[::2], y[1::2], x[2::4]
        torch.addmm(bias, shared, outer_sum, out=even)
        odd.copy_(even[: len(odd)])
        even.addmm_(x[:-2:4] - shared, first)
        odd.addmm_(x[4::4] - shared[: len(odd)], last)
        return y.addmm_(x[1:-1:2], middle)

    return convolve


def build_fft_conv(weight: Tensor, bias: Tensor, padding: int) -> Callable[[Tensor, Packing], Tensor]:
    """A grouped convolution that keeps each clip's length, by overlap-save. `weight` is [out, in / groups, size]."""
    width, group_width, size = weight.shape
    fft_size = 2 << (size - 1).bit_length()
    step = fft_size - size + 1  # outputs of a segment
    spectra = torch.fft.rfft(weight.unflatten(0, (-1, group_width)), fft_size).permute(3, 0, 2, 1)
    spectra = spectra.contiguous().flatten(0, 1).conj_physical_()  # [frequencies * groups, in, out]

    def split_segments(clip: Tensor) -> Tensor:
        end_padding = size - 1 - padding + -len(clip) % step
        return functional.pad(clip, (0, 0, padding, end_padding)).unfold(0, fft_size, step)

    def convolve(x: Tensor, packing: Packing) -> Tensor:
        segments = torch.cat([split_segments(x[span]) for span in packing.spans])  # [segments, width, fft_size]
        inputs = torch.fft.rfft(segments).mT.reshape(len(segments), -1, group_width)
        outputs = torch.bmm(inputs.transpose(0, 1), spectra).transpose(0, 1).reshape(len(segments), -1, width)
        y = torch.fft.irfft(outputs, fft_size, 1)[:, :step].flatten(0, 1)
        padded = Packing(packing.lengths + -packing.lengths % step, packing.device)
        return y.index_select(0, packing.get_row_indices(padded.starts)).add_(bias)

    return convolve
