"""The GPU's fused kernels, at the real models' widths, against transformers in float32 on the CPU."""

import numpy as np
import pytest

from benchmarks.models import FULL_SIZE_CONFIGS, save_random_model
from tests.backbones.test_encoders import compute_mean_errors, encode_waveforms, load_test_encoder
from tests.support import ReferenceEncoder, compute_relative_error, make_waveform

pytestmark = pytest.mark.cuda

# 30 s, the shortest clip, and lengths on both sides of a tile of 64 and of 128 frames.
LENGTHS = [480_000, 560, *(320 * frames + 240 for frames in (63, 64, 65, 128, 129, 300))]


@pytest.mark.parametrize("name", FULL_SIZE_CONFIGS)
def test_frames_match_transformers_and_nan_does_not_leak(name, tmp_path):
    model_type, settings = FULL_SIZE_CONFIGS[name]
    layer_count_key = "encoder_layers" if model_type == "whisper" else "num_hidden_layers"
    directory = save_random_model(tmp_path / name, model_type, {**settings, layer_count_key: 2})
    encoder, reference = load_test_encoder(directory, "bf16", "cuda"), ReferenceEncoder(directory)
    assert type(encoder.kernels).__name__ == "FusedKernels"
    waveforms = [
        make_waveform(length, seed) for seed, length in enumerate(LENGTHS[: 2 if model_type == "whisper" else None])
    ]
    nan_waveform = np.full(9_600, np.nan, np.float32)
    actual = encode_waveforms(encoder, [array for waveform in waveforms for array in (waveform, nan_waveform)])
    assert all(np.isnan(states[1:]).all() for states in actual[1::2])
    expected = list(map(reference.compute_frames, waveforms))
    assert compute_mean_errors(actual[::2], expected).max() < 0.02
    assert max(compute_relative_error(a, b).max() for a, b in zip(actual[::2], expected, strict=True)) < 0.05
