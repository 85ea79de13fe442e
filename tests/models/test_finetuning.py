"""Fine-tuning, against transformers' forward and backward pass."""

from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch

from calmos_cache import CalmosError, extract, open_cache, probe
from calmos_cache.backbones.checkpoints import find_checkpoint
from calmos_cache.backbones.kernels import Kernels
from calmos_cache.backbones.loading import load_encoder
from calmos_cache.common.precision import Precision
from calmos_cache.evaluation.metrics import Ratings
from calmos_cache.models import attention, finetuning
from calmos_cache.models.methods import METHODS
from calmos_cache.models.pooling import MlpHead
from calmos_cache.models.serialization import read_model
from calmos_cache.training import loop
from calmos_cache.training.recipes import make_recipe
from calmos_cache.training.task import TrainingTask, TuningInputs
from tests.audio.files import scan_recording
from tests.support import ReferenceEncoder, compute_relative_error, make_waveform, write_audio

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
FAMILIES = ["w2v-bert", "wav2vec2-group", "mms-adapters", "hubert-stable", "wavlm-stable", "data2vec", "whisper"]
ROWS = np.arange(4)


@pytest.fixture(autouse=True)
def shrink_head(monkeypatch):
    monkeypatch.setattr(attention, "FEED_FORWARD_WIDTH", 24)


def make_task(table, directory, method="ft", device="cpu", head_directory=None, **options):
    """Four clips train, and the same four validate."""
    extract(table, directory, frames="none", precision="fp32")
    features = open_cache().features("corpus", str(directory))
    recordings = [scan_recording(table.parent / clip_id) for clip_id in features.ids]
    recordings = {recording.digest: recording for recording in recordings}
    mos, recipe = features.clips["mos"].to_numpy()[ROWS], METHODS[method].adapt_recipe(make_recipe("paper", **options))
    tuning = TuningInputs(find_checkpoint(str(directory)), recordings, head_directory)
    return TrainingTask([features], ROWS, mos, ROWS, Ratings(mos, [None] * 4), ROWS[:0], recipe, device, tuning=tuning)


def fit_task(task, method="ft"):
    (result,) = METHODS[method].fit(task, [0], lambda amount: None)
    return result


def compute_gradients(task, head_class, budget):
    model, loader = finetuning.prepare_fine_tuning(task, 0, head_class)
    loader.frame_budget = budget
    trainer = loop.Trainer(model, loader, task, [0])
    trainer.accumulate_gradients(
        ROWS[None], torch.tensor(task.train_mos[None], dtype=torch.float32, device=task.device)
    )
    return {name: weight.grad.cpu() for name, weight in model.named_parameters() if weight.grad is not None}


@torch.no_grad()
def encode_wave(directory, wave):
    """Return [layers, frames, width] from the checkpoint in `directory`."""
    encoder = load_encoder(find_checkpoint(str(directory)), "cpu", Precision.FP32)
    return torch.stack(list(encoder.encode(encoder.pack_waveforms([wave]))[1]))


def assert_same_gradients(actual, expected, tolerance=1e-3):
    floor = 1e-4 * max(gradient.norm() for gradient in expected.values())  # some are zero up to rounding
    for name, gradient in expected.items():
        assert (actual.get(name, 0) - gradient).norm() <= tolerance * (gradient.norm() + floor), name


@pytest.mark.parametrize(
    ("device", "is_cpu"), [("cpu", True), ("cpu", False), pytest.param("cuda", False, marks=pytest.mark.cuda)]
)
@pytest.mark.parametrize("variant", FAMILIES)
def test_gradients_match_transformers_on_unpadded_clips(
    label_table, get_backbone_directory, variant, device, is_cpu, monkeypatch
):
    monkeypatch.setattr(Kernels, "is_cpu", is_cpu)
    task, reference = (
        make_task(label_table, get_backbone_directory(variant), device=device),
        ReferenceEncoder(get_backbone_directory(variant)),
    )
    model, loader = finetuning.prepare_fine_tuning(task, 0, MlpHead)
    loader.frame_budget, direction = 10**6, torch.randn(32, generator=torch.Generator().manual_seed(0))
    ((_, clips),) = loader.iterate_batches(ROWS[None, :2])
    (model.to(device).compute_means(clips).cpu() @ direction).square().sum().backward()
    for clip_id in task.features[0].ids[:2]:
        wave = soundfile.read(label_table.parent / clip_id, dtype="float32")[0]
        inputs = reference.extractor(wave, sampling_rate=16_000, return_tensors="pt")
        states = reference.model(**inputs).last_hidden_state[0, : reference.compute_frames(wave).shape[1]]
        (states.mean(0) @ direction).square().backward()
    actual, expected = (
        {name: weight.grad.cpu() for name, weight in module.named_parameters() if weight.grad is not None}
        for module in (model.weights, reference.model)
    )
    assert len(expected) > 30
    assert_same_gradients(actual, expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("variant", FAMILIES)
def test_micro_batching_and_checkpointing_preserve_gradients_with_dropout(
    label_table, get_backbone_directory, variant, device
):
    if variant == "wav2vec2-group":
        write_audio(label_table.parent / "wav" / "1.wav", make_waveform(490_000))  # two windows
    head_class = attention.TransformerHead if variant in ("wavlm-stable", "wav2vec2-group") else MlpHead
    task = make_task(label_table, get_backbone_directory(variant), device=device)
    task = replace(task, recipe=replace(task.recipe, backbone_dropout=True))
    expected = compute_gradients(task, head_class, 10**6)
    budgets = [1] if variant == "whisper" else [35, 1]  # 35 fits two clips; 1 recomputes each block of one clip
    for budget in budgets:
        assert_same_gradients(compute_gradients(task, head_class, budget), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("variant", FAMILIES)
@pytest.mark.usefixtures("bfloat16_cpu")
def test_finetuning_overfits_and_saved_backbone_matches(label_table, get_backbone_directory, variant, device, tmp_path):
    epochs = 25 if variant == "whisper" else 60
    task = make_task(
        label_table,
        get_backbone_directory(variant),
        device=device,
        epochs=epochs,
        lr=3e-3,
        select="mse",
        precision="bf16",
    )
    task = replace(task, recipe=replace(task.recipe, warmup_share=0.1))
    if variant == "whisper":  # it pads every clip to 30 s, so score only after the last epoch
        task = replace(task, val=ROWS[:0], val_ratings=None, test=ROWS)
    result = fit_task(task)
    assert np.square(result.outputs - task.train_mos).mean() < 0.15 * task.train_mos.var()
    result.tuned_backbone.save(tmp_path / "tuned")
    wave = soundfile.read(label_table.parent / "wav" / "2.wav", dtype="float32")[0]
    last_layer = encode_wave(tmp_path / "tuned", wave)[-1]
    assert compute_relative_error(result.tuned_backbone.compute_means(ROWS)[2, 0], last_layer.mean(0)) < 0.03
    assert compute_relative_error(task.features[0].mean[2, -1], last_layer.mean(0)) > 0.1


@pytest.mark.parametrize("method", ["ft", "ft-transformer"])
def test_interrupted_run_resumes_to_identical_outputs(label_table, backbone, tmp_path, monkeypatch, method):
    task = make_task(label_table, backbone, method, epochs=3, batch_size=2, lr=1e-3)
    expected, amounts = fit_task(task, method), []

    def interrupt_second_epoch(amount):
        amounts.append(amount)
        if len(amounts) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "SAVE_INTERVAL_SECONDS", 0)
    task = replace(task, state_directory=tmp_path / "state")
    with pytest.raises(KeyboardInterrupt):
        next(METHODS[method].fit(task, [0], interrupt_second_epoch))
    (result,) = METHODS[method].fit(task, [0], amounts.append)
    assert amounts[4:8] == pytest.approx([3 / 6, 1 / 6, 1 / 6, 1 / 6])
    assert result.details == expected.details
    np.testing.assert_array_equal(result.outputs, expected.outputs)
    (state,) = task.state_directory.iterdir()
    state.write_bytes(state.read_bytes()[:-9])
    with pytest.raises(CalmosError, match="Delete it"):
        fit_task(task, method)


@pytest.mark.parametrize("layer", [0, 1, 2])
def test_layer_option_drops_higher_blocks(label_table, backbone, layer):
    task = make_task(label_table, backbone, layer=layer, epochs=1, lr=1e-12)
    result = fit_task(task)
    assert result.layer == layer
    assert (
        compute_relative_error(
            result.tuned_backbone.compute_means(ROWS)[:, 0], task.features[0].mean[ROWS, layer]
        ).max()
        < 1e-4
    )
    gradients = compute_gradients(task, MlpHead, 10**6)
    assert [any(f"encoder.layers.{block}." in name for name in gradients) for block in (0, 1)] == [layer > 0, layer > 1]


def test_initial_head_is_loaded_only_if_compatible(label_table, backbone, get_backbone_directory, tmp_path):
    extract(label_table, backbone, precision="fp32")
    results = probe("corpus", out=tmp_path / "out", method="ridge,bl", epochs=2, recipe="paper", lr=1e-2)
    ridge, bl = (tmp_path / "out" / "models" / record.name for record in results.records)
    task = make_task(label_table, backbone, head_directory=bl, epochs=1, lr=1e-12)
    result, head = fit_task(task), read_model(bl)[0]
    assert result.layer == results.records[1].layer
    expected = head(torch.tensor(task.features[0].mean[None, ROWS, result.layer]))[0]
    np.testing.assert_allclose(result.outputs, expected.detach(), atol=1e-4)
    for invalid_task, message in [
        (make_task(label_table, backbone, head_directory=ridge), "method ll or bl"),
        (make_task(label_table, backbone, head_directory=bl, layer=(result.layer + 1) % 3), "Omit --layer"),
        (make_task(label_table, get_backbone_directory("hubert-stable"), head_directory=bl), "other weights"),
        (make_task(label_table, get_backbone_directory("unispeech")), "no packed encoder"),
    ]:
        with pytest.raises(CalmosError, match=message):
            fit_task(invalid_task)
