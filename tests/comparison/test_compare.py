import json
import shutil
from itertools import combinations

import numpy as np
import polars as pl
import pytest
import soundfile
from scipy import signal, stats

from calmos_cache import CalmosError, extract, load_model
from calmos_cache.audio import libsndfile
from calmos_cache.comparison import compare
from calmos_cache.comparison.acoustics import Measurements, _design_k_weighting, measure_audio
from calmos_cache.comparison.gate import GateLimits
from calmos_cache.comparison.results import Comparison
from calmos_cache.comparison.statistics import compare_pairs, rank_systems
from calmos_cache.evaluation.results import NO_DIFFERENCE
from tests.scoring.support import HIGH_FREQUENCY_TONE, invoke_cli
from tests.support import make_waveform, write_audio

SCALE = (1, 5)
ROUNDING = 0.002


def create_named_scores(values, prefix=""):
    return {f"{prefix}{number}": float(value) for number, value in enumerate(values)}


def compare_all_pairs(systems):
    return compare_pairs(systems, list(combinations(systems, 2)), SCALE)


def create_comparison(margin=0, distances=None, **systems):
    """`distances` is by (system, name), for the unfamiliar clips."""
    rows = [
        {"system": system, "name": name, "prediction": score, "distance": (distances or {}).get((system, name), 0.5)}
        for system, scores in systems.items()
        for name, score in scores.items()
    ]
    clips = pl.DataFrame(rows).with_columns(
        unfamiliar=pl.col("distance") > 1,
        problem=pl.lit(None, pl.String),
        **Measurements(-23.0, 1.0, 16_000, -70.0, 1.0, 1.0, False, 0.0)._asdict(),
    )
    return Comparison("model", SCALE, clips, GateLimits(margin))


def test_intervals_match_students_t_with_bonferroni_correction():
    a, b, c = np.random.default_rng(0).normal(3, [[0.2], [0.3], [0.5]], (3, 20))
    systems = {
        "a": create_named_scores(a),
        "b": dict(reversed(create_named_scores(b).items())),
        "c": create_named_scores(c[:7], "other"),
    }
    tests = [stats.ttest_rel(b, a), *(stats.ttest_ind(c[:7], x, equal_var=False) for x in (a, b))]
    for row, test, pairs in zip(compare_all_pairs(systems), tests, [20, 0, 0], strict=True):
        assert row.pairs == pairs
        center = np.mean(test.confidence_interval())
        expected = stats.t.interval(1 - 0.05 / 3, 19 if pairs else 6, center, center / test.statistic)
        assert (row.low + ROUNDING, row.high - ROUNDING) == pytest.approx(expected)
    (row,) = rank_systems({"a": create_named_scores(a)}, SCALE)
    assert (row.low, row.high) == pytest.approx(stats.ttest_1samp(a, 0).confidence_interval())


@pytest.mark.parametrize("paired", [True, False])
@pytest.mark.parametrize(("system_count", "trial_count"), [(2, 10_000), (10, 600)])
def test_type_one_error_rate_is_within_significance_level(paired, system_count, trial_count):
    random, error_count = np.random.default_rng(0), 0
    for _ in range(trial_count):
        # Skewed, and concentrated at the top of the scale, as good systems' scores are.
        sentences = random.gamma(2, 0.3, 20 if paired else (system_count, 20))
        scores = (5 - sentences + random.normal(0, 0.2, (system_count, 20))).clip(*SCALE)
        systems = {
            str(i): create_named_scores(system_scores, "" if paired else f"{i}-")
            for i, system_scores in enumerate(scores)
        }
        error_count += any(row.verdict != NO_DIFFERENCE for row in compare_all_pairs(systems))
    assert 0 < error_count <= 0.05 * trial_count


def test_paired_test_detects_small_drop_unless_within_margin():
    random = np.random.default_rng(0)
    old = random.normal(3.5, 0.5, 40)
    new = old - 0.1 + random.normal(0, 0.05, 40)
    new[7] -= 0.3
    comparison = create_comparison(old=create_named_scores(old), new=create_named_scores(new))
    assert comparison.failures == [f"new is worse than old, by {np.mean(old - new):.3f}."]
    assert comparison.worst["name"][0] == "7"
    assert not create_comparison(0.15, old=create_named_scores(old), new=create_named_scores(new)).failures
    assert not create_comparison(new=create_named_scores(new), old=create_named_scores(old)).failures
    unpaired = create_comparison(old=create_named_scores(old), new=create_named_scores(new, "x"))
    assert (unpaired.differences["verdict"][0], unpaired.failures) == (NO_DIFFERENCE, [])
    assert unpaired.worst["name"][0] == f"x{new.argmin()}"


def test_ranking_excludes_names_missing_from_a_system():
    old = np.linspace(4.5, 1.5, 20)
    comparison = create_comparison(old=create_named_scores(old), new=create_named_scores(old[:12] - 0.05))
    assert comparison.systems["system", "clips"].rows() == [("old", 12), ("new", 12)]
    assert "8 missing clips" in comparison.failures[-1]
    assert "only the 12 names" in comparison.notes[0]


def test_difference_ignores_clips_missing_from_a_third_system():
    old = np.linspace(4.5, 2.5, 20)
    new = old - np.tile([0.1, 0.5], 10)
    comparison = create_comparison(
        old=create_named_scores(old), new=create_named_scores(new), crashed=create_named_scores(old[:2])
    )
    assert comparison.differences["pairs", "verdict"].row(0) == (20, "worse")


def test_gate_fails_unpaired_system_with_few_clips():
    comparison = create_comparison(
        old=create_named_scores(np.linspace(4, 4.5, 100)), new=create_named_scores([1.5, 2.5], "step200-")
    )
    assert comparison.differences["verdict"][0] == NO_DIFFERENCE
    assert comparison.failures == [
        "new has only 2 clips for the 100 of old, and no name in common.",
        "new has 2 clips whose score dropped by over 1 (--max-clip-drop): step200-0, step200-1.",
    ]


def test_gate_fails_unpaired_system_with_one_missing_clip():
    scores = np.linspace(3, 4, 20)
    comparison = create_comparison(old=create_named_scores(scores), new=create_named_scores(scores[1:], "step200-"))
    assert comparison.failures == ["new has only 19 clips for the 20 of old, and no name in common."]


def test_gate_fails_new_flags_and_single_clips_but_ignores_rounding():
    scores = np.linspace(2, 4, 10)
    same, unpaired = create_named_scores(scores - 1e-5), create_named_scores(scores, "x")
    for new, distances, failures in [
        (same, {("old", "1"): 3, ("new", "1"): 3}, []),
        (same, {("old", "1"): 1.1, ("new", "2"): 3}, ["new has 1 newly unfamiliar clip: 2."]),
        (same, {("old", "1"): 3, ("new", "1"): 3, ("new", "2"): 1.1}, ["new has 1 newly unfamiliar clip: 2."]),
        (unpaired, {("old", "1"): 3, ("new", "x2"): 3}, []),
        (unpaired, {("new", "x2"): 1.1}, ["new has 1 newly unfamiliar clip: x2."]),
    ]:
        comparison = create_comparison(distances=distances, old=create_named_scores(scores), new=new)
        assert json.loads(comparison.to_json())["failures"] == failures
    assert create_comparison(old={"x": 1.0}, new={"x": 5.0}).failures == ["new and old have too few clips to tell."]


def test_k_weighting_matches_bs_1770():
    shelf = [1.53512485958697, -2.69169618940638, 1.19839281085285, 1, -1.69065929318241, 0.73248077421585]
    np.testing.assert_allclose(
        _design_k_weighting(48_000), [shelf, [1, -2, 1, 1, -1.99004745483398, 0.99007225036621]], 1e-5
    )


@pytest.mark.parametrize("rate", [16_000, 22_050, 48_000])
def test_measure_audio_matches_known_signals(tmp_path, monkeypatch, rate):
    monkeypatch.setattr(libsndfile, "BLOCK_VALUES", 7001)
    time = np.arange(10 * rate + 17) / rate
    tone = 0.1 * np.sin(2 * np.pi * 997 * time)  # at full scale, -3.01 LUFS by definition
    measured = measure_audio(write_audio(tmp_path / "a.wav", np.concatenate([tone, tone / 100]), rate))
    assert measured.loudness == pytest.approx(-23.01, abs=0.15)  # the quiet half is gated out
    assert (measured.duration, measured.sample_rate, measured.high_band) == (2 * len(time) / rate, rate, -70)
    if rate > 16_000:
        measured = measure_audio(write_audio(tmp_path / "b.wav", tone + 0.01 * np.sin(2 * np.pi * 9000 * time), rate))
        assert measured.high_band == pytest.approx(10 * np.log10(1 / 101), abs=0.05)
    stereo = measure_audio(write_audio(tmp_path / "d.wav", np.stack([1.5 * tone, 0.5 * tone], 1), rate))
    assert stereo.loudness == pytest.approx(-23.01, abs=0.1)
    assert measure_audio(write_audio(tmp_path / "c.wav", np.zeros(500), rate)).loudness == -70


@pytest.fixture
def system_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for clip in range(8):
        write_audio(tmp_path / "old" / f"<b>{clip}.wav", make_waveform(8000, clip, 0.01))
        write_audio(tmp_path / "<i>$noisy$" / f"<b>{clip}.flac", make_waveform(8000, clip, 0.05))
    shutil.copytree("old", "copy")


def test_compare_command_reports_and_sets_exit_status(study_directory, backbone, system_directories, tmp_path):
    def run_compare(*arguments):
        return invoke_cli("compare", study_directory / "ridge", "old", *arguments, "--backbone", backbone)

    assert (result := run_compare("copy", "<i>$noisy$")).exit_code == 0
    assert "no detectable difference" in result.stdout
    page = (tmp_path / "runs" / "compare" / "comparison.html").read_text()
    assert "<b>&lt;i&gt;$noisy$</b> against <b>old</b>: <b>worse</b>" in page
    assert (page.count("<figure><svg"), page.count("<i>")) == (2, 0)
    assert "<td>&lt;b&gt;" in page

    assert (result := run_compare("<i>$noisy$", "--fail-if-worse", "--json")).exit_code == 3
    assert [row["system"] for row in json.loads(result.stdout)["systems"]] == ["old", "<i>$noisy$"]
    assert (result := run_compare("<i>$noisy$", "--fail-if-worse", "--margin", 4)).exit_code == 0
    assert "cannot rule out" not in result.stderr
    shutil.copytree("old", "one-bad")
    write_audio(tmp_path / "one-bad" / "<b>0.wav", make_waveform(8000, 0, 0.05))
    assert (result := run_compare("one-bad", "--fail-if-worse")).exit_code == 0
    assert "cannot rule out a drop" in result.stderr
    assert run_compare("copy", "--margin", 1).exit_code == 2
    assert run_compare("absent", "--fail-if-worse").exit_code == 1

    (tmp_path / "copy" / "<b>0.wav").unlink()
    (tmp_path / "copy" / "<b>1.wav").write_text("text")
    write_audio(tmp_path / "copy" / "<b>2.wav", HIGH_FREQUENCY_TONE)
    assert (result := run_compare("copy", "--fail-if-worse", "--margin", 4)).exit_code == 3
    for text in ["missing clip: <b>0", "unusable clip: <b>1", "newly unfamiliar clip: <b>2"]:
        assert text in result.stderr
    assert (result := run_compare("copy", "--json")).exit_code == 1
    assert json.loads(result.stdout)["differences"][0]["pairs"] == 6


def test_clips_pair_by_file_name_unless_duplicated(study_directory, backbone, system_directories, tmp_path):
    shutil.copytree("old", "new/wavs")
    (tmp_path / "new" / "wavs" / "<b>0.wav").unlink()
    comparison = compare(study_directory / "ridge", ["old", "new"], backbone=backbone)
    assert (comparison.differences["pairs"][0], comparison.failures) == (7, ["new has 1 missing clip: <b>0."])
    shutil.copytree("new", "voices")
    shutil.copytree("<i>$noisy$", "voices/other")
    comparison = compare(load_model(study_directory / "ridge", backbone), ["new", "voices"])
    assert comparison.differences["pairs", "difference"].row(0) == (7, 0)


def test_notes_report_acoustic_changes(study_directory, backbone, system_directories, tmp_path):
    for path in (tmp_path / "old").iterdir():
        wave = signal.resample_poly(np.tile(soundfile.read(path)[0], 2), 3, 1)
        write_audio(tmp_path / "new" / "old" / path.name, wave / 2 + 0.001 * np.sin(2 * np.arange(48_000)), 48_000)
    comparison = compare(study_directory / "ridge", ["old", "new/old", "old"], backbone=backbone)
    assert comparison.names == [f"{tmp_path.name}/old", "new/old", f"{tmp_path.name}/old (3)"]
    assert comparison.audio["loudness_change"].to_list() == pytest.approx([0, -6, 0], abs=0.5)
    for text in ["loudness -", "duration +100%", "energy above 8 kHz +", "sample rate 48000 Hz, not 16000"]:
        assert text in comparison.notes[-1]
    with pytest.raises(CalmosError, match="two or more"):
        compare(study_directory / "ridge", "old")


@pytest.mark.usefixtures("bfloat16_cpu")
def test_compare_ignores_cached_features_of_other_precision(study_directory, backbone, system_directories):
    uncached = compare(study_directory / "ridge", ["old", "<i>$noisy$"], backbone=backbone, precision="bf16")
    extract("old", backbone, precision="fp32")
    cached = compare(study_directory / "ridge", ["old", "<i>$noisy$"], backbone=backbone, precision="bf16")
    assert cached.clips.equals(uncached.clips)
