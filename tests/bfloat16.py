"""A CPU with bfloat16 instructions, emulated where the tests run on one without."""

import torch
from torch.nn import functional

from calmos_cache.backbones.kernels import IDENTITY, Kernels
from calmos_cache.runtime import capabilities


def emulate_bfloat16(monkeypatch):
    """Compute in float32 and round as the instructions do. torch's own emulation is tens of times slower."""
    if capabilities.has_bfloat16("cpu"):
        return
    build_native_linear, build_native_attention = Kernels.build_linear, Kernels.build_attention

    def build_linear(kernels, weight, bias, activation=IDENTITY, dtype=None):
        if not kernels.is_cpu or (dtype or kernels.dtype) != torch.bfloat16:
            return build_native_linear(kernels, weight, bias, activation, dtype)
        weight, bias = kernels.copy_weight(weight.bfloat16()), bias if bias is None else kernels.copy_weight(bias)
        # The bias and the activation come before the output is rounded.
        return lambda x: activation.function(functional.linear(x.bfloat16().float(), weight, bias)).bfloat16()

    def build_attention(kernels, position, dropout):
        attend = build_native_attention(kernels, position, dropout)
        if not kernels.is_cpu:
            return attend
        return lambda qkv, terms, packing: attend(qkv.float(), terms, packing).to(qkv.dtype)

    monkeypatch.setattr(capabilities, "_has_cpu_bfloat16", lambda: True)
    monkeypatch.setattr(Kernels, "build_linear", build_linear)
    monkeypatch.setattr(Kernels, "build_attention", build_attention)
