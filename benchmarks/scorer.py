"""Times `load_scorer`'s module beside `predict` and transformers, in float32, on one batch with random weights.

transformers gets its feature extractor's output for free, and differentiates only as far as that.
"""

import tempfile
from functools import partial
from pathlib import Path

import click
import numpy as np
import polars as pl
import soundfile
import torch

import calmos_cache
from benchmarks.baselines import TransformersBaseline
from benchmarks.harness import describe_machine, measure_seconds, print_row
from benchmarks.models import FULL_SIZE_CONFIGS, save_random_model
from calmos_cache.runtime.devices import use_device
from calmos_cache.runtime.process import configure_process

TRAINING_CLIP_COUNT = 12


def train_linear_model(directory, backbone, device):
    random, names = np.random.default_rng(0), [f"{index}.wav" for index in range(TRAINING_CLIP_COUNT)]
    for name in names:
        soundfile.write(directory / name, random.normal(0, 0.1, 4000), 16_000)
    columns = {"path": names, "mos": np.linspace(1, 5, len(names)), "split": ["train", "test"] * (len(names) // 2)}
    pl.DataFrame(columns).write_csv(directory / "labels.csv")
    options = {"cache": directory / "cache", "device": device}
    calmos_cache.extract(directory / "labels.csv", backbone, frames="none", **options)
    calmos_cache.probe(directory / "labels.csv", method="linear", out=directory / "out", **options)
    return next(directory.glob("out/models/*"))


def build_transformers_pass(backbone, clips, device):
    baseline = TransformersBaseline(backbone, torch.float32, device)
    model = baseline.model.requires_grad_(False)
    inputs = baseline.preprocess(list(clips))[0][baseline.extractor.model_input_names[0]].to(device)

    def compute_scores(x):
        return sum(layer.mean(1)[:, 0] for layer in model(x, output_hidden_states=True).hidden_states)

    return compute_scores, inputs


def measure_rate(function, audio_seconds, device, repeat_count):
    """Audio seconds per second, in the fastest call after one that warms up."""
    function()
    with use_device(device):
        return audio_seconds / min(measure_seconds(function, device) for _ in range(repeat_count))


@click.command(help=__doc__)
@click.option("--backbone", "names", type=click.Choice(list(FULL_SIZE_CONFIGS)), multiple=True)
@click.option("--blocks", "block_count", default=4, show_default=True)
@click.option("--clips", "clip_count", default=4, show_default=True)
@click.option("--seconds", default=4, show_default=True, help="Of each clip.")
@click.option("--repeats", "repeat_count", default=3, show_default=True)
@click.option("--device", default="cpu", show_default=True)
def main(names, block_count, clip_count, seconds, repeat_count, device):
    configure_process()
    clips = np.random.default_rng(0).normal(0, 0.1, (clip_count, seconds * 16_000)).astype(np.float32)
    print(f"{describe_machine(device)} Audio seconds per second, with {block_count} blocks.")
    contenders = "`predict`", "Scorer", "transformers", "Scorer with gradient", "transformers with gradient"
    print_row("Backbone", *contenders, header=True)
    for name in names or ("w2v-bert-2.0", "wavlm-large"):
        with tempfile.TemporaryDirectory() as directory:
            model_type, settings = FULL_SIZE_CONFIGS[name]
            depth = {"encoder_layers" if model_type == "whisper" else "num_hidden_layers": block_count}
            backbone = save_random_model(Path(directory, name), model_type, settings | depth)
            functions = build_contenders(train_linear_model(Path(directory), backbone, device), backbone, clips, device)
            rates = [measure_rate(function, clip_count * seconds, device, repeat_count) for function in functions]
        print_row(name, *(f"{rate:,.1f}" for rate in rates))


def build_contenders(model_directory, backbone, clips, device):
    """In the order of the table's columns."""
    model = calmos_cache.load_model(model_directory, backbone, device, "fp32")
    scorer = calmos_cache.load_scorer(model_directory, backbone).to(device)
    passes = [(scorer, torch.from_numpy(clips).to(device)), build_transformers_pass(backbone, clips, device)]
    return [
        partial(model.predict, list(clips), 16_000),
        *(partial(function, inputs) for function, inputs in passes),
        *(partial(compute_gradient, function, inputs) for function, inputs in passes),
    ]


def compute_gradient(function, inputs):
    function(inputs.clone().requires_grad_()).sum().backward()


if __name__ == "__main__":
    main()
