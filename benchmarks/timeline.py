"""Plants a second of loud noise in clean clips, and counts how often the timeline's minimum is inside it.

python -m benchmarks.timeline default calmos_cache/demo/speech
"""

from pathlib import Path

import click
import numpy as np
import soundfile

from benchmarks.harness import print_row
from calmos_cache import load_model
from calmos_cache.audio.arrays import convert_array
from calmos_cache.common.constants import SAMPLE_RATE
from calmos_cache.corpora.names import list_audio
from calmos_cache.runtime.process import configure_process

NOISE_LEVELS = 0, 10, 20  # dB above the clip's root mean square


def read_clean_audio(paths, min_seconds, random):
    """Join random files until they last `min_seconds`: in a short clip, chance alone often finds the noise."""
    waves = []
    while sum(map(len, waves)) < min_seconds * SAMPLE_RATE:
        waves.append(convert_array(*soundfile.read(random.choice(paths), dtype="float32")))
    return np.concatenate(waves)


def run_trial(model, wave, level, random):
    """Whether the minimum is inside the noise, its depth below the median elsewhere, and the rate by chance."""
    start = random.integers(len(wave) - SAMPLE_RATE)
    wave[start : start + SAMPLE_RATE] += random.normal(0, wave.std() * 10 ** (level / 20), SAMPLE_RATE)
    timeline = model.predict_timeline(wave.clip(-1, 1), SAMPLE_RATE)
    times, scores = timeline["time"].to_numpy(), timeline["score"].to_numpy()
    is_noisy = abs(times - start / SAMPLE_RATE - 0.5) <= 0.5
    return is_noisy[scores.argmin()], np.median(scores[~is_noisy]) - scores[is_noisy].min(), is_noisy.mean()


@click.command(help=__doc__)
@click.argument("model")
@click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--backbone", help="Location of the weights.")
@click.option("--trials", "trial_count", default=30, help="For each noise level.")
@click.option("--seconds", "min_seconds", default=4.0, type=click.FloatRange(2), help="Minimum duration of a clip.")
@click.option("--device", default="auto")
def main(model, directory, backbone, trial_count, min_seconds, device):
    configure_process()
    model, paths = load_model(model, backbone, device), list(list_audio(directory).values())
    print_row("Noise above the speech", "Minimum inside the noise", "By chance", "Median depth", header=True)
    for level in NOISE_LEVELS:
        generators = (np.random.default_rng([level, trial]) for trial in range(trial_count))
        trials = [run_trial(model, read_clean_audio(paths, min_seconds, rng), level, rng) for rng in generators]
        hits, depths, chances = np.transpose(trials)
        print_row(
            f"{level} dB", f"{hits.sum():.0f} of {trial_count}", f"{chances.mean():.0%}", f"{np.median(depths):.2f}"
        )


if __name__ == "__main__":
    main()
