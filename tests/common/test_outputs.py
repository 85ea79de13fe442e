import pytest

from calmos_cache import CalmosError
from calmos_cache.common.outputs import open_output_directory, open_output_file

RESULTS_HEADER = "corpus,recipe,level,srcc_low\n"


def write_files(directory, contents):
    for name, text in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


@pytest.mark.parametrize("open_output", [open_output_directory, open_output_file])
def test_concurrent_run_is_rejected(tmp_path, open_output):
    path = tmp_path / "runs/first"
    with open_output(path, "compare"), pytest.raises(CalmosError, match="Another run"), open_output(path, "probe"):
        pass
    with open_output(path, "probe") as opened_path:
        assert opened_path == path
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("contents", "allowed_commands"),
    [
        ({"notes.txt": ""}, {"probe", "evaluate", "compare"}),
        ({"results.csv": "id,mos\n1,2\n", "comparison.csv": "a,b\n"}, set()),
        ({"results.csv": RESULTS_HEADER + "c,,utterance,0\n"}, {"evaluate", "compare"}),
        ({"results.csv": RESULTS_HEADER + "c,default,utterance,0\n"}, {"compare"}),
        ({"results.csv": "", "run.json": "", "cells/a.json": ""}, {"probe", "compare"}),
        ({"comparison.csv": "", "comparison.json": ""}, {"probe", "evaluate", "compare"}),
    ],
)
def test_command_rejects_results_of_other_commands(tmp_path, contents, allowed_commands):
    write_files(tmp_path, contents)
    for command in allowed_commands:
        with open_output_directory(tmp_path, command):
            pass
    for command in {"probe", "evaluate", "compare"} - allowed_commands:
        with pytest.raises(CalmosError, match="another --out"), open_output_directory(tmp_path, command):
            pass


@pytest.mark.parametrize("name", ["run/predictions.csv", "run/cells/a.json", "model/model.json", "link.csv"])
def test_output_file_rejects_inputs_and_other_results(tmp_path, name):
    write_files(tmp_path, dict.fromkeys(["run/predictions.csv", "run/cells/a.json", "model/model.json", "in.csv"], ""))
    (tmp_path / "link.csv").symlink_to("in.csv")
    with (
        pytest.raises(CalmosError, match="would replace"),
        open_output_file(tmp_path / name, "predict", [tmp_path / "in.csv"]),
    ):
        pass
