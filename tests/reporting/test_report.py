import json
import re
import shutil
import statistics
from dataclasses import replace

import polars as pl
import pytest
from click.testing import CliRunner

from calmos_cache import CalmosError, evaluate, open_cache, probe, report
from calmos_cache.cli import main
from calmos_cache.common.outputs import open_output_directory
from calmos_cache.reporting.latex import render_tables
from calmos_cache.reporting.means import build_means_files
from calmos_cache.reporting.saved_study import read_results
from calmos_cache.studies.cross_corpus import PublishedMetrics, build_means_table
from tests.mutations import mutate_json, run_mutation_trials
from tests.reporting.support import compile_document, needs_pdflatex, run_program
from tests.support import snapshot_directory, write_synthetic_features
from tests.targets import add_targets

NAME = "[_$x^2$ #%&{<i>--语"


def create_predictions(corpus, shift):
    clips = open_cache().load_revision(corpus).clips
    return clips.select("id", prediction=pl.col("mos") + shift * (pl.int_range(pl.len()) % 7 - 3))


def compile_files(files, packages="booktabs,graphicx"):
    directory = files.page.parent
    body = "".join(rf"\input{{{path.relative_to(directory)}}}\clearpage" for path in files.tables)
    return compile_document(directory, body, packages)


@pytest.fixture
def study(cache_directory, tmp_path):
    write_synthetic_features(cache_directory)
    return probe("corpus", out=tmp_path / "study", method="ridge").out


def test_redraws_from_records_alone_and_changes_no_result(cache_directory, tmp_path):
    write_synthetic_features(cache_directory)
    baselines = {"rival": create_predictions("corpus", 0.3)}
    results = probe("corpus", out=tmp_path / "out", method="ridge,ws", epochs=1, seeds=3, baseline=baselines)
    shutil.rmtree(cache_directory)
    shutil.rmtree(results.out / "models")
    expected = snapshot_directory(results.out)
    shutil.rmtree(results.out / "figures")
    (results.out / "report.html").unlink()
    invocation = CliRunner().invoke(main, ["report", str(results.out)], catch_exceptions=False)
    assert r"\input{tables/corpus-utterance.tex}" in invocation.output
    first = snapshot_directory(results.out)
    assert {path: content for path, content in first.items() if path.suffix not in (".tex", ".pdf")} == expected
    report(results.out)
    assert snapshot_directory(results.out) == first

    table = (results.out / "tables" / "corpus-utterance.tex").read_text()
    errors = results.results.filter(method="ws", split="test", level="utterance")["mse"].to_list()
    numbers = re.search(r"Weighted sum \(WS\) & all & ([\d.]+)[^&]*?([\d.]+)}", table).groups()
    assert numbers == (f"{statistics.mean(errors):.3f}", f"{statistics.stdev(errors):.3f}")
    assert all(text in table for text in ("over 3 seeds", "max-T adjustment", "Baselines}", "rival &"))


@needs_pdflatex
def test_lodo_tables_and_figures_keep_names_as_text(out, cache_directory):
    write_synthetic_features(cache_directory, NAME, clip_count=450, seed=1)
    open_cache().load_history(NAME).save(replace(open_cache().load_revision("b"), name=NAME))
    probe(["a", NAME], NAME, out=out, method="ridge,kernel", protocol="lodo", hold_out=NAME)
    files = report(out)
    text = compile_files(files)
    assert "Leave-one-dataset-out utterance-level SRCC" in text
    assert "#%&{<i>--[U+8BED]" in text
    figure = next(path for path in files.figures if path.name.endswith("layers-srcc.pdf"))
    figure_text = run_program("pdftotext", figure, "-")
    assert all(part in figure_text for part in ("[_$x^2$", "[U+8BED]", "95% interval"))
    for path in files.figures:
        assert b"/MediaBox [ 0 0 237.6 " in path.read_bytes()  # 3.3 inches
        assert b"/FontFile2" in path.read_bytes()
        assert b"/Type3" not in path.read_bytes()
        assert b"/Subtype /Image" not in path.read_bytes()


@needs_pdflatex
def test_each_target_has_tables_that_need_only_booktabs(cache_directory, tmp_path):
    write_synthetic_features(cache_directory)
    add_targets(cache_directory, {"SIG": 6 - pl.col("mos")})
    files = report(probe("corpus", out=tmp_path / "out", method="ridge,kernel,ensemble").out)
    assert [path.stem for path in files.tables[::2]] == ["corpus-SIG-utterance", "corpus-OVRL-utterance"]
    assert compile_files(files, "booktabs").count("Ensemble") == 4
    assert files.page.read_text().count("Members of the ensemble") == 2


def test_early_records_have_no_bands_and_keep_published_means(out):
    probe(["a", "b"], out=out, method="ridge")
    for path in out.glob("cells/*.json"):
        path.write_text(re.sub(r', "intervals": (null|{.*?})', "", path.read_text()))
    run = json.loads((out / "run.json").read_text())
    (out / "run.json").write_text(json.dumps({name: value for name, value in run.items() if name != "published"}))
    means = pl.read_csv(out / "means.csv").with_columns(published_mse=pl.Series([0.1, 0.2]), published_srcc=0.9)
    means.write_csv(out / "means.csv")
    page = report(out).page.read_text()
    assert "No bands were stored" in page
    assert ">95% interval</text>" not in page
    assert page.index("0.100 / 0.900") < page.index("0.200 / 0.900")
    assert r"& 0.100 & 0.900 & 0.200 & 0.900 \\" in (out / "tables" / "means.tex").read_text()
    (out / "means.csv").write_text("published_mse,corpora\nx,a")
    with pytest.raises(CalmosError, match=r"means\.csv is corrupt"):
        report(out)


@needs_pdflatex
def test_means_table_has_deviations_over_seeds_and_published_values(out, no_report):
    results = probe(["a", "c"], out=out, method="ridge,ws", epochs=1, seeds=2)
    published = PublishedMetrics(NAME, ["a", "c"], {"synthetic": {"ws": [0.1, 0.2, 0.3, 0.4]}})
    (_, tables), *other_files = build_means_files(build_means_table(results.groups, published), published.source)
    assert not other_files
    text = compile_document(out, render_tables(tables, "means"))
    rows = results.results.filter(method="ws", split="test", level="utterance")
    rescaled_mse = pl.when(corpus="c").then(pl.col("mse") / 25**2).otherwise("mse")
    errors = rows.group_by("seed").agg(rescaled_mse.mean())["mse"]
    assert re.search(rf"\(WS\) +{errors.mean():.3f} ?± ?{errors.std():.3f} .* 0.100 +0.200 +0.300 +0.400", text)
    assert [cell.startswith(r"\textbf") for row in tables[0].rows for cell in row.cells[:1]] == [True, False]


def test_mutated_run_file_gives_means_or_an_error(out, no_report, get_trial_count):
    published = PublishedMetrics("paper", ["a", "b"], {"synthetic": {"ridge": [0.1, 0.2, 0.3, 0.4]}})
    results = replace(probe(["a", "b"], out=out, method="ridge"), published=published)
    results.write_tables()
    run = json.loads((out / "run.json").read_text())
    run = {name: run[name] for name in ("format", "skipped", "published")} | {
        "cells": [{"name": results.records[0].name}]
    }

    def render_means(data):
        (out / "run.json").write_bytes(data)
        saved = read_results(out).published
        for _, tables in build_means_files(build_means_table(results.groups, saved), saved and saved.source):
            render_tables(tables, "means")

    outcomes = run_mutation_trials(json.dumps(run).encode(), mutate_json, render_means, get_trial_count(60, 2000))
    assert outcomes.keys() == {"accepted", "rejected"}


def test_edited_and_outdated_tables_are_archived(study):
    table = report(study).tables[0]
    expected = table.read_text()
    table.write_text("edited")
    report(study)
    assert table.read_text() == expected
    assert [path.read_text() for path in study.glob("superseded/*/*/*")] == ["edited"]
    probe("corpus", out=study, method="ridge")
    assert table.exists()
    probe("corpus", out=study, method="kernel")
    assert not [*study.glob("tables/*"), *study.glob("figures/*.pdf")]
    assert {path.read_text() for path in study.glob(f"superseded/*/tables/{table.name}")} == {"edited", expected}


@pytest.mark.parametrize("is_named", [False, True])
def test_evaluate_archives_outdated_files_but_not_the_users(cache_directory, tmp_path, is_named):
    def evaluate_shift(shift):
        predictions = create_predictions("corpus", shift)
        evaluate({"rival": predictions} if is_named else predictions, "corpus", out=tmp_path / "paper")

    write_synthetic_features(cache_directory, has_frames=False)
    user_paths = [tmp_path / "paper" / name for name in ("tables/own.tex", "figures/own.pdf")]
    for path in user_paths:
        path.parent.mkdir(parents=True)
        path.write_text("own")
    evaluate_shift(0.1)
    files = report(tmp_path / "paper")
    evaluate_shift(0.2)
    assert not any(path.exists() for path in [*files.tables, *files.figures])
    assert files.page.exists() == is_named
    assert all(path.exists() for path in user_paths)


def test_rejects_locked_incomplete_or_unrelated_directory(study, tmp_path):
    with open_output_directory(study, "probe"), pytest.raises(CalmosError, match="Another run"):
        report(study)
    next(study.glob("cells/*.json")).write_text("{")
    (study / "cells" / "._metadata.json").write_bytes(b"\0")
    expected = snapshot_directory(study)
    with pytest.raises(CalmosError, match="no readable record of corpus_synthetic_ridge"):
        report(study)
    assert snapshot_directory(study) == expected
    with pytest.raises(CalmosError, match="has no saved results"):
        report(tmp_path / "missing")
    (tmp_path / "results.csv").write_text("a,b\n1,2\n")
    with pytest.raises(CalmosError, match="evaluate did not write it"):
        report(tmp_path)


@needs_pdflatex
def test_directories_of_evaluate(study, tmp_path):
    predictions = {NAME: create_predictions("corpus", 0.05), "rival": create_predictions("corpus", 0.3)}
    results = evaluate(predictions, "corpus", out=tmp_path / "several")
    files = report(tmp_path / "several")
    best = results.filter(split="test", level="utterance")["mse"].min()
    assert rf"\textbf{{{best:.3f}}}" in files.tables[0].read_text()
    assert "rival" in compile_files(files)
    assert len(files.figures) == 2

    evaluate(study / "predictions.csv", out=tmp_path / "one")
    files = report(tmp_path / "one")
    assert "Best-layer ridge" in compile_files(files)
    assert "Best-layer ridge on synthetic" in files.page.read_text()
