"""Times `predict` with a head on one layer, beside a float32 transformers loop over all layers.

python -m benchmarks.predict                                 random weights, generated audio
python -m benchmarks.predict --pretrained --audio DIR
"""

import tempfile
import time
from pathlib import Path

import click
import numpy as np
import soundfile
import torch

from benchmarks.baselines import TransformersBaseline
from benchmarks.extract import generate_clips, prepare_checkpoint, sample_clips
from benchmarks.harness import describe_machine, measure_seconds, print_row, run_isolated
from calmos_cache import extract, load_model, open_cache
from calmos_cache.common.precision import Precision
from calmos_cache.evaluation.metrics import Ratings
from calmos_cache.models.config import FeatureProvenance, ModelDescription
from calmos_cache.models.pooling import fit_best_layer
from calmos_cache.models.serialization import read_model, save_model
from calmos_cache.runtime.capabilities import has_bfloat16
from calmos_cache.runtime.process import configure_process
from calmos_cache.training.recipes import Recipe
from calmos_cache.training.task import TRAINING_SCALE, TrainingTask, calibrate_outputs


def save_benchmark_model(backbone, layer, device, work_directory):
    """Save the paper's head after one epoch on noise. Its speed does not depend on its weights."""
    generate_clips(work_directory / "corpus", (0.3, 0.6), 3, padded=False)
    extract(work_directory / "corpus", [backbone], cache=work_directory / "cache", frames="none", device=device)
    features = open_cache(work_directory / "cache").features("corpus", str(backbone))
    train, val = np.array_split(np.arange(len(features.ids)), 2)
    ratings, recipe = Ratings(np.full(len(val), 3), [None] * len(val)), Recipe(epochs=1, calibration="fitted")
    task = TrainingTask(
        [features], train, np.full(len(train), 3.0), val, ratings, val[:0], recipe, device, {"layer": layer}
    )
    (fit,) = fit_best_layer(task, [0], lambda amount: None)
    ratings.mos = fit.outputs - fit.outputs.mean() + 3  # so that the calibration only moves scores to mid-scale
    description = ModelDescription(
        name="benchmark",
        corpus="noise",
        method="bl",
        layer=layer,
        scale=TRAINING_SCALE,
        recipe=recipe,
        features_from=FeatureProvenance(means=[features.sources]),
        protocol="each",
        case=None,
        where=[],
        unseen=[],
        folds=0,
        revisions={},
    )
    save_model(work_directory / "model", [task], [fit], fit, description, [])


def load_baseline_predictor(model_directory, backbone, device):
    baseline = TransformersBaseline(backbone, torch.float32, device)
    head, config = read_model(model_directory)
    head.to(device)

    @torch.inference_mode()
    def compute_output(path):
        (states,) = baseline.compute_states([soundfile.read(path, dtype="float32")[0]])
        return head(states[config.layer].mean(0)[None, None]).item()

    return lambda paths: calibrate_outputs(list(map(compute_output, paths)), config.calibration, config.scale)


def load_predictor(model_directory, backbone, device, precision):
    configure_process()
    return load_model(model_directory, [backbone], device, precision, cache=model_directory).predict  # an empty cache


def time_scoring(load, paths, device, *arguments):
    """Seconds to load, seconds from files to scores, and the scores. One clip warms each contender up."""
    start_time = time.perf_counter()
    predict = load(*arguments)
    load_seconds, scores = time.perf_counter() - start_time, []
    predict([min(paths, key=lambda path: path.stat().st_size)])
    return load_seconds, measure_seconds(lambda: scores.extend(predict(paths)), device), np.array(scores)


@click.command(help=__doc__)
@click.option("--backbone", default="w2v-bert-2.0")
@click.option("--layer", default=8)
@click.option("--pretrained", is_flag=True, help="Download real weights.")
@click.option("--audio", type=click.Path(exists=True, path_type=Path), help="Sample these WAV files instead.")
@click.option("--seconds", type=float, help="Total audio duration.  [default: 60 on a CPU, 3,600 on a GPU]")
@click.option("--device", default="cpu")
@click.option(
    "--precision", "precisions", multiple=True, help="[default: all three, or fp32 on a device without bfloat16]"
)
def main(backbone, layer, pretrained, audio, seconds, device, precisions):
    seconds = seconds or (60 if device == "cpu" else 3600)
    if not precisions:
        precisions = [Precision.BF16, Precision.FP32, Precision.INT8] if has_bfloat16(device) else [Precision.FP32]
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        backbone_directory = prepare_checkpoint(backbone, pretrained, work_directory, device)
        if audio:
            sample_clips(work_directory / "audio", audio, seconds)
        else:
            generate_clips(work_directory / "audio", (1, 10), seconds, padded=False)
        paths = sorted((work_directory / "audio").iterdir())
        seconds = sum(soundfile.info(path).duration for path in paths)
        run_isolated(save_benchmark_model, backbone_directory, layer, device, work_directory)

        print(f"{describe_machine(device)}\n{backbone}, layer {layer}: {len(paths)} clips, {seconds:.0f} s.")
        columns = "Audio seconds a second", "× transformers", "Largest difference", "Loading, s", "Peak GB"
        print_row("Contender", *columns, header=True)
        contenders = {"transformers, fp32": [load_baseline_predictor]}
        contenders |= {f"predict, {precision}": [load_predictor, precision] for precision in precisions}
        baseline_result = None
        for name, (load, *options) in contenders.items():
            arguments = work_directory / "model", backbone_directory, device, *options
            (load_seconds, scoring_seconds, scores), peak_bytes = run_isolated(
                time_scoring, load, paths, device, *arguments
            )
            baseline_result = baseline_result or (scoring_seconds, scores)
            rates = f"{seconds / scoring_seconds:.1f}", f"**{baseline_result[0] / scoring_seconds:.1f}**"
            print_row(
                name,
                *rates,
                f"{abs(scores - baseline_result[1]).max():.4f}",
                f"{load_seconds:.1f}",
                f"{peak_bytes / 1e9:.1f}",
            )


if __name__ == "__main__":
    main()
