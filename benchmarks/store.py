"""Times opening, reading, verifying and pulling a cache, on generated data, beside plain reads and copies."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from io import FileIO
from pathlib import Path

import click
import numpy as np
import polars as pl

from benchmarks.harness import describe_machine, measure_seconds, print_row
from calmos_cache import open_cache
from calmos_cache.backbones.checkpoints import FeatureIdentity
from calmos_cache.common.precision import Precision
from calmos_cache.runtime.process import configure_process
from calmos_cache.store.feature_sets import FeatureSet
from calmos_cache.store.layout import Dtype, FeatureSpec, Tier
from calmos_cache.store.pull import pull
from calmos_cache.store.revisions import CLIP_SCHEMA, GIVEN_SPLIT, History, Revision
from calmos_cache.store.shards import Segment, write_shard
from calmos_cache.store.verification import verify
from calmos_cache.store.writer import get_max_shard_bytes

LAYER_COUNT, WIDTH, FRAME_COUNT = 25, 1024, 170  # a large backbone, and BVCC's mean clip
# Clips per shard of means: a full shard, and 50 s of encoding on a CPU.
GPU_SHARD_CLIP_COUNT, CPU_SHARD_CLIP_COUNT = get_max_shard_bytes(Tier.MEANS) // (LAYER_COUNT * WIDTH * 4), 150


def generate_cache(cache_directory, clip_count, clips_per_shard, width=WIDTH, frame_count=0, revision_count=1):
    random = np.random.default_rng(0)
    digests = [random.bytes(16).hex() for _ in range(clip_count)]
    for _ in range(revision_count):
        columns = {
            "id": [f"wav/system{index % 500}-utterance{index}.wav" for index in range(clip_count)],
            "digest": random.permutation(digests),  # a corpus is not in the order of its shards
            "duration": random.integers(16_000, 160_000, clip_count) / 16_000,
            "mos": random.integers(8, 41, clip_count) / 8,
            "variance": random.random(clip_count),
            "ratings": [8] * clip_count,
            "system": [f"system{index % 500}" for index in range(clip_count)],
            "split": random.choice(["train", "val", "test"], clip_count),
        }
        table = pl.DataFrame({name: columns.get(name, [None] * clip_count) for name in CLIP_SCHEMA}, schema=CLIP_SCHEMA)
        history = History(cache_directory, "corpus")
        history.save(Revision("corpus", table, (1.0, 5.0), GIVEN_SPLIT, False, history.known_ids))
    feature_set = FeatureSet(
        cache_directory, "generated", None, FeatureIdentity(sample_rate=16_000), LAYER_COUNT, width, 400
    )
    feature_set.write_description()
    tiers = [(Tier.MEANS, Dtype.FLOAT32, 1)]
    if frame_count:
        tiers.append((Tier.FRAMES, Dtype.FLOAT16, frame_count))
    for tier, dtype, row_count in tiers:
        values = random.standard_normal((LAYER_COUNT, row_count, width), np.float32).astype(dtype)
        shard_clip_count = min(clips_per_shard, get_max_shard_bytes(tier) // values.nbytes)
        for start in range(0, clip_count, shard_clip_count):
            segments = [Segment(digest, values) for digest in digests[start : start + shard_clip_count]]
            write_shard(
                feature_set.directory, FeatureSpec(tier, Precision.FP32, dtype, tuple(range(LAYER_COUNT))), segments
            )
    return cache_directory


def open_features(cache_directory):
    return open_cache(cache_directory).features("corpus", "generated")


def read_raw(paths, buffer):
    """Read the files sequentially into `buffer`, used as a ring buffer."""
    offset = 0
    for path in paths:
        with FileIO(path) as file:
            while count := file.readinto(buffer[offset:]):
                offset = (offset + count) % len(buffer)


def read_means(cache_directory):
    return open_features(cache_directory).mean


def read_frames(cache_directory):
    features = open_features(cache_directory)
    for clip_id in features.ids:
        features.frames(clip_id)


def evict_page_cache(cache_directory):
    for path in cache_directory.rglob("*.h5"):
        with FileIO(path) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_medians(contenders, repeats, prepare=lambda: None):
    """Interleave the contenders, so that variation in disk speed affects them equally."""
    seconds = [[] for _ in contenders]
    for _ in range(repeats):
        for contender, times in zip(contenders, seconds, strict=True):
            prepare()
            times.append(measure_seconds(contender))
    return list(map(statistics.median, seconds))


def print_comparison(job, seconds, baseline, baseline_seconds):
    print_row(job, f"{seconds:.2f}", baseline, f"{baseline_seconds:.2f}", f"{seconds / baseline_seconds:.2f}")


def time_opening(work_directory, repeats):
    for clips_per_shard in GPU_SHARD_CLIP_COUNT, CPU_SHARD_CLIP_COUNT:
        # Opening reads no values, so a small width suffices.
        cache_directory = generate_cache(
            work_directory / f"wide{clips_per_shard}", 130_000, clips_per_shard, width=4, revision_count=3
        )
        (seconds,) = measure_medians([lambda cache_directory=cache_directory: open_features(cache_directory)], repeats)
        print_row(f"Open 130,000 clips in {-(-130_000 // clips_per_shard)} shards", f"{seconds:.2f}", "", "", "")


def time_reading(job, cache_directory, tier, read, buffer_bytes, repeats):
    """The baseline fills a new buffer of `buffer_bytes` (None: the total size), as much as `read` returns at once."""
    paths = sorted(cache_directory.glob(f"features/*/{tier}/*.h5"))
    size = sum(path.stat().st_size for path in paths)
    contenders = [lambda: read(cache_directory), lambda: read_raw(paths, np.empty(buffer_bytes or size, np.uint8))]
    for source, prepare in {"disk": lambda: evict_page_cache(cache_directory), "memory": lambda: None}.items():
        seconds, raw_seconds = measure_medians(contenders, repeats, prepare)
        print_comparison(f"{job}, {size / 1e9:.1f} GB from {source}", seconds, "Raw read", raw_seconds)


def time_pulling(cache_directory, target, repeats):
    def remove_target():
        shutil.rmtree(target, ignore_errors=True)
        os.sync()

    def copy_cache():
        subprocess.run(["cp", "-r", cache_directory, target], check=True)

    command = [sys.executable, "-m", "calmos_cache", "pull", cache_directory, "--cache", target, "--frames"]
    contenders = [
        lambda: pull(cache_directory, cache=target, frames=True),
        lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL),
        copy_cache,
        lambda: (copy_cache(), os.sync()),
    ]
    size = sum(path.stat().st_size for path in cache_directory.rglob("*.h5"))
    for source, prepare in {
        "disk": lambda: (remove_target(), evict_page_cache(cache_directory)),
        "memory": remove_target,
    }.items():
        function_seconds, command_seconds, copy_seconds, sync_seconds = measure_medians(contenders, repeats, prepare)
        for job, seconds in {"`pull()`": function_seconds, "`calmos-cache pull`": command_seconds}.items():
            print_comparison(f"{job}, {size / 1e9:.1f} GB from {source}", seconds, "`cp -r`", copy_seconds)
            print_comparison("", seconds, "`cp -r; sync`", sync_seconds)


@click.command(help=__doc__)
@click.argument("sections", nargs=-1, required=True, type=click.Choice(["open", "read", "pull"]))
@click.option("--folder", "directory", help="A directory on the disk to measure, with 8 GB free.")
@click.option("--repeats", default=5)
def main(sections, directory, repeats):
    configure_process()
    print(describe_machine("cpu"))
    print_row("Job", "Seconds", "Baseline", "Its seconds", "Ratio", header=True)
    with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
        work_directory = Path(temporary_directory)
        if "open" in sections:
            time_opening(work_directory, repeats)
        if sections != ("open",):
            frames_cache = generate_cache(work_directory / "frames", 300, GPU_SHARD_CLIP_COUNT, frame_count=FRAME_COUNT)
        if "read" in sections:
            means_cache = generate_cache(work_directory / "means", 14_000, GPU_SHARD_CLIP_COUNT)
            clip_bytes = LAYER_COUNT * FRAME_COUNT * WIDTH * 2
            time_reading("Load checked means", means_cache, "means", read_means, None, repeats)
            time_reading("Load checked frames", frames_cache, "frames", read_frames, clip_bytes, repeats)
            time_reading("`verify`", frames_cache, "*", verify, 1 << 20, repeats)
        if "pull" in sections:
            time_pulling(frames_cache, work_directory / "copy", repeats)


if __name__ == "__main__":
    main()
