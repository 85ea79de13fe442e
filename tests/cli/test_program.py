"""The exit status and terminal output of the process."""

import os

import pytest
from click.testing import CliRunner

from calmos_cache.cli import main
from tests.support import run_command, write_synthetic_features


def test_stderr_has_no_library_output(label_table, backbone):
    process = run_command("extract", label_table, "--backbone", backbone, "--frames", "none", "--device", "cpu")
    assert process.returncode == 0
    assert "encoded 12 clips" in process.stdout
    assert [line.partition(":")[0] for line in process.stderr.splitlines()] == [backbone.name]


def test_exit_status_is_propagated():
    assert [run_command(argument).returncode for argument in ("--version", "verify", "unknown")] == [0, 1, 2]


def test_output_supports_legacy_encoding(cache_directory, tmp_path):
    write_synthetic_features(cache_directory, has_frames=False)
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    process = run_command("probe", "corpus", "--method", "ridge", "--out", tmp_path / "out", env=environment)
    assert process.returncode == 0
    assert "report.html" in process.stdout


@pytest.mark.parametrize("indent", ["", "  "])
def test_control_characters_are_escaped(tmp_path, indent):
    name = f"a\x1b[2J\n{indent}The gate passes.\r\u202e.wav"
    (tmp_path / "labels.csv").write_text(f'path,mos\n"{name}",3\n', encoding="utf-8")
    for argument in (tmp_path / "labels.csv", tmp_path / name):
        result = CliRunner().invoke(main, ["extract", str(argument), "--backbone", "mfcc"], color=True)
        assert result.exit_code == 1
        assert rf"a\x1b[2J\n{indent}The gate passes." in result.output
        assert result.output.replace("\n", "").isprintable()


def test_multiline_messages_preserve_line_breaks(cache_directory, label_table):
    extract = ["extract", str(label_table), "--backbone", "mfcc", "--frames", "none"]
    assert CliRunner().invoke(main, extract).exit_code == 0
    probe = ["probe", str(label_table), "--method", "vivit", "--out", str(cache_directory.parent / "out")]
    remedy = CliRunner().invoke(main, probe).output
    assert ":\n  calmos-cache extract" in remedy
    label_table.write_text("\n".join(label_table.read_text().splitlines()[:-1]))
    conflict = CliRunner().invoke(main, extract).output
    assert "\n  To apply these differences, run:\n  calmos-cache relabel" in conflict
    assert r"\n" not in conflict
