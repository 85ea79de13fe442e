"""Compares the pretrained models with Distill-MOS, which needs `pip install distillmos`.

python -m benchmarks.pretrained accuracy WORK_DIRECTORY/left-out.csv     after python -m pretraining
python -m benchmarks.pretrained speed DIRECTORY...                       of WAV files
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import click
import numpy as np
import polars as pl
import soundfile
import torch

from benchmarks.distill_mos import load_distill_mos
from benchmarks.harness import describe_machine, measure_seconds, print_row, run_isolated
from benchmarks.predict import time_scoring
from calmos_cache import load_model
from calmos_cache.models.location import PRETRAINED_NAMES
from calmos_cache.runtime.capabilities import has_bfloat16
from calmos_cache.runtime.process import configure_process

_START_UP_ROUNDS = 5


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.argument("table", type=click.Path(exists=True, path_type=Path))
def accuracy(table):
    """Utterance SRCC on each left-out corpus. Distill-MOS was trained on BVCC, so only its test split counts."""
    is_bvcc = pl.col("corpus") == "bvcc"
    clips = pl.read_csv(table).filter(~is_bvcc | (pl.col("split") == "test"))
    clips = clips.with_columns(pl.Series("Distill-MOS", load_distill_mos()(clips["file"])))
    names = [*PRETRAINED_NAMES, "Distill-MOS"]
    correlations = [pl.corr("mos", name, method="spearman").alias(name) for name in names]
    rows = clips.group_by("corpus", maintain_order=True).agg(pl.len(), *correlations)
    unseen_rows = rows.filter(~is_bvcc)
    mean_row = "**Mean**", unseen_rows["len"].sum(), *unseen_rows[names].mean().row(0)
    bvcc_row = "bvcc's test split, which Distill-MOS was trained for", *rows.filter(is_bvcc).row(0)[1:]
    print_row("Left-out corpus", "Clips", *names, header=True)
    for label, clip_count, *values in [*unseen_rows.rows(), mean_row, bvcc_row]:
        print_row(label, clip_count, *(f"{value:.3f}" for value in values))


def load_pretrained(name, precision):
    configure_process()
    return load_model(name, device="cpu", precision=precision).predict


def sample_paths(directory, seconds):
    paths = np.random.default_rng(0).permutation(sorted(directory.rglob("*.wav"))).tolist()
    durations = np.cumsum([soundfile.info(path).duration for path in paths])
    count = min(len(paths), 1 + durations.searchsorted(seconds))
    return paths[:count], durations[count - 1]


def time_start_up(path):
    """Return the best seconds of our command and of the script. They alternate, after one run that fills caches."""
    commands = ["calmos_cache", "predict", "fast", path, "--device", "cpu"], ["benchmarks.distill_mos", path]
    with tempfile.TemporaryDirectory() as memo_directory:
        environment = os.environ | {"CALMOS_MEMO_DIR": memo_directory}
        run = partial(subprocess.run, env=environment, check=True, capture_output=True)
        calls = [partial(run, [sys.executable, "-m", *arguments]) for arguments in commands]
        return np.min([list(map(measure_seconds, calls)) for _ in range(1 + _START_UP_ROUNDS)][1:], axis=0)


@main.command()
@click.argument("directories", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--seconds", default=100.0, help="Of audio from each directory.")
def speed(directories, seconds):
    """Audio seconds a second from files to scores, without loading, and the seconds of a whole one-clip command."""
    dtypes = [torch.float32, torch.bfloat16] if has_bfloat16("cpu") else [torch.float32]
    contenders = {"fast": ("fast", "auto"), "fast, fp32": ("fast", "fp32"), "default": ("default", "auto")}
    print(describe_machine("cpu"))
    print_row(
        "Audio", "Distill-MOS", *contenders, "fast / Distill-MOS", "fast's largest difference from fp32", header=True
    )
    for directory in directories:
        paths, duration = sample_paths(directory, seconds)

        def measure_rate(load, *arguments, paths=paths, duration=duration):
            (_, scoring_seconds, scores), _ = run_isolated(time_scoring, load, paths, "cpu", *arguments)
            return duration / scoring_seconds, scores

        baseline_rate = max(measure_rate(load_distill_mos, dtype)[0] for dtype in dtypes)
        rates, scores = zip(*(measure_rate(load_pretrained, *values) for values in contenders.values()), strict=True)
        ratio = f"**{rates[0] / baseline_rate:.2f}**"
        label = f"{directory.name}: {len(paths)} clips of {duration / len(paths):.1f} s"
        print_row(
            label,
            *(f"{rate:.1f}" for rate in [baseline_rate, *rates]),
            ratio,
            f"{abs(scores[0] - scores[1]).max():.3f}",
        )
    (path,), duration = sample_paths(directories[0], 0)
    ours, theirs = time_start_up(path)
    print_row("From process start", "A Distill-MOS script, s", "`predict fast`, s", "Ratio", header=True)
    print_row(f"One clip of {duration:.1f} s", f"{theirs:.2f}", f"{ours:.2f}", f"**{theirs / ours:.2f}**")


if __name__ == "__main__":
    main()
