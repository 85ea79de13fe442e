"""Write a selected recipe's model directory, with uncertainty and metrics from the left-out corpora."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from calmos_cache import __version__
from calmos_cache.common.clip_usage import ClipUsage
from calmos_cache.common.precision import Precision
from calmos_cache.evaluation.metrics import Ratings
from calmos_cache.evaluation.results import ResultRow, ScoredSplit
from calmos_cache.extraction.backbone import find_backbone
from calmos_cache.models.config import BackboneEntry, FeatureProvenance, ModelConfig, PredictionInterval
from calmos_cache.models.ridge import standardize_columns
from calmos_cache.models.serialization import write_description, write_weights
from calmos_cache.models.uncertainty import COVERAGE, OutlierDetector
from calmos_cache.store.layout import FeatureSpec
from calmos_cache.training.recipes import Recipe
from calmos_cache.training.task import TRAINING_SCALE, FitDetails
from pretraining.card import render_card
from pretraining.data import BACKBONE, RatedCorpus
from pretraining.recipe import TrainingSet
from pretraining.selection import Trial, select_trial

_FAMILIAR_FRACTION = 0.99  # of the left-out clips


def write_model(directory: Path, corpora: Sequence[RatedCorpus], trials: Sequence[Trial], prefers_int8: bool) -> Trial:
    """Train the best recipe of `trials` on all corpora that allow it, and return its trial."""
    trial, training_corpora = select_trial(trials), [corpus for corpus in corpora if corpus.copies]
    recipe, scores = trial.recipe, [outputs.clip(*TRAINING_SCALE) for outputs in trial.outputs]
    errors = [abs(predicted - corpus.scores.numpy()) for predicted, corpus in zip(scores, corpora, strict=True)]
    radius = _compute_pooled_quantile(errors, COVERAGE / 100)  # the errors include each corpus's offset
    digests = frozenset(digest for corpus in training_corpora for digest in corpus.clips["digest"])
    head, detector = TrainingSet(corpora).fit_head(recipe), _fit_outlier_detector(corpora, recipe.max_layer + 1)
    directory.mkdir(parents=True, exist_ok=True)
    config = ModelConfig(
        name=directory.name,
        corpus="+".join(corpus.name for corpus in training_corpora),
        method="linear",
        layer=None,
        max_layer=recipe.max_layer,
        scale=TRAINING_SCALE,
        recipe=Recipe("pretrained"),
        features_from=FeatureProvenance(means=[{str(FeatureSpec.for_means(Precision.FP32, 1)): len(digests)}]),
        protocol="lodo",
        case=None,
        where=[],
        unseen=[corpus.name for corpus in corpora if not corpus.copies],
        folds=0,
        revisions={corpus.name: corpus.revision for corpus in training_corpora},
        version=__version__,
        details=FitDetails(),
        backbones=[BackboneEntry.from_feature_set(find_backbone(BACKBONE).load_feature_set(directory))],
        frame_dtype=None,
        calibration=(1, 0),
        interval=PredictionInterval(COVERAGE / 100, radius, sum(map(len, errors)), len(errors)),
        metrics=[row for pair in zip(corpora, scores, strict=True) for row in _compute_metrics(*pair)],
        weights=write_weights(directory, head, detector),
        clip_usage=ClipUsage(digests),
        default_precision=Precision.BF16,
        prefers_int8=prefers_int8,
    )
    coverages = [float(np.mean(values <= radius)) for values in errors]
    nested_correlations = [select_trial(trials, index).correlations[index] for index in range(len(corpora))]
    write_description(directory, config, render_card(config, recipe, coverages, float(np.mean(nested_correlations))))
    return trial


def _compute_pooled_quantile(values_by_corpus: Sequence[np.ndarray], fraction: float) -> float:
    """Corpora weigh equally, whatever their sizes."""
    weights = np.concatenate([np.full(len(values), 1 / len(values)) for values in values_by_corpus])
    return float(np.quantile(np.concatenate(values_by_corpus), fraction, weights=weights, method="inverted_cdf"))


def _compute_metrics(corpus: RatedCorpus, scores: np.ndarray) -> list[ResultRow]:
    ratings, unknown = Ratings(corpus.scores.numpy(), corpus.clips["system"].to_list()), np.full(len(scores), np.nan)
    return [
        ScoredSplit((corpus.name, "test", level), False, ratings, scores, unknown).result for level in ratings.levels
    ]


def _fit_outlier_detector(corpora: Sequence[RatedCorpus], layer_count: int) -> OutlierDetector:
    """Users' audio is another corpus, so the threshold comes from the distances of left-out corpora."""

    def fit_unscaled(included: Sequence[RatedCorpus]) -> OutlierDetector:
        means = torch.cat([corpus.means[:, :layer_count] for corpus in included if corpus.copies])
        return OutlierDetector(torch.tensor(0), *standardize_columns(means.flatten(1)))

    distances = []
    for left_out in corpora:
        detector = fit_unscaled([corpus for corpus in corpora if corpus is not left_out])
        distances.append(np.array([detector.compute_distance([x[:layer_count]]) for x in left_out.means.numpy()]))
    detector = fit_unscaled(corpora)
    return replace(detector, gain=detector.gain / _compute_pooled_quantile(distances, _FAMILIAR_FRACTION))
