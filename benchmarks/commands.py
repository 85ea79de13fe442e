"""Times whole commands, from process start to exit, on generated audio and random weights. It needs no network.

\b
python -m benchmarks.commands extract --device cuda     beside a tuned transformers script, and the disk's rate
python -m benchmarks.commands probe --device cuda       every method
python -m benchmarks.commands extract --backbone tiny --case short --clips 500

Every command hashes its weights and its audio again. With --directory, later runs reuse the generated inputs.
"""

import json
import math
import mmap
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

import click
import numpy as np
import soundfile

from benchmarks.harness import describe_machine, print_row

REPOSITORY = Path(__file__).parent.parent
EXTRACT_CASES = "first", "tiny", "short", "long", "default"
PROBE_CASES = "ridge", "kernel", "ll", "ws", "bl", "am", "transformer", "vivit", "am-all-frames"
TINY_CLIP_COUNT = 8
BVCC_CLIP_COUNT = 7_106
WRITER_COUNT = 8


@dataclass(frozen=True)
class Corpus:
    directory: Path
    clip_count: int
    audio_seconds: float
    sample_rate: int

    def __str__(self):
        return f"{self.clip_count:,} clips, {self.audio_seconds:,.0f} s at {self.sample_rate // 1000} kHz"


@dataclass(frozen=True)
class Workspace:
    directory: Path
    device: str
    timeout: float

    def generate_corpus(self, clip_count, mean_duration=3.5, sample_rate=16_000):
        """Harmonics in noise. A clip's synthetic score is a function of its signal-to-noise ratio."""
        directory = self.directory / f"clips{clip_count}-{sample_rate}"
        random = np.random.default_rng([clip_count, sample_rate])
        sample_counts = (random.gamma(8, mean_duration / 8, clip_count).clip(1, 30) * sample_rate).astype(int)
        corpus = Corpus(directory, clip_count, sample_counts.sum() / sample_rate, sample_rate)
        if (directory / "labels.csv").exists():
            return corpus
        # Clips are excerpts of two long signals, so that thousands are generated in seconds.
        phase = 2 * np.pi * np.cumsum(np.linspace(90, 300, 60 * sample_rate)) / sample_rate
        harmonics = sum(np.sin(order * phase) * 4000 / order for order in range(1, 6)).astype(np.float32)
        noise = random.standard_normal(len(phase), np.float32)
        starts, scores = random.integers(30 * sample_rate, size=clip_count), random.uniform(1, 5, clip_count)

        def write_clip(index):
            span = slice(starts[index], starts[index] + sample_counts[index])
            samples = harmonics[span] + noise[span] * np.float32(8000 / 3 ** scores[index])
            soundfile.write(directory / f"{index}.wav", samples.astype(np.int16), sample_rate)
            return f"{index}.wav,{scores[index]:.2f},system{index % 150}\n"

        directory.mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(4) as threads:
            rows = list(threads.map(write_clip, range(clip_count)))
        (directory / "labels.csv").write_text("".join(["path,mos,system\n", *rows]))
        return corpus

    def generate_backbone(self, name):
        directory = self.directory / name
        if not (directory / "preprocessor_config.json").exists():
            from benchmarks.models import FULL_SIZE_CONFIGS, TINY_CONFIG, save_random_model

            configs = {**FULL_SIZE_CONFIGS, "tiny": TINY_CONFIG}
            if name not in configs:
                raise click.BadParameter(f"{name} is not one of {', '.join(configs)}", param_hint="--backbone")
            save_random_model(directory, *configs[name], device=self.device)
        return directory

    def time_module(self, module, *arguments):
        """Return the seconds that `python -m module` takes, or NaN after reporting a failure or a timeout."""
        memo_directory = self.directory / "memo"
        for path in memo_directory.glob("*.memo"):
            path.unlink()
        environment = os.environ | {"CALMOS_MEMO_DIR": str(memo_directory), "HF_HUB_OFFLINE": "1"}
        command = [sys.executable, "-m", module, *map(str, arguments), "--device", self.device]
        with tempfile.TemporaryFile("w+") as output:
            start_time = time.perf_counter()
            process = subprocess.Popen(
                command, cwd=REPOSITORY, env=environment, stdout=output, stderr=output, start_new_session=True
            )
            with ThreadPoolExecutor(1) as thread:  # Popen.wait(timeout) polls, at intervals of up to 50 ms
                try:
                    failure = thread.submit(process.wait).result(self.timeout) and f"exit status {process.returncode}"
                except TimeoutError:
                    failure = f"timeout after {self.timeout:g} s"
                finally:
                    seconds = time.perf_counter() - start_time
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)  # the command's own process group, with its workers
            if failure:
                output.seek(0)
                click.echo(f"{' '.join(command[2:])}: {failure}\n{output.read()[-1200:]}", err=True)
        return math.nan if failure else seconds

    def time_extract(self, corpus, backbone, cache_directory, *options):
        arguments = corpus.directory / "labels.csv", "--backbone", backbone, "--cache", cache_directory, *options
        return self.time_module("calmos_cache", "extract", *arguments)


def measure_write_rate(directory, byte_count):
    """Return the best bytes per second of parallel writers, direct or buffered, including fsync."""
    block = mmap.mmap(-1, 1 << 24)  # aligned, for O_DIRECT
    block.write(np.random.default_rng(0).bytes(len(block)))
    block_count = max(1, byte_count // len(block) // WRITER_COUNT)

    def write_file(path, flags):
        with FileIO(os.open(path, os.O_CREAT | os.O_WRONLY | flags), "w") as file:
            for _ in range(block_count):
                file.write(block)
            os.fsync(file.fileno())

    rates = []
    for flags in (0, getattr(os, "O_DIRECT", 0)):
        with tempfile.TemporaryDirectory(dir=directory) as target, ThreadPoolExecutor(WRITER_COUNT) as threads:
            paths, start_time = [Path(target, str(index)) for index in range(WRITER_COUNT)], time.perf_counter()
            with suppress(OSError):  # the file system lacks O_DIRECT
                list(threads.map(write_file, paths, [flags] * WRITER_COUNT))
                rates.append(WRITER_COUNT * block_count * len(block) / (time.perf_counter() - start_time))
    return max(rates)


def select_batch_size(workspace, backbone_directory, corpus, batch_seconds):
    is_padded = json.loads((backbone_directory / "config.json").read_text())["model_type"] == "whisper"
    batch_seconds = batch_seconds or (16 if workspace.device == "cpu" else 640)
    return math.ceil(batch_seconds / (30 if is_padded else corpus.audio_seconds / corpus.clip_count))


def format_number(value, decimals=1):
    return "n/a" if math.isnan(value) else f"{value:,.{decimals}f}"


@click.group(help=__doc__)
def main():
    pass


def add_common_options(command):
    options = [
        click.option("--device", default="cpu"),
        click.option("--directory", type=Path, help="For the inputs and outputs.  [default: a temporary directory]"),
        click.option("--timeout", default=600.0, help="Seconds for each command."),
        click.option("--clips", type=int, help="Clips of 3.5 s.  [default: 60 on a CPU; on a GPU 7,106, as in BVCC]"),
        click.option("--frame-clips", type=int, help="Clips with all frames.  [default: 40 on a CPU, 1,500 on a GPU]"),
    ]
    for option in reversed(options):
        command = option(command)
    return main.command()(command)


def create_workspace(directory, device, timeout):
    directory = directory or Path(click.get_current_context().with_resource(tempfile.TemporaryDirectory()))
    directory.mkdir(parents=True, exist_ok=True)
    print(describe_machine(device), flush=True)
    return Workspace(directory.resolve(), device, timeout)


@add_common_options
@click.option("--backbone", "backbones", multiple=True, default=["w2v-bert-2.0"], help="A family's name, or tiny.")
@click.option("--case", "cases", multiple=True, type=click.Choice(EXTRACT_CASES), default=EXTRACT_CASES)
@click.option("--long-clips", type=int, help="Clips of 9 s at 48 kHz.  [default: 15 on a CPU, 2,500 on a GPU]")
@click.option("--precision", default="auto")
@click.option("--baseline", type=click.Choice(["eager", "compiled", "none"]), default="eager")
@click.option("--batch-seconds", type=float, help="Of the baseline.  [default: 16 on a CPU, 640 on a GPU]")
def extract(
    device, directory, timeout, clips, frame_clips, backbones, cases, long_clips, precision, baseline, batch_seconds
):
    """Time extract. The first case may compile kernels, tiny measures start-up, and default stores all frames."""
    workspace, is_cpu = create_workspace(directory, device, timeout), device == "cpu"
    corpus_arguments = {
        "short": [clips or (60 if is_cpu else BVCC_CLIP_COUNT)],
        "long": [long_clips or (15 if is_cpu else 2_500), 9, 48_000],
        "default": [frame_clips or (40 if is_cpu else 1_500)],
    }
    corpora = {case: workspace.generate_corpus(*corpus_arguments.get(case, [TINY_CLIP_COUNT])) for case in cases}
    output_directory, notes = workspace.directory / "output", []
    columns = "Backbone", "Case", "Corpus", "Frames", "Seconds", "Audio s/s", "transformers, s", "× transformers"
    print_row(*columns, header=True)
    for name in backbones:
        backbone_directory, startup_seconds = workspace.generate_backbone(name), math.nan
        for case, corpus in corpora.items():
            frames = "all" if case == "default" else "none"
            shutil.rmtree(output_directory, ignore_errors=True)
            os.sync()  # otherwise our first fsync would wait for the generated files
            options = "--frames", frames, "--precision", precision
            seconds = workspace.time_extract(corpus, backbone_directory, output_directory, *options)
            byte_count = sum(path.stat().st_size for path in output_directory.rglob("*.h5"))
            shutil.rmtree(output_directory, ignore_errors=True)
            if case == "tiny":
                startup_seconds = seconds
            if case == "default":
                write_rate = measure_write_rate(workspace.directory, min(byte_count, 4 << 30))
                ratio = seconds / (byte_count / write_rate + startup_seconds)
                notes.append(
                    f"{name}, all frames: {byte_count / 1e9:.1f} GB on a disk that writes {write_rate / 1e9:.2f} GB/s, "
                    f"in {format_number(ratio, 2)} times the sum of the disk's time and the tiny case's."
                )
                click.echo(notes[-1], err=True)  # now too, in case the run is interrupted
            baseline_seconds = math.nan
            if baseline != "none" and case != "first":
                batch_size = select_batch_size(workspace, backbone_directory, corpus, batch_seconds)
                arguments = [backbone_directory, corpus.directory, output_directory, "--batch-size", batch_size]
                arguments += ["--frames", frames, *["--compile"] * (baseline == "compiled")]
                baseline_seconds = workspace.time_module("benchmarks.transformers_script", *arguments)
            cells = map(format_number, (seconds, corpus.audio_seconds / seconds, baseline_seconds))
            print_row(name, case, corpus, frames, *cells, format_number(baseline_seconds / seconds, 2))
        shutil.rmtree(output_directory, ignore_errors=True)
        if not directory:
            shutil.rmtree(backbone_directory)
    print("", *notes, sep="\n")


@add_common_options
@click.option("--backbone", default="w2v-bert-2.0", help="A family's name, or tiny.")
@click.option("--case", "cases", multiple=True, type=click.Choice(PROBE_CASES), default=PROBE_CASES)
@click.option("--epochs", default=100)
@click.option("--attention-epochs", default=2, help="For transformer and vivit.")
def probe(device, directory, timeout, clips, frame_clips, backbone, cases, epochs, attention_epochs):
    """Time probe, without early stopping. With --directory, later runs also reuse the extracted features."""
    workspace, is_cpu = create_workspace(directory, device, timeout), device == "cpu"
    backbone_directory = workspace.generate_backbone(backbone)
    last_layer = next(
        value
        for key, value in json.loads((backbone_directory / "config.json").read_text()).items()
        if key in ("num_hidden_layers", "encoder_layers")
    )
    extractions = {  # the cache's name, the backbone and the options; the other cases read `--frames 32`
        "transformer": (f"{backbone}-last", backbone_directory, "--frame-layers", last_layer),
        "vivit": ("mfcc", "mfcc", "--frames", "all"),
        "am-all-frames": (f"{backbone}-all", backbone_directory, "--frames", "all"),
    }
    print_row("Command", "Corpus", "Seconds", header=True)
    for case in cases:
        clip_count = clips or (60 if is_cpu else BVCC_CLIP_COUNT)
        if case == "am-all-frames":
            clip_count = frame_clips or (40 if is_cpu else 1_500)
        corpus = workspace.generate_corpus(clip_count)
        cache_name, source, *options = extractions.get(case, (f"{backbone}-32", backbone_directory, "--frames", 32))
        cache_directory = workspace.directory / f"cache-{cache_name}-{clip_count}"
        if not (cache_directory / "corpora").exists():  # labels are committed last
            seconds = workspace.time_extract(corpus, source, cache_directory, *options)
            print_row(f"extract {Path(source).name} {options[0]} {options[1]}", corpus, format_number(seconds))
        method = case.removesuffix("-all-frames")
        options = ["--method", method]
        if method not in ("ridge", "kernel"):
            options += ["--epochs", attention_epochs if method in ("transformer", "vivit") else epochs, "--patience", 0]
        with tempfile.TemporaryDirectory(dir=workspace.directory) as output_directory:
            arguments = corpus.directory.name, "--cache", cache_directory, "--out", output_directory, *options
            seconds = workspace.time_module("calmos_cache", "probe", *arguments)
        label = " ".join(map(str, ["probe", *options])) + ", from all frames" * (case != method)
        print_row(label, corpus, format_number(seconds))


if __name__ == "__main__":
    main()
