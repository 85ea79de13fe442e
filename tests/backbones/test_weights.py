"""Loading without transformers gives the features that loading with it gives, bit for bit."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.audio_utils import mel_filter_bank

from calmos_cache import CalmosError
from calmos_cache.backbones import loading
from calmos_cache.backbones.checkpoints import find_checkpoint
from calmos_cache.backbones.configs import parse_settings
from calmos_cache.backbones.kernels import Kernels
from calmos_cache.backbones.mel import build_slaney_filters
from calmos_cache.backbones.weights import read_modules
from calmos_cache.common.clip_usage import ClipUsage
from tests.backbones.test_checkpoints import edit_json
from tests.backbones.test_encoders import encode_waveforms
from tests.support import PACKED_CONFIGS, make_waveform

POSITION_CONV = "encoder.pos_conv_embed.conv."


@pytest.fixture
def copy_backbone(get_backbone_directory, tmp_path):
    return lambda variant: shutil.copytree(get_backbone_directory(variant), tmp_path / variant)


def edit_weights(directory, edit):
    path = directory / "model.safetensors"
    save_file(edit(load_file(path)), directory / "edited", {"format": "pt"})
    (directory / "edited").replace(path)


def assert_routes_agree(directory, precision="fp32", max_layer=None, needs_transformers=False):
    checkpoint, waveforms = find_checkpoint(str(directory)), [make_waveform(5_043)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "parse_settings", lambda directory: None)
        expected = loading.load_encoder(checkpoint, "cpu", precision, max_layer)
    with pytest.MonkeyPatch.context() as patch:
        if not needs_transformers:
            patch.delattr(loading, "_use_transformers")
        actual = loading.load_encoder(checkpoint, "cpu", precision, max_layer)
    assert actual.shape == expected.shape
    np.testing.assert_array_equal(encode_waveforms(actual, waveforms), encode_waveforms(expected, waveforms))


@pytest.mark.parametrize("variant", PACKED_CONFIGS)
def test_features_are_identical(copy_backbone, variant):
    directory = copy_backbone(variant)
    edit_json(directory / "config.json", layer_norm_eps=1e-3)  # it applies to only some norms
    assert_routes_agree(directory)


@pytest.mark.parametrize("max_layer", [0, 1, 2])
@pytest.mark.parametrize("variant", ["w2v-bert", "wav2vec2-group", "wavlm-stable", "whisper"])
@pytest.mark.usefixtures("bfloat16_cpu")
def test_truncated_features_are_identical(get_backbone_directory, variant, max_layer):
    assert_routes_agree(get_backbone_directory(variant), "bf16", max_layer)


@pytest.mark.parametrize("length", [1, 321, 5_043])
def test_max_layer_changes_no_whisper_feature(get_backbone_directory, length):
    checkpoint, waveforms = find_checkpoint(str(get_backbone_directory("whisper"))), [make_waveform(length)]
    (actual,) = encode_waveforms(loading.load_encoder(checkpoint, "cpu", "fp32", max_layer=1), waveforms)
    (expected,) = encode_waveforms(loading.load_encoder(checkpoint, "cpu", "fp32"), waveforms)
    np.testing.assert_array_equal(actual, expected[:2])


@pytest.mark.parametrize("max_layer", [0, 1])
@pytest.mark.parametrize("variant", ["wavlm-stable", "whisper"])
def test_fine_tuned_checkpoint_is_identical(get_backbone_directory, tmp_path, variant, max_layer):
    backbone = loading.load_backbone(find_checkpoint(str(get_backbone_directory(variant))), max_layer)
    backbone.save(tmp_path, ClipUsage())
    assert_routes_agree(tmp_path)


@pytest.mark.parametrize(
    "variant", ["w2v-bert", "wav2vec2-stable", "hubert-group", "wavlm-group", "data2vec", "whisper"]
)
def test_task_head_prefix_is_removed(copy_backbone, variant):
    directory = copy_backbone(variant)
    prefix = transformers.MODEL_MAPPING[type(transformers.AutoConfig.from_pretrained(directory))].base_model_prefix
    edit_weights(directory, lambda weights: {f"{prefix}.{name}": weight for name, weight in weights.items()})
    assert_routes_agree(directory)


@pytest.mark.parametrize("form", ["bin", "legacy bin", "sharded", "float16", "bfloat16"])
def test_file_format_is_identical(copy_backbone, form):
    directory = copy_backbone("wav2vec2-stable")
    model = transformers.AutoModel.from_pretrained(directory)
    (directory / "model.safetensors").unlink()
    weights, bin_path = model.state_dict(), directory / "pytorch_model.bin"
    if form == "bin":
        torch.save(weights, bin_path)
    elif form == "legacy bin":
        weights[f"{POSITION_CONV}weight_g"] = weights.pop(f"{POSITION_CONV}parametrizations.weight.original0")
        weights[f"{POSITION_CONV}weight_v"] = weights.pop(f"{POSITION_CONV}parametrizations.weight.original1")
        torch.save(weights, bin_path)
    elif form == "sharded":
        model.save_pretrained(directory, max_shard_size="20kB")
    else:
        model.to(getattr(torch, form)).save_pretrained(directory)
    assert_routes_agree(directory)


@pytest.mark.parametrize(
    "variant", ["w2v-bert", "wav2vec2-stable", "hubert-stable", "wavlm-group", "data2vec", "whisper"]
)
def test_defaults_equal_transformers_defaults(copy_backbone, variant):
    directory = copy_backbone(variant)
    config, _ = parse_settings(directory)
    optional_keys = config.__struct_fields__[-len(config.__struct_defaults__) :]
    defaults = dict(zip(optional_keys, config.__struct_defaults__, strict=True))
    expected = transformers.AutoConfig.for_model(config.model_type)
    for key, default in defaults.items():
        if isinstance(default, bool) or key == "adapter_attn_dim":
            assert getattr(expected, key, default) == default, key


def test_absent_setting_is_left_to_transformers(copy_backbone):
    directory = copy_backbone("hubert-group")
    settings = json.loads((directory / "config.json").read_text())
    del settings["feat_extract_norm"]
    (directory / "config.json").write_text(json.dumps(settings))
    assert_routes_agree(directory, needs_transformers=True)


def test_overriding_settings_are_left_to_transformers(copy_backbone):
    directory = copy_backbone("whisper")
    edit_json(directory / "config.json", num_hidden_layers=1)
    assert parse_settings(directory) is None
    directory = copy_backbone("wav2vec2-group")
    settings = json.loads((directory / "preprocessor_config.json").read_text()) | {"do_normalize": False}
    (directory / "processor_config.json").write_text(json.dumps({"feature_extractor": settings}))
    assert_routes_agree(directory, needs_transformers=True)


def test_weight_stored_twice_is_left_to_transformers(copy_backbone):
    directory, name = copy_backbone("wav2vec2-stable"), "encoder.layer_norm.bias"
    edit_weights(directory, lambda weights: weights | {f"wav2vec2.{name}": weights[name] + 1})
    assert_routes_agree(directory, needs_transformers=True)


def test_weights_of_another_shape_are_rejected(copy_backbone):
    directory = copy_backbone("wav2vec2-stable")
    edit_json(directory / "config.json", intermediate_size=48)
    with pytest.raises(CalmosError, match="Cannot use"):
        loading.load_encoder(find_checkpoint(str(directory)), "cpu", "fp32")


@pytest.mark.parametrize(("bucket_count", "max_distance"), [(320, 800), (320, 128), (32, 128), (321, 1280)])
def test_offset_buckets_equal_transformers_buckets(copy_backbone, bucket_count, max_distance):
    directory, name = copy_backbone("wavlm-group"), "encoder.layers.0.attention.rel_attn_embed.weight"
    edit_json(directory / "config.json", num_buckets=bucket_count, max_bucket_distance=max_distance)
    edit_weights(directory, lambda weights: weights | {name: torch.arange(bucket_count * 4.0).view(-1, 4)})
    actual = read_modules((directory / "model.safetensors",), parse_settings(directory)[0], 1)
    expected = transformers.AutoModel.from_pretrained(directory)
    for sizes in [(1536, 1), (1, 1536)]:
        assert torch.equal(*(model.encoder.layers[0].attention.compute_bias(*sizes) for model in (actual, expected)))


@pytest.mark.parametrize(("fft_size", "band_count"), [(400, 80), (400, 128), (512, 128)])
def test_slaney_filters_equal_transformers_filters(fft_size, band_count):
    expected = mel_filter_bank(fft_size // 2 + 1, band_count, 0, 8000, 16_000, "slaney", "slaney")
    np.testing.assert_array_equal(build_slaney_filters(fft_size, band_count), expected)


def test_kaldi_analysis_equals_transformers_analysis(get_backbone_directory):
    _, actual = parse_settings(get_backbone_directory("w2v-bert"))
    expected = transformers.SeamlessM4TFeatureExtractor()
    np.testing.assert_array_equal(actual.mel_filters, expected.mel_filters)
    np.testing.assert_array_equal(actual.window, expected.window)


def test_load_packed_encoder_rejects_other_architectures(get_backbone_directory):
    checkpoint = find_checkpoint(str(get_backbone_directory("w2v-bert-rotary")))
    with pytest.raises(CalmosError, match="no packed encoder, which export needs"):
        loading.load_packed_encoder(checkpoint, Kernels("cpu", "fp32"), None, "export")


@pytest.mark.weights
@pytest.mark.parametrize("name", ["w2v-bert-2.0", "wav2vec2-base-960h", "whisper-tiny"])
def test_pretrained_features_are_identical(name):
    assert_routes_agree(name, max_layer=2)
