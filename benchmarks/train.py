"""Times fine-tuning, the Transformer head, ViViT and a LODO study, with random weights and generated inputs.

python -m benchmarks.train ft heads live lodo
"""

import tempfile
from pathlib import Path

import click
import numpy as np
import polars as pl
import soundfile
import torch
from torch import nn

from benchmarks.baselines import TransformersBaseline
from benchmarks.extract import prepare_checkpoint
from benchmarks.harness import describe_machine, measure_seconds, print_row, run_isolated, select_precision
from benchmarks.models import FULL_SIZE_CONFIGS
from benchmarks.synthetic import (
    BACKBONE,
    BVCC_SPLIT_SIZES,
    CORPUS,
    FeatureShape,
    draw_durations,
    generate_cache,
    time_best_precision,
    time_method,
)
from calmos_cache import extract, open_cache, probe
from calmos_cache.audio.scanning import scan_sources
from calmos_cache.backbones.checkpoints import find_checkpoint
from calmos_cache.common.errors import format_count
from calmos_cache.common.precision import Precision
from calmos_cache.models import attention, finetuning
from calmos_cache.models.methods import METHODS
from calmos_cache.models.pooling import MlpHead
from calmos_cache.runtime.devices import use_device
from calmos_cache.runtime.process import configure_process
from calmos_cache.training.loop import Trainer
from calmos_cache.training.recipes import make_recipe
from calmos_cache.training.task import TrainingTask, TuningInputs

GPU_MEMORY_LIMIT = 15 * 10**9  # free on a 16 GB GPU after the CUDA context


def write_corpus(directory, clip_count, seed=0):
    """Noise with synthetic scores, in clips as long as BVCC's."""
    random = np.random.default_rng(seed)
    directory.mkdir()
    for clip, seconds in enumerate(draw_durations(clip_count, random)):
        soundfile.write(directory / f"{clip}.wav", random.normal(0, 0.1, int(16_000 * seconds)), 16_000)
    paths = [f"{clip}.wav" for clip in range(clip_count)]
    pl.DataFrame({"path": paths, "mos": random.uniform(1, 5, clip_count)}).write_csv(directory / "labels.csv")
    return directory


def extract_features(corpus, backbone, device, **options):
    extract(corpus, backbone, cache=corpus.parent / "cache", device=device, **options)


def make_task(corpus, backbone, method, device, **options):
    """Every clip is in the training split."""
    features = open_cache(corpus.parent / "cache").features(corpus.name, str(backbone))
    recipe = METHODS[method].adapt_recipe(make_recipe("default", precision=select_precision(device), **options))
    recordings = {
        recording.digest: recording for recording in scan_sources([corpus / clip_id for clip_id in features.ids])
    }
    rows, mos = np.arange(len(features.ids)), features.clips["mos"].to_numpy()
    tuning_inputs = TuningInputs(find_checkpoint(str(backbone)), recordings)
    return TrainingTask([features], rows, mos, rows[:0], None, rows[:0], recipe, device, tuning=tuning_inputs)


def time_steps(run_step, device):
    """Seconds per step, and the peak bytes of a GPU's memory."""
    run_step()
    step_count = 1 if device == "cpu" else 3
    seconds = measure_seconds(lambda: [run_step() for _ in range(step_count)], device) / step_count
    return seconds, None if device == "cpu" else torch.cuda.max_memory_reserved(device)


def time_training_step(corpus, backbone, device, batch_size, is_memory_limited=False):
    configure_process()
    if is_memory_limited:
        torch.cuda.set_per_process_memory_fraction(GPU_MEMORY_LIMIT / torch.cuda.mem_get_info(device)[1], device)
        finetuning.get_free_memory = lambda device: GPU_MEMORY_LIMIT
    task = make_task(corpus, backbone, "ft", device, batch_size=batch_size)
    with use_device(device, allow_tf32=task.recipe.compute_precision != Precision.FP32):
        return time_steps(Trainer(*finetuning.prepare_fine_tuning(task, 0, MlpHead), task, [0]).step, device)


def compute_padded_states(baseline, paths):
    """The last layer of a padded batch, and the mask of its valid frames."""
    inputs, lengths = baseline.preprocess([soundfile.read(path, dtype="float32")[0] for path in paths])
    states = baseline.model(**{name: x.to(baseline.device) for name, x in inputs.items()}).last_hidden_state
    return states, (torch.arange(states.shape[1]) < torch.tensor(lengths)[:, None]).to(baseline.device)


def compute_masked_mean(states, mask):
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def time_baseline_step(corpus, backbone, device, batch_size):
    """transformers in float32, padded, in the authors' micro-batches of 16 clips."""
    configure_process()
    baseline, paths = TransformersBaseline(backbone, torch.float32, device), sorted(corpus.glob("*.wav"))
    config, width = baseline.model.train().config, baseline.model.config.hidden_size
    config.layerdrop, config.apply_spec_augment = 0, False
    head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, 1)).to(device)
    parameters = [*baseline.model.parameters(), *head.parameters()]
    optimizer = torch.optim.AdamW(parameters, 5e-5)

    def run_step():
        for start in range(0, batch_size, 16):
            means = compute_masked_mean(*compute_padded_states(baseline, paths[start : start + 16]))
            (head(means) - 3).square().mean().backward()
        nn.utils.clip_grad_norm_(parameters, 10)
        optimizer.step()
        optimizer.zero_grad()

    return time_steps(run_step, device)


def report_fine_tuning(work_directory, backbones, device):
    batch_size = 8 if device == "cpu" else 64
    corpus = write_corpus(work_directory / "batch", batch_size)
    print_row(
        f"FT, a step of {batch_size} clips", "Plain float32, s", "Peak GB", "Ours, s", "Peak GB", "Ratio", header=True
    )
    memory_limits = [False] if device == "cpu" else [False, True]
    for backbone in backbones:
        run_isolated(extract_features, corpus, backbone, device, frames="none")
        arguments = corpus, backbone, device, batch_size
        (baseline_seconds, device_bytes), resident_bytes = run_isolated(time_baseline_step, *arguments)
        baseline_cells = f"{baseline_seconds:.2f}", f"{(device_bytes or resident_bytes) / 1e9:.1f}"
        for is_memory_limited in memory_limits:
            (seconds, device_bytes), resident_bytes = run_isolated(time_training_step, *arguments, is_memory_limited)
            peak_bytes = device_bytes or resident_bytes
            cells = f"{seconds:.2f}", f"{peak_bytes / 1e9:.1f}", f"**{baseline_seconds / seconds:.1f}**"
            print_row(backbone.name + ", ours limited to 16 GB" * is_memory_limited, *baseline_cells, *cells)


def create_baseline_layers(width, layer_count):
    layer = nn.TransformerEncoderLayer(width, attention.HEAD_COUNT, attention.FEED_FORWARD_WIDTH, batch_first=True)
    return nn.TransformerEncoder(layer, layer_count, enable_nested_tensor=False)


def time_baseline_epoch(cache_directory, method, device, max_step_count, audio=None):
    """torch's own layers on padded batches, timed on `max_step_count` steps and scaled.

    Cached features are already on the device. `audio` is a corpus and a backbone that encodes it on every step instead.
    """
    configure_process()
    features, is_vivit = open_cache(cache_directory).features(CORPUS, BACKBONE), method == "vivit"
    batch_size = METHODS[method].defaults["batch_size"]
    clip_ids = features.ids[: max_step_count * batch_size]
    frames = [torch.tensor(features.frames(clip_id)[-1], device=device).float() for clip_id in clip_ids]
    baseline = TransformersBaseline(audio[1], torch.float32, device) if audio else None
    width = attention.VIVIT_WIDTH if is_vivit else baseline.model.config.hidden_size if baseline else features.width
    depth = attention.VIVIT_LAYERS if is_vivit else attention.TRANSFORMER_LAYERS
    layers, output = create_baseline_layers(width, depth), nn.Linear(width, 1)
    embedding = nn.Conv2d(1, width, (10, 31), (10, 31))
    class_token = nn.Embedding(1, width)
    model = nn.ModuleList([layers, output, embedding, class_token]).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def load_batch(clips):
        if baseline:
            with torch.no_grad():
                return compute_padded_states(baseline, [audio[0] / f"{clip}.wav" for clip in clips])
        states = [frames[clip] for clip in clips]
        if is_vivit:
            images = [nn.functional.pad(x, (0, 0, 0, -len(x) % 313)).view(-1, 1, 313, 40).mT for x in states]
            tokens = embedding(torch.cat(images)).flatten(2).mT.split([len(image) for image in images])
            states = [torch.cat([class_token.weight, clip_tokens.flatten(0, 1)]) for clip_tokens in tokens]
        mask = [torch.ones(len(x), dtype=torch.bool, device=device) for x in states]
        return (nn.utils.rnn.pad_sequence(tensors, batch_first=True) for tensors in (states, mask))

    def train_batches(autocast):
        for clips in torch.arange(len(frames)).split(batch_size):
            with autocast:
                states, mask = load_batch(clips.tolist())
                states = layers(states, src_key_padding_mask=~mask)
                outputs = output(states[:, 0] if is_vivit else compute_masked_mean(states, mask))
            (outputs.float() - 3).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    return time_best_precision(train_batches, device) * len(features.ids) / len(frames)


def report_heads(work_directory, live_backbone, device, clip_count, epochs):
    """Our time starts from the cache on disk, and includes set-up and the capture of CUDA graphs."""
    clip_count = clip_count or (64 if device == "cpu" else BVCC_SPLIT_SIZES[0])
    epochs, step_count = epochs or (1 if device == "cpu" else 3), 8 if device == "cpu" else 64
    title = f"{format_count(epochs, 'epoch')} of {clip_count:,} clips"
    print_row(title, "Baseline", "Its seconds", "Ours", "Ratio", header=True)
    for method, shape in {"transformer": FeatureShape(1, 1024), "vivit": FeatureShape(1, 40, 62.5)}.items():
        cache_directory = work_directory / f"{method}-cache"
        generate_cache(cache_directory, CORPUS, (clip_count, 0, 0), shape, "all")
        seconds, _ = run_isolated(time_method, cache_directory, method, device, epochs)
        baselines = {"A plain padded loop over cached frames": (step_count, None)}
        if live_backbone and method == "transformer":
            audio = write_corpus(work_directory / "live", step_count), live_backbone
            baselines[f"Encoding with {live_backbone.name} on every step"] = step_count // 4, audio
        for baseline, arguments in baselines.items():
            baseline_seconds = (
                epochs * run_isolated(time_baseline_epoch, cache_directory, method, device, *arguments)[0]
            )
            ratio = baseline_seconds / seconds
            print_row(method, baseline, f"{baseline_seconds:.2f}", f"{seconds:.2f}", f"**{ratio:.1f}**")


def time_lodo(work_directory, names, backbone, method, device):
    configure_process()
    options = {"cache": work_directory / "cache", "out": work_directory / method, "method": method, "device": device}
    return measure_seconds(lambda: probe(names, str(backbone), protocol="lodo", epochs=1, **options), device)


def report_lodo(work_directory, backbone, device):
    clip_count, names = 14 if device == "cpu" else 200, [f"corpus{index}" for index in range(5)]
    corpora = [write_corpus(work_directory / name, clip_count, seed + 1) for seed, name in enumerate(names)]
    run_isolated(
        extract, corpora, [backbone, "mfcc"], cache=work_directory / "cache", device=device, frame_layers="last"
    )
    sources = {"kernel": backbone, "transformer": backbone, "vivit": "mfcc"}
    print_row("Six cases of LODO, one epoch each, with the report", *sources, header=True)
    times = (
        run_isolated(time_lodo, work_directory, names, source, method, device)[0] for method, source in sources.items()
    )
    print_row(f"Five corpora of {clip_count} clips", *(f"{seconds:.1f} s" for seconds in times))


@click.command(help=__doc__)
@click.argument("sections", nargs=-1, required=True, type=click.Choice(["ft", "heads", "live", "lodo"]))
@click.option(
    "--backbone", "backbones", multiple=True, default=["wavlm-large"], type=click.Choice(list(FULL_SIZE_CONFIGS))
)
@click.option("--device", default="cpu")
@click.option("--clips", "clip_count", type=int, help="For heads. By default 64 on a CPU, and BVCC's 4,974 on a GPU.")
@click.option("--epochs", type=int, help="For heads. By default 1 on a CPU, and 3 on a GPU.")
def main(sections, backbones, device, clip_count, epochs):
    if "live" in sections and "heads" not in sections:
        raise click.UsageError("live is a baseline of heads. Pass both.")
    print(describe_machine(device))
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        names = backbones if set(sections) != {"heads"} else ()
        checkpoints = [prepare_checkpoint(name, False, work_directory, device) for name in names]
        if "ft" in sections:
            report_fine_tuning(work_directory, checkpoints, device)
        if "heads" in sections:
            report_heads(work_directory, checkpoints[0] if "live" in sections else None, device, clip_count, epochs)
        if "lodo" in sections:
            report_lodo(work_directory, checkpoints[0], device)


if __name__ == "__main__":
    main()
