"""A fine-tuned backbone records the clips that influenced it, and ends at the tuned layer."""

import json
import shutil

import pytest
import transformers
from safetensors import safe_open

from calmos_cache import CalmosError, extract, finetune, load_model, open_cache, probe, pull, push
from calmos_cache.backbones.checkpoints import CLIP_USAGE_KEY, find_checkpoint
from calmos_cache.common.clip_usage import ClipUsage
from calmos_cache.store.feature_sets import find_feature_set, list_feature_sets
from tests.models.test_finetuning import ROWS, encode_wave, fit_task, make_task
from tests.support import ReferenceEncoder, compute_relative_error, make_waveform, write_corpus


def get_split_usage(corpus_name):
    clips = open_cache().load_revision(corpus_name).clips
    return ClipUsage(*(frozenset(clips.filter(split=split)["digest"]) for split in ("train", "val")))


def run_finetune(table, backbone, output_directory, **options):
    finetune(table, backbone, out=output_directory, epochs=1, precision="fp32", **options)
    (model_directory,) = (output_directory / "models").iterdir()
    return model_directory


def remove_clip_usage(model_directory):
    """Leave the model as it would be if neither model.json nor config.json listed clips."""
    config_path, model_path = model_directory / "backbone" / "config.json", model_directory / "model.json"
    config, model_config = (json.loads(path.read_text()) for path in (config_path, model_path))
    del config[CLIP_USAGE_KEY]
    config_path.write_text(json.dumps(config))
    model_config.pop("clip_usage", None)
    model_config["backbones"][0]["id"] = find_checkpoint(str(config_path.parent)).feature_set_id
    model_path.write_text(json.dumps(model_config))


def test_clip_usage_is_preserved_by_resaving_extraction_push_and_pull(label_table, backbone, cache_directory, tmp_path):
    tuned_directory = run_finetune(label_table, backbone, tmp_path / "out") / "backbone"
    expected = get_split_usage("corpus")
    assert (len(expected.trained), len(expected.validated)) == (4, 4)
    for loader in (transformers.AutoModel, transformers.AutoFeatureExtractor):
        loader.from_pretrained(tuned_directory).save_pretrained(tmp_path / "resaved")
    extract(label_table, tmp_path / "resaved", frames="none")
    push(str(tmp_path / "remote"))
    pull(str(tmp_path / "remote"), cache=tmp_path / "second")
    for cache_root in (cache_directory, tmp_path / "second"):
        feature_set = find_feature_set(cache_root, "resaved")
        assert feature_set.training_clip_digests == expected.trained | expected.validated
        assert feature_set.validation_clip_digests == expected.validated
        assert not find_feature_set(cache_root, backbone.name).training_clip_digests


def test_clip_usage_accumulates_over_start_head_and_repeated_finetuning(
    label_table, backbone, cache_directory, tmp_path
):
    second_table, third_table = (write_corpus(tmp_path / name, seed=seed) for seed, name in [(1, "b"), (2, "c")])
    extract(label_table, backbone, frames="none")
    probe("corpus", out=tmp_path / "head", method="ll", epochs=1)
    (head_directory,) = (tmp_path / "head" / "models").iterdir()
    head_usage = get_split_usage("corpus")
    shutil.rmtree(cache_directory / "corpora" / "corpus")  # the head's model.json must suffice
    first_model = run_finetune(second_table, backbone, tmp_path / "first", start=head_directory)
    copied_backbone = shutil.copytree(first_model / "backbone", tmp_path / "copy")
    second_model = run_finetune(third_table, copied_backbone, tmp_path / "second")
    expected = head_usage | get_split_usage("b") | get_split_usage("c")
    assert find_checkpoint(str(second_model / "backbone")).clip_usage == expected


@pytest.mark.parametrize("folds", [None, 3])
def test_clip_usage_is_derived_from_model_json_when_config_lists_none(
    label_table, backbone, cache_directory, tmp_path, folds
):
    model_directory = run_finetune(label_table, backbone, tmp_path / "out", folds=folds)
    expected = (
        ClipUsage(frozenset(open_cache().load_revision("corpus").digests)) if folds else get_split_usage("corpus")
    )
    assert find_checkpoint(str(model_directory / "backbone")).clip_usage == expected
    remove_clip_usage(model_directory)
    extract(label_table, shutil.copytree(model_directory / "backbone", tmp_path / "backbone"), frames="none")
    assert not find_feature_set(cache_directory, "backbone").clip_usage
    assert find_feature_set(cache_directory, str(model_directory / "backbone")).clip_usage == expected
    (extraction,) = extract(label_table, model_directory / "backbone", frames="none")
    assert extraction.encoded == 0
    assert [entry.clip_usage for entry in list_feature_sets(cache_directory) if entry.name == "backbone"] == [expected]


def test_malformed_clip_usage_is_rejected(backbone, tmp_path):
    config_path = shutil.copytree(backbone, tmp_path / "copy") / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {CLIP_USAGE_KEY: ["a"]}))
    with pytest.raises(CalmosError, match=CLIP_USAGE_KEY):
        find_checkpoint(str(config_path.parent))


@pytest.mark.parametrize("layer", [0, 1, 2])
@pytest.mark.parametrize("variant", ["w2v-bert", "wav2vec2-group", "hubert-stable", "whisper", "wavlm-stable"])
def test_saved_backbone_ends_at_tuned_layer(label_table, get_backbone_directory, variant, layer, tmp_path):
    result = fit_task(make_task(label_table, get_backbone_directory(variant), layer=layer, epochs=1, lr=1e-12))
    result.tuned_backbone.save(tmp_path / "tuned")
    wave = make_waveform(8000)
    states = encode_wave(tmp_path / "tuned", wave)
    assert (
        compute_relative_error(
            states, ReferenceEncoder(get_backbone_directory(variant)).compute_frames(wave)[: layer + 1]
        ).max()
        < 1e-3
    )
    with safe_open(tmp_path / "tuned" / "model.safetensors", "pt") as file:
        block_names = {name.split(".")[2] for name in list(file.keys()) if name.startswith("encoder.layers.")}
    assert len(block_names) == layer


def test_truncated_backbone_scores_and_finetunes_again(label_table, backbone, tmp_path):
    model_directory = run_finetune(label_table, backbone, tmp_path / "first", layer=1, lr=1e-3, recipe="paper")
    task = make_task(label_table, model_directory / "backbone", head_directory=model_directory, epochs=1, lr=1e-12)
    result = fit_task(task)
    assert (result.layer, task.features[0].layers) == (1, 2)
    assert (
        compute_relative_error(result.tuned_backbone.compute_means(ROWS)[:, 0], task.features[0].mean[ROWS, 1]).max()
        < 1e-4
    )
    paths = [label_table.parent / clip_id for clip_id in task.features[0].ids[:4]]
    assert load_model(model_directory).predict(paths) == pytest.approx(result.outputs.clip(1, 5), abs=1e-3)
