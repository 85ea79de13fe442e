"""A wheel, built from the sdist, works in an environment that has only its declared dependencies."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import polars as pl
import pytest

from tests.support import write_corpus

REPOSITORY = Path(__file__).parent.parent


@pytest.fixture
def run_installed(request, tmp_path):
    """Install the wheel, and yield a function that runs its command in tmp_path."""
    if not request.config.getoption("--full"):
        pytest.skip("reinstalls every dependency: run make test-full")
    source, environment = tmp_path / "source", tmp_path / "environment"
    for name in ("calmos_cache", "pipelines"):  # a copy, since an earlier build's list of files would hide omissions
        shutil.copytree(REPOSITORY / name, source / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / name, source)
    environment_variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}

    def run_process(*command):
        subprocess.run(list(map(str, command)), cwd=tmp_path, env=environment_variables, check=True)

    run_process(sys.executable, "-m", "build", source, "--outdir", "dist")
    shutil.rmtree(source)
    (wheel,) = tmp_path.glob("dist/*.whl")
    venv.create(environment, symlinks=True, with_pip=True)
    run_process(environment / "bin/pip", "install", "--no-compile", wheel)
    yield lambda *arguments: run_process(environment / "bin/calmos-cache", *arguments)
    shutil.rmtree(environment)  # over a gigabyte, which pytest would keep


def test_installed_wheel_runs_main_commands(run_installed, backbone, tmp_path):
    run_installed("demo", "--backbone", backbone)
    (model,) = tmp_path.glob("runs/demo/models/*ridge*")
    systems = (tmp_path / "runs/demo/demo-synthetic" / name for name in ("clean", "noise-severe"))
    run_installed("compare", model, *systems, "--backbone", backbone)

    for seed, name in enumerate(("bvcc", "brspeech-sample", "codec-mushra")):
        write_corpus(tmp_path / "data" / name, seed=seed)
    run_installed("extract", "data/bvcc", "--backbone", backbone)
    run_installed("probe", "bvcc", "--method", "ridge", "--out", "runs/first")
    weights = f"wav2vec2-base-960h={backbone}"
    run_installed("run", "small", "--data", "data", "--backbone", weights, "--epochs", 1, "--out", "runs/small")

    pages = {page.relative_to(tmp_path / "runs").as_posix() for page in tmp_path.glob("runs/*/*.html")}
    assert pages == {"demo/report.html", "compare/comparison.html", "first/report.html", "small/report.html"}
    assert pl.read_csv(tmp_path / "runs/small/results.csv").select("case", "method").n_unique() == 4 * 4
