"""What a device supports, as torch reports it. Kernels and precisions are selected by these queries only."""

import re
from functools import cache

import torch

type Device = str | torch.device


def find_incompatibility(device: Device) -> str | None:
    """Return why this build of torch has no kernels for the GPU `device`, or None if it has."""
    properties, architectures = torch.cuda.get_device_properties(device), torch.cuda.get_arch_list()
    if torch.version.hip:  # its capability numbers are not NVIDIA's
        architecture = properties.gcnArchName.partition(":")[0]
        is_supported = any(name.partition(":")[0] == architecture or "generic" in name for name in architectures)
    else:
        architecture = f"sm_{properties.major}{properties.minor}"
        is_supported = any(_is_compatible(name, properties.major, properties.minor) for name in architectures)
    if is_supported or not architectures:
        return None
    return f"torch {torch.__version__} has no kernels for {properties.name} ({architecture})"


def _is_compatible(architecture: str, major: int, minor: int) -> bool:
    """Machine code (sm) runs on later minor versions, and PTX (compute) on all later versions."""
    if not (match := re.fullmatch(r"(sm|compute)_(\d+)(\d)[af]?", architecture)):
        return False
    return (int(match[2]), int(match[3])) <= (major, minor) and (match[1] == "compute" or int(match[2]) == major)


def has_bfloat16(device: Device) -> bool:
    """Emulated bfloat16 is slower than float32, so only native instructions count."""
    match torch.device(device).type:
        case "cuda" if torch.version.hip:
            return torch.cuda.is_bf16_supported(including_emulation=False)
        case "cuda":  # is_bf16_supported makes the same comparison, but only for the current device
            return torch.cuda.get_device_properties(device).major >= 8
        case "cpu":
            return _has_cpu_bfloat16()
    return False


def _has_cpu_bfloat16() -> bool:
    return has_onednn("cpu") and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def has_float64(device: Device) -> bool:
    return torch.device(device).type != "mps"


def has_int8(device: Device) -> bool:
    return torch.device(device).type != "mps"


def has_onednn_int8(device: Device) -> bool:
    """Whether `device` is an x86 CPU, for which oneDNN has int8 kernels."""
    is_cpu = torch.device(device).type == "cpu"
    return is_cpu and torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get("avx2"))


def has_vnni(device: Device) -> bool:
    """Whether oneDNN's int8 products on `device` accumulate in 32 bits."""
    return has_onednn_int8(device) and _is_int8_product_exact()


@cache
def _is_int8_product_exact() -> bool:
    """Multiply the largest values. The CPU's flags would not show a limit such as ONEDNN_MAX_CPU_ISA."""
    size = 64
    x, weight = (torch.full((size, size), torch.iinfo(dtype).max, dtype=dtype) for dtype in (torch.uint8, torch.int8))
    packed, scales = torch.ops.onednn.qlinear_prepack(weight, [size, size]), torch.ones(size, dtype=torch.float32)
    y = torch.ops.onednn.qlinear_pointwise(
        x, 1.0, 0, packed, scales, torch.zeros(size, dtype=torch.long), None, 1.0, 0, torch.float32, "none", [], ""
    )
    return bool((y == size * 255 * 127).all())


def has_onednn(device: Device) -> bool:
    """Whether to call oneDNN for floating-point products, which is if both it and torch may use AVX-512.

    On AMD CPUs torch's default (MKL) keeps to AVX2, at under half the speed. Among AVX2 kernels, MKL's are the faster.
    """
    return (
        torch.device(device).type == "cpu"
        and not torch.compiler.is_exporting()  # ONNX has no translation of oneDNN's operators
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()  # true for any AVX-512, unless ONEDNN_MAX_CPU_ISA excludes it
    )


def has_cuda_extensions(device: Device) -> bool:
    """Whether to try the Triton kernels and CUDA graphs, which are written and tested for NVIDIA's GPUs."""
    return torch.device(device).type == "cuda" and not torch.version.hip
