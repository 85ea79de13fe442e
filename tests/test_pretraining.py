"""The script that builds the pretrained models, on synthetic data."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from click.testing import CliRunner
from sklearn.linear_model import Ridge

from calmos_cache import load_model
from calmos_cache.corpora.reader import TableOptions
from pretraining import __main__ as script
from pretraining import data, export
from pretraining.data import Constraints, RatedCorpus, Source
from pretraining.degradations import DEGRADATIONS, Context
from pretraining.recipe import RidgeRecipe, TrainingSet, predict_scores
from pretraining.selection import run_trials
from tests.support import make_waveform, write_audio, write_corpus

RECIPE = RidgeRecipe(first_layer=1, max_layer=2, penalty=0.5, copy_weight=0.3, depth_decay=1)


def create_corpus(seed):
    generator = torch.Generator().manual_seed(seed)
    means, copy_rows, burst_rows = (torch.randn(count, 4, 6, generator=generator) for count in (30, 10, 5))
    constraints = (Constraints(rows, rows[:, 1, 0]) for rows in (copy_rows, burst_rows))
    return RatedCorpus(str(seed), "", pl.DataFrame(), means + seed, 3 + means[:, 1, 0], *constraints)


def test_weights_match_scikit_learn():
    corpora = [create_corpus(0), create_corpus(1)]
    rated = np.concatenate([(corpus.means - corpus.means.mean(0)).numpy() for corpus in corpora])
    constraints = [corpus.copies for corpus in corpora] + [corpus.bursts for corpus in corpora]
    x = np.concatenate([rated, *(entry.differences.numpy() for entry in constraints)])
    y = [0.9 * (corpus.scores - corpus.scores.mean()) / corpus.scores.std() for corpus in corpora]
    y += [entry.targets for entry in constraints]
    gain = np.sqrt(RECIPE.get_layer_variances().numpy())[:, None] / rated.std(0, ddof=1)[1:3]
    reference = Ridge(alpha=0.5 * 6, fit_intercept=False)
    reference.fit((x[:, 1:3] * gain).reshape(-1, 12), torch.cat(y).numpy(), np.repeat([1, 0.3, 2], [60, 20, 10]))
    weight = TrainingSet(corpora).fit_head(RECIPE).weight
    np.testing.assert_allclose(weight[1:], reference.coef_.reshape(2, 6) * gain, atol=1e-5)
    assert weight.shape == (3, 6) and not weight[0].any()


def test_offset_and_scale_of_a_corpus_do_not_change_weights():
    first, second = create_corpus(0), create_corpus(1)
    expected = TrainingSet([first, second]).fit_head(RECIPE).weight
    actual = TrainingSet([first, replace(second, scores=second.scores / 3 - 2)]).fit_head(RECIPE).weight
    torch.testing.assert_close(actual, expected)


def test_left_out_and_validation_corpora_do_not_train():
    corpora = [create_corpus(0), create_corpus(1), replace(create_corpus(2), copies=None, bursts=None)]
    (trial,) = run_trials(corpora, [RECIPE])
    expected = predict_scores(TrainingSet(corpora[1:2]).fit_head(RECIPE), corpora[0])
    np.testing.assert_allclose(trial.outputs[0], expected)


@pytest.mark.parametrize("kind", [kind for kind, entry in DEGRADATIONS.items() if entry.max_loss])
def test_distortion_grows_with_severity(kind):
    speech = make_waveform(32_000, noise_level=0.001).astype(float)
    degraded = [
        DEGRADATIONS[kind].apply(speech, x, Context(np.random.default_rng(0), [speech[::-1]])) for x in (0.1, 1)
    ]
    mild, severe = (abs(abs(np.fft.rfft(x)) - abs(np.fft.rfft(speech))).sum() for x in degraded)
    assert 0 < 1.5 * mild < severe


def test_script_writes_models_that_predict_as_fitted(get_backbone_directory, tmp_path, monkeypatch):
    backbone = get_backbone_directory("w2v-bert")
    sources = [Source("a", TableOptions(), 3, 1), Source("b", TableOptions(), 3, 1), Source("c", TableOptions())]
    for seed, source in enumerate(sources):
        write_corpus(tmp_path / source.name, 12, 4, seed)
        for clip in range(12):  # long enough for a burst
            write_audio(tmp_path / source.name / f"wav/{clip}.wav", make_waveform(40_000, 12 * seed + clip))
    monkeypatch.setattr(data, "SOURCES", sources)
    monkeypatch.setattr(data, "BLOCK_COUNT", 2)
    monkeypatch.setattr(data, "BACKBONE", str(backbone))
    monkeypatch.setattr(export, "BACKBONE", str(backbone))
    monkeypatch.setattr(script, "PRETRAINED_DIRECTORY", tmp_path / "models")
    monkeypatch.setattr(script, "configure_process", lambda: None)
    monkeypatch.setattr(script, "CANDIDATES", {"fast": [RECIPE]})
    CliRunner().invoke(script.main, [str(tmp_path), str(tmp_path / "work")], catch_exceptions=False)
    left_out = pl.read_csv(tmp_path / "work/left-out.csv").filter(corpus="c")
    model = load_model(tmp_path / "models/fast", backbone, precision="fp32")
    np.testing.assert_allclose(model.predict(left_out["file"]), left_out["fast"].clip(1, 5), atol=1e-3)
    assert len(model.config.clip_usage.trained) == 24
