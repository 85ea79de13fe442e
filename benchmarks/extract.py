"""Times `extract` beside the authors' loop, tuned transformers and ONNX Runtime: from audio files to files on disk.

python -m benchmarks.extract                          every family: random weights, generated audio
python -m benchmarks.extract --backbone w2v-bert-2.0 --pretrained --audio DIR --seconds 300
python -m benchmarks.extract --backbone wavlm-large --blocks 6 --seconds 30    quick, but the front end weighs more
"""

import os
import shutil
import tempfile
import time
from functools import cache
from pathlib import Path

import click
import numpy as np
import soundfile

from benchmarks import baselines
from benchmarks.harness import describe_machine, measure_peak_flops, print_row, run_isolated, select_precision
from benchmarks.models import FULL_SIZE_CONFIGS, save_random_model
from benchmarks.onnx_baseline import time_onnx_baseline
from calmos_cache.backbones.checkpoints import find_checkpoint
from calmos_cache.common.precision import Precision
from calmos_cache.runtime.capabilities import has_bfloat16
from calmos_cache.runtime.process import configure_process

DURATION_RANGES = {"short": (1, 4), "long": (10, 30), "mixed": (1, 30)}  # seconds


def generate_clips(directory, duration_range, seconds, padded):
    """Noise, with lengths spread evenly on a log scale. Whisper pads to 30 s, so there each clip counts as that."""
    low, high = duration_range
    mean_duration = 30 if padded else (high - low) / np.log(high / low)
    clip_count = max(2, round(seconds / mean_duration))
    directory.mkdir(parents=True)
    random = np.random.default_rng(0)
    for clip_index in random.permutation(clip_count):
        duration = low * (high / low) ** ((clip_index + 0.5) / clip_count)
        samples = random.integers(-5000, 5000, int(16_000 * duration), np.int16)
        soundfile.write(directory / f"{clip_index}.wav", samples, 16_000)


def sample_clips(directory, source, seconds):
    paths = sorted(source.rglob("*.wav"))
    directory.mkdir(parents=True)
    for clip_index in np.random.default_rng(0).permutation(len(paths)):
        info = soundfile.info(paths[clip_index])
        if (info.samplerate, info.channels) != (16_000, 1):
            raise click.ClickException(f"{paths[clip_index]} is not 16 kHz mono, which the baselines need.")
        shutil.copyfile(paths[clip_index], directory / f"{clip_index}.wav")
        seconds -= info.duration
        if seconds <= 0:
            break


def prepare_checkpoint(name, pretrained, work_directory, device, block_count=None):
    if pretrained:
        return find_checkpoint(name).directory
    model_type, settings = FULL_SIZE_CONFIGS[name]
    if block_count:
        settings = settings | {"encoder_layers" if model_type == "whisper" else "num_hidden_layers": block_count}
    return run_isolated(save_random_model, work_directory / name, model_type, settings, device=device)[0]


def time_extract(model_directory, clip_sets, device, output_directory, frames, precision):
    """Time the public call, from validating the audio to the last fsync, excluding model loading."""
    from calmos_cache import extract
    from calmos_cache.backbones import loading
    from calmos_cache.extraction import backbone

    configure_process()
    # The warm-up call loads the model for all. Subtracting the load time would also hide the work that overlaps it.
    loading.load_encoder, backbone.find_checkpoint = cache(loading.load_encoder), cache(backbone.find_checkpoint)
    options = {"cache": output_directory, "device": device, "precision": precision, "frames": frames}

    def time_corpus(corpus, part="1/1"):
        start_time = time.perf_counter()
        extract(corpus, [model_directory], part=part, **options)
        seconds = time.perf_counter() - start_time
        shutil.rmtree(output_directory)
        return seconds

    # Warm up and start the loaders, as the baselines do: one clip on a CPU, and a tenth of the largest set on a GPU.
    time_corpus(max(clip_sets.values(), key=len)[0].parent, part="1/100000" if device == "cpu" else "1/10")
    return {name: time_corpus(paths[0].parent) for name, paths in clip_sets.items()}


def measure_write_rate(directory):
    """Return bytes per second written to a file, including fsync."""
    block, start_time = np.random.default_rng(0).bytes(1 << 26), time.perf_counter()
    with tempfile.TemporaryFile(dir=directory) as file:
        for _ in range(16):
            file.write(block)
        file.flush()
        os.fsync(file.fileno())
    return 16 * len(block) / (time.perf_counter() - start_time)


def report_backbone(name, model_directory, clip_sets, device, output_directory, frames, precisions, peak_flops, onnx):
    """Print a row for each clip set. `peak_flops` is that of the first of `precisions`."""
    arguments = model_directory, clip_sets, device, output_directory
    reference_rates, _ = run_isolated(baselines.time_reference_baseline, *arguments, frames == "none")
    tuned_results, _ = run_isolated(baselines.time_tuned_baseline, *arguments, frames == "none")
    onnx_rates = {}
    if onnx:
        onnx_rates, _ = run_isolated(time_onnx_baseline, model_directory, clip_sets, output_directory, frames == "none")
    results = {precision: run_isolated(time_extract, *arguments, frames, precision) for precision in precisions}
    operation_counts, _ = run_isolated(baselines.count_operations, model_directory, clip_sets)
    decimals = 2 if device == "cpu" else 0
    for set_name, paths in clip_sets.items():
        duration = baselines.sum_durations(paths)
        reference_rate, (tuned_rate, setting) = reference_rates[set_name], tuned_results[set_name]
        cells = [f"{1 / reference_rate:,.{decimals}f}", f"{1 / tuned_rate:,.{decimals}f} ({setting})"]
        cells += [f"{1 / rates[set_name]:,.2f}" for rates in onnx_rates.values()]
        for precision, (times, peak_bytes) in results.items():
            speed = duration / times[set_name]
            cells += [f"{speed:,.{decimals}f}", f"{speed * reference_rate:.2f}", f"**{speed * tuned_rate:.2f}**"]
            if onnx:  # against its faster precision if ours rounds too
                eligible = [Precision.FP32] if precision == Precision.FP32 else onnx_rates
                cells.append(f"{speed * min(onnx_rates[key][set_name] for key in eligible):.2f}")
            if precision == precisions[0]:
                flops = operation_counts[set_name] / times[set_name]
                cells += [f"{flops / peak_flops:.0%}", f"{peak_bytes / 1e9:.1f}"]
        print_row(name, f"{set_name} ({len(paths):,}, {duration:,.0f} s)", *cells)


@click.command(help=__doc__)
@click.option("--backbone", "backbones", multiple=True, default=list(FULL_SIZE_CONFIGS))
@click.option("--pretrained", is_flag=True, help="Download real weights.")
@click.option("--audio", type=click.Path(exists=True, path_type=Path), help="Sample these WAV files instead.")
@click.option(
    "--clips", "kinds", multiple=True, type=click.Choice(list(DURATION_RANGES)), default=list(DURATION_RANGES)
)
@click.option("--seconds", type=float, help="Audio in each set.  [default: 60 on a CPU, 10,000 on a GPU]")
@click.option("--device", default="cpu")
@click.option("--frames", type=click.Choice(["all", "none"]), default="all")
@click.option("--int8/--no-int8", default=True, help="Also time int8, on a CPU or a GPU with bfloat16.")
@click.option("--onnx/--no-onnx", default=True, help="Also time ONNX Runtime, on a CPU.")
@click.option("--blocks", "block_count", type=click.IntRange(1), help="Shorten the random models to this many.")
def main(backbones, pretrained, audio, kinds, seconds, device, frames, int8, onnx, block_count):
    if pretrained and block_count:
        raise click.UsageError("--blocks applies to random weights, so it excludes --pretrained.")
    seconds = seconds or (60 if device == "cpu" else 10_000)
    int8, onnx = int8 and (device == "cpu" or has_bfloat16(device)), onnx and device == "cpu"
    precisions = [select_precision(device)] + int8 * [Precision.INT8]
    peak_flops = {
        precision: measure_peak_flops(device, precision) for precision in dict.fromkeys([Precision.FP32, *precisions])
    }
    rates = ", ".join(f"{precision} {flops / 1e9:,.0f}" for precision, flops in peak_flops.items())
    print(describe_machine(device))
    print(f"Matrix products, in G operations a second: {rates}. Disk: {measure_write_rate(None) / 1e9:.1f} GB/s.")
    ratios = ["× authors", "× tuned"] + onnx * ["× ONNX"]
    columns = onnx * ["ONNX Runtime fp32", "ONNX Runtime int8"]
    columns += [precisions[0], *ratios, "Of limit", "Peak GB"] + int8 * ["int8", *ratios]
    print_row("Backbone", "Clips", "Authors' loop", "Tuned transformers", *columns, header=True)

    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in backbones:
            audio_directory = Path(temporary_directory, "padded" if "whisper" in name else "audio")
            if audio and not audio_directory.exists():
                sample_clips(audio_directory / audio.name, audio, seconds)
            if not audio_directory.exists():
                for kind in kinds:
                    generate_clips(audio_directory / kind, DURATION_RANGES[kind], seconds, padded="whisper" in name)
            clip_sets = {path.name: sorted(path.iterdir()) for path in sorted(audio_directory.iterdir())}
            with tempfile.TemporaryDirectory() as work_directory:
                model_directory = prepare_checkpoint(name, pretrained, Path(work_directory), device, block_count)
                os.sync()  # otherwise our first fsync would wait for the model's files
                arguments = name, model_directory, clip_sets, device, Path(work_directory, "out")
                report_backbone(*arguments, frames, precisions, peak_flops[precisions[0]], onnx)


if __name__ == "__main__":
    main()
