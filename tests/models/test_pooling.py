import math
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from calmos_cache import CalmosError
from calmos_cache.common.precision import Precision
from calmos_cache.models import pooling, ridge
from calmos_cache.models.methods import METHODS
from calmos_cache.models.pooling import AdaptersAndMean, MlpHead, WeightedSum
from calmos_cache.training import batches, loop
from calmos_cache.training.recipes import Recipe, make_recipe
from calmos_cache.training.task import TrainingTask
from tests.models.reference import ReferenceModel


def build_models(method, features):
    """Return a head, its loader, and the reference model with the same weights."""
    generator, layer = torch.Generator().manual_seed(0), {"ll": 3, "bl": 1}.get(method)
    if method == "am":
        model = AdaptersAndMean(4, 16, generator)
        loader = batches.FrameLoader(features.create_frame_reader(), None, "cpu")
    elif method == "ws":
        model, loader = WeightedSum(4, 16, generator), batches.MeanLoader(features, range(4), "cpu")
    else:
        model, loader = MlpHead(1, 16, generator), batches.MeanLoader(features, [layer], "cpu")
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn(parameter.shape, generator=generator)
    return model, loader, ReferenceModel(method, 4, 16, layer).copy_parameters(model)


@pytest.mark.parametrize("from_disk", [False, True])
@pytest.mark.parametrize("method", ["ll", "bl", "ws", "am"])
def test_outputs_and_gradients_match_reference(task, states, monkeypatch, method, from_disk):
    if from_disk:
        monkeypatch.setattr(batches, "RESIDENT_BYTES", 0)
        monkeypatch.setattr(batches, "CHUNK_FRAMES", 50)  # enough chunks to be recomputed
    model, loader, reference = build_models(method, task.features[0])
    rows, dropout = np.array([5, 140, 33, 2, 71, 98, 12, 60, 61]), torch.rand(9, 16).round()
    actual = model(loader.load_batch(rows[None]), dropout[None])[0]
    expected = reference([states[row] for row in rows], dropout)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)
    for outputs in (actual, expected):
        (outputs - 3).square().mean().backward()
    for parameter, reference_parameter in reference.pair_parameters(model):
        torch.testing.assert_close(
            parameter.grad.view_as(reference_parameter), reference_parameter.grad, atol=1e-5, rtol=1e-4
        )


@pytest.mark.parametrize("method", ["ll", "ws", "am"])
def test_training_matches_reference_loop(task, states, monkeypatch, method):
    monkeypatch.setattr(loop.Trainer, "_sample_dropout_mask", lambda self, clip_count: torch.ones(1, clip_count, 16))
    model, loader, reference = build_models(method, task.features[0])
    task = replace(task, val=task.val[:0], val_ratings=None, train_mos=3 * task.train_mos)  # large enough to clip
    loop.train_members(model, loader, task, [0], lambda increment: None)

    optimizer = torch.optim.AdamW(reference.parameters(), betas=(0.9, 0.98), eps=1e-8, weight_decay=1e-6)
    random, norms = np.random.default_rng(0), []
    for _ in range(3):
        for rows in np.split(random.permutation(90), [64]):
            optimizer.param_groups[0]["lr"] = np.interp(len(norms), [0, 500], [2e-3, 1e-2])
            optimizer.zero_grad()
            targets = torch.tensor(task.train_mos[rows]).float()
            torch.nn.functional.mse_loss(reference([states[row] for row in rows]), targets).backward()
            norms.append(torch.nn.utils.clip_grad_norm_(reference.parameters(), 10))
            optimizer.step()
    assert max(norms) > 10
    for parameter, reference_parameter in reference.pair_parameters(model):
        torch.testing.assert_close(parameter.view_as(reference_parameter), reference_parameter, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("precision", [Precision.FP32, Precision.BF16])
@pytest.mark.parametrize("member_count", [1, 3])
def test_closed_form_gradients_match_autograd(member_count, precision, device, bfloat16_cpu):
    generator = torch.Generator().manual_seed(0)
    head = MlpHead(1, 16, *[generator] * member_count).to(device)
    head.set_precision(precision)
    for parameter in head.parameters():
        parameter.data += 0.2 * torch.randn(parameter.shape, generator=generator).to(device)
    means = torch.randn(member_count, 9, 16, generator=generator).to(device)
    dropout = 2 * torch.rand(1, 9, 16, generator=generator).round().to(device)
    expected = torch.autograd.grad((head(means, dropout) - 3).square().sum(), list(head.parameters()))
    head.backpropagate(means, dropout, lambda outputs: 2 * (outputs - 3))
    for parameter, gradient in zip(head.parameters(), expected, strict=True):
        assert parameter.grad.is_contiguous()  # the fused optimizer ignores strides
        assert (parameter.grad - gradient).norm() < (1e-5 if precision == Precision.FP32 else 1e-2) * gradient.norm()


def test_parameter_count_and_initialization_match_paper():
    with torch.device("meta"):
        assert sum(p.numel() for p in AdaptersAndMean(25, 1024, torch.Generator()).parameters()) == 53_581_825
    head = MlpHead(1, 256, torch.Generator().manual_seed(0))
    expected = torch.nn.init.kaiming_uniform_(torch.empty(256, 256), generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(head.hidden_weight[0], expected)
    assert not head.hidden_bias.any()


def test_lr_schedule_warms_up_and_decays():
    rates = [make_recipe("paper", epochs=1501).get_lr(step, 1) for step in (0, 250, 500, 1000, 1500)]
    assert rates == pytest.approx([1e-5, 3e-5, 5e-5, 3e-5, 1e-5])
    assert np.argmax([make_recipe("default").get_lr(step, 2) for step in range(200)]) == 20


@pytest.mark.parametrize(
    ("method", "recipe", "lr", "expected_peak_lrs"),
    [
        ("ws", "default", None, [5e-4, 2e-4, 5e-5, 5e-5]),
        ("ws", "default", 5e-5, [5e-5] * 4),
        ("ws", "paper", None, [5e-5] * 4),
        ("ft", "default", None, [5e-5] * 4),
        ("transformer", "default", None, [1e-4] * 4),
    ],
)
def test_short_epochs_raise_only_default_head_lr(method, recipe, lr, expected_peak_lrs):
    recipe = METHODS[method].adapt_recipe(make_recipe(recipe, lr=lr, epochs=600))
    actual = [max(recipe.get_lr(step, steps) for step in range(600)) for steps in (1, 5, 20, 80)]
    assert actual == pytest.approx(expected_peak_lrs)


def test_dropout_mask_has_expected_rate_and_mean(task):
    trainer = loop.Trainer(MlpHead(1, 1001, torch.Generator()), batches.BatchLoader(), task, [0])
    mask = trainer._sample_dropout_mask(333)
    assert (mask == 0).float().mean() == pytest.approx(0.1, abs=0.003)
    assert mask.mean() == pytest.approx(1, abs=0.003)


def test_early_stopping_ignores_tiny_improvements_and_restores_best_epoch(task, monkeypatch):
    scores, recorded_outputs = iter([-math.inf, 0.5, 0.8, 0.7, 0.80005, 0.6, 0.9]), []

    def get_next_score(self, outputs):
        recorded_outputs.append(outputs)
        return next(scores)

    monkeypatch.setattr(TrainingTask, "compute_selection_score", get_next_score)
    model, loader, _ = build_models("ll", task.features[0])
    task = replace(task, recipe=Recipe(epochs=50, patience=3, lr=1e-2))
    (result,) = loop.train_members(model, loader, task, [0], lambda increment: None)
    assert (result.details.epoch, len(result.details.selection_scores)) == (5, 6)
    np.testing.assert_array_equal(loop.predict_outputs(model, loader, task.val)[0], recorded_outputs[4])


def test_layer_error_cancels_concurrent_layers(task, monkeypatch):
    monkeypatch.setattr(ridge, "partition_cores", ThreadPoolExecutor)
    monkeypatch.setattr(TrainingTask, "sweep_layers", [0, 1])
    barrier = threading.Barrier(2)

    def fit_layer(layer, report_progress):
        barrier.wait()
        if not layer:
            raise CalmosError("diverged")
        while True:
            report_progress(0)

    with pytest.raises(CalmosError, match="diverged"):
        ridge.map_layers(task, fit_layer, lambda increment: None)


@pytest.mark.parametrize("member_count", [3, 8])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_batched_members_match_sequential_training(task, monkeypatch, device, member_count):
    task = replace(task, recipe=Recipe(epochs=8, patience=2, lr=3e-2))
    sequential_fits = list(pooling.fit_best_layer(task, [0, 1], lambda increment: None))
    monkeypatch.setattr(pooling, "get_max_member_count", lambda task: member_count)
    monkeypatch.setattr(pooling, "has_onednn", lambda device: True)  # otherwise each core fits one layer
    batched_fits = list(pooling.fit_best_layer(replace(task, device=device), [0, 1], lambda increment: None))
    for expected, actual in zip(sequential_fits, batched_fits, strict=True):
        assert (actual.layer, actual.details.epoch) == (expected.layer, expected.details.epoch)
        np.testing.assert_allclose(
            list(expected.layer_outputs.values()), list(actual.layer_outputs.values()), atol=1e-3
        )


def test_frame_samples_are_random_unbiased_and_identical_from_disk(task, states, monkeypatch):
    def draw_samples():
        loader, random = batches.FrameLoader(task.features[0].create_frame_reader(), 8, "cpu"), np.random.default_rng(0)
        return torch.stack([loader.load_batch(np.array([[7, 9]]), random).chunks[0].load() for _ in range(500)]).float()

    resident = draw_samples()
    monkeypatch.setattr(batches, "RESIDENT_BYTES", 0)
    assert torch.equal(resident, draw_samples())
    assert not torch.equal(resident[0], resident[1])
    np.testing.assert_allclose(resident[:, :, 8:].mean((0, 2)), states[9].astype(np.float32).mean(1), atol=0.06)


def test_calibration_matches_least_squares_and_shrinks_insignificant_corrections(task):
    mos, noise = task.val_ratings.mos, np.random.default_rng(0).normal(0, 0.1, 30)
    fitted, shrunk = (replace(task, recipe=Recipe(calibration=kind)) for kind in ("fitted", "shrunk"))
    drifted = 0.5 * mos + noise - 1
    np.testing.assert_allclose(fitted.fit_calibration(drifted), np.polyfit(drifted, mos, 1))
    np.testing.assert_allclose(shrunk.fit_calibration(drifted), np.polyfit(drifted, mos, 1), rtol=0.02)
    assert shrunk.fit_calibration(mos + noise) == (1, 0) != fitted.fit_calibration(mos + noise)
    assert fitted.fit_calibration(-mos)[0] == fitted.fit_calibration(np.ones(30))[0] == 1


def test_disk_epoch_yields_each_clip_once_with_correct_means(task, monkeypatch):
    monkeypatch.setattr(batches, "RESIDENT_BYTES", 4 * 4 * 16 * 30)  # 30 clips
    monkeypatch.setattr(batches, "_SHUFFLE_RUN_CLIPS", 4)
    features, random = task.features[0], np.random.default_rng(0)
    loader = batches.MeanLoader(features, range(4), "cpu")
    epochs = []
    for _ in range(2):
        rows = task.train[loader.shuffle_rows(task.train, random, 7)]
        epochs.append(rows)
        means = [loader.load_batch(rows[None, start : start + 7], random) for start in range(0, 90, 7)]
        np.testing.assert_array_equal(torch.cat(means, 1).transpose(0, 1), features.mean[rows])
        loader.load_batch(task.val[None])
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(task.train)
    assert set(epochs[0][:28]) != set(epochs[1][:28])


@pytest.mark.parametrize("finite_epoch_count", [0, 2])
def test_divergence_restores_best_earlier_epoch(task, caplog, monkeypatch, finite_epoch_count):
    model, loader, _ = build_models("ll", task.features[0])
    steps, scores, record_score = [], [], loop.TrainingHistory.record_score

    def spy_on_score(history, score):
        scores.append(score)
        return record_score(history, score)

    monkeypatch.setattr(loop.TrainingHistory, "record_score", spy_on_score)

    def inject_nan(increment):
        steps.append(increment)
        if len(steps) == 2 * finite_epoch_count + 1:
            model.hidden_weight.data.fill_(math.nan)

    if not finite_epoch_count:
        with pytest.raises(CalmosError, match="diverged"):
            loop.train_members(model, loader, task, [0], inject_nan)
        return
    (result,) = loop.train_members(model, loader, task, [0], inject_nan)
    assert len(result.details.selection_scores) == finite_epoch_count
    assert task.compute_selection_score(loop.predict_outputs(model, loader, task.val)[0]) == max(scores)
    assert "diverged" in caplog.text
