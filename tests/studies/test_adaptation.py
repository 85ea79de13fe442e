"""--max-layer and --from."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import soundfile
import torch
from click.testing import CliRunner

from calmos_cache import CalmosError, extract, load_model, open_cache, probe
from calmos_cache.cli import main
from calmos_cache.models.serialization import CONFIG_FILE, read_model
from calmos_cache.studies import study
from calmos_cache.studies.report import write_report
from tests.studies.support import ROW_INDEX, relabel_corpus
from tests.studies.test_leaks import synthesize_sentence
from tests.support import write_synthetic_features

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format1"
pytestmark = pytest.mark.usefixtures("no_report")


def train_model(corpus, out, method="linear", **options):
    results = probe(corpus, out=out, method=method, epochs=1, **options)
    (record,) = [record for record in results.records if record.key.method == method]
    return out / "models" / record.name, record


def assert_scores_match_record(directory, record, corpus):
    scores = load_model(directory).score(corpus)
    assert len(scores) == 150
    predictions = dict(zip(open_cache().load_revision(corpus).clips["id"], scores["prediction"], strict=True))
    actual = [predictions[id] for id in record.predictions["id"]]
    np.testing.assert_allclose(actual, record.predictions["prediction"], atol=1e-3)


def save_subset(name, source, clip_count, **changes):
    revision = open_cache().load_revision(source)
    clips = revision.clips[::6][:clip_count].with_columns(system=pl.lit(None, pl.String))
    open_cache().load_history(name).save(replace(revision, name=name, clips=clips, **changes))


@pytest.mark.parametrize("method", ["linear", "kernel", "ws"])
@pytest.mark.parametrize("max_layer", [0, 2])
def test_max_layer_limits_the_model(out, method, max_layer):
    directory, record = train_model("a", out, method, max_layer=max_layer)
    assert f"_{method}_maxlayer{max_layer}_" in directory.name
    assert f"0 to {max_layer}" in (directory / "README.md").read_text()
    assert json.loads((directory / CONFIG_FILE).read_text())["format"] == 2
    _, config = read_model(directory)
    assert config.get_layer_count(config.backbones[0]) == max_layer + 1
    assert_scores_match_record(directory, record, "a")
    if method != "ws":  # only layer 2 encodes the score
        assert (record.evaluations["a", "test", "utterance"].result.srcc > 0.8) == (max_layer == 2)


def test_options_select_methods_and_replace_earlier_results(out, jobs):
    def get_settings(**options):
        records = probe("a", out=out, epochs=1, **options).records
        return {record.key.method: (record.key.max_layer, bool(record.key.prior)) for record in records}

    prior, _ = train_model("b", out.with_name("prior"))
    assert get_settings(max_layer=1) == dict.fromkeys(["linear", "kernel", "ws"], (1, False))
    expected = {"linear": (None, True), "kernel": (None, True), "ws": (1, False)}
    assert get_settings(start=prior) == expected
    jobs.clear()
    assert get_settings(start=shutil.copytree(prior, out.with_name("copy"))) == expected
    assert not jobs
    train_model("b", out.with_name("prior"), where="mos>2")  # another model with the same path and name
    jobs.clear()
    assert get_settings(start=prior) == expected
    assert len(jobs) == 2


def test_invalid_options_are_rejected(out, cache_directory, caplog):
    prior, _ = train_model("b", out.with_name("prior"))
    frame_prior, _ = train_model("b", out.with_name("frames"), "am")
    write_synthetic_features(cache_directory, "second", seed=1)
    for options, message in [
        ({"max_layer": 4}, "cannot be 4. .* layers 0 to 3"),
        ({"max_layer": -1}, "cannot be -1"),
        ({"max_layer": 1, "method": "ridge"}, "applies to none"),
        ({"start": prior, "method": "linear,ws"}, "cannot be 'ws' with --from"),
        ({"start": prior, "backbone": "second"}, "--backbone cannot be second"),
        ({"start": frame_prior}, "time means"),
        ({"start": out.with_name("missing")}, "not a model directory"),
    ]:
        with pytest.raises(CalmosError, match=message):
            probe("a", out=out, **options)
    assert {record.key.backbone for record in probe("a", out=out, start=prior).records} == {"synthetic"}
    probe("a", "synthetic", out=out, method="ridge,linear", max_layer=1)
    assert "--max-layer 1 does not apply to ridge" in caplog.text


@pytest.mark.parametrize(
    ("prior_method", "method"),
    [("linear", "linear"), ("ridge", "linear"), ("kernel", "linear"), ("bl", "kernel"), ("ws", "kernel")],
)
def test_adapted_model_stands_alone_and_is_a_prior_itself(out, prior_method, method):
    prior, _ = train_model("c", out.with_name("prior"), prior_method)  # on another scale
    directory, record = train_model("a", out, method, start=prior, max_layer=0)
    shutil.rmtree(prior)
    assert_scores_match_record(directory, record, "a")
    head, config = read_model(directory)
    is_affine = prior_method in ("linear", "ridge")
    assert head.is_affine == is_affine
    assert ("contains training data" in (directory / "README.md").read_text()) != is_affine
    if prior_method in ("linear", "ridge", "kernel"):  # layer 0 is noise, so the prior gives the accuracy
        assert record.evaluations["a", "test", "utterance"].result.srcc > 0.8
    means = torch.randn(config.get_layer_count(config.backbones[0]), 2, 16, requires_grad=True)
    head(means).sum().backward()
    assert means.grad[-1].abs().sum() > 0

    second, record = train_model("b", out.with_name("second"), "kernel", start=directory)
    shutil.rmtree(directory)
    assert_scores_match_record(second, record, "b")
    with pytest.raises(CalmosError, match="was not trained or validated on"):
        probe("c", out=out.with_name("third"), start=second, folds=100)


@pytest.mark.parametrize("lists_clips", [True, False])
def test_clips_of_the_prior_are_never_tested(out, lists_clips):
    prior, _ = train_model("a", out.with_name("prior"))
    if not lists_clips:  # as saved by an earlier release
        content = json.loads((prior / CONFIG_FILE).read_text())
        del content["clip_usage"]
        (prior / CONFIG_FILE).write_text(json.dumps(content))
    intermediate, _ = train_model("b", out.with_name("intermediate"), start=prior)
    expected = set(open_cache().load_revision("a").clips.filter(split="test")["id"])
    for start in (prior, intermediate):
        _, record = train_model("a", out, start=start, folds=3)
        assert set(record.predictions["id"]) == expected
        assert "was trained or validated on 120 clips" in " ".join(record.notes)
    _, record = train_model("c", out.with_name("unseen"), start=intermediate, unseen="a")
    assert set(record.predictions.filter(corpus="a")["id"]) == expected


def test_prior_of_an_earlier_release_needs_its_labels(tmp_path):
    cache, prior = tmp_path / "old", FIXTURES / "models" / "corpus_tiny_kernel_default_seed0"
    shutil.copytree(FIXTURES / "cache", cache)
    assert len(probe("corpus", cache=cache, out=tmp_path / "out", start=prior).records) == 2
    write_synthetic_features(tmp_path / "cache")
    with pytest.raises(CalmosError, match="does not list its training clips"):
        probe("corpus", out=tmp_path / "out", start=prior)


def test_small_corpus_without_a_split_is_cross_validated_and_refitted(out):
    prior, _ = train_model("b", out.with_name("prior"))
    save_subset("generated", "a", 25, split_by="clip")
    save_subset("given", "a", 25)
    directory, record = train_model("generated", out, start=prior)
    assert len(record.predictions.filter(split="test")) == 25
    features = open_cache().features("generated", "synthetic")
    np.testing.assert_allclose(read_model(directory)[0].center, features.mean.mean(0), atol=1e-5)
    assert train_model("given", out.with_name("given"), start=prior)[1].key.folds == 1
    with pytest.raises(CalmosError, match="on every clip of generated, so none of them is held out"):
        probe("generated", out=out.with_name("again"), start=directory)
    save_subset("training-only", "a", 10)
    relabel_corpus("training-only", split=pl.lit("train"))
    assert train_model("training-only", out.with_name("training-only"), start=prior)[1].key.folds == 5


def test_run_does_not_supersede_its_prior(out):
    prior, _ = train_model("b", out)
    with pytest.raises(CalmosError, match="supersede its own --from model"):
        probe("a", out=out, start=prior)
    assert list(out.glob("models/*")) == [prior]
    assert len(probe("a", out=out, start=prior, method="kernel").records) == 2


def test_refit_records_audio_that_every_fold_excludes(out):
    shared_digest = "0" * 32  # an anchor that every system has
    digests = pl.when(ROW_INDEX % 5 == 0).then(pl.lit(shared_digest)).otherwise("digest")
    relabel_corpus("a", digest=digests, system=(ROW_INDEX // 5).cast(pl.String))
    directory, _ = train_model("a", out, folds=3)
    assert shared_digest in read_model(directory)[1].clip_usage.trained


def test_quieter_copies_of_the_priors_clips_are_never_tested(tmp_path):
    for name, gain, seeds in [("original", 1, range(12)), ("quiet", 0.5, range(8, 24))]:
        (tmp_path / name).mkdir()
        for seed in seeds:
            soundfile.write(tmp_path / name / f"{seed}.wav", gain * synthesize_sentence(seed), 16_000)
        table = pl.DataFrame({"path": f"{seed}.wav", "mos": 1 + seed % 5} for seed in seeds)
        table.write_csv(tmp_path / name / "labels.csv")
        extract(tmp_path / name, "mfcc", frames="none")
    prior, _ = train_model("original", tmp_path / "prior", folds=3)
    _, record = train_model("quiet", tmp_path / "adapted", start=prior)
    assert set(record.predictions["id"]) == {f"{seed}.wav" for seed in range(12, 24)}


def test_command_shows_prior_and_layers_and_accepts_folds_of_equal_scores(out, monkeypatch):
    prior, _ = train_model("b", out.with_name("prior"))
    save_subset("small", "a", 25, split_by="clip")
    relabel_corpus("small", mos=pl.when(ROW_INDEX < 3).then(1.0).otherwise(4.0))
    monkeypatch.setattr(study, "write_report", write_report)
    arguments = ["probe", "small", "--from", str(prior), "--max-layer", "1", "--out", str(out)]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    for text in (result.output, (out / "report.html").read_text()):
        assert all(part in text for part in ("kernel adapted", "0 to 1", prior.name, "prior reads up to layer 3"))
