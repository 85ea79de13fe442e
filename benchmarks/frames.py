"""Measures what A+M loses with --frames 32 and with --frame-dtype int8, on a rated corpus.

python -m benchmarks.frames CORPUS --backbone w2v-bert-2.0 --blocks 1

The audio is encoded once, with all frames in float16. The smaller caches are derived from that one by the rules of
`extract`, and `probe` trains on each with the same seeds. Differences are paired by seed and by test clip.
"""

import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import polars as pl
import transformers

from benchmarks.harness import print_row
from calmos_cache import extract, open_cache, probe
from calmos_cache.backbones.checkpoints import find_checkpoint
from calmos_cache.common.constants import METRICS
from calmos_cache.corpora.reader import read_corpus
from calmos_cache.evaluation.metrics import Ratings, average_over_seeds, compute_paired_differences
from calmos_cache.runtime.process import configure_process
from calmos_cache.store.layout import Dtype, Tier, count_sampled_frames, select_frame_indices
from calmos_cache.store.shards import Segment
from calmos_cache.store.writer import ShardWriter

CORPUS = "rated"
VARIANTS = {"`--frames 32`": (32, Dtype.FLOAT16), "`--frame-dtype int8`": (None, Dtype.INT8)}
REPORTED_METRICS = "mse", "srcc"


def save_first_blocks(backbone, block_count, directory):
    transformers.logging.set_verbosity_error()  # it would list every dropped weight
    source = find_checkpoint(backbone).directory
    transformers.AutoModel.from_pretrained(source, num_hidden_layers=block_count).save_pretrained(directory)
    transformers.AutoFeatureExtractor.from_pretrained(source).save_pretrained(directory)
    return directory


def write_subset(corpus, split_sizes, path):
    """Write a label table with a random `split_sizes` of the training, validation and test clips that have audio."""
    clips = read_corpus(corpus).clips.drop_nulls("file").sort("id")
    sizes = zip(("train", "val", "test"), split_sizes, strict=True)
    subset = pl.concat(clips.filter(split=split).sample(size, seed=0) for split, size in sizes)
    subset.select(pl.col("file").alias("path"), "mos", "system", "split").write_csv(path)
    return path


def derive_cache(feature_set, directory, sampled, dtype):
    """Copy the cache of `feature_set`, with its frames as `extract` stores them for `sampled` and `dtype`."""
    shutil.copytree(feature_set.root, directory, ignore=shutil.ignore_patterns(Tier.FRAMES))
    shards = feature_set.list_shards(Tier.FRAMES)
    spec = replace(shards[0].spec, sampled=sampled, dtype=dtype)
    with ShardWriter(directory / os.path.relpath(feature_set.directory, feature_set.root), spec, 2**60) as writer:
        for shard in shards:
            for index, (digest, window, window_count, length) in enumerate(shard.segments.tolist()):
                rows = select_frame_indices(length, count_sampled_frames(length, sampled, window, window_count))
                values, scales = np.ascontiguousarray(shard.read_rows(spec.layers, index, rows)), None
                if dtype == Dtype.INT8:
                    scales = np.abs(values).max(1).astype(np.float32).clip(1e-30) / 127
                    values = (values / scales[:, None]).round().astype(np.int8)
                writer.add([Segment(digest.decode(), values, window, window_count, scales)])
    return directory


def bootstrap_test_scores(cache_directory, output_directory, options):
    """Train A+M, and return each seed's bootstrap of the utterance-level test metrics."""
    predictions = probe(CORPUS, cache=cache_directory, out=output_directory, method="am", **options).predictions
    runs = predictions.filter(pl.col("split") == "test").sort("seed", "id").partition_by("seed")
    ratings = Ratings(runs[0]["mos"].to_numpy(), runs[0]["system"].to_list())
    return [ratings.run_bootstrap(run["prediction"].to_numpy(), "utterance") for run in runs]


def compute_change(runs, reference_runs, metric):
    """Return the mean change and its 95% interval. Seeds are paired, so only the variance of their changes counts."""
    changes = [replace(a, estimate=a.estimate - b.estimate) for a, b in zip(runs, reference_runs, strict=True)]
    average = replace(average_over_seeds(runs), seed_variance=average_over_seeds(changes).seed_variance)
    reference = replace(average_over_seeds(reference_runs), seed_variance=np.zeros(len(METRICS)), seed_count=1)
    return compute_paired_differences([(average, reference)], metric)[0]


def print_result(title, cache_directory, runs, reference_runs):
    cells = []
    for metric in REPORTED_METRICS:
        estimate = average_over_seeds(runs).estimate[METRICS.index(metric)]
        difference = compute_change(runs, reference_runs, metric)
        cells += [f"{estimate:.3f}", "" if runs is reference_runs else "{:+.4f} [{:+.4f}, {:+.4f}]".format(*difference)]
    frame_bytes = sum(path.stat().st_size for path in cache_directory.glob(f"features/*/{Tier.FRAMES}/*"))
    print_row(title, f"{frame_bytes / 1e6:,.0f}", *cells)


@click.command(help=__doc__)
@click.argument("corpus", type=click.Path(exists=True))
@click.option("--backbone", default="w2v-bert-2.0")
@click.option("--blocks", "block_count", type=int, help="Keep only the backbone's first blocks.")
@click.option("--clips", "split_sizes", type=int, nargs=3, help="Sample so many training, validation and test clips.")
@click.option("--out", type=click.Path(path_type=Path), help="Keeps the caches and results, so that a rerun resumes.")
@click.option("--device", default="cpu")
@click.option("--seeds", default=3)
@click.option("--epochs", type=int)
@click.option("--lr", type=float)
@click.option("--batch-size", type=int)
def main(corpus, backbone, block_count, split_sizes, out, **options):
    configure_process()
    with tempfile.TemporaryDirectory() as temporary_directory:
        out = out or Path(temporary_directory)
        out.mkdir(parents=True, exist_ok=True)
        corpus = write_subset(corpus, split_sizes, out / "labels.csv") if split_sizes else corpus
        backbone = save_first_blocks(backbone, block_count, out / "first-blocks") if block_count else backbone
        (summary,) = extract(
            corpus, backbone, name=CORPUS, cache=out / "cache", device=options["device"], skip_missing=True
        )
        feature_set = open_cache(out / "cache").features(CORPUS, summary.backbone).feature_set
        print_row("Frames", "MB", "MSE", "Change", "SRCC", "Change", header=True)
        reference_runs = bootstrap_test_scores(feature_set.root, out / "results", options)
        print_result("All, in float16", feature_set.root, reference_runs, reference_runs)
        for index, (title, variant) in enumerate(VARIANTS.items()):
            cache_directory = derive_cache(feature_set, Path(temporary_directory) / f"cache{index}", *variant)
            runs = bootstrap_test_scores(cache_directory, out / f"results{index}", options)
            print_result(title, cache_directory, runs, reference_runs)


if __name__ == "__main__":
    main()
