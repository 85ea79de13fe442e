"""Compares rules for an ensemble's weights, on seeded resplits of each corpus's training and validation clips.

No test clip is read.

python -m benchmarks.ensemble bvcc brspeech-sample codec-mushra p835-noise --backbone w2v-bert-2.0
"""

import click
import numpy as np
from scipy import stats

from benchmarks.harness import print_row
from calmos_cache import open_cache
from calmos_cache.evaluation.metrics import Ratings
from calmos_cache.models.methods import METHODS
from calmos_cache.models.stacking import fit_weights
from calmos_cache.training.calibration import adapt_calibration
from calmos_cache.training.recipes import make_recipe
from calmos_cache.training.task import TRAINING_SCALE, TrainingTask, calibrate_outputs, rescale_scores

HELD_OUT_FRACTION = 0.18  # of the units, for validation and again for testing


def select_best_member(scores, mos):
    correlations = [stats.spearmanr(column, mos).statistic for column in scores.T]
    return np.eye(scores.shape[1])[np.nanargmax(correlations)]


# Each maps the validation scores [clips, members] and labels to weights.
RULES = {
    "The best member on validation data": select_best_member,
    "Equal weights": lambda scores, mos: np.full(scores.shape[1], 1 / scores.shape[1]),
    "Least squares, with no prior": lambda scores, mos: fit_weights(scores - mos[:, None], prior_clip_count=0),
    "`ensemble`": lambda scores, mos: fit_weights(scores - mos[:, None]),
}


def run_trial(features, revision, methods, seed):
    """Return each rule's MSE on 1 to 5 and its SRCC, on the resplit's test clips."""
    clips = features.clips
    mos = rescale_scores(clips["mos"].to_numpy(), revision.scale, TRAINING_SCALE)
    rows = np.flatnonzero(clips["split"] != "test")
    units = clips["system" if revision.split_by == "system" else "digest"].to_numpy()
    shuffled = np.random.default_rng(seed).permutation(np.unique(units[rows]))
    count = max(round(len(shuffled) * HELD_OUT_FRACTION), 1)
    val, test, train = (rows[np.isin(units[rows], part)] for part in np.split(shuffled, [count, 2 * count]))
    ratings = Ratings(mos[val], clips["system"].gather(val).to_list(), list(units[val]))
    columns = []
    for method in map(METHODS.get, methods):
        recipe = adapt_calibration(method.adapt_recipe(make_recipe("default").resolve_precision(False)), ratings)
        task = TrainingTask([features], train, mos[train], val, ratings, test, recipe, "cpu")
        outputs = next(method.fit(task, [0], lambda amount: None)).outputs
        columns.append(calibrate_outputs(outputs, task.fit_calibration(outputs), TRAINING_SCALE))
    val_scores, test_scores = np.split(np.column_stack(columns), [len(val)])
    predictions = [test_scores @ rule(val_scores, mos[val]) for rule in RULES.values()]
    return [(np.square(row - mos[test]).mean(), stats.spearmanr(row, mos[test]).statistic) for row in predictions]


@click.command(help=__doc__)
@click.argument("corpora", nargs=-1, required=True)
@click.option("--backbone", required=True)
@click.option("--cache")
@click.option("--method", "methods", multiple=True, default=["ridge", "linear", "kernel", "ll", "ws"])
@click.option("--splits", "split_count", default=12)
def main(corpora, backbone, cache, methods, split_count):
    cache, means = open_cache(cache), []
    for corpus in corpora:
        features, revision = cache.features(corpus, backbone), cache.load_revision(corpus)
        means.append(np.mean([run_trial(features, revision, methods, seed) for seed in range(split_count)], 0))
    print_row("MSE / SRCC", *corpora, header=True)
    for title, by_corpus in zip(RULES, np.swapaxes(means, 0, 1), strict=True):
        print_row(title, *(f"{mse:.3f} / {srcc:.3f}" for mse, srcc in by_corpus))


if __name__ == "__main__":
    main()
