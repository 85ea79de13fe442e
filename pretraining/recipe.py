"""Ridge regression on several listening tests at once, with synthetic constraints."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from calmos_cache.backbones.products import compute_gram
from calmos_cache.models.linear import AllLayerLinear
from pretraining.data import RatedCorpus

_SCORE_DEVIATION = 0.9  # of a typical listening test on the scale 1 to 5
_BURST_WEIGHT = 2
_BEST_LAYER = 3  # alone, on left-out corpora


@dataclass(frozen=True)
class RidgeRecipe:
    first_layer: int  # earlier ones get no weight
    max_layer: int
    penalty: float  # times the width
    copy_weight: float  # of a degraded copy's constraint, relative to a rated clip
    depth_decay: float = 0  # the exponent by which deeper layers are penalized more

    def get_layer_variances(self) -> Tensor:
        """The prior variance of each layer's weights, from `first_layer` on. They sum to 1."""
        depths = torch.arange(self.first_layer, self.max_layer + 1)
        variances = (depths / _BEST_LAYER).clamp_min(1) ** -self.depth_decay
        return variances / variances.sum()


class TrainingSet:
    """The rows of the regression. Each layer's Gram matrix is computed once, for all recipes."""

    def __init__(self, corpora: Sequence[RatedCorpus]) -> None:
        """Corpora without constraints only validate, and are ignored."""
        rated, copies, bursts = [], [], []
        self._centers, self._mean_scores = [], []
        for corpus in corpora:
            if corpus.copies and corpus.bursts:
                self._centers.append(corpus.means.mean(0))
                self._mean_scores.append(corpus.scores.mean())
                # Each test has its own offset and scale, so only standardized differences within it count.
                targets = (corpus.scores - corpus.scores.mean()) * _SCORE_DEVIATION / corpus.scores.std()
                rated.append((corpus.means - self._centers[-1], targets))
                copies.append((corpus.copies.differences, corpus.copies.targets))
                bursts.append((corpus.bursts.differences, corpus.bursts.targets))
        self._row_counts = torch.tensor([sum(len(y) for _, y in group) for group in (rated, copies, bursts)])
        rows, self._targets = map(torch.cat, zip(*rated, *copies, *bursts, strict=True))
        self._gain = 1 / rows[: self._row_counts[0]].std(0)
        self._rows = (rows * self._gain).transpose(0, 1)  # [layers, rows, width]
        self._grams = torch.stack(list(map(compute_gram, self._rows)))

    def fit_head(self, recipe: RidgeRecipe) -> AllLayerLinear:
        layers = slice(recipe.first_layer, recipe.max_layer + 1)
        row_weights = torch.tensor([1, recipe.copy_weight, _BURST_WEIGHT]).repeat_interleave(self._row_counts)
        variances = recipe.get_layer_variances()
        gram = torch.tensordot(variances, self._grams[layers], 1).double()
        gram.diagonal().add_(recipe.penalty * self._gain.shape[1] / row_weights.clamp_min(1e-9))
        coefficients = torch.cholesky_solve(self._targets[:, None].double(), torch.linalg.cholesky(gram))[:, 0]
        weight = torch.zeros_like(self._gain[: layers.stop])
        weight[layers] = coefficients.float() @ self._rows[layers] * self._gain[layers] * variances[:, None]
        # The offset is the average of the tests' own.
        center = torch.stack(self._centers).mean(0)[: layers.stop]
        return AllLayerLinear(center, weight, torch.stack(self._mean_scores).mean())


def predict_scores(head: AllLayerLinear, corpus: RatedCorpus) -> Tensor:
    return head(corpus.means[:, : len(head.weight)].transpose(0, 1))[0]
