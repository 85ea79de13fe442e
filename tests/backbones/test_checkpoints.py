import gc
import json
import shutil

import msgspec
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from calmos_cache import CalmosError
from calmos_cache.backbones.checkpoints import SHORT_NAMES, FeatureIdentity, find_checkpoint
from calmos_cache.backbones.loading import load_encoder, read_shape
from tests.backbones.test_encoders import assert_float32_matches, load_test_encoder


@pytest.fixture
def backbone_copy(backbone, tmp_path):
    return shutil.copytree(backbone, tmp_path / "copy")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes, indent=3))


def get_feature_set_id(directory):
    return find_checkpoint(str(directory)).feature_set_id


def test_identity_depends_on_file_contents_not_directory(backbone, backbone_copy):
    edit_json(backbone_copy / "config.json", transformers_version="0.1")
    ids = {get_feature_set_id(backbone), get_feature_set_id(backbone_copy)}
    assert len(ids) == 1
    edit_json(backbone_copy / "config.json", layer_norm_eps=1e-3)
    ids.add(get_feature_set_id(backbone_copy))
    edit_json(backbone_copy / "preprocessor_config.json", do_normalize=False)
    ids.add(get_feature_set_id(backbone_copy))
    weights = load_file(backbone_copy / "model.safetensors")
    weights["encoder.layer_norm.bias"][0] += 1e-3
    save_file(weights, backbone_copy / "model.safetensors", {"format": "pt"})
    assert len(ids | {get_feature_set_id(backbone_copy)}) == 4
    assert_float32_matches(load_test_encoder(backbone_copy), backbone_copy, [5_000])


def test_identity_serialization_is_stable(backbone):
    assert get_feature_set_id("mfcc") == "52927c00adc27efe32a117e974d3cb81"
    identity = find_checkpoint(str(backbone)).feature_identity
    document = msgspec.to_builtins(identity)
    assert list(document) == ["weights", "config", "preprocessor", "audio", "sample_rate", "window_samples", "layers"]
    assert msgspec.convert(document, FeatureIdentity) == identity


@pytest.mark.parametrize("form", ["task head", "bin", "sharded", "float16"])
def test_load_accepts_checkpoint_format(backbone, backbone_copy, form):
    (backbone_copy / "model.safetensors").unlink()
    model = transformers.AutoModel.from_pretrained(backbone)
    if form == "task head":
        transformers.AutoModelForCTC.from_pretrained(backbone).save_pretrained(backbone_copy)
    elif form == "bin":
        torch.save(model.state_dict(), backbone_copy / "pytorch_model.bin")
    elif form == "sharded":
        model.save_pretrained(backbone_copy, max_shard_size="20kB")
    else:
        model.half().save_pretrained(backbone_copy)
    assert_float32_matches(
        load_test_encoder(backbone_copy), backbone_copy if form == "float16" else backbone, [5_000, 900]
    )


def test_load_rejects_missing_weights(backbone_copy):
    weights = load_file(backbone_copy / "model.safetensors")
    del weights["encoder.layers.1.attention.q_proj.weight"]
    save_file(weights, backbone_copy / "model.safetensors", {"format": "pt"})
    with pytest.raises(CalmosError, match=r"lack encoder\.layers\.1\.attention\.q_proj"):
        load_test_encoder(backbone_copy)


def test_remote_code_never_runs(backbone_copy, tmp_path):
    (backbone_copy / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(
        backbone_copy / "config.json", model_type="custom", auto_map={"AutoConfig": "custom.C", "AutoModel": "custom.M"}
    )
    with pytest.raises(CalmosError, match="custom code"):
        read_shape(find_checkpoint(str(backbone_copy)), "fp32")
    assert not (tmp_path / "ran").exists()


def test_load_rejects_fixed_length_model(tmp_path):
    config = transformers.ASTConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    transformers.ASTModel(config).save_pretrained(tmp_path)
    transformers.ASTFeatureExtractor().save_pretrained(tmp_path)
    with pytest.raises(CalmosError, match="truncates or pads"):
        load_test_encoder(tmp_path)


def test_load_rejects_weights_modified_after_hashing(backbone_copy):
    checkpoint, weights = find_checkpoint(str(backbone_copy)), load_file(backbone_copy / "model.safetensors")
    save_file(
        {name: 2 * weight for name, weight in weights.items()}, backbone_copy / "model.safetensors", {"format": "pt"}
    )
    with pytest.raises(CalmosError, match="changed during the run"):
        load_encoder(checkpoint, "cpu", "fp32")


def test_unknown_name_error_lists_short_names():
    with pytest.raises(CalmosError, match=", ".join(SHORT_NAMES)):
        find_checkpoint("wavlm")


def test_load_releases_transformers_weights(backbone):
    def count_parameters():
        return sum(type(instance) is torch.nn.Parameter and not instance.is_meta for instance in gc.get_objects())

    gc.collect()
    initial_count, encoder = count_parameters(), load_test_encoder(backbone)
    assert encoder.blocks
    assert count_parameters() == initial_count
