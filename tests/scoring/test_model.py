import multiprocessing
import pickle

import numpy as np
import polars as pl
import pytest
import torch

from calmos_cache import extract, load_model, probe
from tests.scoring.support import BF16_TOLERANCE, assert_scores_match
from tests.support import make_waveform, write_audio, write_corpus


def send_predictions(model, inputs, connection):
    connection.send(model.predict(inputs, 16_000).tolist())


@pytest.mark.parametrize(
    ("frames", "dtype", "methods"), [("all", "float16", None), (5, "float16", "am"), ("all", "int8", "am")]
)
def test_saved_models_reproduce_run_predictions(tmp_path, get_backbone_directory, frames, dtype, methods):
    table, cache = write_corpus(tmp_path / "corpus", 20), tmp_path / "elsewhere"
    write_audio(table.parent / "wav" / "8.wav", make_waveform(500_000))  # a test clip of two windows
    backbones = [get_backbone_directory("wav2vec2-stable"), get_backbone_directory("w2v-bert")][: 1 if methods else 2]
    extract(table, backbones, cache=cache, precision="fp32", frames=frames, frame_dtype=dtype)
    results = probe("corpus", cache=cache, out=tmp_path / "out", method=methods, epochs=2, precision="fp32")
    assert len(results.records) == (1 if methods else 13)
    for record in results.records:
        directory = tmp_path / "out" / "models" / record.name
        assert_scores_match(load_model(directory, backbones), record, table.parent)
        model = load_model(directory, cache=cache)
        assert_scores_match(model, record, table.parent)  # without the weights
        assert_scores_match(pickle.loads(pickle.dumps(model)), record, table.parent)


@pytest.mark.parametrize(("method", "backbone_name", "layer"), [("transformer", None, 1), ("vivit", "mfcc", None)])
def test_attention_models_reproduce_run_predictions(label_table, backbone, tmp_path, method, backbone_name, layer):
    write_audio(label_table.parent / "wav" / "8.wav", make_waveform(500_000))
    backbone_path, cache = backbone_name or backbone, tmp_path / "elsewhere"
    extract(label_table, backbone_path, cache=cache, precision="fp32")
    options = {"method": method, "layer": layer, "epochs": 1, "precision": "fp32"}
    (record,) = probe("corpus", cache=cache, out=tmp_path / "out", **options).records
    directory = tmp_path / "out" / "models" / record.name
    assert_scores_match(
        load_model(directory, None if backbone_name else backbone_path, precision="fp32"), record, label_table.parent
    )
    assert_scores_match(load_model(directory, precision="fp32", cache=cache), record, label_table.parent)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("method", ["ridge", "am"])
@pytest.mark.usefixtures("bfloat16_cpu")
def test_score_is_independent_of_other_clips(study_directory, backbone, method, device):
    expected = pl.read_parquet(study_directory / f"{method}.parquet")
    paths = np.array([study_directory / "corpus" / id for id in expected["id"]])
    for precision, tolerance in {"fp32": 2e-3, "bf16": BF16_TOLERANCE}.items():
        model = load_model(study_directory / method, backbone, device, precision)
        scores = model.predict(paths)
        np.testing.assert_allclose(scores, expected["prediction"], atol=tolerance)
        np.testing.assert_array_equal(model.predict(paths[::-1]), scores[::-1])
        single_scores = [model.predict(path)[0] for path in paths[::3]]
        np.testing.assert_allclose(single_scores, scores[::3], rtol=0, atol=0 if device == "cpu" else tolerance)


def test_encoder_stops_at_model_layer(study_directory, backbone):
    model = load_model(study_directory / "ridge", backbone)
    assert len(model.members[0].inputs[0][0].encoder.blocks) == model.config.layer < 2


@pytest.mark.parametrize("precision", ["bf16", "int8"])
@pytest.mark.usefixtures("bfloat16_cpu")
def test_auto_precision_follows_training_features(study_directory, backbone, tmp_path, monkeypatch, precision):
    corpus = study_directory / "corpus"
    extract(corpus / "labels.csv", backbone, precision=precision, frames="none")
    (record,) = probe("corpus", out=tmp_path / "out", method="ws", epochs=1, precision="fp32").records
    directory, empty_cache = tmp_path / "out" / "models" / record.name, tmp_path / "out"
    monkeypatch.setattr("calmos_cache.scoring.providers.has_bfloat16", lambda device: False)
    rows = load_model(directory).score("corpus").join(record.predictions, left_on="path", right_on="id")
    np.testing.assert_allclose(rows["prediction"], rows["prediction_right"], atol=1e-5)

    compute_precision = {"bf16": "fp32", "int8": "int8"}[precision]
    expected = load_model(directory, backbone, precision=compute_precision, cache=empty_cache).predict(corpus)
    np.testing.assert_array_equal(load_model(directory, backbone, cache=empty_cache).predict(corpus), expected)
    # float32 features would move the int8 model's scores.
    np.testing.assert_allclose(
        load_model(directory, backbone, cache=study_directory / "cache").predict(corpus), expected, atol=1e-4
    )


@pytest.mark.parametrize("has_vnni", [False, True])
def test_int8_model_warns_on_cpu_without_vnni(study_directory, backbone, tmp_path, monkeypatch, caplog, has_vnni):
    extract(study_directory / "corpus/labels.csv", backbone, precision="int8", frames="none")
    (record,) = probe("corpus", out=tmp_path / "out", method="ridge").records
    monkeypatch.setattr("calmos_cache.scoring.providers.has_onednn_int8", lambda device: True)
    monkeypatch.setattr("calmos_cache.scoring.providers.has_vnni", lambda device: has_vnni)
    load_model(tmp_path / "out/models" / record.name, backbone)
    assert ("without VNNI" in caplog.text) != has_vnni


def test_load_model_warns_of_int8_mismatch(study_directory, backbone, caplog):
    for precision, warnings in {"auto": 0, "bf16": 0, "int8": 1}.items():
        load_model(study_directory / "ridge", backbone, precision=precision)
        assert caplog.text.count("can move a score") == warnings


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("start_method", ["fork", "forkserver", "spawn"])
def test_used_model_scores_in_child_process(study_directory, backbone, start_method):
    model = load_model(
        study_directory / "am", backbone, device="cpu", precision="fp32", cache=study_directory / "cache"
    )
    inputs = [study_directory / "corpus/wav/0.wav", make_waveform(40_000, 99)]  # one is cached and one is not
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)  # so that the parent has an OpenMP pool
    try:
        expected = model.predict(inputs, 16_000)
        context = multiprocessing.get_context(start_method)
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=send_predictions, args=(model, inputs, sender))
        child.start()
    finally:
        torch.set_num_threads(thread_count)
    sender.close()
    try:
        assert receiver.poll(120), "the child process deadlocked"
        np.testing.assert_allclose(receiver.recv(), expected, atol=2e-3)
    finally:
        child.kill()
        child.join()
