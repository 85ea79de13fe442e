"""The models in the package. Those tests that need the real backbone run with --weights."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

import calmos_cache
from calmos_cache import CalmosError, extract, finetune, load_model, probe
from calmos_cache.models.location import PRETRAINED_DIRECTORY, PRETRAINED_NAMES, find_model_directory
from calmos_cache.models.serialization import read_model
from calmos_cache.runtime.capabilities import has_onednn_int8

parametrize_names = pytest.mark.parametrize("name", PRETRAINED_NAMES)


@parametrize_names
def test_model_is_small_and_complete(name):
    directory = find_model_directory(name)
    head, config = read_model(directory)
    assert sum(path.stat().st_size for path in directory.iterdir()) < 1_000_000
    assert head.is_affine and head.weight.shape == (config.max_layer + 1, 1024)
    assert config.name == name and config.backbones[0].hub_id == "facebook/w2v-bert-2.0"
    assert config.corpus == "bvcc+codec-mushra+p835-noise"
    assert len(config.clip_usage.trained) == config.features_from.means[0]["fp32 means"]
    card = (directory / "README.md").read_text()
    assert f"± {config.interval.radius:.2f}" in card and "synthetic" in card and "CC BY 4.0" in card


def test_only_a_local_model_takes_precedence_over_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("fast").mkdir()
    assert find_model_directory("fast") == PRETRAINED_DIRECTORY / "fast"
    shutil.copy(PRETRAINED_DIRECTORY / "default/model.json", "fast")
    assert find_model_directory("fast") == Path("fast")
    with pytest.raises(CalmosError, match="default or fast"):
        find_model_directory("./default")


def test_other_weights_are_rejected(backbone):
    with pytest.raises(CalmosError, match="takes no other weights"):
        load_model("default", backbone)


def test_finetune_finds_a_name_and_explains_the_mismatch(label_table, backbone, tmp_path):
    with pytest.raises(CalmosError, match="was trained on other weights"):
        finetune(label_table, backbone, start="default", out=tmp_path / "run")


@pytest.mark.skipif(not has_onednn_int8("cpu"), reason="needs an x86 CPU")
def test_model_that_prefers_int8_encodes_in_it_and_reads_exact_features(
    label_table, backbone, cache_directory, tmp_path
):
    extract(label_table, backbone, precision="fp32", frames="none")
    probe(label_table.parent.name, method="kernel", out=tmp_path / "run")
    (directory,) = (tmp_path / "run/models").iterdir()
    config = json.loads((directory / "model.json").read_text())
    (directory / "model.json").write_text(json.dumps(config | {"default_precision": "bf16", "prefers_int8": True}))

    def predict_scores(precision, cache):
        return load_model(directory, backbone, "cpu", precision, cache).predict(label_table)

    exact, quantized = (predict_scores(precision, tmp_path / "run") for precision in ("fp32", "int8"))
    quantization_error = abs(exact - quantized).max()
    assert quantization_error > 0
    np.testing.assert_array_equal(predict_scores("auto", tmp_path / "run"), quantized)
    np.testing.assert_allclose(predict_scores("auto", cache_directory), exact, rtol=0, atol=quantization_error / 5)


@pytest.mark.weights
@parametrize_names
def test_scores_fall_with_noise_and_flag_silence(name):
    speech, rate = soundfile.read(Path(calmos_cache.__file__).with_name("demo") / "speech/01.flac")
    noise = np.random.default_rng(0).normal(0, speech.std(), len(speech))
    clips = [*(speech + gain * noise for gain in (0, 0.1, 1)), 0 * speech]
    scores = load_model(name).score(clips, rate)
    assert (np.diff(scores["prediction"][:3]) < -0.3).all() and scores["prediction"][3] < 2
    assert scores["unfamiliar"].to_list() == [False, False, False, True]
