import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from calmos_cache.backbones import quantization
from calmos_cache.runtime.capabilities import has_onednn_int8, has_vnni

requires_x86 = pytest.mark.skipif(not has_onednn_int8("cpu"), reason="needs oneDNN's x86 kernels")


def apply_layer(x, weight, bias):
    x, weight, bias = (torch.tensor(array, dtype=torch.float32) for array in (x, weight, bias))
    return quantization.build_int8_linear(weight, bias)(x).numpy()


def round_rows(matrix, steps):
    steps = steps.clip(1e-30)[:, None]
    return (matrix / steps).round() * steps


def make_operands(row_count=9, width=64, output_count=24):
    random = np.random.default_rng(0)
    x, weight = random.normal(size=(row_count, width)), random.normal(size=(output_count, width))
    x[0], x[1], weight[0], weight[1] = 0, 1, 1, -1  # silence, and the sums that would saturate 16 bits
    return x, weight, random.normal(size=output_count)


@pytest.mark.parametrize("use_vnni", [True, False])
def test_symmetric_products_equal_integer_arithmetic(monkeypatch, use_vnni):
    if use_vnni and not has_vnni("cpu"):
        pytest.skip("needs VNNI")
    if not use_vnni:
        monkeypatch.setattr(quantization, "has_vnni", lambda device: False)
        monkeypatch.setattr(quantization, "has_onednn_int8", lambda device: False)
    x, weight, bias = make_operands()
    expected = round_rows(x, np.abs(x).max(1) / 127) @ round_rows(weight, np.abs(weight).max(1) / 127).T + bias
    np.testing.assert_allclose(apply_layer(x, weight, bias), expected, atol=1e-3)


@requires_x86
@pytest.mark.parametrize(("row_count", "width", "output_count"), [(2, 6, 3), (9, 64, 24), (70, 1030, 50), (5, 33, 8)])
def test_avx2_products_do_not_saturate(monkeypatch, row_count, width, output_count):
    monkeypatch.setattr(quantization, "has_vnni", lambda device: False)
    random = np.random.default_rng(0)
    # Integers that the scales preserve, so the product is exact unless it saturates.
    x = random.choice([0, 254, 254, 254], (row_count, width)) - random.integers(0, 255, (row_count, 1))
    x[:, 1] = x[:, 0] + np.where(x[:, 0] == x.max(1), -254, 254)
    first = random.integers(0, 128, (output_count, width))
    weight = np.where(np.arange(width) % 2, 127 - np.roll(first, 1, 1), first)  # each pair sums to 127
    weight[::2] *= -1
    bias = random.normal(size=output_count)
    np.testing.assert_allclose(apply_layer(x, weight, bias), x @ weight.T + bias, atol=2, rtol=1e-6)


def assert_rounding_is_bounded():
    x, weight, bias = make_operands()
    x[2], x[3], x[4] = -np.abs(x[2]), x[3] + 100, x[4] * 1e-20
    errors = np.abs(apply_layer(x, weight, bias) - x @ weight.T - bias)
    assert (errors <= 0.012 * np.abs(x).sum(1, keepdims=True) + 1e-6).all()


def test_rounding_error_is_bounded():
    assert_rounding_is_bounded()


def test_row_is_independent_of_other_rows():
    x, weight, bias = make_operands()
    x[3] = np.nan
    actual = apply_layer(x, weight, bias)
    assert np.isnan(actual[3]).all()
    np.testing.assert_array_equal(actual[5:6], apply_layer(x[5:6], weight, bias))


@requires_x86
def test_isa_limit_selects_safe_kernels():
    code = (
        "from calmos_cache.runtime.capabilities import *\n"
        f"from {__name__} import assert_rounding_is_bounded\n"
        "assert not (has_vnni('cpu') or has_bfloat16('cpu') or has_onednn('cpu'))\n"
        "assert_rounding_is_bounded()"
    )
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}, check=True)
