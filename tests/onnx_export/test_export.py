"""Exported graphs, run by onnxruntime, against `predict`. Tracing takes seconds, so most models need --full."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import soxr
import torch

from calmos_cache import CalmosError, export, extract, finetune, load_model, probe
from calmos_cache.onnx_export import graph, means
from tests.scoring.support import invoke_cli
from tests.support import PACKED_CONFIGS, make_waveform, snapshot_directory, write_corpus

TOLERANCE = 0.002
TRAINING_OPTIONS = {"epochs": 10, "lr": 0.003, "batch_size": 4, "select": "mse", "precision": "fp32"}
QUICK_CASES = [("w2v-bert", "linear"), ("wavlm-group", "kernel")]
FULL_CASES = [
    *((variant, "linear") for variant in PACKED_CONFIGS if variant != "w2v-bert"),
    *(("wav2vec2-stable", method) for method in ("ridge", "ll", "bl", "ws", "ft")),
    ("hubert-stable,whisper", "kernel"),
]


def train_model(directory, backbones, method, corpus_seed=0, **options):
    """Return the directory of a model on all of `backbones`."""
    table, cache, out = write_corpus(directory / "corpus", 24, seed=corpus_seed), directory / "cache", directory / "out"
    if method == "ft":
        results = finetune(table, backbones, cache=cache, out=out, layer=1, **TRAINING_OPTIONS)
    else:
        extract(table, backbones, cache=cache, precision="fp32")
        results = probe("corpus", cache=cache, out=out, method=method, **TRAINING_OPTIONS, **options)
    (name,) = (record.name for record in results.records if len(record.key.feature_sets) == len(backbones))
    return out / "models" / name


def open_session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, options)


def run_graph(session, waveform):
    (score,) = session.run(["score"], {"waveform": waveform[None]})
    assert score.shape == (1,) and score.dtype == np.float32
    return score[0]


def assert_graph_matches_predict(path, model_directory, backbones, sample_counts=(8000, 16_001, 80_001, 480_000)):
    model, session = load_model(model_directory, backbones, "cpu", "fp32"), open_session(path)
    min_sample_count = int(session.get_modelmeta().custom_metadata_map["min_samples"])
    narrowband = soxr.resample(soxr.resample(make_waveform(9000), 16_000, 8000), 8000, 16_000)
    waveforms = [make_waveform(count, count, 0.02) for count in (min_sample_count, *sample_counts)]
    waveforms += [narrowband, np.zeros(8000, np.float32), np.pad(make_waveform(8000), 4000)]
    expected = model.predict(waveforms, 16_000)
    assert ((expected > 1) & (expected < 5)).sum() >= 3, "clipped scores would hide a difference"
    np.testing.assert_allclose([run_graph(session, x) for x in waveforms], expected, atol=TOLERANCE, rtol=0)


@pytest.fixture(scope="module")
def mfcc_model(tmp_path_factory):
    return train_model(tmp_path_factory.mktemp("mfcc"), ["mfcc"], "ridge")


@pytest.fixture(scope="module")
def mfcc_graph(mfcc_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("graph") / "new" / "model.onnx"
    result = invoke_cli("export", mfcc_model, "--out", path)
    assert result.exit_code == 0 and str(path) in result.stdout
    assert list(path.parent.iterdir()) == [path]
    return path


@pytest.fixture
def require_full_run(request):
    if not request.config.getoption("--full"):
        pytest.skip("needs --full")


@pytest.mark.parametrize(("variants", "method"), QUICK_CASES + FULL_CASES)
def test_graph_matches_predict(variants, method, get_backbone_directory, tmp_path, request):
    if (variants, method) in FULL_CASES:
        request.getfixturevalue("require_full_run")
    backbones = list(map(get_backbone_directory, variants.split(",")))
    model_directory = train_model(tmp_path, backbones, method)
    (path,) = export(model_directory, tmp_path / "model.onnx", backbones)
    assert_graph_matches_predict(path, model_directory, backbones)


@pytest.mark.parametrize("method", ["linear", "kernel"])
def test_adapted_graph_has_only_the_blocks_up_to_max_layer(method, require_full_run, backbone, tmp_path):
    prior = train_model(tmp_path / "prior", [backbone], "linear", max_layer=1)
    adapted = train_model(tmp_path / "adapted", [backbone], method, corpus_seed=1, start=prior, max_layer=1)
    (path,) = export(adapted, tmp_path / "model.onnx", backbone)
    assert [node.op_type for node in onnx.load(path).graph.node].count("Softmax") == 1
    assert_graph_matches_predict(path, adapted, backbone)


def test_mfcc_graph_matches_predict_at_segment_boundaries(mfcc_graph, mfcc_model):
    assert_graph_matches_predict(mfcc_graph, mfcc_model, [], [8000, 79_500, 79_999, 80_000, 80_001, 80_257, 480_000])


@pytest.mark.parametrize(
    ("waveform", "reason"),
    [
        (np.zeros(0), "must have 1 to 480000 samples"),
        (np.zeros(480_001), "must have 1 to 480000 samples"),
        (np.r_[np.zeros(8000), np.nan], "NaN or beyond 100"),
        (np.r_[-np.inf, np.zeros(8000)], "NaN or beyond 100"),
        (make_waveform(8000) * 32_768, r"scale it to \[-1, 1\]"),
    ],
)
def test_session_rejects_invalid_waveform_with_reason(mfcc_graph, waveform, reason):
    with pytest.raises(Exception, match=reason):
        run_graph(open_session(mfcc_graph), waveform.astype(np.float32))


def test_graph_is_valid_and_describes_model_without_local_paths(mfcc_graph, mfcc_model):
    onnx.checker.check_model(mfcc_graph, full_check=True)
    session = open_session(mfcc_graph)
    assert [(value.name, value.shape) for value in session.get_inputs()] == [("waveform", [1, "samples"])]
    metadata = session.get_modelmeta().custom_metadata_map
    assert (metadata["model"], metadata["scale_low"], metadata["scale_high"]) == (mfcc_model.name, "1", "5")
    assert metadata["model_card"] == (mfcc_model / "README.md").read_text()
    content = mfcc_graph.read_bytes()
    for text in (Path(graph.__file__).parent, Path(torch.__file__).parent, f"{tempfile.gettempdir()}/", ".py"):
        assert os.fsencode(text) not in content


def test_large_weights_go_to_relocatable_data_file(mfcc_model, tmp_path, monkeypatch):
    monkeypatch.setattr(graph, "MAX_EMBEDDED_BYTES", 1000)
    path = tmp_path / "first" / "model.onnx"
    assert export(mfcc_model, path) == [path, path.with_name("model.onnx.data")] == sorted(path.parent.iterdir())
    moved_directory = shutil.move(path.parent, tmp_path / "second")
    assert_graph_matches_predict(moved_directory / "model.onnx", mfcc_model, [], [8000, 9000, 10_000])


def test_mismatching_graph_does_not_replace_output(mfcc_model, tmp_path, monkeypatch):
    monkeypatch.setattr(graph, "compute_means", lambda *arguments: means.compute_means(*arguments) + 1)
    (tmp_path / "model.onnx").write_text("earlier")
    with pytest.raises(CalmosError, match="differ from predict's"):
        export(mfcc_model, tmp_path / "model.onnx")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_output_cannot_replace_model_file_or_directory(mfcc_model, tmp_path):
    (tmp_path / "link.onnx").symlink_to(mfcc_model / "model.safetensors")
    (tmp_path / "directory.onnx").mkdir()
    before = snapshot_directory(mfcc_model)
    for out in (mfcc_model / "model.json", tmp_path / "link.onnx", tmp_path / "directory.onnx"):
        with pytest.raises(CalmosError, match=r"ends in \.onnx"):
            export(mfcc_model, out)
    assert snapshot_directory(mfcc_model) == before


@pytest.mark.parametrize(
    ("variant", "method", "message"),
    [("wav2vec2-stable", "am", "am, which reads frames"), ("unispeech", "ridge", "no packed encoder, which export")],
)
def test_unsupported_model_is_rejected(variant, method, message, get_backbone_directory, tmp_path):
    backbones = [get_backbone_directory(variant)]
    with pytest.raises(CalmosError, match=message):
        export(train_model(tmp_path, backbones, method), tmp_path / "new" / "model.onnx", backbones)
    assert not (tmp_path / "new").exists()


def test_missing_extra_is_named(mfcc_model, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    result = invoke_cli("export", mfcc_model, "--out", tmp_path / "model.onnx")
    assert result.exit_code == 1 and "[onnx] extra" in result.stderr
