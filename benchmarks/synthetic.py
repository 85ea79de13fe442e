"""Generated features, and the timing of one method on them."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl
import torch

from benchmarks.harness import measure_seconds, select_precision
from calmos_cache import open_cache
from calmos_cache.backbones.checkpoints import FeatureIdentity
from calmos_cache.common.precision import Precision
from calmos_cache.evaluation.metrics import Ratings
from calmos_cache.models.methods import METHODS
from calmos_cache.runtime.capabilities import has_bfloat16
from calmos_cache.runtime.devices import use_device
from calmos_cache.runtime.process import configure_process
from calmos_cache.store.feature_sets import FeatureSet
from calmos_cache.store.layout import Dtype, FeatureSpec, Tier
from calmos_cache.store.revisions import CLIP_SCHEMA, GIVEN_SPLIT, History, Revision, create_clip_schema
from calmos_cache.store.shards import Segment
from calmos_cache.store.writer import ShardWriter
from calmos_cache.training.recipes import make_recipe
from calmos_cache.training.task import TrainingTask

BVCC_SPLIT_SIZES = 4974, 1066, 1066
CLIP_SECONDS = 3.4  # BVCC's mean
CORPUS, BACKBONE = "usual", "generated"


@dataclass(frozen=True)
class FeatureShape:
    layer_count: int = 25
    width: int = 1024
    frame_rate: float = 50  # per second


def draw_durations(clip_count, random):
    """Seconds, as long as BVCC's clips: CLIP_SECONDS on average, log-normal with sigma 0.3."""
    return random.lognormal(np.log(3.25), 0.3, clip_count)


def generate_cache(cache_directory, name, split_sizes, shape, frames="none"):
    """A corpus with `split_sizes` training, validation and test clips, whose means encode its synthetic scores.

    `frames` is as in `extract`. A clip's frames are a slice of one random array, so that writing them is quick.
    """
    clip_count, random = sum(split_sizes), np.random.default_rng(0)
    quality, durations = random.random(clip_count), draw_durations(clip_count, random)
    columns = {
        "id": list(map(str, range(clip_count))),
        "digest": [f"{index:032x}" for index in range(clip_count)],
        "duration": durations,
        "mos": 1 + 4 * quality,
        "system": (quality * 200).astype(int).astype(str),
        "split": np.repeat(["train", "val", "test"], split_sizes),
    }
    table = pl.DataFrame({key: columns.get(key, [None] * clip_count) for key in CLIP_SCHEMA}, schema=CLIP_SCHEMA)
    History(cache_directory, name).save(Revision(name, table, (1.0, 5.0), GIVEN_SPLIT, False))
    identity = FeatureIdentity(sample_rate=16_000)
    feature_set = FeatureSet(cache_directory, BACKBONE, None, identity, shape.layer_count, shape.width, 400)
    feature_set.write_description()
    means_spec = FeatureSpec.for_means(Precision.FP32, shape.layer_count)
    window_index = feature_set.index_windows(means_spec)
    direction = 0.1 * random.standard_normal((shape.layer_count, 1, shape.width), np.float32)
    with ShardWriter(feature_set.directory, means_spec, 2**60) as writer:
        for digest, value in zip(columns["digest"], quality.tolist(), strict=True):
            if digest not in window_index:
                writer.add([Segment(digest, random.random(direction.shape, np.float32) - 0.5 + value * direction)])
    if frames != "none":
        sampled = None if frames == "all" else int(frames)
        lengths = (durations * shape.frame_rate).astype(int).clip(max=sampled)
        values = random.standard_normal((shape.layer_count, 2 * lengths.max(), shape.width), np.float32).astype("f2")
        starts = random.integers(lengths.max(), size=clip_count)
        frames_spec = replace(means_spec, tier=Tier.FRAMES, dtype=Dtype.FLOAT16, sampled=sampled)
        with ShardWriter(feature_set.directory, frames_spec, 2**60) as writer:
            for digest, start, length in zip(columns["digest"], starts, lengths, strict=True):
                writer.add([Segment(digest, values[:, start : start + length])])


def add_multi_target_corpus(cache_directory, source_name, name):
    """The clips of `source_name` with its scores as OVRL, and two targets that select other layers and penalties."""
    features = open_cache(cache_directory).features(source_name, BACKBONE)
    revision, random = features.revision, np.random.default_rng(1)
    scores = {
        "mos:SIG": revision.clips["mos"].to_numpy() + random.normal(0, 1, len(features.ids)),
        "mos:BAK": 3 + features.read_means([0])[:, 0, :16].sum(1, np.float64),
    }
    targets = "SIG", "BAK", "OVRL"
    clips = pl.concat([pl.DataFrame(schema=create_clip_schema(targets, "OVRL")), revision.clips], how="diagonal")
    clips = clips.with_columns(pl.Series(column, values.clip(1, 5)) for column, values in scores.items())
    History(cache_directory, name).save(
        replace(revision, name=name, clips=clips, targets=targets, primary_target="OVRL")
    )


def make_task(cache_directory, method, device, epochs=1):
    """The method's default recipe, without early stopping."""
    features = open_cache(cache_directory).features(CORPUS, BACKBONE)
    recipe = make_recipe("default", epochs=epochs, patience=0, precision=select_precision(device))
    mos = features.clips["mos"].to_numpy(writable=True)
    train, val, test = (np.flatnonzero(features.clips["split"] == split) for split in ("train", "val", "test"))
    ratings = Ratings(mos[val], features.clips["system"].gather(val).to_list()) if len(val) else None
    return TrainingTask([features], train, mos[train], val, ratings, test, METHODS[method].adapt_recipe(recipe), device)


def time_method(cache_directory, method, device, epochs):
    """From the cache on disk, checksums and set-up included. Only the device's initialization is not."""
    configure_process()
    task = make_task(cache_directory, method, device, epochs)
    return _time_fit(lambda: list(METHODS[method].fit(task, [0], lambda amount: None)), device)


def time_targets(cache_directory, corpus, method, device):
    """As `time_method`, for every target of `corpus`, which has the clips of CORPUS."""
    configure_process()
    task, revision = make_task(cache_directory, method, device), open_cache(cache_directory).load_revision(corpus)
    tasks = []
    for view in [*map(revision.select_target, revision.targets)] or [revision]:
        mos = view.clips["mos"].to_numpy()
        ratings = Ratings(mos[task.val], view.clips["system"].gather(task.val).to_list())
        tasks.append(replace(task, train_mos=mos[task.train], val_ratings=ratings))
    return _time_fit(lambda: METHODS[method].fit_targets(tasks, lambda amount: None), device)


def _time_fit(fit, device):
    with use_device(device):
        torch.linalg.eigh(torch.eye(8, device=device) @ torch.eye(8, device=device))
        return measure_seconds(fit, device)


def time_best_precision(function, device):
    """Return the seconds of `function(autocast)`, after a warm-up, in the faster of float32 and native bfloat16."""

    def time_precision(is_enabled):
        autocast = torch.autocast(torch.device(device).type, torch.bfloat16, is_enabled)
        function(autocast)
        return measure_seconds(lambda: function(autocast), device)

    return min(map(time_precision, {False, bool(has_bfloat16(device))}))
