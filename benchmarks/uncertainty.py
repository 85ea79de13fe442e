"""Measures a model's intervals and its `unfamiliar` flag over repeated random splits of a cached corpus.

python -m benchmarks.uncertainty bvcc --backbone wav2vec2-base-960h --other brspeech-sample

With --paired-trials N, it measures only the paired tests, on simulated predictors.
"""

import click
import numpy as np
from scipy import signal

from benchmarks.harness import print_row, select_precision
from benchmarks.significance import SCENARIOS
from calmos_cache import open_cache
from calmos_cache.audio.arrays import Waveform
from calmos_cache.backbones.checkpoints import find_checkpoint
from calmos_cache.backbones.loading import load_encoder
from calmos_cache.common.constants import SAMPLE_RATE
from calmos_cache.evaluation.metrics import LEVELS, MIN_RESAMPLED_UNITS, Ratings
from calmos_cache.extraction.encode import encode_recordings
from calmos_cache.models.methods import METHODS
from calmos_cache.models.uncertainty import fit_outlier_detector, fit_prediction_interval
from calmos_cache.runtime.devices import resolve_devices, use_device
from calmos_cache.runtime.process import configure_process
from calmos_cache.training.calibration import adapt_calibration
from calmos_cache.training.recipes import make_recipe
from calmos_cache.training.task import TRAINING_SCALE, TrainingTask, calibrate_outputs, rescale_scores


def generate_non_speech():
    """Three seconds each of silence, noises, tones, and tunes of plucked notes with and without drums."""
    random, time = np.random.default_rng(0), np.arange(3 * SAMPLE_RATE) / SAMPLE_RATE
    noise = random.normal(0, 0.1, len(time))
    yield from (0 * time, noise / 3000, noise, signal.lfilter([0.2], [1, -0.98], noise))
    yield from (0.3 * signal.chirp(time, 440, 3, end) for end in (440, 4000))
    yield 0.1 * signal.sawtooth(2 * np.pi * 50 * time) + noise / 30
    for drum_gain in [0, 10] * 3:
        tune = drum_gain * noise * np.exp(-50 * (time % 0.25))
        for start in np.repeat(np.arange(0, 2.75, 0.25), 2):
            elapsed, pitch = (time - start).clip(0), 220 * 2 ** (random.choice([-12, -5, 0, 2, 4, 7, 9, 12]) / 12)
            tune += sum(np.sin(2 * np.pi * k * pitch * elapsed) / k**1.3 for k in range(1, 8)) * np.exp(-3 * elapsed)
        yield 0.5 * tune / abs(tune).max()


def encode_means(backbone, device, waves):
    encoder = load_encoder(find_checkpoint(backbone), device, select_precision(device))
    waveforms = [Waveform(str(index), wave.astype(np.float32)) for index, wave in enumerate(waves)]
    return np.stack([window.mean for batch in encode_recordings(encoder, waveforms) for window in batch])


def run_trial(features, method, unit, seed, device, other_means):
    """On a 70/15/15 split: the coverage, the radius, and the flagged fraction of the test clips and `other_means`."""
    clips = features.clips
    mos = rescale_scores(clips["mos"].to_numpy(), features.revision.scale, TRAINING_SCALE)
    groups = np.unique(clips[unit].to_numpy(), return_inverse=True)[1]
    quantiles = np.random.default_rng(seed).permutation(groups.max() + 1)[groups] / (groups.max() + 1)
    train, val, test = (np.flatnonzero(np.digitize(quantiles, [0.7, 0.85]) == index) for index in range(3))
    systems = clips["system"].gather(val).to_list()
    has_many_systems = len(set(systems) - {None}) >= MIN_RESAMPLED_UNITS  # then a split by clip counts systems too
    ratings = Ratings(mos[val], systems, systems if has_many_systems else clips[unit].gather(val).to_list())
    recipe = METHODS[method].adapt_recipe(make_recipe("default", precision=select_precision(device)))
    task = TrainingTask([features], train, mos[train], val, ratings, test, adapt_calibration(recipe, ratings), device)
    (fit,) = METHODS[method].fit(task, [seed], lambda amount: None)
    radius = fit_prediction_interval([task], [fit.outputs], TRAINING_SCALE).radius
    detector = fit_outlier_detector(task, fit)
    errors = calibrate_outputs(fit.outputs[len(val) :], task.fit_calibration(fit.outputs), TRAINING_SCALE) - mos[test]
    layers = slice(None if fit.layer is None else fit.layer + 1)
    flagged_fractions = [
        np.mean([detector.compute_distance([mean[layers]]) > 1 for mean in means])
        for means in (features.mean[test], *other_means)
    ]
    if radius is None:
        return np.nan, np.nan, *flagged_fractions
    return np.mean(abs(errors) <= radius), radius, *flagged_fractions


def print_paired_tests(trial_count):
    """Each cell has the rates for MSE and for SRCC."""
    print_row("Scenario", "Level", "False positives, a pair", "In the family, adjusted", "Power", header=True)
    for scenario in SCENARIOS:
        for level, rates in zip(LEVELS, scenario.measure_rates(trial_count), strict=False):
            print_row(scenario.title, level, *(f"{mse:.1%} / {srcc:.1%}" for mse, srcc in rates.T))


@click.command(help=__doc__)
@click.argument("corpus", required=False)
@click.option("--backbone")
@click.option("--paired-trials", type=int)
@click.option("--cache")
@click.option("--method", "methods", multiple=True, default=["ridge", "kernel", "ll"])
@click.option("--other", "others", multiple=True, help="Another cached corpus, whose flagged fraction is counted too.")
@click.option("--splits", default=30)
@click.option("--device", default="auto")
def main(corpus, backbone, cache, methods, others, splits, device, paired_trials):
    configure_process()
    if paired_trials:
        print_paired_tests(paired_trials)
        return
    if not (corpus and backbone):
        raise click.UsageError("Pass CORPUS and --backbone, or --paired-trials.")
    cache, device = open_cache(cache), resolve_devices(device)[0]
    click.get_current_context().with_resource(use_device(device))
    features = cache.features(corpus, backbone)
    means = [
        encode_means(backbone, device, generate_non_speech()),
        *(cache.features(other, backbone).mean for other in others),
    ]
    headings = (f"Flagged: {name}" for name in ("held out", "not speech", *others))
    print_row(
        "Method", "Split by", "With an interval", "Coverage", "Its range", "Radius, on 1 to 5", *headings, header=True
    )
    for method in methods:
        for unit, column in {"clip": "digest", "system": "system"}.items():
            trials = [run_trial(features, method, column, seed, device, means) for seed in range(splits)]
            coverages, radii, *fractions = np.array(trials).T
            coverages, radii = coverages[~np.isnan(radii)], radii[~np.isnan(radii)]
            coverage_cells = "", "", ""
            if len(radii):
                coverage_cells = (
                    f"{coverages.mean():.1%}",
                    f"{coverages.min():.0%} to {coverages.max():.0%}",
                    f"{radii.mean():.2f}",
                )
            print_row(
                method,
                unit,
                f"{len(radii)} of {splits}",
                *coverage_cells,
                *(f"{fraction.mean():.2%}" for fraction in fractions),
            )


if __name__ == "__main__":
    main()
