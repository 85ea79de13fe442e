import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import soundfile
from click.testing import CliRunner

from calmos_cache import CalmosError, evaluate, extract, open_cache, probe
from calmos_cache.cli import main
from tests.evaluation.test_metrics import compute_reference_metrics
from tests.studies.support import IS_TEST, ROW_INDEX, get_digests, relabel_corpus
from tests.support import make_waveform, write_corpus

METRICS = ["mse", "lcc", "srcc", "ktau"]


def copy_audio(corpus, rows, source, source_rows):
    digests = dict(zip(rows, open_cache().load_revision(source).clips["digest"].gather(source_rows), strict=True))
    relabel_corpus(corpus, digest=ROW_INDEX.replace_strict(digests, default=pl.col("digest")))


def compute_expected_row(clips, level="utterance"):
    if level == "system":
        clips = clips.group_by("corpus", "system").agg(pl.mean("mos", "prediction").round(9))
    return [len(clips), *compute_reference_metrics(clips["mos"].to_numpy(), clips["prediction"].to_numpy())]


def test_protocols_exclude_duplicates_with_other_names_and_formats(backbone, tasks, tmp_path):
    splits, tables = ("train", "val", "test"), {}
    for seed, name in enumerate("abu"):
        tables[name] = write_corpus(tmp_path / name, 20, seed=seed)
    # One waveform for each pair of splits: as WAV in a, and as FLAC in b. u has a copy of one more of a's.
    pairs = [("b", first, second) for first in splits for second in splits] + [("u", "train", "train")]
    for pair_index, (other, *pair_splits) in enumerate(pairs):
        samples = (make_waveform(5000, 100 + pair_index) * 2**15).astype(np.int16)
        for name, file, split in zip(
            ("a", other), (f"x{pair_index}.wav", f"y{pair_index}.flac"), pair_splits, strict=True
        ):
            soundfile.write(tmp_path / name / file, samples, 16_000)
            with tables[name].open("a") as table:
                table.write(f"{file},{2 if name == 'a' else 5},s0,{split}\n")
    extract(tables.values(), backbone, frames="none")
    index = pl.concat(open_cache().load_revision(name).clips.with_columns(corpus=pl.lit(name)) for name in "abu")
    assert len(index) - index["digest"].n_unique() == len(pairs)

    runs = {"each": [("a", ""), ("b", "")], "pooled": [("ab", "")], "lodo": [("b", "a"), ("a", "b"), ("ab", "")]}
    for protocol, cases in runs.items():
        tasks.clear()
        probe(["a", "b"], out=tmp_path / protocol, method="ridge", protocol=protocol, unseen="u")
        for task, (members, held_out) in zip(tasks, cases, strict=True):
            member_clips = index.filter(pl.col("corpus").is_in(list(members)))
            test_only_clips = index.filter(pl.col("corpus").is_in([held_out, "u"]))
            test = [*member_clips.filter(IS_TEST)["digest"], *test_only_clips["digest"]]
            val = [digest for digest in member_clips.filter(split="val")["digest"] if digest not in test]
            train = member_clips.filter(~pl.col("digest").is_in(val + test)).group_by("digest").agg(pl.mean("mos"))
            assert sorted(get_digests(task, task.test)) == sorted(test)
            assert sorted(get_digests(task, task.val)) == sorted(val)
            assert sorted(zip(get_digests(task, task.train), task.train_mos, strict=True)) == sorted(train.rows())
            assert task.features[0].clips["mos"].is_null().all()
    assert 3.5 in tasks[-1].train_mos  # the waveform that both corpora train on


def test_held_out_labels_do_not_affect_predictions(out, tmp_path, no_report):
    copy_audio("a", [0, 1, 15, 16], "c", [0, 15, 1, 45])  # in a's training and validation
    options = {"protocol": "lodo", "hold_out": "c", "epochs": 2}
    before = probe(list("abc"), out=out, **options)
    relabel_corpus("c", mos=100 - pl.col("mos"), system=pl.col("system").reverse(), split=pl.col("split").reverse())
    after = probe(list("cba"), out=tmp_path / "after", **options)
    first, second = (results.predictions.filter(case="c") for results in (before, after))
    assert first["method"].n_unique() == 6
    assert first.filter(corpus="c", method="ll")["split"].to_list() == ["test"] * 150
    assert first["prediction"].equals(second["prediction"])
    assert not first["mos"].equals(second["mos"])
    assert before.groups[0].best_record.name == after.groups[0].best_record.name
    assert not before.predictions["prediction"].equals(after.predictions["prediction"])  # the mixed case saw them


def test_corpus_metrics_overall_metrics_and_gaps(out):
    relabel_corpus("b", system=pl.lit(None, pl.String))
    result = CliRunner().invoke(main, f"probe a b c --protocol lodo --method ridge,kernel --out {out}")
    assert result.exit_code == 0, result.output
    results, predictions, gaps = (pl.read_csv(out / f"{name}.csv") for name in ("results", "predictions", "gaps"))
    assert results["case"].unique(maintain_order=True).to_list() == ["a", "b", "c", "mixed"]
    assert predictions.filter(corpus="c")["prediction"].max() > 80
    assert (results.filter(level="utterance")["srcc"] > 0.8).all()
    rescaled = pl.when(corpus="c").then(pl.col("mos", "prediction") / 25 + 1).otherwise(pl.col("mos", "prediction"))
    for row in results.iter_rows(named=True):
        clips = predictions.filter(case=row["case"], method=row["method"], split=row["split"])
        if row["corpus"] == "overall":
            clips = clips.filter(pl.col("corpus") != row["case"]).with_columns(rescaled.round(9))
            clips = clips.drop_nulls("system") if row["level"] == "system" else clips
        else:
            clips = clips.filter(corpus=row["corpus"])
        by_corpus = np.array([compute_expected_row(table, row["level"]) for table in clips.partition_by("corpus")])
        expected = [by_corpus[:, 0].sum(), *np.average(by_corpus[:, 1:], 0, by_corpus[:, 0])]
        np.testing.assert_allclose([row[name] for name in ["n", *METRICS]], expected, atol=1e-5)
        assert row["seen"] == (row["corpus"] != row["case"])
    assert results.filter(IS_TEST, corpus="overall", case="mixed", method="ridge")["n"].to_list() == [90, 30]

    assert len(gaps) == 2 * 2 * 5  # methods, metrics, and corpora at each level
    for row in gaps.iter_rows(named=True):
        clips = predictions.filter(IS_TEST, corpus=row["corpus"], method=row["method"])
        seen = clips.filter(case="mixed")
        unseen = clips.filter(case=row["corpus"]).join(seen, on="id", how="semi")
        column = 1 + METRICS.index(row["metric"])
        expected = [compute_expected_row(table, row["level"])[column] for table in (seen, unseen)]
        np.testing.assert_allclose([row["when_seen"], row["when_unseen"]], expected, atol=1e-5)
        assert row["low"] <= row["gap"] == pytest.approx(expected[1] - expected[0], abs=1e-5)

    columns = pl.exclude("recipe")
    evaluated = evaluate(out / "predictions.csv", out=out.parent / "again")
    assert pl.read_csv(out.parent / "again" / "results.csv").select(columns).equals(results.select(columns))
    assert evaluate(out / "predictions.csv", "c").equals(evaluated.filter(corpus="c"))
    with pytest.raises(CalmosError, match="Pass one as --labels"):
        evaluate(out / "predictions.csv", "corpus")
    assert (out / "report.html").read_text().count('<td class="unseen">') == 2 * 5
    model = json.loads((out / "models/pooled-without-a_synthetic_ridge_default_seed0/model.json").read_text())
    assert (model["corpus"], model["scale"]) == ("b+c", [1, 5])


def test_corpus_means_use_common_scale_and_unseen_rows_name_model(out, no_report):
    results = probe(["a", "c"], out=out, method="ridge", unseen="b")
    rows = results.results.filter(IS_TEST, level="utterance")
    assert rows["trained_on", "corpus", "seen", "n"].rows() == [
        ("a", "a", True, 30), ("a", "b", False, 150), ("c", "b", False, 150), ("c", "c", True, 30),
    ]  # fmt: skip
    assert results.predictions.filter(trained_on="c", corpus="b")["prediction"].is_between(1, 5).all()
    a, c = rows.filter("seen").to_dicts()
    expected = [(a["mse"] + c["mse"] / 25**2) / 2, (a["srcc"] + c["srcc"]) / 2]
    np.testing.assert_allclose(results.means["mse", "srcc"].row(0), expected, atol=2e-6)
    assert evaluate(out / "predictions.csv").drop("recipe").equals(results.results.drop("recipe"))


def test_where_filters_clips_and_reports_nulls(out, tasks):
    relabel_corpus(
        "a", language=pl.when(ROW_INDEX % 3 == 0).then(pl.lit("EN")).when(ROW_INDEX % 3 == 1).then(pl.lit("ja"))
    )
    relabel_corpus("c", language=pl.lit("pt"))
    copy_audio("b", [0, 1], "a", [46, 1])  # a's are Japanese: one tests and one trains
    options = {"out": out, "method": "ridge", "protocol": "pooled", "where": ["language = en", "mos>=1"]}
    results = probe(list("abc"), **options)
    (task,) = tasks
    targets = dict(zip(task.features[0].clips["id"].gather(task.train), task.train_mos, strict=True))
    assert len(targets) == 30 + 89
    assert "b/wav/0.wav" not in targets
    assert targets["b/wav/1.wav"] == open_cache().load_revision("b").clips["mos"][1]
    assert results.results.filter(IS_TEST, level="utterance")["corpus", "n"].rows() == [
        ("a", 10),
        ("b", 30),
        ("overall", 40),
    ]
    expected_counts = "50 clips of a (ja); 50 clips of a whose language is unknown; 150 clips of c (pt)."
    assert f"--where language=en left out {expected_counts}" in results.groups[0].notes
    relabel_corpus("a", language=pl.lit("en"))
    assert probe(list("abc"), **options).results["n"][0] == 30


def test_test_only_corpus_is_split_when_pooled_but_not_when_unseen(out, tasks):
    relabel_corpus("b", split=pl.lit("test"))
    results = probe(["a", "b"], out=out, method="ridge", protocol="pooled")
    assert len(tasks[0].train) == 90 + 105
    assert any(note.startswith("Given a new split, for lack of training clips: b.") for note in results.groups[0].notes)
    probe("a", out=out, method="ridge", protocol="pooled", unseen="b")
    assert (len(tasks[1].train), len(tasks[1].test)) == (90, 30 + 150)


def test_cases_accumulate_until_pool_changes(out, jobs, no_report):
    def run_probe(corpora, **options):
        jobs.clear()
        return [group.key.case_name for group in probe(list(corpora), out=out, method="ridge", **options).groups]

    run_probe("a")
    run_probe("abc", protocol="lodo", hold_out="a")
    assert run_probe("abc", protocol="lodo", hold_out="b") == [
        "a",
        "pooled-without-a",
        "pooled-without-b",
        "pooled-mixed",
    ]
    assert len(jobs) == 1
    assert run_probe("ab", protocol="pooled") == ["a", "pooled"]
    relabel_corpus("b", mos=6 - pl.col("mos"))
    assert run_probe("c") == ["a", "c"]


def test_matrix_escapes_corpus_names(out):
    open_cache().load_history("<u>d").save(replace(open_cache().load_revision("b"), name="<u>d"))
    probe(["a", "<u>d"], out=out, method="ridge", protocol="lodo", hold_out="<u>d")
    page = (out / "report.html").read_text()
    assert "<td>&lt;u&gt;d" in page
    assert "<u>" not in page


@pytest.mark.parametrize(
    ("corpora", "options", "message"),
    [
        ("ab", {"protocol": "loo"}, "--protocol cannot be"),
        ("a", {"protocol": "lodo"}, "needs two corpora"),
        ("ab", {"protocol": "lodo", "hold_out": "c"}, "--hold-out cannot be 'c'"),
        ("ab", {"hold_out": "a"}, "pass --unseen"),
        ("ab", {"unseen": "a"}, "only for testing"),
        ("ab", {"protocol": "pooled", "folds": 3}, "--folds cross-validates"),
        ("a", {"where": "language=eng"}, r"150 clips of a \(en\). No clip has the language 'eng'"),
        ("a", {"where": "kind!=singing"}, "whose kind is unknown"),
        ("a", {"where": "lang=en"}, "Choose from id, "),
        ("a", {"where": "duration"}, "in quotes"),
        ("a", {"where": "language=en,kind=speech"}, "one condition for each"),
        ("a", {"where": "duration<2,5"}, "one number"),
        ("a", {"where": "system<s03"}, "is text"),
        ("a", {"where": "split=test"}, "0 training and 0 validation"),
        ("a", {"layer": 1}, "--layer 1 applies to none"),
    ],
)
def test_invalid_study_is_rejected_before_writing(out, corpora, options, message):
    with pytest.raises(CalmosError, match=message):
        probe(list(corpora), out=out, **options)
    assert not out.exists()
