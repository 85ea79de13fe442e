"""Measures `probe --from` against training from scratch, on seeded samples of a few clips of each cached corpus.

Every other clip of the corpus is tested. The prior is --from, or else `linear` pooled over the other corpora.

python -m benchmarks.adaptation bvcc brspeech-sample codec-mushra p835-noise --backbone w2v-bert-2.0
"""

import tempfile
from itertools import product
from pathlib import Path

import click
import numpy as np
from scipy import stats

from benchmarks.harness import print_row
from calmos_cache import open_cache, probe
from calmos_cache.models.head import compute_outputs
from calmos_cache.models.methods import METHODS
from calmos_cache.studies.priors import load_prior
from calmos_cache.training.recipes import Recipe
from calmos_cache.training.task import TrainingTask

ADAPTABLE_METHODS = [name for name, method in METHODS.items() if method.accepts_prior]


def train_prior(cache, corpora, backbone):
    with tempfile.TemporaryDirectory() as directory:
        results = probe(corpora, backbone, out=directory, cache=cache.root, method="linear", protocol="pooled")
        return load_prior(Path(directory, "models", results.records[0].name), cache.root)


def run_trial(features, rows, prior, clip_count, seed):
    """Return the test SRCC of the prior alone, and of each method from scratch and adapted."""
    mos = features.clips["mos"].to_numpy()
    train, test = np.split(np.random.default_rng(seed).permutation(rows), [clip_count])
    task = TrainingTask([features], train, mos[train], test[:0], None, test, Recipe(), "cpu")
    outputs = [compute_outputs(prior.head, features, test, prior.entry.layers)]
    for method in map(METHODS.get, ADAPTABLE_METHODS):
        outputs.append(next(method.fit(task, [0], lambda amount: None)).outputs)
        outputs.append(next(prior.fit_adapted(method, task, None, [0], lambda amount: None)).outputs)
    return [stats.spearmanr(values, mos[test]).statistic for values in outputs]


@click.command(help=__doc__)
@click.argument("corpora", nargs=-1, required=True)
@click.option("--backbone", required=True)
@click.option("--cache")
@click.option("--from", "start", metavar="MODEL", help="The prior. Clips that it learned from are omitted.")
@click.option("--clips", "clip_counts", multiple=True, default=[25, 50])
@click.option("--splits", "split_count", default=20)
def main(corpora, backbone, cache, start, clip_counts, split_count):
    cache = open_cache(cache)
    scores = {clip_count: {} for clip_count in clip_counts}
    for corpus in corpora:
        features, others = cache.features(corpus, backbone), [name for name in corpora if name != corpus]
        prior = load_prior(start, cache.root) if start else train_prior(cache, others, backbone)
        if prior.backbone.id != features.feature_set.id:
            raise click.BadParameter(f"{start} was not trained on {backbone}.", param_hint="--from")
        used_digests = prior.clip_usage.trained | prior.clip_usage.validated
        rows = np.flatnonzero([digest not in used_digests for digest in features.clips["digest"]])
        if len(rows) < 2 * max(clip_counts):
            raise click.BadParameter(f"{corpus} has only {len(rows)} clips that the prior has not seen.")
        for clip_count in clip_counts:
            trials = [run_trial(features, rows, prior, clip_count, seed) for seed in range(split_count)]
            scores[clip_count][corpus] = np.mean(trials, 0)

    headings = (f"`{name}` {origin}" for name, origin in product(ADAPTABLE_METHODS, ["from scratch", "adapted"]))
    print_row("Rated clips", "Mean utterance SRCC on", "The prior alone", *headings, header=True)
    for clip_count, by_corpus in scores.items():
        for corpus, values in (by_corpus | {"Mean": np.mean(list(by_corpus.values()), 0)}).items():
            print_row(clip_count, corpus, *(f"{value:.3f}" for value in values))


if __name__ == "__main__":
    main()
