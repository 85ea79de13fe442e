"""Times the probes beside their usual alternatives, on generated features of BVCC's size.

python -m benchmarks.probe ridge kernel ll ws bl am live scale start targets

Our times start from the cache on disk. Baselines start from features in the device's memory, after a warm-up, and
those that train are timed on some steps and scaled.
"""

import os
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

import click
import numpy as np
import torch
from scipy import stats
from torch import nn

from benchmarks.baselines import TransformersBaseline
from benchmarks.harness import describe_machine, measure_seconds, print_row, run_isolated
from benchmarks.models import FULL_SIZE_CONFIGS, save_random_model
from benchmarks.synthetic import (
    BVCC_SPLIT_SIZES,
    CLIP_SECONDS,
    CORPUS,
    FeatureShape,
    add_multi_target_corpus,
    generate_cache,
    make_task,
    time_best_precision,
    time_method,
    time_targets,
)
from calmos_cache import probe
from calmos_cache.common.errors import format_count
from calmos_cache.models import kernel
from calmos_cache.models.ridge import PENALTIES
from calmos_cache.runtime.process import configure_process

TIMED_METHODS = "ridge", "kernel", "ll", "ws", "bl", "am"
P835_SPLIT_SIZES = 108, 24, 24
BATCH_SIZE, SAMPLED_FRAMES = 64, 8  # those of the default recipe


def time_scikit_learn(cache_directory):
    from sklearn.linear_model import RidgeCV
    from sklearn.preprocessing import StandardScaler

    task = make_task(cache_directory, "ridge", "cpu")
    layers = [np.ascontiguousarray(layer) for layer in task.features[0].mean.swapaxes(0, 1)]

    def sweep_layers(layers):
        for means in layers:
            scaler = StandardScaler()
            model = RidgeCV(PENALTIES * means.shape[1])
            model.fit(scaler.fit_transform(means[task.train]), task.train_mos.astype("f4"))
            model.predict(scaler.transform(means[task.held_out_rows]))

    sweep_layers(layers[:1])
    return measure_seconds(lambda: sweep_layers(layers))


def compute_leave_one_out_errors(vectors, values, penalties, y):
    """Return each penalty's squared error, from the eigenvectors and eigenvalues of the clips' kernel matrix."""
    shrinkage = values[:, None] / (values[:, None] + penalties)
    residuals = y[:, None] - vectors @ (shrinkage * (y @ vectors)[:, None])
    return (residuals / (1 - vectors.square() @ shrinkage)).square().sum(0)


def fit_plain_ridge(train, y, held_out):
    """[clips, layers, width], standardized. Return each layer's predictions."""
    penalties, predictions = torch.tensor(PENALTIES * train.shape[2]).to(y), []
    for x, x_held_out in zip(train.unbind(1), held_out.unbind(1), strict=True):
        values, basis = torch.linalg.eigh(x.T @ x)
        values, rotated = values.clamp_min(1e-6), x @ basis
        errors = compute_leave_one_out_errors(rotated / values.sqrt(), values, penalties, y)
        predictions.append(x_held_out @ (basis @ (y @ rotated / (values + penalties[errors.argmin()]))))
    return torch.stack(predictions)


def fit_plain_kernel(train, y, held_out):
    """With the same grid and tuning subset as ours."""
    train, held_out, y = train.flatten(1), held_out.flatten(1), y.double()
    distances, held_out_distances = (torch.cdist(x, train).square().double() / x.shape[1] for x in (train, held_out))
    penalties, subset, errors = torch.tensor(kernel.PENALTIES).to(y), slice(kernel.MAX_TUNING_CLIPS), []
    for bandwidth in kernel.BANDWIDTHS:
        values, vectors = torch.linalg.eigh((-bandwidth * distances[subset, subset]).exp())
        errors.append(compute_leave_one_out_errors(vectors, values, penalties, y[subset]))
    row, column = divmod(int(torch.stack(errors).argmin()), len(penalties))
    matrix = (-kernel.BANDWIDTHS[row] * distances).exp() + penalties[column] * torch.eye(len(y)).to(y)
    return (-kernel.BANDWIDTHS[row] * held_out_distances).exp() @ torch.linalg.solve(matrix, y)


def time_plain_closed_form(cache_directory, method, device):
    configure_process()
    task, fit = (
        make_task(cache_directory, method, device),
        {"ridge": fit_plain_ridge, "kernel": fit_plain_kernel}[method],
    )
    means = torch.from_numpy(task.features[0].mean).to(device)
    y = torch.tensor(task.train_mos - task.train_mos.mean(), dtype=torch.float32, device=device)

    def fit_layers(layers):
        deviation, center = torch.std_mean(layers[task.train], 0)
        standardized = (layers - center) / deviation
        return fit(standardized[task.train], y, standardized[task.held_out_rows]).cpu()

    if device != "cpu":
        fit_layers(means[:, :1])
    return measure_seconds(lambda: fit_layers(means), device)


class PlainModel(nn.Module):
    """CAL-MOS's heads from torch's layers. It takes [clips, layers, frames, width]; a mean is one frame."""

    def __init__(self, method, layer_count, width):
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(layer_count)) if method == "ws" else None
        self.adapters = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU(), nn.Linear(width, width))
            for _ in range(layer_count if method == "am" else 0)
        )
        self.head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, 1))

    def forward(self, x):
        if self.adapters:
            pooled = torch.cat([adapter(x) for adapter, x in zip(self.adapters, x.unbind(1), strict=True)], 1).mean(1)
        elif self.logits is not None:
            pooled = (self.logits.softmax(0)[:, None] * x[:, :, 0]).sum(1)
        else:
            pooled = x[:, 0, 0]
        return self.head(pooled)[:, 0].float()


def step_optimizer(model, optimizer):
    nn.utils.clip_grad_norm_(model.parameters(), 10)
    optimizer.step()
    optimizer.zero_grad()


def time_plain_epoch(method, split_sizes, shape, frames, device):
    """One epoch with validation, of all layers for BL. A+M trains on as few frames as ours."""
    configure_process()
    is_am, (train_count, val_count, _) = method == "am", split_sizes
    layer_count = shape.layer_count if method in ("ws", "am") else 1
    frame_count = 1 if not is_am else round(CLIP_SECONDS * shape.frame_rate) if frames == "all" else int(frames)
    timed_count = 2 * BATCH_SIZE if is_am and device == "cpu" else 32 * BATCH_SIZE
    train_size, val_size = min(train_count, timed_count), min(val_count, BATCH_SIZE if is_am else val_count)
    train = torch.randn(train_size, layer_count, min(frame_count, SAMPLED_FRAMES), shape.width, device=device)
    val = torch.randn(val_size, layer_count, frame_count, shape.width, device=device)
    targets, val_targets = 1 + 4 * torch.rand(train_size, device=device), np.arange(val_size)
    model = PlainModel(method, layer_count, shape.width).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, (0.9, 0.98), weight_decay=1e-6)

    def train_epoch(autocast):
        model.train()
        for rows in torch.randperm(train_size, device=device).split(BATCH_SIZE):
            with autocast:
                loss = nn.functional.mse_loss(model(train[rows]), targets[rows])
            loss.backward()
            step_optimizer(model, optimizer)

    def validate_epoch(autocast):
        with torch.no_grad(), autocast:
            stats.spearmanr(model.eval()(val).cpu(), val_targets)

    seconds = time_best_precision(train_epoch, device) * train_count / train_size
    seconds += time_best_precision(validate_epoch, device) * val_count / val_size
    return seconds * (shape.layer_count if method == "bl" else 1)


def time_live_steps(model_directory, device, step_count):
    """The authors' A+M: the frozen backbone in float32 on every step, 16 clips × 4. Equal lengths avoid padding."""
    baseline, random = TransformersBaseline(model_directory, torch.float32, device), np.random.default_rng(0)
    model = PlainModel("am", FeatureShape.layer_count, FeatureShape.width).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5)

    def run_steps():
        for _ in range(step_count):
            for _ in range(4):
                waves = list(random.normal(0, 0.1, (16, int(16_000 * CLIP_SECONDS))).astype(np.float32))
                states = torch.stack(baseline.compute_states(waves)).clone()
                ((model(states) - 3).square().mean() / 4).backward()
            step_optimizer(model, optimizer)

    baseline.compute_states([np.zeros(16_000, np.float32)])
    if device != "cpu":
        run_steps()
    return measure_seconds(run_steps, device)


def time_probe_call(cache_directory, corpus, method, device):
    configure_process()
    with tempfile.TemporaryDirectory() as output_directory:
        return measure_seconds(
            lambda: probe(corpus, cache=cache_directory, out=output_directory, method=method, epochs=2, device=device),
            device,
        )


def time_command(*arguments):
    command = [sys.executable, "-m", "calmos_cache", *map(str, arguments)]
    return measure_seconds(lambda: subprocess.run(command, check=True, capture_output=True))


def time_probe_command(cache_directory, corpus, method, device):
    with tempfile.TemporaryDirectory() as output_directory:
        options = "--cache", cache_directory, "--method", method, "--device", device, "--out", output_directory
        return time_command("probe", corpus, *options)


TARGET_TIMERS = {"The fit": time_targets, "The `probe` call": time_probe_call, "The command": time_probe_command}


def report_methods(sections, work_directory, device, split_sizes, shape, frames, epochs):
    cache_directory = work_directory / "cache"
    generate_cache(cache_directory, CORPUS, split_sizes, shape, frames if "am" in sections else "none")
    title = f"{split_sizes[0]:,} training clips, {shape.layer_count} × {shape.width}"
    print_row(title, "Baseline", "Its seconds", "Ours", "Ratio", header=True)
    for method in (name for name in TIMED_METHODS if name in sections):
        epoch_count = epochs or (100 if device != "cpu" else 1 if method == "am" else 8)
        job, baselines = method, {}
        if method == "ridge" and device == "cpu":
            baselines["scikit-learn's RidgeCV"], _ = run_isolated(time_scikit_learn, cache_directory)
        elif method in ("ridge", "kernel"):
            baselines["Plain PyTorch"], _ = run_isolated(time_plain_closed_form, cache_directory, method, device)
        else:
            job += f", {format_count(epoch_count, 'epoch')}" + f", --frames {frames}" * (method == "am")
            epoch_seconds, _ = run_isolated(time_plain_epoch, method, split_sizes, shape, frames, device)
            baselines["A plain PyTorch loop"] = epoch_count * epoch_seconds
        if method == "am" and "live" in sections:
            config = FULL_SIZE_CONFIGS["w2v-bert-2.0"]
            model_directory, _ = run_isolated(save_random_model, work_directory / "backbone", *config, device=device)
            step_seconds = run_isolated(time_live_steps, model_directory, device, 2)[0] / 2
            baselines["Encoding on every step"] = step_seconds * epoch_count * split_sizes[0] / BATCH_SIZE
        seconds, _ = run_isolated(time_method, cache_directory, method, device, epoch_count)
        for baseline, baseline_seconds in baselines.items():
            ratio = baseline_seconds / seconds
            print_row(job, baseline, f"{baseline_seconds:,.1f}", f"{seconds:.2f}", f"**{ratio:.1f}**")


def report_scaling(work_directory, device, shape):
    methods = ["ridge", "kernel", "ll", "ws"]
    print_row("Clips (LL and WS: 2 epochs)", *methods, header=True)
    for clip_count in (32_500, 130_000):
        generate_cache(
            work_directory / "cache",
            str(clip_count),
            (clip_count * 70 // 100, clip_count * 15 // 100, clip_count * 15 // 100),
            shape,
        )
        runs = (
            run_isolated(time_probe_call, work_directory / "cache", str(clip_count), method, device)
            for method in methods
        )
        print_row(f"{clip_count:,}", *(f"{seconds:.0f} s, {peak_bytes / 1e9:.1f} GB" for seconds, peak_bytes in runs))


def report_targets(work_directory, device, split_sizes, shape):
    print_row("Clips", "Method", "Timed", "One target, s", "Three targets, s", "Ratio", header=True)
    for sizes in dict.fromkeys([P835_SPLIT_SIZES, tuple(split_sizes)]):
        cache_directory = work_directory / str(sum(sizes))
        generate_cache(cache_directory, CORPUS, sizes, shape)
        add_multi_target_corpus(cache_directory, CORPUS, "three")
        for method, (label, timer) in product(["ridge", "kernel"], TARGET_TIMERS.items()):
            runs = (run_isolated(timer, cache_directory, corpus, method, device) for corpus in (CORPUS, "three"))
            (one, _), (three, _) = runs
            print_row(f"{sum(sizes):,}", method, label, f"{one:.2f}", f"{three:.2f}", f"**{three / one:.2f}**")


def report_startup(work_directory, shape):
    generate_cache(work_directory / "cache", "small", (1400, 387, 370), shape)
    print_row("Command", "Seconds", header=True)
    print_row("`--help`", f"{min(time_command('--help') for _ in range(3)):.2f}")
    seconds = time_command(
        "probe", "small", "--cache", work_directory / "cache", "--method", "ridge", "--out", work_directory / "out"
    )
    print_row("`probe --method ridge` on 2,157 clips, with start-up and the report", f"{seconds:.1f}")


@click.command(help=__doc__)
@click.argument(
    "sections", nargs=-1, required=True, type=click.Choice([*TIMED_METHODS, "live", "scale", "start", "targets"])
)
@click.option("--device", default="cpu")
@click.option("--clips", "split_sizes", nargs=3, default=BVCC_SPLIT_SIZES, help="Training, validation and test clips.")
@click.option("--shape", nargs=2, default=(25, 1024), help="The layer count and the width.")
@click.option("--frames", default="32", help="Cached for am: a count, or all. BVCC's size then needs 62 GB in $TMPDIR.")
@click.option("--epochs", type=int, help="By default 100 on a GPU. On a CPU, 1 for am and 8 for the others.")
def main(sections, device, split_sizes, shape, frames, epochs):
    if "live" in sections and "am" not in sections:
        raise click.UsageError("live is a baseline of am. Pass both.")
    shape = FeatureShape(*shape)
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)  # so that the baselines' NumPy picks its best kernel
    print(describe_machine(device))
    reporters = {
        TIMED_METHODS: lambda directory: report_methods(
            sections, directory, device, split_sizes, shape, frames, epochs
        ),
        ("scale",): lambda directory: report_scaling(directory, device, shape),
        ("targets",): lambda directory: report_targets(directory, device, split_sizes, shape),
        ("start",): lambda directory: report_startup(directory, shape),
    }
    for names, report_section in reporters.items():
        if set(names) & set(sections):
            with tempfile.TemporaryDirectory() as work_directory:
                report_section(Path(work_directory))


if __name__ == "__main__":
    main()
