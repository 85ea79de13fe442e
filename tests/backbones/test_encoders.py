from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import calmos_cache
from benchmarks.models import FULL_SIZE_CONFIGS, save_random_model
from calmos_cache.backbones import kernels
from calmos_cache.backbones.checkpoints import find_checkpoint
from calmos_cache.backbones.fallback import FallbackEncoder
from calmos_cache.backbones.loading import load_encoder
from tests.support import PACKED_CONFIGS, UNPACKED_CONFIGS, ReferenceEncoder, compute_relative_error, make_waveform

# Odd and even counts of mel frames, lengths at and next to a frame boundary, and both sides of the offsets' clamp.
LENGTHS = [16_000, 32_160, 719, 720, 721, 5_043, 61_111, 3_200]


@torch.inference_mode()
def encode_waveforms(encoder, waveforms):
    packing, states = encoder.encode(encoder.pack_waveforms(waveforms))
    states = torch.stack(list(states)).cpu().numpy()
    return [states[:, span] for span in packing.spans]


def load_test_encoder(directory, precision="fp32", device="cpu"):
    return load_encoder(find_checkpoint(str(directory)), device, precision)


def compute_mean_errors(actual, expected):
    """[clips, layers]."""
    return np.array([compute_relative_error(a.mean(1), b.mean(1)) for a, b in zip(actual, expected, strict=True)])


def assert_float32_matches(encoder, directory, lengths):
    waveforms, reference = (
        [make_waveform(length, seed) for seed, length in enumerate(lengths)],
        ReferenceEncoder(directory),
    )
    actual, expected = (
        encode_waveforms(encoder, waveforms),
        [reference.compute_frames(waveform) for waveform in waveforms],
    )
    assert compute_mean_errors(actual, expected).max() < 1e-4
    assert max(compute_relative_error(a, b).max() for a, b in zip(actual, expected, strict=True)) < 1e-3


def assert_both_precisions_match(directory, waveforms, device="cpu"):
    """Return bfloat16's maximum error."""
    expected = list(map(ReferenceEncoder(directory).compute_frames, waveforms))
    assert (
        compute_mean_errors(encode_waveforms(load_test_encoder(directory, "fp32", device), waveforms), expected).max()
        < 1e-4
    )
    reference_errors = compute_mean_errors(
        list(map(ReferenceEncoder(directory, torch.bfloat16).compute_frames, waveforms)), expected
    )
    errors = compute_mean_errors(encode_waveforms(load_test_encoder(directory, "bf16", device), waveforms), expected)
    assert errors.max() <= reference_errors.max()
    assert (errors.mean(0) <= reference_errors.mean(0)).all()
    return errors.max()


@pytest.mark.parametrize("variant", PACKED_CONFIGS)
def test_float32_matches_transformers_from_minimum_length_to_30_seconds(get_backbone_directory, variant):
    encoder = load_test_encoder(get_backbone_directory(variant))
    assert not isinstance(encoder, FallbackEncoder)
    assert_float32_matches(
        encoder, get_backbone_directory(variant), [*LENGTHS, encoder.shape.min_sample_count, 480_000]
    )


@pytest.mark.parametrize("use_onednn", [True, False])
@pytest.mark.parametrize("variant", ["w2v-bert", "wavlm-group", "whisper"])
def test_avx2_and_avx512_operators_match_transformers(get_backbone_directory, variant, use_onednn, monkeypatch):
    monkeypatch.setattr(kernels, "has_onednn", lambda device: use_onednn and torch.backends.mkldnn.is_available())
    assert_float32_matches(load_test_encoder(get_backbone_directory(variant)), get_backbone_directory(variant), LENGTHS)


@pytest.mark.parametrize("variant", PACKED_CONFIGS)
def test_gpu_code_path_matches_transformers_on_cpu(get_backbone_directory, variant, monkeypatch):
    monkeypatch.setattr(kernels.Kernels, "is_cpu", False)
    monkeypatch.setattr(kernels, "has_onednn", lambda device: False)
    assert_float32_matches(
        load_test_encoder(get_backbone_directory(variant)), get_backbone_directory(variant), LENGTHS[:6]
    )
    assert_float32_matches(
        load_test_encoder(get_backbone_directory(variant)), get_backbone_directory(variant), [8000, 8000]
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("variant", PACKED_CONFIGS)
@pytest.mark.usefixtures("bfloat16_cpu")
def test_bfloat16_error_does_not_exceed_transformers_error(get_backbone_directory, variant, device):
    waveforms = [make_waveform(length, seed) for seed, length in enumerate([16_000, 32_160, 5_043, 720])]
    assert assert_both_precisions_match(get_backbone_directory(variant), waveforms, device) < (
        0.02 if device == "cpu" else 0.03
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("variant", ["w2v-bert", "wavlm-stable", "data2vec", "whisper"])
def test_int8_error_is_bounded(get_backbone_directory, variant, device):
    waveforms = [make_waveform(16_000), make_waveform(3_000, 1)]
    expected = list(map(ReferenceEncoder(get_backbone_directory(variant)).compute_frames, waveforms))
    actual = encode_waveforms(load_test_encoder(get_backbone_directory(variant), "int8", device), waveforms)
    assert compute_mean_errors(actual, expected).max() < 0.05


def test_bfloat16_request_computes_in_float32_without_instructions(backbone, monkeypatch):
    monkeypatch.setattr(kernels, "has_bfloat16", lambda device: False)
    assert_float32_matches(load_test_encoder(backbone, "bf16"), backbone, [8000])


@pytest.mark.parametrize("is_cpu", [True, False])
@pytest.mark.parametrize("variant", ["w2v-bert", "wav2vec2-group", "wavlm-stable", "data2vec", "whisper"])
def test_nan_does_not_leak_between_clips(get_backbone_directory, variant, is_cpu, monkeypatch):
    monkeypatch.setattr(kernels.Kernels, "is_cpu", is_cpu)
    encoder = load_test_encoder(get_backbone_directory(variant))
    waveform, nan_waveform = make_waveform(6_400), np.full(9_600, np.nan, np.float32)
    actual = encode_waveforms(encoder, [nan_waveform, waveform, nan_waveform])[1]
    assert compute_relative_error(actual, encode_waveforms(encoder, [waveform])[0]).max() < 1e-4


@pytest.mark.parametrize("variant", ["w2v-bert", "wav2vec2-group", "wav2vec2-stable", "whisper"])
def test_digital_silence_is_finite(get_backbone_directory, variant):
    assert np.isfinite(
        encode_waveforms(load_test_encoder(get_backbone_directory(variant)), [np.zeros(8_000, np.float32)])[0]
    ).all()


@pytest.mark.parametrize("variant", UNPACKED_CONFIGS)
def test_fallback_encoder_matches_transformers(get_backbone_directory, variant):
    encoder = load_test_encoder(get_backbone_directory(variant))
    assert isinstance(encoder, FallbackEncoder)
    assert_float32_matches(encoder, get_backbone_directory(variant), [16_000, 32_160, 1_600])


@pytest.mark.parametrize("variant", ["w2v-bert", "wav2vec2-stable", "whisper", "unispeech", "mfcc"])
@torch.inference_mode()
def test_waveform_batch_is_reusable(get_backbone_directory, variant):
    encoder = load_test_encoder(variant if variant == "mfcc" else get_backbone_directory(variant))
    waveforms = [make_waveform(5_043), make_waveform(3_200, 1)]
    batch = encoder.pack_waveforms(waveforms)
    samples = batch.samples.clone()
    encoder.encode(batch)
    assert torch.equal(batch.samples, samples)
    expected = np.concatenate(encode_waveforms(encoder, waveforms), 1)
    np.testing.assert_array_equal(torch.stack(list(encoder.encode(batch)[1])), expected)


def load_speech_clips():
    files = sorted((Path(calmos_cache.__file__).parent / "demo" / "speech").glob("*.flac"))
    return [soundfile.read(file, dtype="float32")[0] for file in files]


@pytest.mark.weights
@pytest.mark.parametrize("name", ["w2v-bert-2.0", "wav2vec2-base-960h", "whisper-small"])
@pytest.mark.usefixtures("bfloat16_cpu")
def test_pretrained_weights_match_transformers(name):
    error = assert_both_precisions_match(find_checkpoint(name).directory, load_speech_clips()[:3])
    assert error < 0.02 or name == "whisper-small"


@pytest.mark.weights
@pytest.mark.parametrize("name", [name for name in FULL_SIZE_CONFIGS if name != "w2v-bert-2.0"])
@pytest.mark.usefixtures("bfloat16_cpu")
def test_full_size_random_weights_match_transformers(name, tmp_path):
    directory = save_random_model(tmp_path / name, *FULL_SIZE_CONFIGS[name])
    assert_both_precisions_match(
        directory, [load_speech_clips()[0], make_waveform(400)][: 1 if "whisper" in name else 2]
    )
    (directory / "model.safetensors").unlink()
