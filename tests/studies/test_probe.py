import json
import shutil
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import polars as pl
import pytest

from calmos_cache import CalmosError, open_cache, probe
from calmos_cache.studies import study
from tests.evaluation.test_metrics import compute_reference_metrics
from tests.studies.support import IS_TEST, ROW_INDEX, relabel_corpus
from tests.support import snapshot_directory, write_synthetic_features

FAST_TRAINING = {"epochs": 20, "lr": 2e-2, "batch_size": 16}


@pytest.fixture
def out(cache_directory, tmp_path):
    write_synthetic_features(cache_directory)
    return tmp_path / "out"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_every_method_learns_and_tables_match(cache_directory, tmp_path, device):
    write_synthetic_features(cache_directory, clip_count=300)
    # Intervals resample systems, and 15 are too few to separate all pairs of methods at once.
    relabel_corpus(system=pl.format("s{}", ROW_INDEX % 30))
    out = tmp_path / "out"
    probe("corpus", out=out, device=device, **FAST_TRAINING)
    results, layers, predictions = (pl.read_csv(out / f"{name}.csv") for name in ("results", "layers", "predictions"))
    columns = "corpus,backbone,method,recipe,layer,seed,case,split,level,n,mse,lcc,srcc,ktau".split(",")  # noqa: SIM905
    assert results.columns[:14] == layers.columns[:14] == columns
    assert ",".join(predictions.columns[:10]) == "corpus,backbone,method,seed,case,split,id,system,mos,prediction"
    scores = results.filter(IS_TEST, level="utterance")
    assert dict(scores["method", "layer"].rows()) == {
        "ridge": 2,
        "kernel": None,
        "ll": 3,
        "ws": None,
        "bl": 2,
        "am": None,
    }
    assert (scores.filter(pl.col("method") != "ll")["srcc"] > 0.85).all()
    assert predictions["prediction"].is_between(1, 5).all()
    for row in results.iter_rows(named=True):
        clips = predictions.filter(method=row["method"], split=row["split"])
        clips = clips.group_by("id" if row["level"] == "utterance" else "system").agg(
            pl.mean("mos", "prediction").round(9)
        )
        expected = compute_reference_metrics(clips["mos"].to_numpy(), clips["prediction"].to_numpy())
        np.testing.assert_allclose([row[name] for name in columns[9:]], [len(clips), *expected], atol=1e-5)
        assert row["mse_low"] <= row["mse"] <= row["mse_high"]
    score_columns = columns[7:]
    assert layers.filter(method="bl", layer=2)[score_columns].equals(results.filter(method="bl")[score_columns])
    # A GPU trains BL's layers in one batched product, which rounds otherwise than LL's single one.
    last_layer = layers.filter(method="bl", layer=3)[score_columns[2:]]
    last_layer_results = results.filter(method="ll")[score_columns[2:]]
    np.testing.assert_allclose(last_layer, last_layer_results, rtol=0, atol=0 if device == "cpu" else 0.01)
    verdicts = pl.read_csv(out / "comparisons.csv").filter(second="synthetic ll", level="utterance")["verdict"]
    assert verdicts.to_list() == ["first is better"] * 10
    assert all(str(out.parent).encode() not in data for data in snapshot_directory(out).values())


def test_same_seed_gives_identical_files(out, tmp_path):
    options = {"method": "ll,ws,am", "epochs": 2}
    first, _ = (probe("corpus", out=directory, seeds=2, **options) for directory in (out, tmp_path / "again"))
    for name in ("results.csv", "predictions.csv", "summary.csv", "report.html"):
        assert (out / name).read_bytes() == (tmp_path / "again" / name).read_bytes()
    single_seed = probe("corpus", out=tmp_path / "alone", seed=1, **options).predictions
    assert single_seed.equals(first.predictions.filter(seed=1))
    assert not single_seed["prediction"].equals(first.predictions.filter(seed=0)["prediction"])


def test_test_labels_do_not_affect_predictions(out, tmp_path):
    before = probe("corpus", out=out, epochs=3).predictions
    relabel_corpus(mos=pl.when(IS_TEST).then(6 - pl.col("mos")).otherwise("mos"))
    after = probe("corpus", out=tmp_path / "after", epochs=3).predictions
    assert not after["mos"].equals(before["mos"])
    assert after["prediction"].equals(before["prediction"])


def test_predictions_are_equivariant_to_scale(out, tmp_path):
    write_synthetic_features(tmp_path / "percent", scale=(0, 100))
    mos_scale = probe("corpus", out=out, method="ridge,ws", epochs=3).predictions
    percent_scale = probe(
        "corpus", out=tmp_path / "o", cache=tmp_path / "percent", method="ridge,ws", epochs=3
    ).predictions
    np.testing.assert_allclose(percent_scale["prediction"], 25 * (mos_scale["prediction"] - 1), atol=1e-3)


def test_only_default_recipe_saves_calibration(out):
    for recipe in ("paper", "default"):
        probe("corpus", out=out, method="ws", epochs=1, recipe=recipe)
        settings = json.loads((out / f"models/corpus_synthetic_ws_{recipe}_seed0/model.json").read_text())
        assert (settings["calibration"] == [1, 0]) == (recipe == "paper")


def test_probe_resumes_and_archives_stale_results(out, jobs):
    def list_trained_cells():
        return [(cells.method, seed) for cells in jobs for seed in cells.seeds]

    def run_probe(**options):
        jobs.clear()
        return set(probe("corpus", out=out, **{"epochs": 2, **options}).results["method", "seed"].rows())

    run_probe(method="ridge,ll")
    assert run_probe(method="ll,ws", seeds=2) == {("ridge", 0), ("ll", 0), ("ll", 1), ("ws", 0), ("ws", 1)}
    assert list_trained_cells() == [("ll", 1), ("ws", 0), ("ws", 1)]
    assert run_probe(method="ll", epochs=3) == {("ridge", 0), ("ll", 0), ("ws", 0), ("ws", 1)}
    assert list_trained_cells() == [("ll", 0)]
    assert "(ll: --recipe default --epochs 3; ws: --recipe default --epochs 2)" in (out / "report.html").read_text()
    assert run_probe(method="ll", epochs=3, where="duration>0") == {("ll", 0)}
    assert len(list(out.glob("models/*"))) == 1
    assert len(list(out.glob("superseded/*/models/*"))) == 6
    assert not list(out.glob("figures/*weights*"))
    relabel_corpus(mos=6 - pl.col("mos"))
    assert run_probe(method="ws", where="duration>0") == set(list_trained_cells()) == {("ws", 0)}


def test_results_remain_after_features_or_corpus_are_removed(out, cache_directory):
    probe("corpus", out=out, method="ridge")
    shutil.rmtree(cache_directory / "features")
    write_synthetic_features(cache_directory, "other", seed=1)
    assert set(probe("corpus", out=out, method="ridge").results["backbone"]) == {"synthetic", "other"}
    (cache_directory / "corpora/corpus").rename(cache_directory / "corpora/next")
    assert set(probe("next", out=out, method="ridge").results["corpus"]) == {"corpus", "next"}
    assert not (out / "superseded").exists()
    write_synthetic_features(cache_directory, seed=2)  # other weights under the first name
    assert probe("next", "other", out=out, method="ridge").results["backbone"].unique().to_list() == ["other"]


def test_probe_does_not_overwrite_unrelated_files(out):
    out.mkdir()
    (out / "predictions.csv").write_text("user data")
    with pytest.raises(CalmosError, match=r"has predictions\.csv"):
        probe("corpus", out=out, method="ridge")
    assert (out / "predictions.csv").read_text() == "user data"


def test_ambiguous_backbone_name_adds_no_duplicate_row(out, cache_directory):
    probe("corpus", out=out, method="ridge,kernel")
    write_synthetic_features(cache_directory, seed=1)
    assert [name[:10] for name in probe("corpus", out=out, method="ridge").results["backbone"].unique()] == [
        "synthetic@"
    ] * 2


def test_probe_rejects_undefined_selection_metric(out):
    relabel_corpus(system=pl.col("split"))
    with pytest.raises(CalmosError, match="--select system-srcc is undefined"):
        probe("corpus", out=out, select="system-srcc")


def test_interrupted_run_writes_finished_cells(out, monkeypatch):
    run_cells = study.run_cells

    def interrupt_ll(cells, device):
        if cells.method == "ll":
            raise KeyboardInterrupt
        return run_cells(cells, device)

    monkeypatch.setattr(study, "run_cells", interrupt_ll)
    with pytest.raises(KeyboardInterrupt):
        probe("corpus", out=out, method="ll,ridge")
    assert set(pl.read_csv(out / "results.csv")["method"]) == {"ridge"}
    assert (out / "report.html").exists()


def test_uncached_features_are_skipped_unless_requested(cache_directory, tmp_path):
    write_synthetic_features(cache_directory, has_frames=False)
    write_synthetic_features(cache_directory, "partial", clip_count=10, seed=1)
    results = probe("corpus", out=tmp_path / "out", epochs=1)
    assert [line.split()[1] for line in results.skipped] == ["partial", "am"]
    for options, message in [({"method": "ll,am"}, "--frames 32"), ({"backbone": "partial"}, "140 of the 150")]:
        with pytest.raises(CalmosError, match=message):
            probe("corpus", out=tmp_path / "rejected", **options)
    assert not (tmp_path / "rejected").exists()


def test_kernel_sums_multiple_backbones(out, cache_directory):
    write_synthetic_features(cache_directory, "other", width=8, best_layer=0, seed=1)
    assert set(probe("corpus", out=out, method="kernel").results["backbone"]) == {
        "other",
        "synthetic",
        "other+synthetic",
    }


def test_edited_table_is_joined_by_id_without_modifying_cache(out, cache_directory, tmp_path):
    (tmp_path / "corpus").mkdir()
    table, before = tmp_path / "corpus" / "new.csv", snapshot_directory(cache_directory)
    open_cache().load_revision("corpus").clips.select(path="id", mos=6 - pl.col("mos")).reverse().write_csv(table)
    old, new = (probe(corpus, out=out, method="ridge").predictions.sort("id") for corpus in ("corpus", table))
    np.testing.assert_allclose(new["prediction"], 6 - old["prediction"], atol=1e-3)
    assert snapshot_directory(cache_directory) == before


@pytest.mark.parametrize("labels", ["table", "revision", "current"])
def test_relabel_supersedes_only_unpinned_results(out, cache_directory, tmp_path, labels):
    first, table = open_cache().load_revision("corpus"), tmp_path / "edited.csv"
    open_cache().load_history("next").save(replace(first, name="next"))
    first.clips.select(path="id", mos=6 - pl.col("mos")).write_csv(table)
    corpus = {"table": table, "revision": f"corpus@{first.id[:8]}", "current": "corpus"}[labels]
    probe(corpus, name="corpus" if labels == "table" else None, out=out, method="ridge")
    assert ("may not be the cache" in (out / "report.html").read_text()) == (labels != "current")
    relabel_corpus(mos=pl.col("mos").reverse())
    corpora = set(probe("next", out=out, method="ridge").results["corpus"])
    assert corpora == ({"next"} if labels == "current" else {"corpus", "next"})


@pytest.mark.parametrize("options", [{}, {"recipe": "paper"}, {"lr": 5e-5}, {"batch_size": 1}])
def test_notes_report_raised_learning_rate(out, options):
    probe("corpus", out=out, method="ll", epochs=1, **options)
    (settings,) = out.glob("models/*/model.json")
    notes = [note for note in json.loads(settings.read_text())["notes"] if "peak learning rate" in note]
    assert [note.endswith("was 0.0005, not 5e-05.") for note in notes] == ([] if options else [True])


def test_missing_corpus_error_lists_cached_corpora(out):
    with pytest.raises(CalmosError, match=r"Pass a CORPUS\. .* has corpus\."):
        probe([], out=out)


def test_duplicate_audio_is_assigned_to_later_split(out, jobs):
    relabel_corpus(digest=pl.col("digest").replace({f"{0:032x}": f"{45:032x}", f"{15:032x}": f"{45:032x}"}))
    probe("corpus", out=out, method="ridge")
    (partition,) = jobs[0].case.partitions
    assert (0 in partition.train, 15 in partition.val, 45 in partition.test) == (False, False, True)
    assert "2 clips (wav/0.wav, wav/15.wav)" in jobs[0].notes[-1]


def test_folds_test_each_clip_once_and_refit(out, jobs):
    relabel_corpus(system=(ROW_INDEX % 30).cast(pl.String))
    results = probe("corpus", out=out, folds=5, method="ridge,kernel,bl", **FAST_TRAINING)
    for item in jobs[0].case.partitions:
        assert sum(len(set(rows % 30)) for rows in (item.train, item.val, item.test)) == 30
    scores = results.results.filter(IS_TEST, level="utterance")
    assert scores["n", "layer"].rows() == [(150, 2), (150, None), (150, 2)]
    assert (scores["srcc"] > 0.85).all()
    assert results.records[1].details.landmark_count == 150


def test_undefined_correlation_is_null_with_note(out):
    relabel_corpus(mos=pl.when(IS_TEST).then(3.0).otherwise("mos"))
    probe("corpus", out=out, method="ridge,kernel")
    rows = pl.read_csv(out / "results.csv").filter(IS_TEST)
    assert rows["srcc"].is_null().all()
    assert set(rows["note"]) == {"no correlation: all true scores are equal"}
    assert "nan" not in (out / "comparisons.csv").read_text().lower()


def test_report_and_csv_escape_user_text(out):
    relabel_corpus(id="=<script>alert(1)</script>" + pl.col("id"), system="-$x^<b>" + pl.col("system"))
    probe("corpus", out=out, method="ridge,ws", epochs=1)
    tags, text, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, attributes: tags.add(tag), text.append
    parser.feed((out / "report.html").read_text())
    assert "svg" in tags
    assert not tags & {"script", "link", "img"}
    assert any(item.startswith("=<script>alert(1)</script>wav/") for item in text)
    assert pl.read_csv(out / "predictions.csv")["id", "system"].row(0) == (
        "'=<script>alert(1)</script>wav/15.wav",
        "'-$x^<b>s00",
    )
    assert len(list(out.glob("figures/*.svg"))) == 3


@pytest.mark.parametrize(
    "option", [{"method": "best"}, {"epochs": 0}, {"lr": float("nan")}, {"seeds": 0}, {"folds": 2}, {"select": "r2"}]
)
def test_invalid_option_error_names_option(out, option):
    with pytest.raises(CalmosError, match=f"--{next(iter(option))}"):
        probe("corpus", out=out, **option)


@pytest.mark.parametrize("cause", ["no validation split", "validation repeats training"])
def test_missing_validation_split_is_taken_from_training(out, cause, jobs):
    if cause == "no validation split":
        relabel_corpus(split=pl.col("split").replace({"val": "train"}))
    else:
        is_train = ROW_INDEX < 60
        split = pl.when(is_train).then(pl.lit("train")).when(ROW_INDEX < 120).then(pl.lit("val"))
        relabel_corpus(
            split=split.otherwise(pl.lit("test")),
            digest=pl.when(split == "val").then(pl.col("digest").shift(60)).otherwise("digest"),
        )
    probe("corpus", out=out, method="ridge")
    (partition,) = jobs[0].case.partitions
    assert tuple(map(len, (partition.train, partition.val, partition.test))) == (
        (108, 12, 30) if cause.startswith("no") else (54, 6, 30)
    )
    assert any("taken from training" in note for note in jobs[0].notes)
