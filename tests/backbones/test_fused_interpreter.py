"""The GPU's fused kernels in Triton's interpreter, which runs them on a CPU."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from calmos_cache.backbones.checkpoints import find_checkpoint
from calmos_cache.backbones.loading import load_packed_encoder
from tests.backbones.test_encoders import encode_waveforms, load_test_encoder
from tests.support import compute_relative_error, make_waveform

LENGTHS = 24_000, 1_000  # more than one tile of 64 frames, and less


def assert_fused_matches_portable(directory):
    from calmos_cache.backbones.fused import FusedKernels

    kernels = FusedKernels("cpu", "bf16")
    kernels.dtype = torch.float16  # the interpreter has no bfloat16 arithmetic
    waveforms = [make_waveform(length, seed) for seed, length in enumerate(LENGTHS)]
    actual = encode_waveforms(load_packed_encoder(find_checkpoint(directory), kernels, None, "the test"), waveforms)
    expected = encode_waveforms(load_test_encoder(directory), waveforms)
    assert max(compute_relative_error(a, b).max() for a, b in zip(actual, expected, strict=True)) < 0.005, directory


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
def test_fused_kernels_match_portable_kernels(get_backbone_directory):
    """In a subprocess, since Triton reads TRITON_INTERPRET when it is imported."""
    code = (
        f"import sys, {__name__} as tests\n"
        "for directory in sys.argv[1:]: tests.assert_fused_matches_portable(directory)"
    )
    directories = map(get_backbone_directory, ["w2v-bert", "wavlm-group", "wav2vec2-stable"])
    # oneDNN, which AVX-512 selects, may lack float16 products.
    environment = os.environ | {"TRITON_INTERPRET": "1", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-c", code, *directories], env=environment, check=True)
