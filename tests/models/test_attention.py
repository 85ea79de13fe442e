"""The Transformer head and ViViT, against torch.nn layers and librosa."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from calmos_cache import extract, open_cache
from calmos_cache.backbones.autograd import DropoutSeed, TrainingKernels
from calmos_cache.backbones.kernels import Kernels
from calmos_cache.backbones.packing import Packing
from calmos_cache.common.precision import Precision
from calmos_cache.evaluation.metrics import Ratings
from calmos_cache.models import attention
from calmos_cache.models.methods import METHODS
from calmos_cache.training import loop
from calmos_cache.training.batches import CachedWindowLoader
from calmos_cache.training.recipes import make_recipe
from calmos_cache.training.task import TrainingTask
from tests.support import make_waveform, write_audio, write_synthetic_features

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
# Under one 5 s segment, on both sides of a token's first sample, exactly one, several, and two windows.
LENGTHS = [400, 31 * 256, 31 * 256 + 1, 79_800, 80_000, 80_001, 200_000, 500_000]


@pytest.fixture(autouse=True)
def shrink_models(monkeypatch):
    for name, value in {"FEED_FORWARD_WIDTH": 24, "VIVIT_WIDTH": 16, "VIVIT_LAYERS": 2}.items():
        monkeypatch.setattr(attention, name, value)


@pytest.fixture
def waves(tmp_path):
    waves = [make_waveform(length, seed) for seed, length in enumerate(LENGTHS)]
    for index, wave in enumerate(waves):
        write_audio(tmp_path / "clips" / f"{index}.wav", wave)
    return waves


def compute_librosa_segments(wave):
    librosa = pytest.importorskip("librosa")
    segments = np.pad(wave, (0, -len(wave) % 80_000)).reshape(-1, 80_000)
    return np.stack([librosa.feature.mfcc(y=y, sr=16_000, n_mfcc=40, n_fft=512, hop_length=256) for y in segments])


def apply_torch_layers(model, x, padding=None):
    """Return [time, width] from torch's forward pass."""
    for layer in model.layers:
        x = layer.eval()(x, src_key_padding_mask=padding)
    return x


def predict_scores(model, loader, rows):
    return loop.predict_outputs(model, loader, np.array(rows))[0]


def test_mfccs_match_librosa(waves, tmp_path):
    extract(tmp_path / "clips", "mfcc")
    features = open_cache().features("clips", "mfcc")
    for clip_id, wave in zip(features.ids, waves, strict=True):
        (actual,), expected = features.frames(clip_id), np.concatenate(compute_librosa_segments(wave), 1).T
        padded = np.pad(actual, [(0, len(expected) - len(actual)), (0, 0)], "edge")
        np.testing.assert_allclose(padded, expected, rtol=1e-3, atol=2e-3)  # stored as float16
        assert len(actual) <= 313 * (len(wave) // 80_000) + len(wave) % 80_000 // 256 + 3


def test_vivit_matches_convolution_and_masked_encoder(waves, tmp_path):
    extract(tmp_path / "clips", "mfcc")
    loader = attention.CachedClipLoader(open_cache().features("clips", "mfcc").create_frame_reader(), "cpu")
    model, expected = attention.Vivit(1, 40, torch.Generator().manual_seed(0)), []
    for wave in waves:
        x = torch.tensor(compute_librosa_segments(wave))
        x = (x - x.mean((1, 2), keepdim=True)) / x.std((1, 2), keepdim=True, correction=0)
        grid = model.embedding(x[:, None]).permute(0, 2, 3, 1)  # [segments, 4, 10, width]
        start_samples = 80_000 * torch.arange(len(x))[:, None, None] + 31 * 256 * torch.arange(10).expand(4, 10)
        padding = torch.cat([torch.tensor([False]), start_samples.flatten() >= len(wave)])
        expected.append(
            model.output(apply_torch_layers(model, torch.cat([model.cls, grid.flatten(0, 2)]), padding)[0]).item()
        )
    np.testing.assert_allclose(predict_scores(model, loader, range(len(waves))), expected, atol=1e-3)


@pytest.mark.parametrize("is_cpu", [True, False])
def test_transformer_outputs_and_gradients_match_torch(cache_directory, monkeypatch, is_cpu):
    monkeypatch.setattr(Kernels, "is_cpu", is_cpu)
    states, rows = write_synthetic_features(cache_directory), [5, 140, 33, 2]
    loader = CachedWindowLoader(open_cache().features("corpus", "synthetic").create_frame_reader([2]), "cpu")
    model = attention.TransformerHead(4, 16, torch.Generator().manual_seed(0))
    reference = deepcopy(model)
    ((indices, clips),) = loader.iterate_batches(np.array([rows]))
    frames = [torch.tensor(states[rows[index]][2]).float() for index in indices]
    actual, expected = (
        model(clips)[0],
        torch.cat([reference.output(apply_torch_layers(reference, x).mean(0)) for x in frames]),
    )
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)
    for outputs in (actual, expected):
        (outputs - 3).square().mean().backward()
    for parameter, reference_parameter in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(parameter.grad, reference_parameter.grad, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["transformer", "vivit"])
def test_clip_score_is_independent_of_batch(waves, tmp_path, backbone, method, device):
    name = "mfcc" if method == "vivit" else str(backbone)
    extract(tmp_path / "clips", name, device=device)
    reader = open_cache().features("clips", name).create_frame_reader([-1])
    head_class = METHODS[method].head_class
    loader, rows = head_class.loader_class(reader, device), np.arange(len(reader.clip_frame_counts))
    model = head_class(1, reader.width, torch.Generator().manual_seed(0)).to(device)
    unbatched = np.concatenate([predict_scores(model, loader, [row]) for row in rows])
    assert np.ptp(unbatched) > 1e-2
    for loader.frame_budget in (100, 10**6):
        order = np.random.default_rng(loader.frame_budget).permutation(rows)
        np.testing.assert_allclose(predict_scores(model, loader, order), unbatched[order], atol=1e-5)
    with torch.no_grad():
        windows = (
            torch.tensor(reader.read_window(window), device=device) for window in reader.get_window_indices(rows[-1])
        )
        assert model.score_clip(windows).item() == pytest.approx(unbatched[-1], abs=1e-5)


def test_transformer_training_matches_reference_loop(cache_directory, monkeypatch):
    monkeypatch.setattr(attention, "DROPOUT_RATE", 0)
    states, features = write_synthetic_features(cache_directory), open_cache().features("corpus", "synthetic")
    recipe = METHODS["transformer"].adapt_recipe(make_recipe("paper", epochs=2, layer=2))
    assert (recipe.lr, recipe.batch_size, recipe.patience, recipe.select) == (1e-4, 4, 10, "mse")
    assert METHODS["transformer"].adapt_recipe(make_recipe("paper", lr=0.5), "lodo") == replace(
        recipe, lr=0.5, patience=16, epochs=500, layer=None
    )
    mos, rows = features.clips["mos"].to_numpy(), np.arange(10)
    task = TrainingTask([features], rows, mos[rows], rows[:0], None, rows, replace(recipe, lr=1e-2), "cpu")
    (fit,) = METHODS["transformer"].fit(task, [3], lambda amount: None)

    reference, random = (
        attention.TransformerHead(4, 16, torch.Generator().manual_seed(3)),
        np.random.default_rng(3),
    )
    reference.layers[1] = deepcopy(reference.layers[0])
    optimizer = torch.optim.AdamW(reference.parameters(), 1e-2)

    def compute_outputs(rows):
        means = [apply_torch_layers(reference, torch.tensor(states[row][2]).float()).mean(0) for row in rows]
        return reference.output(torch.stack(means))[:, 0]

    for _ in range(2):
        for batch in np.split(random.permutation(10), [4, 8]):
            random.bit_generator.random_raw(4 * len(batch) + 1)  # what dropout would use
            optimizer.zero_grad()
            nn.functional.mse_loss(compute_outputs(batch), torch.tensor(mos[batch]).float()).backward()
            optimizer.step()
    np.testing.assert_allclose(fit.outputs, compute_outputs(rows).detach(), atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.usefixtures("bfloat16_cpu")
def test_transformer_learns_synthetic_signal(cache_directory, device):
    write_synthetic_features(cache_directory)
    features, rows = open_cache().features("corpus", "synthetic"), np.arange(150)
    mos = features.clips["mos"].to_numpy()
    recipe = METHODS["transformer"].adapt_recipe(make_recipe("default", epochs=4, lr=1e-2, layer=2, precision="bf16"))
    task = TrainingTask(
        [features], rows[:90], mos[:90], rows[90:120], Ratings(mos[90:120], [None] * 30), rows[120:], recipe, device
    )
    (fit,) = METHODS["transformer"].fit(task, [0], lambda amount: None)
    assert np.corrcoef(fit.outputs, mos[90:])[0, 1] > 0.9


@pytest.mark.parametrize("device", DEVICES)
def test_dropout_is_unbiased_and_independent_over_sites_steps_frames_and_units(device):
    def sample_masks(step):
        kernels = TrainingKernels(
            device, Precision.FP32, DropoutSeed(step, [(0, 0), (7, 0)]).get_keys(torch.device(device))
        )
        ones, packing = torch.ones(1000, 1000, device=device), Packing([500, 500], kernels.device)
        return [kernels.build_dropout(0.1)(ones, packing).cpu().numpy() for _ in range(2)]

    (first, other_site), (other_step, _) = sample_masks(1), sample_masks(2)
    assert np.unique(first) == pytest.approx([0, 1 / 0.9])
    assert first.mean() == pytest.approx(1, abs=0.002)
    for other in (other_site, other_step, *(np.roll(first, shift, axis) for shift in (1, 500) for axis in (0, 1))):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.005
    for axis in (0, 1):  # rows and columns vary as much as independent draws
        assert (first == 0).mean(axis).std() == pytest.approx((0.09 / 1000) ** 0.5, rel=0.1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["transformer", "vivit"])
def test_cuda_graph_training_matches_eager_training(waves, tmp_path, backbone, method, device, monkeypatch):
    name = "mfcc" if method == "vivit" else str(backbone)
    extract(tmp_path / "clips", name)
    features, rows = open_cache().features("clips", name), np.arange(7)
    recipe = METHODS[method].adapt_recipe(make_recipe("paper", epochs=3, batch_size=2, lr=1e-3))
    task = TrainingTask([features], rows, rows / 2, rows[:0], None, rows, recipe, "cpu")
    (expected,) = METHODS[method].fit(task, [0], lambda amount: None)
    if device == "cpu":  # the same padded grids, without their capture
        monkeypatch.setattr(Kernels, "is_cpu", False)
        monkeypatch.setattr(attention, "has_cuda_extensions", lambda device: True)
        monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
        monkeypatch.setattr(torch.cuda, "make_graphed_callables", lambda run, *samples, **options: run)
    (actual,) = METHODS[method].fit(replace(task, device=device), [0], lambda amount: None)
    assert len(actual.model._graph_runner._graphs) > 1
    np.testing.assert_allclose(actual.outputs, expected.outputs, atol=1e-3)
