"""The papers' recipes, the duration limits, and independence from the caller's torch modes."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from calmos_cache import CalmosError, extract, finetune, load_model, open_cache, probe
from calmos_cache.models import attention, finetuning, head
from calmos_cache.models.methods import METHODS
from calmos_cache.models.pooling import MlpHead
from calmos_cache.training.recipes import OPTIONAL_SETTINGS, Recipe, make_recipe
from calmos_cache.training.task import FitResult, TrainingTask
from tests.models.test_finetuning import ROWS, make_task
from tests.support import make_waveform, write_audio


@pytest.fixture(autouse=True)
def shrink_models(monkeypatch):
    for name, value in {"FEED_FORWARD_WIDTH": 24, "VIVIT_WIDTH": 16, "VIVIT_LAYERS": 3}.items():
        monkeypatch.setattr(attention, name, value)


@pytest.mark.parametrize(
    ("method", "protocol", "expected"),
    [
        ("transformer", "pooled", (500, 1e-4, 4, 10)),
        ("transformer", "lodo", (500, 1e-4, 4, 16)),
        ("ft-transformer", "pooled", (500, 1e-5, 4, 7)),
        ("vivit", "pooled", (500, 1e-5, 128, 50)),
        ("vivit", "lodo", (500, 1e-5, 128, 50)),
        ("ft", "each", (100, 5e-5, 64, 20)),
    ],
)
def test_paper_recipe_has_published_settings_unless_overridden(method, protocol, expected):
    recipe = METHODS[method].adapt_recipe(make_recipe("paper"), protocol)
    assert (recipe.epochs, recipe.lr, recipe.batch_size, recipe.patience) == expected
    recipe = METHODS[method].adapt_recipe(make_recipe("paper", epochs=3, batch_size=2, patience=1), protocol)
    assert (recipe.epochs, recipe.batch_size, recipe.patience) == (3, 2, 1)


@pytest.mark.parametrize("recipe_name", ["default", "paper"])
@pytest.mark.parametrize("method", METHODS)
def test_optional_settings_enter_only_affected_cell_keys(method, recipe_name):
    settings = METHODS[method].adapt_recipe(make_recipe(recipe_name)).settings
    required_settings = {key: value for key, value in settings.items() if key not in OPTIONAL_SETTINGS}
    is_affected = recipe_name == "paper" and method in ("ft", "ft-transformer", "transformer", "vivit")
    assert (settings != required_settings) == is_affected
    assert METHODS[method].is_current(Recipe(**settings))
    assert METHODS[method].is_current(Recipe(**required_settings)) != is_affected


def has_identical_layers(model):
    vectors = [torch.nn.utils.parameters_to_vector(layer.parameters()) for layer in model.layers]
    return all(torch.equal(vector, vectors[0]) for vector in vectors)


@pytest.mark.parametrize("recipe_name", ["default", "paper"])
def test_only_paper_recipe_starts_from_identical_layers_and_zero_cls(label_table, backbone, recipe_name, monkeypatch):
    monkeypatch.setattr(head, "train_members", lambda model, *arguments: [FitResult(model, ROWS)])
    extract(label_table, "mfcc")
    features, is_paper = open_cache().features("corpus", "mfcc"), recipe_name == "paper"
    for method in ("transformer", "vivit"):
        recipe = METHODS[method].adapt_recipe(make_recipe(recipe_name, precision="fp32"))
        (result,) = METHODS[method].fit(
            TrainingTask([features], ROWS, ROWS, ROWS[:0], None, ROWS, recipe, "cpu"), [0], id
        )
        assert has_identical_layers(result.model) == is_paper
    assert (result.model.cls == 0).all() == is_paper
    recipe = METHODS["ft-transformer"].adapt_recipe(make_recipe(recipe_name, precision="fp32"))
    model, _ = finetuning.prepare_fine_tuning(
        replace(make_task(label_table, backbone), recipe=recipe), 0, attention.TransformerHead
    )
    assert has_identical_layers(model.head) == is_paper


@pytest.mark.parametrize(
    ("method", "recipe_name", "expects_dropout"),
    [("ft", "paper", False), ("ft", "default", True), ("ft-transformer", "paper", True)],
)
def test_backbone_dropout_follows_recipe(label_table, backbone, method, recipe_name, expects_dropout):
    recipe = METHODS[method].adapt_recipe(make_recipe(recipe_name, precision="fp32"))
    model, loader = finetuning.prepare_fine_tuning(replace(make_task(label_table, backbone), recipe=recipe), 0, MlpHead)
    loader.frame_budget = 10**6
    ((_, training_batch),), ((_, scoring_batch),) = (
        loader.iterate_batches(ROWS[None], random) for random in (np.random.default_rng(0), None)
    )
    assert (
        torch.allclose(model.compute_means(training_batch), model.compute_means(scoring_batch), atol=1e-5)
        != expects_dropout
    )


def test_vivit_rejects_long_training_clip_and_transformer_accepts_it(label_table, tmp_path, monkeypatch):
    for name in ("HEAD_COUNT", "TRANSFORMER_LAYERS"):  # attention over the long clip dominates the run time
        monkeypatch.setattr(attention, name, 1)
    write_audio(label_table.parent / "wav" / "0.wav", make_waveform(301 * 16_000))
    extract(label_table, "mfcc")
    with pytest.raises(CalmosError, match=r"(?s)at most 300 s in the train split.*wav/0.wav \(301.0 s\)"):
        probe("corpus", out=tmp_path / "out", method="ridge,vivit", epochs=1)
    assert not list(tmp_path.glob("out/models/*"))
    assert probe("corpus", out=tmp_path / "out", method="vivit", epochs=1, where="duration<=300").records
    assert probe("corpus", out=tmp_path / "other", method="transformer", epochs=1).records


@pytest.mark.parametrize("enter_mode", [torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu")])
def test_training_and_extraction_ignore_callers_torch_mode(label_table, backbone, tmp_path, enter_mode):
    def run_study(directory):
        options = {"out": directory / "out", "cache": directory / "cache", "epochs": 1, "precision": "fp32"}
        finetune(label_table, backbone, **options)
        extract(label_table, backbone, precision="fp32", cache=directory / "cache")
        return probe("corpus", method="kernel,ll,am,transformer", **options).predictions

    with enter_mode():
        actual = run_study(tmp_path / "inside")
    expected = run_study(tmp_path / "outside")
    assert actual["method"].n_unique() == 5
    assert actual["prediction"].to_list() == pytest.approx(expected["prediction"].to_list(), abs=1e-5)


def test_predict_rejects_clip_above_vivit_scoring_limit(label_table, tmp_path):
    extract(label_table, "mfcc")
    probe("corpus", out=tmp_path / "out", method="vivit", epochs=1)
    (model_directory,) = (tmp_path / "out" / "models").iterdir()
    long_path = write_audio(tmp_path / "long.wav", np.tile(make_waveform(16_000), 901))
    scores = load_model(model_directory).score([label_table.parent / "wav" / "0.wav", long_path])
    assert scores["prediction"].is_null().to_list() == [False, True]
    assert "901.0 s, and vivit scores at most 900 s" in scores["problem"][1]
