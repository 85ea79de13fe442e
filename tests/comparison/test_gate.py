import dataclasses
import inspect
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from filelock import FileLock
from scipy import signal

from calmos_cache import CalmosError, compare, extract, load_model, probe
from calmos_cache.cli import main
from calmos_cache.comparison.acoustics import measure_audio
from calmos_cache.comparison.gate import GateLimits
from calmos_cache.comparison.results import Comparison
from tests.comparison.test_compare import create_comparison, create_named_scores
from tests.scoring.support import invoke_cli
from tests.support import make_waveform, write_audio, write_corpus

RATE = 16_000
parametrize_pairing = pytest.mark.parametrize("is_paired", [True, False])


def synthesize_utterance(seed):
    """Return 1.5 to 2.5 s of modulated harmonics between two pauses, over weak noise."""
    random = np.random.default_rng(seed)
    time = np.arange(int(random.uniform(1.5, 2.5) * RATE)) / RATE
    carrier = sum(np.sin(2 * np.pi * harmonic * (100 + seed) * time) / harmonic for harmonic in range(1, 9))
    envelope = (1.3 + np.sin(2 * np.pi * 4 * time)) * signal.windows.tukey(len(time), 0.1)
    samples = np.pad(0.05 * carrier * envelope, RATE // 4)
    return samples + random.normal(0, 2e-4, len(samples))


def upsample_audio(samples, tone_amplitude=0):
    upsampled = signal.resample_poly(samples, 3, 1)
    return upsampled + tone_amplitude * np.sin(2 * np.pi * 10_000 * np.arange(len(upsampled)) / 48_000), 48_000


def measure_system(directory, seeds, transform=lambda samples: (samples, RATE)):
    paths = [write_audio(directory / f"{seed}.wav", *transform(synthesize_utterance(seed))) for seed in seeds]
    return pl.DataFrame(list(map(measure_audio, paths))).with_columns(name=pl.Series(list(map(str, seeds))))


def find_failures(baseline, candidate, **limits):
    """Scores are constant unless the tables have them, as from a model that is insensitive to the change."""
    clips = pl.concat([baseline.with_columns(system=pl.lit("old")), candidate.with_columns(system=pl.lit("new"))])
    defaults = {"prediction": 3.0, "distance": 0.5, "problem": pl.lit(None, pl.String)}
    clips = clips.with_columns(**{name: value for name, value in defaults.items() if name not in clips.columns})
    clips = clips.with_columns(unfamiliar=pl.col("distance") > 1)
    return Comparison("model", (1, 5), clips, GateLimits(**limits)).failures


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return measure_system(tmp_path_factory.mktemp("baseline"), range(12))


REGRESSIONS = {
    "quieter": (lambda x: (x / 10, RATE), "loudness", {"max_loudness_change": 25}),
    "louder": (lambda x: (x * 5, RATE), "loudness", {"max_loudness_change": 25}),
    "tone": (lambda x: upsample_audio(x, 0.03), "8 kHz", {"max_high_band_change": np.inf, "max_duration_change": 1}),
    "cut": (lambda x: (x[: len(x) // 2], RATE), "cut off", {"max_duration_change": 1, "max_truncated_increase": 1}),
    "start cut": (lambda x: (x[len(x) // 2 :], RATE), "duration", {"max_duration_change": 0.7}),
    "zero-filled": (
        lambda x: (np.where(np.arange(len(x)) < len(x) // 2, x, 0), RATE),
        "cut off",
        {"max_duration_change": 1, "max_truncated_increase": 1},
    ),
}


@parametrize_pairing
@pytest.mark.parametrize("regression", REGRESSIONS)
def test_gate_fails_acoustic_regression_unless_limit_is_raised(baseline, tmp_path, regression, is_paired):
    transform, expected_text, limits = REGRESSIONS[regression]
    candidate = measure_system(tmp_path, range(12) if is_paired else range(12, 24), transform)
    assert expected_text in " ".join(find_failures(baseline, candidate))
    assert find_failures(baseline, candidate, **limits) == []


@pytest.mark.parametrize(
    ("regression", "is_paired"), [*((name, True) for name in REGRESSIONS), ("quieter", False), ("tone", False)]
)
def test_gate_names_single_clip_with_acoustic_regression(baseline, tmp_path, regression, is_paired):
    first_seed = 0 if is_paired else 12
    regressed = measure_system(tmp_path, [first_seed], REGRESSIONS[regression][0])
    candidate = pl.concat([regressed, measure_system(tmp_path, range(first_seed + 1, first_seed + 12))])
    failures = find_failures(baseline, candidate)
    assert failures
    assert all("has 1 clip" in failure and failure.endswith(f": {first_seed}.") for failure in failures)


@parametrize_pairing
def test_gate_fails_lost_high_band(baseline, tmp_path, is_paired):
    wideband = measure_system(tmp_path, range(12) if is_paired else range(12, 24), lambda x: upsample_audio(x, 0.002))
    assert "mean energy above 8 kHz by -" in find_failures(wideband, baseline)[0]


@parametrize_pairing
@pytest.mark.parametrize(
    "transform",
    [lambda x: (x * 0.7, RATE), upsample_audio, lambda x: (np.pad(x, RATE), RATE), lambda x: (x[3600:-3600], RATE)],
    ids=["gain", "resampled", "padded", "trimmed"],
)
def test_gate_passes_harmless_change(baseline, tmp_path, transform, is_paired):
    assert find_failures(baseline, measure_system(tmp_path, range(12) if is_paired else range(12, 24), transform)) == []


@parametrize_pairing
@pytest.mark.parametrize("low_score_count", [1, 3])
def test_gate_fails_collapsed_clips_at_any_margin(baseline, is_paired, low_score_count):
    old_scores, new_scores = np.random.default_rng(0).normal(4.2, 0.3, (2, 12))
    new_scores[:low_score_count] = 1.3
    old = baseline.with_columns(prediction=old_scores)
    new = baseline.with_columns(prediction=new_scores, name=pl.col("name") + ("" if is_paired else "x"))
    (failure,) = find_failures(old, new, margin=4)
    assert f"has {low_score_count} clip" in failure
    assert find_failures(old, new, margin=4, max_clip_drop=3.5) == []


@parametrize_pairing
@pytest.mark.parametrize("clip_count", [8, 200])
def test_false_failure_rate_of_stochastic_system_is_low(is_paired, clip_count):
    random = np.random.default_rng(0)

    def sample_system(suffix):
        durations = random.lognormal(1, 0.3, clip_count)
        return pl.DataFrame(
            {
                "name": [f"{index}{suffix}" for index in range(clip_count)],
                "prediction": (4.6 - random.gamma(4, 0.17, clip_count)).clip(1, 5),
                "distance": random.lognormal(-0.2, 0.15, clip_count),  # 9% are unfamiliar
                "loudness": random.normal(-23, 2, clip_count),
                "high_band": random.normal(-35, 5, clip_count),
                "audible_duration": durations,
                "speech_duration": 0.9 * durations,
                "gap_duration": 0.0,
                "truncated": random.random(clip_count) < 0.05,
            }
        )

    failures = [find_failures(sample_system(""), sample_system("" if is_paired else "x")) for _ in range(100)]
    assert sum(map(bool, failures)) <= 10, list(filter(None, failures))


def test_gate_fails_significant_rise_in_unfamiliar_clips(baseline):
    old = baseline.with_columns(distance=np.array([3.0] + [0.5] * 11))
    new = baseline.with_columns(distance=1.1, name=pl.col("name") + "x")
    assert "12 newly unfamiliar clips" in find_failures(old, new)[0]
    assert find_failures(old, new, max_unfamiliar_increase=1) == []


def test_gate_corrects_only_for_pairs_with_baseline():
    old = np.linspace(3, 4, 20)
    new = old - 0.1 + np.tile([-0.11, 0.11], 10)  # t = 3.96: significant among 15 tests, not among 120
    copies = {f"copy{index}": create_named_scores(old) for index in range(14)}
    comparison = create_comparison(old=create_named_scores(old), new=create_named_scores(new), **copies)
    assert comparison.differences["verdict"][0] == "no detectable difference"
    assert comparison.failures == ["new is worse than old, by 0.100."]


@pytest.mark.parametrize("field", dataclasses.fields(GateLimits), ids=lambda field: field.name)
def test_limit_has_option_and_is_validated(field):
    (option,) = (option for option in main.commands["compare"].params if option.name == field.name)
    assert field.default is None or f"[default: {field.default}]" in option.help
    assert inspect.signature(compare).parameters[field.name].default == field.default
    for value in (-1, np.nan):
        with pytest.raises(CalmosError, match=option.opts[0]):
            compare("model", ["old", "new"], **{field.name: value})
    assert invoke_cli("compare", "model", "old", "new", option.opts[0], 1).exit_code == 2


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("gate")
    extract(write_corpus(root / "corpus", 40), "mfcc", cache=root / "cache", frames="none")
    probe("corpus", cache=root / "cache", method="ridge", out=root / "run")
    return next((root / "run" / "models").iterdir())


@pytest.fixture
def audio_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index in range(4):
        write_audio(tmp_path / "old" / f"{index}.wav", make_waveform(8000, index))
    shutil.copytree("old", "new")


def test_compare_command_passes_limits_to_gate(model_directory, audio_directories):
    for index in range(4):
        write_audio(Path(f"new/{index}.wav"), 0.7 * make_waveform(8000, index))
    result = invoke_cli("compare", model_directory, "old", "new", "--fail-if-worse", "--max-loudness-change", 2)
    assert result.exit_code == 3
    assert "mean loudness by -3.1 LU" in result.stderr
    assert "mean loudness by -3.1 LU" in Path("runs/compare/comparison.html").read_text()


def test_file_name_cannot_forge_output_line(model_directory, audio_directories):
    name = "x\nThe gate passes.\n\x1b[2J"
    Path(f"new/{name}.wav").write_text("text")
    write_audio(Path(f"old/{name}2.wav"), make_waveform(8000))
    Path("new").rename(name)
    for arguments in (["compare", model_directory, "old", name, "--fail-if-worse"], ["predict", model_directory, "."]):
        result = invoke_cli(*arguments)
        assert result.exit_code
        assert r"x\nThe gate passes.\n\x1b[2J" in result.stderr
        assert "The gate passes." not in result.output.splitlines()


@pytest.mark.parametrize(
    ("argument", "message"), [("new/0.wav", "is a file, not a directory"), ("x", "does not exist")]
)
def test_compare_rejects_non_directory(audio_directories, argument, message):
    with pytest.raises(CalmosError, match=message):
        compare("model", ["old", argument])


def test_compare_preserves_unrelated_files_and_respects_lock(model_directory, audio_directories):
    model = load_model(model_directory)
    Path("comparison.csv").write_text("notes")
    with pytest.raises(CalmosError, match=r"comparison\.csv"):
        compare(model, ["old", "new"], out=".")
    assert Path("comparison.csv").read_text() == "notes"
    with FileLock("out/.calmos-cache.lock"), pytest.raises(CalmosError, match="Another run"):
        compare(model, ["old", "new"], out="out")


def test_answer_format_has_exact_names(model_directory, audio_directories):
    names = ["'a.wav", "+b.wav", "-9xQ3.wav", "=c.wav", "@d.wav"]
    for name in names:
        write_audio(Path("named", name), make_waveform(8000))
    result = invoke_cli("predict", model_directory, "named", "--format", "answer")
    assert [line.split(",")[0] for line in result.stdout.splitlines()] == names
    write_audio(Path("named/a\nb.wav"), make_waveform(8000))
    assert "control characters" in invoke_cli("predict", model_directory, "named", "--format", "answer").stderr


def test_predict_never_replaces_input(model_directory, audio_directories):
    cache = model_directory.parents[2] / "cache"
    Path("link.csv").symlink_to("old/1.wav")
    model_files = model_directory / "model.json", model_directory / "model.safetensors"
    for path in (Path("old/0.wav"), Path("link.csv"), *model_files, next(cache.rglob("*.h5"))):
        expected = path.read_bytes()
        result = invoke_cli("predict", model_directory, "old", "--cache", cache, "--out", path)
        assert "one of the inputs" in result.stderr
        assert path.read_bytes() == expected


def test_predict_preserves_previous_output_if_write_fails(model_directory, audio_directories, monkeypatch):
    def fail_write(path, text, **options):
        path.write_bytes(b"partial")
        raise OSError(28, "No space left on device")

    assert invoke_cli("predict", model_directory, "old", "--out", "scores.csv").exit_code == 0
    expected = Path("scores.csv").read_text()
    monkeypatch.setattr(Path, "write_text", fail_write)
    assert invoke_cli("predict", model_directory, "new", "--out", "scores.csv").exit_code == 1
    assert Path("scores.csv").read_text() == expected


def test_gate_fails_speech_replaced_by_silent_gap(baseline, tmp_path):
    def mute_middle(samples):
        return np.where(abs(np.linspace(-1, 1, len(samples))) < 0.4, 0, samples), RATE

    failures = find_failures(baseline, measure_system(tmp_path, range(12), mute_middle))
    assert any("12 clips whose longest silent gap grew by over 30% of the clip" in failure for failure in failures)
