"""Times every command and public Python call on a tiny input, a typical one and ten times that.

The backbone is tiny, so that the timings show the overhead around the model. KINDS other than the default, wav, time
only the jobs that read audio.
"""

import multiprocessing.forkserver
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import polars as pl
import soundfile
import soxr
import torch
from joblib import Parallel, delayed
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import calmos_cache
from benchmarks.harness import describe_machine, print_row, run_isolated
from benchmarks.interface_jobs import ALL_JOBS, AUDIO_JOBS, PIPELINE
from benchmarks.models import TINY_CONFIG, save_random_model
from calmos_cache.runtime.process import configure_process
from examples import attention_head


class Measurement(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: float


@dataclass(frozen=True)
class AudioSpec:
    title: str
    suffix: str
    sample_rate: int
    channel_count: int
    seconds: float
    clip_counts: tuple[int, int, int]


AUDIO_SPECS = {
    "wav": AudioSpec("1 s clips, as 16 kHz WAV", "wav", 16_000, 1, 1, (20, 200, 2_000)),
    "flac": AudioSpec("4 s clips, as 48 kHz stereo FLAC", "flac", 48_000, 2, 4, (20, 100, 1_000)),
    "mp3": AudioSpec("4 s clips, as 44.1 kHz MP3", "mp3", 44_100, 1, 4, (20, 100, 1_000)),
    "long": AudioSpec("10-minute files, as 16 kHz WAV", "wav", 16_000, 1, 600, (1, 2, 20)),
}
ENVIRONMENT = {"CALMOS_CACHE_DIR": "cache", "CALMOS_MEMO_DIR": "digests"}
MIN_CLIP_COUNT = 20  # of the sample, so that every split has clips
# At import, so that the fork server has loaded them for every call.
PUBLIC_OBJECTS = {name: getattr(calmos_cache, name) for name in calmos_cache.__all__}

# A child's peak memory starts at its parent's, so commands start from this small launcher.
LAUNCHER = """import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, 1024 * usage.ru_maxrss)"""


def write_clip(path, spec, seed, noise):
    """A tone in noise. Lengths vary by a tenth."""
    random = np.random.default_rng(seed)
    sample_count = int(spec.sample_rate * spec.seconds * random.uniform(0.9, 1.1))
    times = np.arange(sample_count, dtype=np.float32) / spec.sample_rate
    tone = 0.2 * np.sin(random.uniform(600, 1800) * times)[:, None]
    soundfile.write(
        path, tone + noise * random.standard_normal((sample_count, spec.channel_count), np.float32), spec.sample_rate
    )


def write_corpus(directory, spec, clip_count):
    """Every file in `all`, each half again in `old` and `new`, three label tables, and three predictors' scores."""
    for subdirectory in ("all", "old", "new"):
        (directory / subdirectory).mkdir(parents=True)
    random, names = np.random.default_rng(0), [f"{index}.{spec.suffix}" for index in range(clip_count)]
    systems = np.arange(clip_count) % max(clip_count // 20, 5)
    quality = (systems / max(systems.max(), 1) + random.random(clip_count)) / 2
    Parallel(-1, "threading")(
        delayed(write_clip)(directory / "all" / name, spec, index, 0.1 * 0.01 ** quality[index])
        for index, name in enumerate(names)
    )
    for subdirectory, half in {"old": names[::2], "new": names[1::2] or names}.items():
        for name, link_name in zip(half, names, strict=False):
            os.link(directory / "all" / name, directory / subdirectory / link_name)
    splits = np.resize(["train", "val", "train", "test", "train", "train", "train"], clip_count)
    paths = [f"all/{name}" for name in names]
    labels = pl.DataFrame({"path": paths, "mos": (1 + 4 * quality).round(2), "system": systems, "split": splits})
    labels.write_csv(directory / "labels.csv")
    labels.with_columns(pl.col("mos").round(1)).write_csv(directory / "edited.csv")
    noisy_scores = [pl.col("mos") + random.normal(0, 0.5, clip_count) for _ in range(3)]
    targets = labels.with_columns(SIG=noisy_scores[0].clip(1, 5), BAK=noisy_scores[1].clip(1, 5))
    targets.rename({"mos": "OVRL"}).write_csv(directory / "targets.csv")
    for name, scores in zip("abc", noisy_scores, strict=True):
        labels.select("path", scores).write_csv(directory / f"{name}.txt", include_header=False)


def save_benchmark_model(work_directory):
    backbone = save_random_model(work_directory / "tiny", *TINY_CONFIG)
    write_corpus(work_directory / "first", AUDIO_SPECS["wav"], 140)
    calmos_cache.extract(work_directory / "first/labels.csv", [backbone], cache=work_directory / "cache", frames="none")
    calmos_cache.probe("first", cache=work_directory / "cache", method="linear", out=work_directory / "run")
    next((work_directory / "run/models").iterdir()).rename(work_directory / "model")


def decode_files(directory):
    """The lower bound for any reader: decode, downmix and resample on every core."""

    def decode_file(path):
        samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
        return len(soxr.resample(samples @ np.ones(samples.shape[1], np.float32), rate, 16_000))

    Parallel(-1, "threading", batch_size=16)(map(delayed(decode_file), Path(directory).iterdir()))


def run_epoch(dataset, collate=None):
    for _ in DataLoader(dataset, batch_size=64, shuffle=True, collate_fn=collate):
        pass


def backpropagate(scorer, directory):
    for paths in batched(Path(directory).iterdir(), 16, strict=False):
        clips = [torch.from_numpy(soundfile.read(path, dtype="float32")[0]) for path in paths]
        waveforms = pad_sequence(clips, batch_first=True).requires_grad_()
        scorer(waveforms, torch.tensor(list(map(len, clips)))).sum().backward()


def execute_statement(directory, statement):
    """Return the elapsed and CPU seconds."""
    configure_process()
    os.chdir(directory)
    os.environ.update(ENVIRONMENT)
    helpers = decode_files, run_epoch, backpropagate, attention_head.LayerAttention
    namespace = PUBLIC_OBJECTS | {helper.__name__: helper for helper in helpers}
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    exec(statement, namespace)
    return time.perf_counter() - start_time, time.process_time() - start_cpu_time


def measure_call(directory, statement):
    times, peak_bytes = run_isolated(execute_statement, directory, statement)
    return Measurement(*times, peak_bytes)


def measure_command(directory, arguments):
    command = [sys.executable, "-S", "-c", LAUNCHER, sys.executable, "-m", "calmos_cache", *shlex.split(arguments)]
    process = subprocess.run(command, cwd=directory, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    if process.returncode:
        raise click.ClickException(process.stderr)
    return Measurement(*map(float, process.stdout.split()))


def create_directories(root, work_directory, kind, clip_count):
    """Return the working directories of the commands and of the calls, which have separate caches."""
    write_corpus(root / "corpus", AUDIO_SPECS[kind], clip_count)
    write_corpus(root / "sample", AUDIO_SPECS["wav"], max(clip_count // 10, MIN_CLIP_COUNT))
    inputs = root / "corpus", root / "sample", work_directory / "tiny", work_directory / "model"
    directories = root / "shell", root / "python"
    for directory in directories:
        directory.mkdir()
        (directory / "study.toml").write_text(PIPELINE)
        for target in *inputs, Path(attention_head.__file__):
            (directory / target.name).symlink_to(target)
    os.sync()
    return directories


def measure_jobs(jobs, work_directory, kind, clip_count):
    """Yield the measurements of each job's command and call, with None for one that does not run."""
    with tempfile.TemporaryDirectory() as root:
        command_directory, call_directory = create_directories(Path(root), work_directory, kind, clip_count)
        for job in jobs:
            if job.has_fixed_input and clip_count != AUDIO_SPECS[kind].clip_counts[0]:
                yield None, None
                continue
            if not job.reuses_digests:
                for directory in command_directory, call_directory:
                    shutil.rmtree(directory / "digests", ignore_errors=True)
            yield (
                job.arguments and measure_command(command_directory, job.arguments),
                job.statement and measure_call(call_directory, job.statement),
            )


def format_measurement(measurement, use_cpu_time):
    if measurement is None:
        return ""
    seconds = measurement.cpu_seconds if use_cpu_time else measurement.seconds
    return f"{seconds:.{2 if seconds < 1 else 1}f} s, {measurement.peak_bytes / 1e9:.1f} GB"


@click.command(help=__doc__)
@click.argument("kinds", nargs=-1, type=click.Choice(list(AUDIO_SPECS)))
@click.option("--sizes", default=3, help="How many of the three corpus sizes to time, smallest first.")
@click.option("--cpu-time", "use_cpu_time", is_flag=True, help="Print CPU time instead of elapsed time.")
def main(kinds, sizes, use_cpu_time):
    print(describe_machine("cpu"))
    os.environ["PYTHONWARNINGS"] = "ignore::RuntimeWarning:runpy"  # this module is both preloaded and __main__
    multiprocessing.set_forkserver_preload(["benchmarks.interfaces", "transformers.models.wav2vec2.modeling_wav2vec2"])
    multiprocessing.forkserver.ensure_running()  # before run_isolated sets its own list
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        run_isolated(save_benchmark_model, work_directory)
        for kind in kinds or ["wav"]:
            jobs, counts = ALL_JOBS if kind == "wav" else AUDIO_JOBS, AUDIO_SPECS[kind].clip_counts[:sizes]
            columns = [list(measure_jobs(jobs, work_directory, kind, clip_count)) for clip_count in counts]
            titles = (f"{interface}, {clip_count:,}" for interface in ("Command", "Python") for clip_count in counts)
            print_row(AUDIO_SPECS[kind].title, *titles, header=True)
            for job, *pairs in zip(jobs, *columns, strict=True):
                measurements = (pair[interface] for interface in (0, 1) for pair in pairs)
                print_row(job.title, *(format_measurement(item, use_cpu_time) for item in measurements))
            if kind == "wav":
                print(f"\n\\* On a tenth of the clips, and at least {MIN_CLIP_COUNT}.")


if __name__ == "__main__":
    main()
