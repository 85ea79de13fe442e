import numpy as np
import pytest

from calmos_cache import open_cache
from calmos_cache.evaluation.metrics import Ratings
from calmos_cache.training.recipes import Recipe
from calmos_cache.training.task import TrainingTask
from tests.support import write_synthetic_features


@pytest.fixture
def states(cache_directory):
    return write_synthetic_features(cache_directory)


@pytest.fixture
def task(states):
    features = open_cache().features("corpus", "synthetic")
    mos, rows = features.clips["mos"].to_numpy(), np.arange(150)
    ratings, recipe = Ratings(mos[90:120], [None] * 30), Recipe(epochs=3, lr=1e-2)
    return TrainingTask([features], rows[:90], mos[:90], rows[90:120], ratings, rows[120:], recipe, "cpu")
