"""Ensembles and multi-target models give the scores of their members, from one pass of each backbone."""

import io
import json
import pickle
import shutil
from collections import Counter

import huggingface_hub
import numpy as np
import polars as pl
import pytest
import torch
from huggingface_hub.utils import filter_repo_objects

from calmos_cache import CalmosError, compare, export, extract, load_model, load_scorer, probe
from calmos_cache.models.serialization import read_config
from calmos_cache.scoring import shared_frames
from tests.scoring.composites import RADIUS, write_ensemble, write_multi_target
from tests.scoring.support import HIGH_FREQUENCY_TONE, invoke_cli
from tests.support import make_waveform, snapshot_directory, write_audio, write_corpus, write_synthetic_features
from tests.targets import add_targets

WEIGHTS, OFFSET = [0.7, 0.4], -0.2
HEAD_SOURCE = """
from torch import nn

def create_head(layer_count, width):
    return nn.Sequential(nn.Flatten(), nn.Linear(layer_count * width, 1), nn.Flatten(0))
"""


@pytest.fixture
def ensemble(study_directory, tmp_path):
    return write_ensemble(tmp_path / "stack", [study_directory / "ridge", study_directory / "am"], WEIGHTS, OFFSET)


@pytest.fixture
def multi_target(study_directory, ensemble, tmp_path):
    members = {"SIG": study_directory / "am", "BAK": ensemble, "OVRL": study_directory / "ridge"}
    return write_multi_target(tmp_path / "multi", members, "OVRL")


@pytest.fixture
def expected(study_directory):
    """The run's predictions, for six clips."""
    ridge, am = (pl.read_parquet(study_directory / f"{method}.parquet").head(6) for method in ("ridge", "am"))
    scores = {"SIG": am["prediction"], "OVRL": ridge["prediction"]}
    stacked = (OFFSET + WEIGHTS[0] * scores["OVRL"] + WEIGHTS[1] * scores["SIG"]).clip(1, 5)
    paths = [str(study_directory / "corpus" / clip_id) for clip_id in ridge["id"]]
    return pl.DataFrame({"path": paths, "BAK": stacked, **scores})


def test_members_share_one_pass_of_each_backbone(tmp_path, get_backbone_directory, encoded_digests, monkeypatch):
    monkeypatch.setattr(shared_frames, "_MAX_RESIDENT_BYTES", 100_000)  # less than the long clip's frames
    monkeypatch.setattr("calmos_cache.models.attention.FEED_FORWARD_WIDTH", 32)
    monkeypatch.setattr("calmos_cache.studies.study.write_report", lambda results: None)
    table = write_corpus(tmp_path / "corpus", 20)
    backbones = [get_backbone_directory("wav2vec2-stable"), get_backbone_directory("w2v-bert")]
    write_audio(table.parent / "wav" / "8.wav", make_waveform(500_000))  # a test clip of two windows
    runs = {
        "all": ({"backbone": backbones}, {"method": "kernel"}),
        "float16": ({"backbone": backbones[0]}, {"method": "transformer,ridge,am", "layer": 1}),
        "int8": ({"backbone": backbones[0], "frames": 5, "frame_dtype": "int8"}, {"method": "am"}),
    }
    directories, predictions = [], []
    for name, (extract_options, options) in runs.items():
        extract(table, cache=tmp_path / name, precision="fp32", **extract_options)
        out = tmp_path / f"out-{name}"
        for record in probe("corpus", cache=tmp_path / name, out=out, epochs=1, precision="fp32", **options).records:
            directories.append(out / "models" / record.name)
            predictions.append(record.predictions["prediction"])
    paths = [table.parent / clip_id for clip_id in record.predictions["id"]]
    targets = {f"target{index}": directory for index, directory in enumerate(directories)}
    directory = write_multi_target(tmp_path / "multi", targets, "target0")

    scores = load_model(directory, backbones).predict(paths)
    np.testing.assert_allclose(scores, np.transpose(predictions), atol=2e-3)
    assert scores.shape == (8, 7)
    assert list(Counter(encoded_digests).values()) == [2] * len(paths)  # one for each backbone


def test_ensemble_is_self_contained_and_reproduces_weighted_sum(
    study_directory, backbone, expected, encoded_digests, tmp_path
):
    members = [shutil.copytree(study_directory / method, tmp_path / "run" / method) for method in ("ridge", "am")]
    directory = write_ensemble(tmp_path / "stack", members, WEIGHTS, OFFSET)
    shutil.rmtree(tmp_path / "run")
    cached_model = load_model(directory, cache=study_directory / "cache")
    for model in cached_model, pickle.loads(pickle.dumps(cached_model)):
        np.testing.assert_allclose(model.predict(expected["path"]), expected["BAK"], atol=1e-4)
    assert not encoded_digests

    model = load_model(directory, backbone)
    rows = model.score([*expected["path"], HIGH_FREQUENCY_TONE], 16_000)
    np.testing.assert_allclose(rows["prediction"][:6], expected["BAK"], atol=2e-3)
    np.testing.assert_allclose(rows["low"], (rows["prediction"] - RADIUS).clip(1))
    assert rows["unfamiliar"].to_list() == [False] * 6 + [True]
    assert len(encoded_digests) == 7
    assert model.targets == ()
    assert "| members/1 | 0.4000 | am |" in (directory / "README.md").read_text()


def test_any_member_can_flag_or_reject_a_clip(ensemble, backbone, expected):
    model = load_model(ensemble, backbone)
    model.members[1].outlier_detector.gain.mul_(1000)
    assert model.score(expected["path"])["unfamiliar"].all()
    model.members[0].head.offset.fill_(np.inf)  # clipping would hide it
    assert model.score(expected["path"])["problem"].str.contains("not finite").all()


def test_multi_target_model_has_a_column_for_each_target(multi_target, backbone, expected, encoded_digests):
    model = load_model(multi_target, backbone)
    assert model.targets == ("SIG", "BAK", "OVRL")
    scores = model.predict(expected["path"])
    np.testing.assert_allclose(scores, expected[model.targets], atol=2e-3)
    assert len(encoded_digests) == len(expected)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(expected["path"]), scores)
    assert model.predict([]).shape == (0, 3)
    for single in load_model(multi_target, backbone, target="sig"), model.select_target("SIG"):
        np.testing.assert_array_equal(single.predict(expected["path"]), scores[:, 0])
    assert sorted(path.name for path in (multi_target / "targets").iterdir()) == ["BAK", "OVRL", "SIG"]


def test_kernel_targets_share_landmarks_and_work_alone(cache_directory, tmp_path):
    write_synthetic_features(cache_directory, has_frames=False)
    add_targets(cache_directory, {"SIG": 6 - pl.col("mos")})
    records = probe("corpus", method="kernel", out=tmp_path / "out").records
    (directory,) = (tmp_path / "out/models").iterdir()
    assert [path.stat().st_nlink for path in directory.glob("targets/*/landmarks.safetensors")] == [2, 2]
    model = load_model(directory)
    assert len({member.head.landmarks[0].points.data_ptr() for member in model.members}) == 1
    rows = model.score("corpus")
    for record in records:
        target = record.key.target
        joined = record.predictions.join(rows, left_on="id", right_on="path")
        np.testing.assert_allclose(joined[target], joined["prediction"], atol=1e-4)
        alone = shutil.copytree(directory / "targets" / target, tmp_path / target)
        np.testing.assert_array_equal(load_model(alone).predict("corpus"), rows[target])

    shutil.copytree(tmp_path / "SIG", directory / "targets/OVRL", dirs_exist_ok=True)
    with pytest.raises(CalmosError, match="targets/OVRL has the model of SIG"):
        load_model(directory)
    (tmp_path / "SIG/landmarks.safetensors").write_bytes(b"")
    with pytest.raises(CalmosError, match=r"landmarks\.safetensors does not match"):
        load_model(tmp_path / "SIG")


def test_predict_prints_every_target_in_each_format(multi_target, backbone, expected, tmp_path):
    targets, arguments = ["SIG", "BAK", "OVRL"], ["predict", multi_target, *expected["path"], "--backbone", backbone]
    result = invoke_cli(*arguments, tmp_path / "missing.wav", "--timeline", tmp_path / "timeline.csv")
    rows = pl.read_csv(io.StringIO(result.stdout))
    score_columns = [f"{target}{suffix}" for target in targets for suffix in ("", "_low", "_high")]
    assert rows.columns == ["path", *score_columns, "unfamiliar"]
    np.testing.assert_allclose(rows[targets], expected[targets], atol=2e-3)
    assert result.exit_code == 1
    assert "Using OVRL" in result.stderr
    assert f"Mean of 6 scores of SIG: {rows['SIG'].mean():.3f}" in result.stderr
    means = pl.read_csv(tmp_path / "timeline.csv").group_by("path", maintain_order=True).mean()["score"]
    np.testing.assert_allclose(means.clip(1, 5), rows["OVRL"], atol=1e-5)

    answer = pl.read_csv(io.StringIO(invoke_cli(*arguments, "--format", "answer").stdout), has_header=False)
    assert [row[1:] for row in answer.rows()] == rows[targets].rows()
    single = pl.read_csv(io.StringIO(invoke_cli(*arguments, "--target", "SIG").stdout))
    assert single["prediction"].to_list() == rows["SIG"].to_list()


def test_predict_replaces_no_file_of_a_member(multi_target, backbone, expected):
    snapshot = snapshot_directory(multi_target)
    for path in [*multi_target.rglob("model.json"), *multi_target.rglob("*.safetensors")]:
        result = invoke_cli("predict", multi_target, expected["path"][0], "--backbone", backbone, "--out", path)
        assert result.exit_code == 1
    assert snapshot_directory(multi_target) == snapshot


def test_compare_uses_one_target_and_gates_an_ensemble(multi_target, backbone, tmp_path, caplog):
    directories = [tmp_path / "old", tmp_path / "new"]
    for directory, noise_level in zip(directories, (0.003, 0.18), strict=True):
        for clip in range(8):
            write_audio(directory / f"{clip}.wav", make_waveform(6000, clip, noise_level))
    model = load_model(multi_target, backbone)
    scores = model.predict(directories)
    np.testing.assert_array_equal(compare(model, directories).clips["prediction"], scores[:, 2])
    assert "Using OVRL, the primary" in caplog.text
    comparison = compare(multi_target, directories, target="BAK", backbone=backbone, out=tmp_path / "page")
    np.testing.assert_array_equal(comparison.clips["prediction"], scores[:, 1])
    assert "new is worse than old" in comparison.failures[0]


def test_load_scorer_selects_a_target(multi_target, backbone):
    waveform = make_waveform(6000)
    expected = load_model(multi_target, backbone).predict(waveform, 16_000)[0]
    for target, index in [(None, 2), ("SIG", 0)]:
        score = load_scorer(multi_target, backbone, target)(torch.from_numpy(waveform)[None])
        assert score.item() == pytest.approx(expected[index], abs=2e-3)


def test_commands_pass_custom_heads_to_members(study_directory, backbone, expected, tmp_path):
    (source := tmp_path / "composite_heads.py").write_text(HEAD_SOURCE)
    option = f"mine={source}:create_head"
    run = ["corpus", "--cache", study_directory / "cache", "--out", tmp_path / "out", "--epochs", 1]
    assert invoke_cli("probe", *run, "--head", option, "--method", "mine").exit_code == 0
    (member,) = (tmp_path / "out/models").iterdir()
    directory = write_ensemble(tmp_path / "stack", [study_directory / "ridge", member], [0.5, 0.5])
    arguments = [*expected["path"], "--backbone", backbone]
    assert "--head mine=MODULE:FACTORY\n```" in (directory / "README.md").read_text()
    assert "--head mine=MODULE:FACTORY" in invoke_cli("predict", directory, *arguments).stderr
    alone, combined = (
        pl.read_csv(io.StringIO(invoke_cli("predict", model, *arguments, "--head", option).stdout))["prediction"]
        for model in (member, directory)
    )
    np.testing.assert_allclose(combined, (alone + expected["OVRL"]) / 2, atol=2e-3)


def test_single_head_features_name_an_ensemble_member(ensemble, backbone, tmp_path):
    for call in [
        lambda: load_scorer(ensemble, backbone),
        lambda: export(ensemble, tmp_path / "model.onnx", backbone),
        lambda: load_model(ensemble, backbone).predict_timeline(make_waveform(6000), 16_000),
    ]:
        with pytest.raises(CalmosError, match=r"members/0 \(ridge\) has the largest weight"):
            call()


def test_invalid_target_is_rejected(multi_target, study_directory, backbone):
    with pytest.raises(CalmosError, match=r"cannot be 'MOS'.*Choose from SIG, BAK, OVRL"):
        load_model(multi_target, backbone, target="MOS")
    with pytest.raises(CalmosError, match="omit --target"):
        load_model(study_directory / "ridge", backbone, target="MOS")


def test_composite_loads_from_hub_id(multi_target, backbone, expected, monkeypatch, tmp_path):
    def download_snapshot(hub_id, revision, allow_patterns):
        files = {path.as_posix(): content for path, content in snapshot_directory(multi_target).items()}
        for name in filter_repo_objects(files, allow_patterns=allow_patterns):
            (tmp_path / "snapshot" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "snapshot" / name).write_bytes(files[name])
        return tmp_path / "snapshot"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    model = load_model("team/mos", backbone)
    np.testing.assert_allclose(model.predict(expected["path"]), expected[model.targets], atol=2e-3)


def test_clip_usage_is_union_of_members(study_directory, tmp_path):
    other = shutil.copytree(study_directory / "ridge", tmp_path / "other")
    content = json.loads((other / "model.json").read_text())
    (other / "model.json").write_text(json.dumps(content | {"clip_usage": {"trained": ["a"], "validated": ["b"]}}))
    stack = write_ensemble(tmp_path / "stack", [study_directory / "ridge", other], WEIGHTS)
    multi = write_multi_target(tmp_path / "multi", {"A": study_directory / "ridge", "B": other}, "A")
    for directory in stack, multi:
        usage = read_config(directory).clip_usage
        assert usage.trained == {"a", *content["clip_usage"]["trained"]}
        assert usage.validated == {"b", *content["clip_usage"]["validated"]}
