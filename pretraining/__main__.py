"""Rebuild the pretrained models: python -m pretraining CORPORA_DIRECTORY WORK_DIRECTORY

CORPORA_DIRECTORY has the directories bvcc, codec-mushra, p835-noise and brspeech-sample. WORK_DIRECTORY receives the
features, and left-out.csv with each clip's scores from models that were trained without its corpus.
"""

from itertools import chain, product
from pathlib import Path

import click
import numpy as np
import polars as pl

from calmos_cache.models.location import PRETRAINED_DIRECTORY
from calmos_cache.runtime.process import configure_process
from pretraining.data import BLOCK_COUNT, load_corpora
from pretraining.export import write_model
from pretraining.recipe import RidgeRecipe
from pretraining.selection import run_trials

# Layers 0 and 1 lower the accuracy on other corpora.
CANDIDATES = {
    "default": [RidgeRecipe(2, BLOCK_COUNT, *values) for values in product((1, 3, 10), (0, 0.3, 1), (0, 1, 2))],
    "fast": [RidgeRecipe(2, 3, *values) for values in product((1, 3, 10), (0, 0.3, 1))],
}


@click.command(help=__doc__)
@click.argument("corpora_directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("work_directory", type=click.Path(file_okay=False, path_type=Path))
def main(corpora_directory: Path, work_directory: Path) -> None:
    configure_process()
    corpora = load_corpora(corpora_directory, work_directory)
    trials = run_trials(corpora, chain(*CANDIDATES.values()))
    for trial in trials:
        click.echo(f"{trial.recipe}: SRCC {trial.correlations.round(3)}, mean {trial.correlations.mean():.3f}")
    table = pl.concat(corpus.clips.select("file", "split", "mos", corpus=pl.lit(corpus.name)) for corpus in corpora)
    for name, recipes in CANDIDATES.items():
        candidates = [trial for trial in trials if trial.recipe in recipes]
        selected = write_model(PRETRAINED_DIRECTORY / name, corpora, candidates, prefers_int8=name == "fast")
        table = table.with_columns(pl.Series(name, np.concatenate(selected.outputs)))
        click.echo(f"{name}: {selected.recipe}")
    table.write_csv(work_directory / "left-out.csv")


if __name__ == "__main__":
    main()
