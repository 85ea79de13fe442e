import pytest
import torch
from torch.nn import functional

from calmos_cache.backbones.convolutions import build_fft_conv, build_winograd_conv
from calmos_cache.backbones.packing import Packing


@pytest.mark.parametrize("length", range(3, 12))
def test_winograd_conv_matches_torch(length):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(2, length, 5), torch.randn(7, 5, 3), torch.randn(7)
    actual = build_winograd_conv(weight.permute(2, 1, 0).contiguous(), bias)(x)
    torch.testing.assert_close(actual, functional.conv1d(x.mT, weight, bias, stride=2).mT)


@pytest.mark.parametrize("nan_row", range(11))
def test_winograd_output_depends_only_on_its_window(nan_row):
    x = torch.ones(11, 2)
    x[nan_row] = torch.nan
    y = build_winograd_conv(torch.ones(3, 2, 2), torch.zeros(2))(x)
    assert y.isnan().any(1).tolist() == [0 <= nan_row - 2 * step <= 2 for step in range(5)]


@pytest.mark.parametrize(("size", "padding"), [(16, 8), (19, 9), (19, 18), (128, 64)])
def test_fft_conv_matches_torch_on_each_clip(size, padding):
    torch.manual_seed(0)
    packing = Packing([1, 17, 18, 46, 47, 129, 130, 300], torch.device("cpu"))
    x, weight, bias = torch.randn(packing.row_count, 12), torch.randn(12, 4, size) / size, torch.randn(12)
    actual = build_fft_conv(weight, bias, padding)(x, packing)
    for span in packing.spans:
        expected = functional.conv1d(x[span].T, weight, bias, padding=padding, groups=3).T[: len(x[span])]
        torch.testing.assert_close(actual[span], expected)
