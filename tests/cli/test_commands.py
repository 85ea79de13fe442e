import os
import re
import shlex
import shutil
from types import SimpleNamespace

import polars as pl
import pytest
from click.testing import CliRunner

from calmos_cache.cli import main
from calmos_cache.models.methods import METHODS
from tests.support import run_command, write_synthetic_features


def run_and_list_imports(*arguments):
    process = run_command(*arguments, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    assert process.returncode == 0, process.stderr[-2000:]
    return process.stdout, set(re.findall(r"^import time:.*\| +(\w+)", process.stderr, re.MULTILINE))


def test_probe_runs_without_audio_weights_or_transformers(label_table, backbone, tmp_path):
    weights = shutil.copytree(backbone, tmp_path / "tiny")
    process = run_command("extract", label_table, "--backbone", weights, "--frames", "4")
    assert re.fullmatch(r"tiny@\w{8}: encoded 12 clips in \w+ \(.*\); 0 already cached.\n", process.stdout)
    assert "12 clips to encode" in process.stderr
    shutil.rmtree(weights)
    shutil.rmtree(label_table.parent)
    stdout, imported_modules = run_and_list_imports(
        "probe", "corpus", "--backbone", "tiny", "--epochs", 2, "--out", tmp_path / "out"
    )
    assert all(re.search(rf"  {method}  ", stdout) for method in ("ridge", "kernel", "ll", "bl", "ws", "am"))
    assert "torch" in imported_modules
    assert not imported_modules & {"transformers", "soundfile", "soxr", "huggingface_hub"}


@pytest.mark.parametrize("command", [[], ["probe"]])
def test_help_imports_no_heavy_library(command):
    stdout, imported_modules = run_and_list_imports(*command, "--help")
    assert ("--method" if command else "extract") in stdout
    assert not imported_modules & {"torch", "numpy", "polars", "rich"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["extract", "nowhere.csv", "--backbone", "x"], "nowhere.csv does not exist"),
        (["probe", "bvcc", "--out", "x"], "There is no cache at"),
    ],
)
def test_invalid_input_prints_one_error_line(arguments, message):
    process = run_command(*arguments)
    assert (process.returncode, process.stdout, len(process.stderr.splitlines())) == (1, "", 1)
    assert message in process.stderr


def test_unknown_method_error_lists_every_method(cache_directory, tmp_path):
    write_synthetic_features(cache_directory, has_frames=False)
    result = CliRunner().invoke(main, ["probe", "corpus", "--method", "unknown", "--out", str(tmp_path / "out")])
    assert result.exit_code == 1
    expected_names = {name for name, method in METHODS.items() if not method.is_fine_tuning}
    assert expected_names <= set(re.findall(r"[\w-]+", result.output))


def test_demo_labels_scores_as_synthetic(get_backbone_directory, tmp_path):
    result = CliRunner().invoke(
        main, ["demo", "--out", str(tmp_path), "--backbone", str(get_backbone_directory("w2v-bert"))]
    )
    assert result.exit_code == 0, result.output
    assert "SRCC by layer" in result.output
    assert "These scores are synthetic" in result.output
    results = pl.read_csv(tmp_path / "results.csv")
    assert set(results["corpus"]) == {"demo-synthetic"}
    assert results["method"].n_unique() == 6
    (suggested_command,) = (line for line in result.output.splitlines() if line.startswith("calmos-cache probe"))
    assert "5-fold cross-validation" in CliRunner().invoke(main, shlex.split(suggested_command)[1:]).output


def test_every_option_has_help():
    for command in main.commands.values():
        for option in command.params:
            assert option.param_type_name == "argument" or option.help[0] != "[", (command.name, option.name)


def test_extract_suggests_probe_on_a_terminal(label_table, monkeypatch):
    monkeypatch.setattr("calmos_cache.cli.corpora.sys", SimpleNamespace(stdout=SimpleNamespace(isatty=lambda: True)))
    result = CliRunner().invoke(main, ["extract", str(label_table), "--backbone", "mfcc", "--frames", "none"])
    assert result.stdout.splitlines()[-1] == "calmos-cache probe corpus --out runs/corpus"
