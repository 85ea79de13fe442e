import json
import shlex

import polars as pl
import pytest
from click.testing import CliRunner

from calmos_cache.cli import main
from calmos_cache.studies.notes import is_caveat
from tests.studies.support import relabel_corpus
from tests.targets import add_targets

pytestmark = pytest.mark.usefixtures("no_report")
TITLES = {"ridge": "Best-layer ridge", "linear": "All-layer linear"}


def run_probe(out, *arguments):
    result = CliRunner().invoke(main, ["probe", *arguments, "--out", str(out)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def list_commands(output, name):
    return [shlex.split(line)[1:] for line in output.splitlines() if line.startswith(f"calmos-cache {name} ")]


@pytest.mark.parametrize("arguments", [["a"], ["a", "--folds", "3"], ["a", "b", "--protocol", "lodo"]])
def test_answers_come_first_and_match_the_results(out, arguments):
    output = run_probe(out, *arguments, "--method", "ridge,linear")
    results = pl.read_csv(out / "results.csv").filter(level="utterance")
    for answer, rows in zip(output.split("\n\n"), results.partition_by("case"), strict=False):
        seen_corpus = "overall" if "overall" in rows["corpus"] else rows.filter("seen")["corpus"][0]
        method = rows.filter(split="val", corpus=seen_corpus).sort("srcc")["method"][-1]
        corpus = rows["case"][0] if rows["case"][0] in ("a", "b") else seen_corpus
        row = rows.filter(split="test", method=method, corpus=corpus).row(0, named=True)
        assert TITLES[method] in answer.splitlines()[0]
        assert f"SRCC {row['srcc']:.3f}" in answer
        assert f"MSE {row['mse']:.3f} [{row['mse_low']:.3f}, {row['mse_high']:.3f}]" in answer
        assert f"_{method}_default_seed0" in answer.splitlines()[-1]
    table_lines = [line for line in output.partition("All methods")[2].splitlines() if str(out) not in line]
    assert max(map(len, table_lines)) <= 80


def test_suggested_commands_run_from_a_path_with_quotes(out, cache_directory):
    add_targets(cache_directory, {"SIG": 6 - pl.col("mos")}, "a")
    output = run_probe(out.with_name("it's $HOME"), "a", "--method", "ridge")
    assert [answer.partition(":")[0] for answer in output.split("\n\n")[:2]] == ["a, SIG", "a, OVRL"]
    ((_, model, *placeholders),) = list_commands(output, "predict")
    assert placeholders == ["PATH/TO/AUDIO", "--backbone", "PATH/TO/synthetic"]
    assert "SIG" in CliRunner().invoke(main, ["predict", model, "a"]).stdout
    assert list_commands(output, "report") == [["report", str(out.with_name("it's $HOME"))]]


def test_caveats_and_unknown_stored_notes_are_printed(out):
    relabel_corpus("a", split=pl.col("split").replace("test", "val"))
    run_probe(out, "a", "--method", "ridge")
    (path,) = out.glob("cells/*.json")
    record = json.loads(path.read_text())
    path.write_text(json.dumps(record | {"notes": [*record["notes"], "An unknown note."]}))
    output = run_probe(out, "a", "--method", "ridge")
    for expected in ("Validation (no test split)", "are optimistic", "An unknown note."):
        assert expected in output
    assert "training, " not in output


@pytest.mark.parametrize(
    ("note", "expected"),
    [
        ("8 of the 8 test systems did not occur in training.", False),
        ("0 of the 8 test systems did not occur in training.", True),
        ("ft started from probe.", False),
        ("ft started from probe. The cache lacks its corpora, so it may have learned the test clips.", True),
    ],
)
def test_stored_notes_are_classified(note, expected):
    assert is_caveat(note) == expected


@pytest.mark.parametrize("arguments", [[], ["--folds", "3"]])
def test_layer_curve_under_folds_explains_saved_layer(out, arguments):
    output = run_probe(out, "a", *arguments, "--method", "ridge")
    assert "Validation SRCC by layer" in output
    assert ("A curve pools the folds" in output) == bool(arguments)


def test_notes_name_baseline_that_is_worse_only_by_an_offset(out, tmp_path):
    assert "In SRCC" not in run_probe(out, "a", "--method", "ridge")
    predictions = pl.read_csv(out / "predictions.csv").select("id", pl.col("prediction") - 0.8)
    predictions.write_csv(path := tmp_path / "scores.csv")
    output = run_probe(out, "a", "--method", "ridge", "--baseline", f"shifted={path}")
    assert "In SRCC, which ignores an offset, the best method is not detectably better than: shifted." in output


def test_evaluate_names_split_of_note(tmp_path):
    rows = {"id": list("abcdefg"), "split": ["val"] * 3 + ["test"] * 4, "mos": [1, 2, 3, 1, 2, 3, 4]}
    pl.DataFrame(rows).with_columns(prediction=pl.col("mos") + 0.5).write_csv(path := tmp_path / "scores.csv")
    output = CliRunner().invoke(main, ["evaluate", str(path)], catch_exceptions=False).stdout
    assert "there are 3 (val)." in output
    assert "there are 4 (test)." in output


def test_report_prints_paths_as_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pl.DataFrame({"id": list("abc"), "mos": [1, 2, 3], "prediction": [1, 3, 2]}).write_csv("scores.csv")
    CliRunner().invoke(main, ["evaluate", "scores.csv", "--out", "results"], catch_exceptions=False)
    output = CliRunner().invoke(main, ["report", "results"], catch_exceptions=False).stdout
    assert output.startswith("Report: results/report.html\n")
    assert str(tmp_path) not in output
