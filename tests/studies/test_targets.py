import json
from dataclasses import replace

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from calmos_cache import CalmosError, open_cache, probe
from tests.studies.support import IS_TEST, ROW_INDEX, relabel_corpus
from tests.support import snapshot_directory
from tests.targets import add_targets

pytestmark = pytest.mark.usefixtures("no_report")
MOS = pl.col("mos")
# SIG has OVRL's training clips but fewer test clips. BAK lacks clips in every split, and one whole system.
SCORES = {
    "SIG": pl.when(~IS_TEST | (ROW_INDEX % 4 > 0)).then((MOS + (ROW_INDEX % 5 - 2) / 2).clip(1, 5)),
    "BAK": pl.when(ROW_INDEX % 7 > 0, pl.col("system") != "s03").then(6 - MOS),
}


def get_predictions(results, target=None):
    """Without the columns that name the corpus."""
    records = [record for record in results.records if record.key.target == target]
    return pl.concat(
        record.predictions.drop("corpus", "unit").with_columns(layer=record.layer or 0) for record in records
    )


def save_single_target(corpus, target):
    """Save a corpus named `target` with only the clips that have that score."""
    view = open_cache().load_revision(corpus).select_target(target)
    revision = replace(view, name=target, clips=view.clips.drop_nulls("mos"), replaces=(), target=None)
    open_cache().load_history(target).save(revision)


def list_job_targets(jobs):
    return [[cells.key.target for cells in (job, *job.siblings)] for job in jobs]


def read_targets(model_directory):
    return json.loads((model_directory / "model.json").read_text())["targets"]


@pytest.mark.parametrize(
    "options", [{"method": "ridge,linear,kernel,ll", "epochs": 2}, {"method": "ridge,kernel", "folds": 3}]
)
def test_each_target_equals_a_single_target_corpus(out, cache_directory, jobs, options):
    add_targets(cache_directory, SCORES, "a")
    results = probe("a", out=out, **options)
    assert list(dict.fromkeys(record.key.target for record in results.records)) == ["SIG", "BAK", "OVRL"]
    assert (["SIG", "OVRL"] in list_job_targets(jobs)) == ("folds" not in options)
    for target in ("SIG", "BAK", "OVRL"):
        save_single_target("a", target)
        expected = probe(target, out=out.with_name(target), **options)
        assert_frame_equal(get_predictions(results, target), get_predictions(expected), abs_tol=1e-5, rel_tol=0)


def test_folds_share_fits_and_refit_each_target_at_its_own_layer(out, cache_directory, jobs):
    first_layer = open_cache().features("a", "synthetic").mean[:, 0, 0]
    add_targets(cache_directory, {"SIG": (3 + first_layer).clip(1, 5).tolist()}, "a")
    together = probe("a", out=out, method="ridge", folds=3)
    assert list_job_targets(jobs) == [["SIG", "OVRL"]]
    assert [record.layer for record in together.records] == [0, 2]
    (alone,) = probe("a", out=out.with_name("alone"), method="ridge", folds=3, target="sig").records
    weights = [(root / alone.model_path / "model.safetensors").read_bytes() for root in (out, out.with_name("alone"))]
    assert weights[0] == weights[1]


def test_resuming_fits_only_missing_or_relabeled_targets(out, cache_directory, jobs):
    add_targets(cache_directory, {"SIG": MOS / 2 + 1, "BAK": 6 - MOS}, "a")
    model = out / "models/a_synthetic_ridge_default_seed0"
    probe("a", out=out, method="ridge", target="BAK")
    assert read_targets(model) == ["BAK"]
    probe("a", out=out, method="ridge")
    assert list_job_targets(jobs) == [["BAK"], ["SIG", "OVRL"]]
    assert list((out / "models").iterdir()) == [model]
    assert read_targets(model) == ["SIG", "BAK", "OVRL"]

    relabel_corpus("a", **{"mos:SIG": MOS / 2 + 2})
    before = snapshot_directory(model / "targets/BAK")
    results = probe("a", out=out, method="ridge", target="BAK")
    assert [record.key.target for record in results.records] == read_targets(model) == ["BAK", "OVRL"]
    (archived,) = out.glob("superseded/*/models/*")
    assert read_targets(archived) == ["SIG"]
    probe("a", out=out, method="ridge")
    assert list_job_targets(jobs)[2:] == [["SIG"]]
    assert snapshot_directory(model / "targets/BAK") == before


def test_gaining_or_losing_targets_replaces_the_model_directory(out, cache_directory):
    single = open_cache().load_revision("a")
    (record,) = probe("a", out=out, method="ridge").records
    add_targets(cache_directory, SCORES, "a")
    assert len(probe("a", out=out, method="ridge", target="OVRL").records) == 1
    assert {path.name for path in (out / record.model_path).iterdir()} == {"model.json", "README.md", "targets"}
    assert len(probe(single.reference, out=out, method="ridge").records) == 1
    assert not (out / record.model_path / "targets").exists()


def test_a_test_clip_without_the_target_still_excludes_its_copy(out, cache_directory, tasks):
    clips = open_cache().load_revision("a").clips
    copied = clips.filter(IS_TEST)["digest"][0]
    relabel_corpus("a", digest=pl.when(ROW_INDEX == 0).then(pl.lit(copied)).otherwise("digest"))
    add_targets(cache_directory, {"SIG": pl.when(~IS_TEST | (pl.col("digest") != copied)).then(MOS)}, "a")
    probe("a", out=out, method="ridge", target="SIG")
    (task,) = tasks
    assert sorted(task.train) == [row for row, split in enumerate(clips["split"]) if split == "train" and row]


def test_lodo_fits_the_shared_targets(out, cache_directory):
    add_targets(cache_directory, SCORES, "a")
    add_targets(cache_directory, {"bak": 6 - MOS}, "b")
    results = probe(["a", "b"], out=out, method="ridge", protocol="lodo")
    expected = [(case, target) for case in ("a", "b", "mixed") for target in ("BAK", "OVRL")]
    assert [(record.key.case, record.key.target) for record in results.records] == expected
    assert "Not fitted, since another pooled corpus lacks them: SIG of a." in results.records[0].notes
    scores = results.records[2].predictions.filter(corpus="b")["mos"]
    assert scores.to_list() == (6 - open_cache().load_revision("b").clips["mos"]).to_list()
    with pytest.raises(CalmosError, match="--target cannot be 'SIG': a has SIG, BAK, OVRL; b has bak, OVRL"):
        probe(["a", "b"], out=out, protocol="pooled", target="SIG,BAK")


def test_pooling_with_a_single_target_corpus_uses_the_primary_target(out, cache_directory, jobs):
    expected = probe(["a", "c"], out=out.with_name("before"), method="ridge", protocol="pooled")
    add_targets(cache_directory, SCORES, "a")
    results = probe(["a", "c"], out=out, method="ridge", protocol="pooled")
    assert_frame_equal(results.results, expected.results)
    assert (results.records[0].name, results.records[0].key) == (expected.records[0].name, expected.records[0].key)
    assert "Only the primary target is used: OVRL of a." in results.records[0].notes


def test_unseen_corpora_are_tested_on_the_targets_that_they_have(out, cache_directory):
    add_targets(cache_directory, SCORES, "a")
    add_targets(cache_directory, {"BAK": 6 - MOS}, "b")
    results = probe("a", out=out, method="ridge", unseen=["b", "c"])
    tested = {record.key.target: set(record.predictions["corpus"]) for record in results.records}
    assert tested == {"SIG": {"a"}, "BAK": {"a", "b"}, "OVRL": {"a", "b", "c"}}
    assert "Not tested on SIG, for lack of that target: b, c." in results.records[0].notes


def test_a_target_with_too_few_scores_is_skipped_unless_requested(out, cache_directory):
    add_targets(cache_directory, {"SIG": pl.when(IS_TEST).then(MOS)}, "a")
    results = probe("a", out=out, method="ridge")
    assert [record.key.target for record in results.records] == ["OVRL"]
    assert results.skipped[0].startswith("Skipped the target SIG of a. a has 0 training and 0 validation clips")
    for corpus, target, message in [
        ("a", "SIG", "Cannot fit the target SIG"),
        ("a", "noise", "--target cannot be 'noise': a has SIG, OVRL"),
        ("b", "SIG", "b has one score for each clip"),
    ]:
        with pytest.raises(CalmosError, match=message):
            probe(corpus, out=out, method="ridge", target=target)


def test_each_target_adapts_the_prior_of_the_same_name(out, cache_directory):
    add_targets(cache_directory, {"BAK": 6 - MOS}, "a")
    add_targets(cache_directory, SCORES, "b")
    sources = probe("a", out=out, method="ridge").records
    results = probe("b", out=out.with_name("adapted"), method="linear", start=out / sources[0].model_root)
    names = {record.key.target: record.name for record in sources}
    assert [record.key.prior.name for record in results.records] == [names["OVRL"], names["BAK"], names["OVRL"]]
