"""Shared benchmark utilities: process isolation, timing, peak throughput and Markdown tables."""

import multiprocessing
import os
import platform
import re
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch

from calmos_cache.backbones.kernels import Kernels
from calmos_cache.common.precision import Precision, PrecisionPolicy
from calmos_cache.runtime.capabilities import has_bfloat16, has_onednn_int8
from calmos_cache.runtime.devices import use_device

os.environ["CALMOS_MEMO_DIR"] = os.devnull  # disables the digest cache, so that every run hashes its audio


def run_isolated(function, *arguments, **options):
    """Call in a new process, so that no contender inherits another's caches. Returns (result, peak bytes)."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.baselines", "transformers.models.wavlm.modeling_wavlm"])  # slow imports
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(_measure_peak_memory, partial(function, *arguments, **options)).result()


def _measure_peak_memory(function):
    result = function()
    # ru_maxrss would include the parent's peak.
    return result, 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure_seconds(function, device="cpu"):
    """Seconds for one call, with the device's queue empty before and after."""
    synchronize = torch.cuda.synchronize if device.startswith("cuda") else lambda device: None
    synchronize(device)
    start_time = time.perf_counter()
    function()
    synchronize(device)
    return time.perf_counter() - start_time


def select_precision(device):
    """What --precision auto selects: bf16 if `device` has it natively, else fp32."""
    return PrecisionPolicy(None).select_compute_precision(has_bfloat16(device))


def measure_peak_flops(device, precision):
    """Operations per second of torch's fastest matrix product on `device`."""
    row_count, inner_size, column_count = (1024, 1024, 4096) if device == "cpu" else (8192, 8192, 8192)
    x, weight = torch.randn(row_count, inner_size, device=device), torch.randn(column_count, inner_size, device=device)
    if precision == Precision.INT8:
        x, weight = x.to(torch.int8), weight.to(torch.int8)
        products = [] if has_onednn_int8(device) else [lambda: torch._int_mm(x, weight.T)]
        if has_onednn_int8(device):
            packed, ones = torch.ops.onednn.qlinear_prepack(weight, [row_count, inner_size]), torch.ones(column_count)
            arguments = packed, ones, 0 * ones.long(), None, 1.0, 0, Kernels(device, precision).dtype, "none", [], ""
            products.append(lambda: torch.ops.onednn.qlinear_pointwise(x.view(torch.uint8), 1.0, 0, *arguments))
    else:
        kernels = Kernels(device, precision)
        linear, x = kernels.build_linear(weight, None), x.to(kernels.dtype)
        products = [lambda: linear(x)]
    with use_device(device):
        seconds = min(measure_seconds(product, device) for product in products for _ in range(30))
    return 2 * row_count * inner_size * column_count / seconds


def describe_machine(device):
    if device == "cpu":
        model_name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        hardware = f"{model_name[1] if model_name else platform.machine()}, {torch.get_num_threads()} threads"
    else:
        hardware = torch.cuda.get_device_name(device)
    return f"{hardware}; torch {torch.__version__}, transformers {version('transformers')}."


def print_row(*cells, header=False):
    print("\n" * header + "| " + " | ".join(map(str, cells)) + " |", flush=True)
    if header:
        print("|" + "---|" * len(cells))
