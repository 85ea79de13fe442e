"""Select a recipe by leaving out each corpus in turn."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from pretraining.data import RatedCorpus
from pretraining.recipe import RidgeRecipe, TrainingSet, predict_scores


@dataclass(frozen=True)
class Trial:
    recipe: RidgeRecipe
    outputs: list[np.ndarray]  # for each corpus, from a head that was trained without it
    correlations: np.ndarray  # [corpora]: utterance SRCC


def run_trials(corpora: Sequence[RatedCorpus], recipes: Iterable[RidgeRecipe]) -> list[Trial]:
    outputs: dict[RidgeRecipe, list[np.ndarray]] = {recipe: [] for recipe in recipes}
    for left_out in corpora:
        training_set = TrainingSet([corpus for corpus in corpora if corpus is not left_out])
        for recipe, arrays in outputs.items():
            arrays.append(predict_scores(training_set.fit_head(recipe), left_out).double().numpy())
    trials = []
    for recipe, arrays in outputs.items():
        correlations = [stats.spearmanr(x, corpus.scores).statistic for x, corpus in zip(arrays, corpora, strict=True)]
        trials.append(Trial(recipe, arrays, np.array(correlations)))
    return trials


def select_trial(trials: Sequence[Trial], ignored_index: int | None = None) -> Trial:
    """Return the trial with the highest mean SRCC, over all corpora or without that of `ignored_index`."""
    ignored_indices = [] if ignored_index is None else [ignored_index]
    return max(trials, key=lambda trial: np.delete(trial.correlations, ignored_indices).mean())
