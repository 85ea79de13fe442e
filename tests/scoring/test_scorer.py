import copy
import json
import pickle
import shutil

import numpy as np
import pytest
import soxr
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from calmos_cache import CalmosError, extract, finetune, load_model, load_scorer, probe
from calmos_cache.scoring.scorer_resampling import resample_waveform
from calmos_cache.studies import study
from tests.studies.conftest import small_models
from tests.support import PACKED_CONFIGS, make_waveform, write_corpus

__all__ = ["small_models"]

TOLERANCE = 2e-3
TRAINING_OPTIONS = {"epochs": 3, "lr": 0.003, "precision": "fp32"}


@pytest.fixture
def train_models(tmp_path, monkeypatch, small_models):
    """Return the directories of newly trained models, whose calibration keeps their scores inside the scale."""
    monkeypatch.setattr(study, "write_report", lambda results: None)
    table, out = write_corpus(tmp_path / "corpus", 12), tmp_path / "out"

    def train(backbones, method, frames="none", frame_dtype="float16", **options):
        if method.startswith("ft"):
            head = {"head": "transformer"} if method == "ft-transformer" else {}
            finetune(table, backbones, out=out, layer=1, epochs=1, precision="fp32", **head)
        else:
            extract(table, backbones, precision="fp32", frames=frames, frame_dtype=frame_dtype)
            probe("corpus", out=out, method=method, **TRAINING_OPTIONS, **options)
        shutil.rmtree(tmp_path / "cache")
        return [set_calibration(directory, 0.2, 2.4) for directory in sorted(out.glob("models/*"))]

    return train


@pytest.fixture
def scorer(study_directory, backbone):
    return load_scorer(study_directory / "am", backbone)


def set_calibration(directory, gain, offset):
    path = directory / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"calibration": [gain, offset]}))
    return directory


def make_batch(*lengths, padding=torch.nan):
    clips = [torch.from_numpy(make_waveform(length, seed)) for seed, length in enumerate(lengths)]
    return pad_sequence(clips, batch_first=True, padding_value=padding), torch.tensor(lengths)


def compute_gradient(scorer, waveforms, *arguments):
    waveforms = waveforms.clone().requires_grad_()
    return torch.autograd.grad(scorer(waveforms, *arguments).sum(), waveforms)[0]


def assert_matches_predict(scorer, directory, backbones, lengths, sample_rate=16_000):
    waveforms, lengths = make_batch(*lengths)
    clips = [row[:length] for row, length in zip(waveforms, lengths, strict=True)]
    expected = load_model(directory, backbones, "cpu", "fp32").predict(clips, sample_rate)
    assert (expected > 1).all() and (expected < 5).all(), "a clipped score would match trivially"
    scores = scorer(waveforms.to(scorer.device), lengths, sample_rate)
    np.testing.assert_allclose(scores.cpu(), expected, rtol=0, atol=TOLERANCE / 4, err_msg=directory.name)


def get_gradient_step(waveforms, gradient):
    return 1e-3 * gradient / gradient.norm(dim=1, keepdim=True)


def get_filter_step(waveforms, gradient):
    """Whisper's gradient is dominated by near-empty FFT bins, where log is far from linear. A filter scales them."""
    return 0.01 * waveforms.diff(prepend=waveforms[:, :1])


def assert_passes_gradcheck(scorer):
    """In float64, with a step that float32 would round away. The cast changes no score, and can be undone."""
    waveforms, lengths = make_batch(8000, 5003, padding=0)
    expected, direction = scorer(waveforms, lengths), make_batch(5003, 8000, padding=0)[0].double()
    torch.testing.assert_close(scorer.double()(waveforms, lengths), expected, rtol=0, atol=TOLERANCE / 4)
    distance = torch.zeros((), dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: scorer(waveforms + x * direction, lengths), distance, eps=1e-7)
    torch.testing.assert_close(scorer.float()(waveforms, lengths), expected)


def assert_gradient_is_correct(scorer, sample_rate=16_000, choose_step=get_gradient_step):
    """Without `choose_step`, finite differences are skipped."""
    waveforms, lengths = make_batch(8000, 5003)
    gradient = compute_gradient(scorer, waveforms, lengths, sample_rate)
    assert gradient.isfinite().all() and gradient.any(1).all() and not gradient[1, 5003:].any()
    alone = compute_gradient(scorer, waveforms[1:, :5003], None, sample_rate)[0]
    assert (alone - gradient[1, :5003]).norm() < 0.02 * alone.norm()
    if choose_step:
        step = choose_step(waveforms.nan_to_num(), gradient)
        higher, lower = (scorer(waveforms + sign * step, lengths, sample_rate) for sign in (1, -1))
        np.testing.assert_allclose((higher - lower) / 2, (gradient * step).sum(1), rtol=0.05, err_msg=str(scorer))
    silence = torch.zeros_like(waveforms)
    silence[1, :2000] = waveforms[1, :2000]
    assert compute_gradient(scorer, silence, None, sample_rate).isfinite().all()


@pytest.mark.parametrize("variant", [name for name in PACKED_CONFIGS if not name.startswith("hubert")] + ["mfcc"])
def test_every_family(train_models, get_backbone_directory, variant):
    backbone = variant if variant == "mfcc" else get_backbone_directory(variant)
    (directory,) = train_models(backbone, "linear")
    with torch.inference_mode():  # WavLM memoizes a table in the first pass
        scorer = load_scorer(directory, backbone)
        assert_matches_predict(scorer, directory, backbone, [8000, 5345])
    assert_gradient_is_correct(scorer, choose_step=get_filter_step if variant == "whisper" else get_gradient_step)
    assert_passes_gradcheck(scorer)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("ridge,ll,bl,ws", {}),
        ("am,transformer", {"frames": "all", "layer": 1}),
        ("am,transformer", {"frames": 5, "frame_dtype": "int8"}),
        ("ft", {}),
        ("ft-transformer", {}),
    ],
)
def test_every_method(train_models, backbone, method, options):
    directories = train_models(backbone, method, **options)
    assert len(directories) == len(method.split(","))
    for directory in directories:
        scorer = load_scorer(directory, backbone)
        assert_matches_predict(scorer, directory, backbone, [8000, 490_001 if options else 9000, 400])
        assert_gradient_is_correct(scorer, choose_step=None if "frame_dtype" in options else get_gradient_step)
        if "frame_dtype" not in options:
            assert_passes_gradcheck(scorer)


def test_kernel_on_several_backbones(train_models, get_backbone_directory):
    backbones = [get_backbone_directory("wav2vec2-group"), get_backbone_directory("w2v-bert")]
    directories = train_models(backbones, "kernel")
    (directory,) = [path for path in directories if len(json.loads((path / "model.json").read_text())["backbones"]) > 1]
    scorer = load_scorer(directory, backbones)
    assert_matches_predict(scorer, directory, backbones, [500_000, 4500])
    assert_gradient_is_correct(scorer)
    assert_passes_gradcheck(scorer)


@pytest.mark.parametrize(
    ("prior_method", "prior_options", "method", "max_layer"),
    [
        ("linear", {}, "linear", 1),
        ("ridge", {}, "linear", 0),
        ("kernel", {"max_layer": 1}, "linear", None),
        ("ws", {"max_layer": 1}, "kernel", 0),
    ],
)
def test_adapted_model(train_models, backbone, tmp_path, prior_method, prior_options, method, max_layer):
    (prior,) = train_models(backbone, prior_method, **prior_options)
    extract(write_corpus(tmp_path / "new", 12, seed=1), backbone, precision="fp32", frames="none")
    probe("new", out=tmp_path / "adapted", method=method, start=prior, max_layer=max_layer)
    (directory,) = (set_calibration(path, 0.2, 2.4) for path in tmp_path.glob("adapted/models/*"))
    scorer = load_scorer(directory, backbone)
    assert_matches_predict(scorer, directory, backbone, [8000, 5345])
    assert_passes_gradcheck(scorer)

    model, waveform = load_model(directory, backbone, "cpu", "fp32"), make_waveform(16_000)
    if prior_method in ("kernel", "ws"):
        with pytest.raises(CalmosError, match=f"{method} adapted from {prior.name} is not one"):
            model.predict_timeline(waveform, 16_000)
    else:
        mean_score = model.predict_timeline(waveform, 16_000)["score"].mean()
        assert mean_score == pytest.approx(scorer(torch.from_numpy(waveform)[None]).item(), abs=1e-4)


def test_vivit(train_models):
    (directory,) = train_models("mfcc", "vivit", frames="all")
    scorer = load_scorer(directory)
    assert_matches_predict(scorer, directory, None, [8000, 500_000])
    assert_gradient_is_correct(scorer)
    assert_passes_gradcheck(scorer)
    with pytest.raises(CalmosError, match="vivit scores at most 900 s"):
        scorer(torch.zeros(1, 901 * 16_000))


def test_other_sample_rates(train_models, get_backbone_directory):
    backbone = get_backbone_directory("w2v-bert")
    (directory,) = train_models(backbone, "linear")
    scorer = load_scorer(directory, backbone)
    for sample_rate in (8000, 44_100):
        assert_matches_predict(scorer, directory, backbone, [20_000, 7001], sample_rate)
    assert_gradient_is_correct(scorer, 22_050)
    assert_gradient_is_correct(scorer.double(), 22_050)


@pytest.mark.parametrize("sample_rate", [4000, 8000, 11_025, 16_001, 22_050, 24_000, 44_100, 48_000, 96_000])
def test_resampling_gradient_is_soxr_jacobian(sample_rate):
    waveform = torch.from_numpy(make_waveform(sample_rate - 3)).requires_grad_()
    resampled = resample_waveform(waveform, sample_rate)
    np.testing.assert_array_equal(resampled.detach(), soxr.resample(waveform.detach().numpy(), sample_rate, 16_000))
    weights = torch.randn(len(resampled), generator=torch.Generator().manual_seed(0))
    (gradient,) = torch.autograd.grad(resampled @ weights, waveform)
    for index in (300, 1001, len(waveform) - 1):  # at some rates, soxr filters the first samples differently
        impulse = np.eye(1, len(waveform), index, np.float32)[0]
        expected = soxr.resample(impulse, sample_rate, 16_000) @ weights.numpy()
        assert abs(gradient[index] - expected) < 1e-4 * gradient.std()


def test_clipped_score_keeps_its_gradient(study_directory, backbone, tmp_path):
    directory, (waveforms, _) = shutil.copytree(study_directory / "ridge", tmp_path / "model"), make_batch(6000)
    gradients = []
    for offset, expected in [(100, 5), (-100, 1)]:
        scorer = load_scorer(set_calibration(directory, 0.1, offset), backbone)
        assert scorer(waveforms).item() == expected
        gradients.append(compute_gradient(scorer, waveforms))
    unclipped = compute_gradient(load_scorer(set_calibration(directory, 0.1, 3), backbone), waveforms)
    assert unclipped.any() and all(torch.equal(gradient, unclipped) for gradient in gradients)


def test_scorer_is_frozen_inside_a_training_parent(scorer):
    waveforms, _ = make_batch(6000, 6000)
    expected, random_state = scorer(waveforms), torch.get_rng_state()
    parent = nn.Sequential(nn.PReLU(init=1), scorer).train().requires_grad_(True)
    assert list(parent.state_dict()) == [name for name, _ in parent.named_parameters()] == ["0.weight"]
    optimizer = torch.optim.AdamW(parent.parameters(), 0.01)
    parent(waveforms).sum().neg().backward()
    optimizer.step()
    assert parent(waveforms).sum() > expected.sum()
    assert torch.equal(scorer(waveforms), expected) and not expected.requires_grad
    assert torch.equal(torch.get_rng_state(), random_state)


def test_backward_pass_stores_no_input_of_a_linear_layer(scorer):
    saved_shapes, (waveforms, _) = [], make_batch(320 * 37 + 80)

    def record_shape(tensor):
        saved_shapes.append(tuple(tensor.shape))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_shape, lambda tensor: tensor):
        scorer(waveforms.requires_grad_())
    assert saved_shapes.count((37, 64)) == 2  # the input of each block's GELU, and not its output


def test_half_precision_and_autocast_change_no_score(scorer):
    waveforms = make_batch(6000)[0].half()
    expected, parent = scorer(waveforms.float()), nn.Sequential(scorer)
    torch.testing.assert_close(parent.half()(waveforms), expected, rtol=0, atol=0)
    torch.testing.assert_close(scorer(waveforms.double()), expected.double(), rtol=0, atol=0)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(scorer(waveforms), expected, rtol=0, atol=0)
        assert compute_gradient(scorer, waveforms.float()).isfinite().all()


def test_default_dtype_and_device_change_no_score(scorer, study_directory, backbone):
    waveforms, _ = make_batch(6000)
    expected = scorer(waveforms)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            scorer = load_scorer(study_directory / "am", backbone)
        assert torch.equal(scorer(waveforms), expected) and torch.get_default_dtype() == torch.bfloat16
    finally:
        torch.set_default_dtype(torch.float32)


def test_copies_are_equal_and_move_independently(scorer):
    waveforms, _ = make_batch(6000)
    expected, content = compute_gradient(scorer, waveforms), pickle.dumps(scorer)
    with torch.inference_mode():
        copies = [copy.deepcopy(scorer), pickle.loads(content)]
        copies[1](waveforms)
    nn.Sequential(scorer).to("meta")
    assert scorer.device.type == "meta" and not scorer._model.pipelines
    assert all(torch.equal(compute_gradient(duplicate, waveforms), expected) for duplicate in copies)
    with pytest.raises(CalmosError, match="waveforms is on cpu, but the scorer is on meta"):
        scorer(waveforms)


def test_only_needed_blocks_are_loaded(study_directory, backbone):
    scorer = load_scorer(study_directory / "ridge", backbone)
    assert len(scorer._model.load_pipeline(scorer.device).encoders[0].blocks) == scorer.config.layer < 2


def test_invalid_sample_affects_only_its_clip(scorer):
    waveforms, _ = make_batch(6000, 6000, 6000)
    expected = scorer(waveforms)
    waveforms[0, -1], waveforms[2, 0] = torch.inf, torch.nan
    expected[::2] = torch.nan
    torch.testing.assert_close(scorer(waveforms), expected, equal_nan=True)
    assert scorer(waveforms[:0], []).shape == (0,)


def test_invalid_arguments_are_rejected(scorer):
    waveforms, _ = make_batch(6000, 6000)
    for arguments, message in [
        ([waveforms.numpy()], "must be a tensor"),
        ([waveforms[0]], r"shape \[6000\]"),
        ([waveforms[:, None]], r"shape \[2, 1, 6000\]"),
        ([waveforms.short()], "torch.int16"),
        ([waveforms * 32768], "full scale is 1"),
        ([waveforms, [6000]], r"shape \[1\], not \[2\]"),
        ([waveforms, "all"], "list of integers"),
        ([waveforms, [6000, 6001]], r"lengths\[1\] is 6001"),
        ([waveforms, [-1, 6000]], r"lengths\[0\] is -1"),
        ([waveforms, torch.tensor([1, 0.5])], r"lengths\[0\] is 1.0"),
        ([waveforms, [6000, 399]], r"waveforms\[1\] cannot be scored"),
        ([waveforms, [6000, 1], 48_000], r"waveforms\[1\] cannot be scored"),
        ([waveforms, None, 16], "sample_rate cannot be 16"),
        ([waveforms, None, 22_050.5], "sample_rate cannot be 22050.5"),
    ]:
        with pytest.raises(CalmosError, match=message):
            scorer(*arguments)


def test_other_weights_and_unpacked_backbones_are_rejected(study_directory, train_models, get_backbone_directory):
    with pytest.raises(CalmosError, match="takes no other weights"):
        load_scorer(study_directory / "ridge", get_backbone_directory("hubert-stable"))
    backbone = get_backbone_directory("unispeech")
    (directory,) = train_models(backbone, "ridge")
    with pytest.raises(CalmosError, match="no packed encoder, which load_scorer needs"):
        load_scorer(directory, backbone)


@pytest.mark.cuda
@pytest.mark.parametrize("variant", ["w2v-bert", "wav2vec2-group", "wavlm-stable", "whisper"])
def test_scorer_follows_its_parent_to_the_gpu(train_models, get_backbone_directory, variant):
    backbone = get_backbone_directory(variant)
    for directory in train_models(backbone, "linear,kernel,am,transformer", frames="all"):
        scorer = load_scorer(directory, backbone)
        parent = nn.Sequential(scorer).cuda()
        assert_matches_predict(scorer, directory, backbone, [8000, 490_001])
        assert_matches_predict(scorer, directory, backbone, [8000, 9000], 24_000)
        waveforms, lengths = make_batch(8000, 5003)
        gradient = compute_gradient(scorer, waveforms.cuda(), lengths.cuda(), 24_000).cpu()
        parent.cpu()
        expected = compute_gradient(scorer, waveforms, lengths, 24_000)
        assert (gradient - expected).norm() < 0.02 * expected.norm()
        assert_matches_predict(scorer, directory, backbone, [8000])
