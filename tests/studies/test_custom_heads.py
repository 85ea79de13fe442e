"""Users' heads in `probe`: training, reuse, errors and saved models."""

import pickle
import random
import runpy
import sys
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import soundfile
import torch
from click.testing import CliRunner
from polars.testing import assert_frame_equal
from torch import nn

from calmos_cache import CalmosError, collate_frames, extract, load_model, load_scorer, open_cache, probe
from calmos_cache.cli.group import main
from calmos_cache.models.custom_method import create_custom_methods
from calmos_cache.models.pooling import MlpHead
from calmos_cache.models.serialization import read_model
from calmos_cache.training import loop
from tests.support import write_synthetic_features

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "attention_head.py"
pytestmark = pytest.mark.usefixtures("no_report")


class LastLayer(nn.Module):
    """The paper's LL head."""

    input_layers = (-1,)

    def __init__(self, layer_count, width):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, 1))
        for layer in self.network[::3]:
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
            nn.init.zeros_(layer.bias)

    def forward(self, means):
        return self.network(means[:, -1]).squeeze(-1)


class Normalized(nn.Module):
    def __init__(self, layer_count, width, gain=1):
        super().__init__()
        size, self.gain = layer_count * width, gain
        self.network = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(size), nn.Dropout(0.2), nn.LazyLinear(1))
        self.tied = self.network[1]

    def forward(self, means):
        return 3 + self.gain * self.network(means).squeeze()


class FramePooling(nn.Module):
    input_tier, input_layers = "frames", (0, 2)

    def __init__(self, layer_count, width):
        super().__init__()
        self.network = nn.Sequential(nn.BatchNorm1d(2 * width), nn.Dropout(0.2), nn.Linear(2 * width, 1))

    def forward(self, frames, lengths):
        return 3 + self.network(frames.tanh().sum(2).flatten(1) / lengths[:, None]).squeeze(-1)


def create_variant(base=LastLayer, **attributes):
    return type("Variant", (base,), attributes)


@pytest.fixture
def states(cache_directory):
    """Each clip's frames. There are 90 training clips."""
    return write_synthetic_features(cache_directory)


@pytest.fixture
def run_probe(states, tmp_path):
    def run(factory, out="out", **options):
        return probe("corpus", out=tmp_path / out, heads={"mine": factory}, **{"epochs": 3, "lr": 1e-2} | options)

    return run


def read_head(results, factory):
    record = results.records[-1]
    return read_model(results.out / record.model_path, {"mine": factory})[0]


def test_example_and_papers_head_run_under_lodo(cache_directory, out):
    write_synthetic_features(cache_directory, "last", clip_count=450, best_layer=3, has_frames=False, seed=1)
    heads = {"example": runpy.run_path(str(EXAMPLE_PATH))["LayerAttention"], "paper": LastLayer}
    options = {"protocol": "lodo", "hold_out": "a", "seeds": 3, "epochs": 25, "lr": 2e-2, "select": "mse"}
    results = probe(["a", "b"], "last", out=out, method="ll", heads=heads, precision="fp32", **options)
    rows = results.results.filter(case="a", corpus="a", split="test", level="utterance")
    mse = {method: rows.filter(method=method)["mse"].to_numpy() for method in ["ll", *heads]}
    assert all(len(set(values)) == 3 and values.max() < rows["constant_mse"].min() / 2 for values in mse.values())
    assert abs(mse["paper"].mean() - mse["ll"].mean()) < np.ptp(mse["ll"]) + np.ptp(mse["paper"])
    assert {*results.comparisons["first"], *results.comparisons["second"]} == {f"last {name}" for name in mse}
    assert len(EXAMPLE_PATH.read_text().splitlines()) < 40


def test_papers_head_equals_ll_given_the_same_initial_weights_and_no_dropout(run_probe, monkeypatch):
    def create_head(layer_count, width):
        head, initial = LastLayer(layer_count, width), MlpHead(1, width, torch.Generator().manual_seed(7))
        head.network[0].weight.data = initial.hidden_weight.data[0]
        head.network[3].weight.data = initial.output_weight.data[0]
        head.network[2].p = 0
        return head

    def disable_dropout(trainer, clip_count):
        trainer.generators[0].integers(2**32)  # as a custom head's step does, so that later epochs are shuffled alike
        return torch.ones(1, clip_count, trainer.model.width)

    monkeypatch.setattr(loop.Trainer, "_sample_dropout_mask", disable_dropout)
    for recipe in ["default", "paper"]:
        options = {"recipe": recipe, "seed": 7, "epochs": 20, "batch_size": 32, "select": "mse", "precision": "fp32"}
        built_in, custom = run_probe(create_head, recipe, method="ll", **options).records
        assert built_in.predictions["prediction"].std() > 0.05
        assert_frame_equal(custom.predictions, built_in.predictions, abs_tol=1e-4)
        assert custom.details.epoch == built_in.details.epoch > 1


def test_omitting_a_last_batch_of_one_preserves_the_schedule(run_probe, monkeypatch):
    rates = []
    monkeypatch.setattr(loop.Optimizer, "step", lambda optimizer, lr: rates.append(lr))
    run_probe(LastLayer, method="ll", batch_size=89, epochs=3, lr=None)
    assert len(rates) == 6 + 3 and rates[6:] == rates[:6:2]


def test_steps_equal_a_plain_torch_loop_with_the_heads_loss(run_probe, states):
    def create_head(layer_count, width):
        head = create_variant(loss=lambda self, x, y: (x - y).abs().mean())(layer_count, width)
        head.network[2].p = 0
        return head

    results = run_probe(create_head, epochs=1, batch_size=90, recipe="paper", seed=5)
    torch.manual_seed(5)
    expected = create_head(4, 16)
    clips = open_cache().load_revision("corpus").clips.filter(split="train")
    means = torch.tensor(np.array([states[int(digest, 16)].astype(np.float64).mean(1) for digest in clips["digest"]]))
    expected.loss(expected(means.float()), clips["mos"].to_torch().float()).backward()
    torch.optim.AdamW(expected.parameters(), 1e-2 / 5, (0.9, 0.98), weight_decay=1e-6).step()
    torch.testing.assert_close(read_head(results, create_head).module.state_dict(), expected.state_dict())


def test_seed_alone_determines_results_and_global_generators_are_restored(run_probe):
    def get_states():
        return pickle.dumps([torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()])

    before = get_states()
    both = run_probe(Normalized, seeds=2).predictions
    assert get_states() == before
    torch.rand(1)
    assert_frame_equal(run_probe(Normalized, "other", seed=1).predictions, both.filter(seed=1))
    assert not both.filter(seed=0)["prediction"].equals(both.filter(seed=1)["prediction"])


def test_buffers_are_those_of_the_best_epoch_and_a_last_batch_of_one_is_omitted(run_probe):
    results = run_probe(Normalized, epochs=30, batch_size=89, lr=0.3, patience=2, select="mse")
    details, head = results.records[0].details, read_head(results, Normalized)
    assert 1 < details.epoch < len(details.selection_scores)
    assert head.module.tied.num_batches_tracked == details.epoch
    assert not head.module.training


def test_frame_batches_equal_collate_frames_and_scores_ignore_padding(run_probe, states):
    batches = []

    def forward(self, frames, lengths):
        if self.training:
            batches.append((frames, lengths))
        return self.network(frames.mean(2).flatten(1)).squeeze(-1)  # wrongly includes the padding

    factory = create_variant(FramePooling, forward=forward)
    results = run_probe(factory, epochs=1, recipe="paper", lr=1)
    clips = {torch.tensor(state[0, 0]).float().numpy().tobytes(): torch.tensor(state[[0, 2]]) for state in states}
    for frames, lengths in batches:
        expected = collate_frames([(clips[row[0, 0].numpy().tobytes()], 0.0) for row in frames])
        torch.testing.assert_close((frames, lengths), expected[:2], rtol=0, atol=0)
    assert [len(lengths) for _, lengths in batches] == [64, 26]
    head = read_head(results, factory)
    indices = [int(Path(clip_id).stem) for clip_id in results.predictions["id"]]
    alone = [head.score_clip([torch.tensor(states[index][[0, 2]]).float()]).item() for index in indices]
    assert np.ptp(results.predictions["prediction"].to_numpy()) > 0.1
    assert results.predictions["prediction"].to_list() == pytest.approx(np.clip(alone, 1, 5), abs=1e-4)


def test_interrupted_fit_resumes_with_the_same_result(run_probe, monkeypatch, caplog):
    options = {"batch_size": 32, "seeds": 1}
    expected = run_probe(FramePooling, "uninterrupted", **options)
    save_state = loop.Trainer.save_state

    def interrupt_after_save(trainer, path):
        save_state(trainer, path)
        if trainer.step_count == 4:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "SAVE_INTERVAL_SECONDS", 0)
        patch.setattr(loop.Trainer, "save_state", interrupt_after_save)
        run_probe(FramePooling, **options)
    with caplog.at_level("INFO", "calmos_cache"):
        assert_frame_equal(run_probe(FramePooling, **options).predictions, expected.predictions)
    assert "Resuming in epoch 2" in caplog.text


def test_only_an_unchanged_head_is_reused(run_probe, cache_directory, tmp_path, jobs):
    write_synthetic_features(cache_directory, "other", width=8, has_frames=False, seed=1)
    run_probe(partial(Normalized, gain=1), folds=3)
    assert [cells.method for cells in jobs] == ["mine", "mine"]
    assert len(run_probe(partial(Normalized, gain=1), backbone="other", folds=3).records) == len(jobs) == 2
    results = probe("corpus", "other", out=tmp_path / "out", method="ridge", folds=3)
    assert [record.key.method for record in results.records] == ["ridge", "mine", "mine"]

    results = run_probe(partial(Normalized, gain=2), backbone="other", folds=3)
    assert [(r.key.backbone, r.key.method) for r in results.records] == [("other", "ridge"), ("other", "mine")]
    assert len(jobs) == 4


def test_result_is_not_reused_after_a_file_that_forward_reads_changes(run_probe, tmp_path, jobs):
    path = tmp_path / "gain.txt"
    factory = create_variant(forward=lambda self, x: LastLayer.forward(self, x) * float(path.read_text()))
    for gain, expected_job_count in [("1", 1), ("1", 1), ("2", 2)]:
        path.write_text(gain)
        run_probe(factory)
        assert len(jobs) == expected_job_count


def test_max_layer_limits_the_layer_count(run_probe):
    results = run_probe(Normalized, max_layer=1)
    assert read_head(results, Normalized).module.tied.num_features == 2 * 16


SHARED_MODULE = LastLayer(4, 16)


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (create_variant(forward=lambda self, x: self.network(x[:, 0])), r"returned the shape \[1, 1\]"),
        (create_variant(forward=lambda self, x: self.network(x).mean()), r"returned the shape \[\]"),
        (create_variant(forward=lambda self, x, lengths: x), "TypeError.*input_tier"),
        (create_variant(forward=lambda self, x: x.sum((1, 2)) - x.mean()), "alone and in a batch"),
        (create_variant(forward=lambda self, x: nn.functional.dropout(x).sum((1, 2))), "alone and in a batch"),
        (create_variant(loss=nn.L1Loss(reduction="none")), r"loss .* returned the shape \[64\]"),
        (create_variant(input_layers=[4]), "input_layers .* 0 to 3"),
        (create_variant(input_layers=[2, 1]), "input_layers .* ascending"),
        (create_variant(input_tier="frame"), "input_tier"),
        (lambda layer_count, width: None, "returned NoneType"),
        (lambda layer_count, width: nn.Flatten(), "no trainable parameter"),
        (lambda layer_count, width: SHARED_MODULE, "same layers on every call"),
        (lambda layer_count, width: 1 / 0, r"ZeroDivisionError at .*test_custom_heads.py:\d+"),
        (SHARED_MODULE, "instance of LastLayer"),
    ],
)
def test_invalid_head_is_refused(run_probe, factory, message):
    with pytest.raises(CalmosError, match=message):
        run_probe(factory)


@pytest.mark.parametrize("names", [["ll"], ["Ridge"], ["ensemble"], ["a", "A"], ["../a"], ["a,b"], [""], ["=a"], [1]])
def test_colliding_or_unsafe_name_is_refused(names):
    with pytest.raises(CalmosError, match="cannot be named"):
        create_custom_methods(dict.fromkeys(names, LastLayer))


def test_pickled_method_carries_the_users_modules(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "user_heads", module := ModuleType("user_heads"))
        exec("def create_head(layer_count, width): return layer_count * width", vars(module))
        payload = pickle.dumps(create_custom_methods({"mine": module.create_head})["mine"])
    assert pickle.loads(payload).source(3, 4) == 12


def test_saved_model_refuses_another_factory(run_probe, caplog):
    results = run_probe(Normalized)
    read_head(results, Normalized)
    assert "may have changed" not in caplog.text
    read_head(results, lambda layer_count, width: Normalized(layer_count, width))
    assert "may have changed" in caplog.text
    others = {"fixed input": partial(Normalized, gain=1.01), "input_layers": LastLayer}
    others["Missing key"] = create_variant(input_layers=None)
    for message, factory in others.items():
        with pytest.raises(CalmosError, match=f"is not the one.*{message}"):
            read_head(results, factory)
    with pytest.raises(CalmosError, match="--head mine=MODULE:FACTORY"):
        read_model(results.out / results.records[0].model_path)


def test_saved_heads_score_audio_as_reported(label_table, backbone, tmp_path):
    extract(label_table, backbone, frames="all", precision="fp32")
    heads = {
        "frames": FramePooling,
        "last": create_variant(input_layers=[1]),
        "two": create_variant(input_layers=[0, 1]),
    }
    results = probe("corpus", out=tmp_path / "out", heads=heads, epochs=8, lr=2e-2, batch_size=4, select="mse")
    for record in results.records:
        directory, expected = results.out / record.model_path, record.predictions["prediction"].to_numpy()
        waves = [soundfile.read(label_table.parent / path, dtype="float32")[0] for path in record.predictions["id"]]
        assert np.ptp(expected) > 0.01
        assert load_model(directory, backbone, heads=heads).predict(waves, 16_000) == pytest.approx(expected, abs=2e-3)
        score = load_scorer(directory, backbone, heads=heads)(torch.from_numpy(waves[0])[None])
        assert score.item() == pytest.approx(expected[0], abs=2e-3)


def test_commands_import_a_module_or_a_file(states, tmp_path, monkeypatch, jobs):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(EXAMPLE_PATH.parent)
    arguments = ["probe", "corpus", "--out", str(tmp_path / "out"), "--epochs", "2", "--head"]
    for module in ["attention_head", EXAMPLE_PATH]:
        result = CliRunner().invoke(main, [*arguments, f"mine={module}:LayerAttention"])
        assert result.exit_code == 0, result.output
    assert len(jobs) == 1
    for reference in ["attention_head", "attention_head:Missing", "missing.py:Head"]:
        result = CliRunner().invoke(main, [*arguments, f"mine={reference}"])
        assert f"Error: --head cannot import {reference}" in result.output


@pytest.mark.cuda
@pytest.mark.parametrize("factory", [Normalized, FramePooling])
def test_gpu_fit_is_seeded_and_loads_on_a_cpu(run_probe, factory):
    state = torch.cuda.get_rng_state()
    first = run_probe(factory, device="cuda:0")
    assert torch.equal(torch.cuda.get_rng_state(), state)
    torch.rand(1, device="cuda:0")
    assert_frame_equal(run_probe(factory, "other", device="cuda:0").predictions, first.predictions, abs_tol=1e-3)
    assert run_probe(factory, "bf16", device="cuda:0", precision="bf16").predictions["prediction"].std() > 0.1
    assert not read_head(first, factory).training
