"""A new head needs only its own module and one entry in METHODS."""

import numpy as np
import pytest
import torch

from calmos_cache import extract, load_model, probe
from calmos_cache.models.head import Head, train_heads
from calmos_cache.models.methods import METHODS, Method
from calmos_cache.models.serialization import read_model
from calmos_cache.training.batches import MeanLoader


class LayerAverage(Head):
    def __init__(self, layer_count, width, generator):
        super().__init__()
        self.weight = torch.nn.Parameter(0.01 * torch.randn(width, generator=generator))
        self.bias = torch.nn.Parameter(torch.tensor(3.0))

    def forward(self, means, dropout=None):  # [layers, clips, width] -> [1, clips]
        return means.mean(0, keepdim=True) @ self.weight + self.bias


def fit_layer_average(task, seeds, report_progress):
    (features,) = task.features
    loader = MeanLoader(features, range(features.layers), task.device)
    return train_heads(LayerAverage, loader, task, seeds, report_progress)


def test_registered_head_trains_saves_loads_and_predicts(label_table, backbone, tmp_path, monkeypatch):
    monkeypatch.setitem(METHODS, "average", Method(LayerAverage, fit_layer_average, is_default=False))
    extract(label_table, backbone, frames="none", precision="fp32")
    results = probe("corpus", out=tmp_path / "out", method="average", recipe="paper", epochs=3, lr=1e-2)
    (directory,) = (tmp_path / "out" / "models").iterdir()
    head, config = read_model(directory)
    assert (type(head), config.method) == (LayerAverage, "average")
    assert head.bias != 3

    expected = results.predictions.filter(split="test")
    paths = [label_table.parent / clip_id for clip_id in expected["id"]]
    actual = load_model(directory, backbone, cache=tmp_path / "cache").predict(paths)
    assert np.ptp(actual) > 1e-3
    assert actual == pytest.approx(expected["prediction"].to_numpy(), abs=1e-5)
