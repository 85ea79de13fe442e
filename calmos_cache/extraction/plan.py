"""Plan an extraction: the features that a cache lacks for one backbone, and whether they fit on the disk."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from rich.filesize import decimal

from calmos_cache.audio.recordings import Recording
from calmos_cache.backbones.checkpoints import Checkpoint
from calmos_cache.common.constants import MFCC, SAMPLE_RATE, WINDOW_SAMPLES
from calmos_cache.common.errors import CalmosError
from calmos_cache.common.precision import Precision, PrecisionPolicy
from calmos_cache.extraction.backbone import Backbone, get_dimensions
from calmos_cache.store.feature_sets import FeatureSet
from calmos_cache.store.files import get_free_bytes
from calmos_cache.store.layout import Dtype, FeatureSpec, Tier
from calmos_cache.store.maintenance import prepare_to_write

_USABLE_SPACE_FRACTION = 0.98  # the remainder is for indexes and HDF5 metadata
_SMALLER_FRAME_SPECS: dict[str, Callable[[FeatureSpec], FeatureSpec | None]] = {
    "--frame-dtype int8": lambda spec: replace(spec, dtype=Dtype.INT8),
    "--frames 32": lambda spec: replace(spec, sampled=32),
    "--frames 8": lambda spec: replace(spec, sampled=8),
    "--frames none": lambda spec: None,
}


@dataclass(frozen=True)
class Job:
    """Recordings to encode with one backbone. It has no weights, so it is cheap to send to a worker."""

    checkpoint: Checkpoint
    directory: Path  # of the feature set
    width: int
    hop_length: int  # samples between frames
    mean_spec: FeatureSpec
    frame_spec: FeatureSpec | None
    recordings: list[Recording]
    missing_means: frozenset[str]  # digests
    missing_frames: frozenset[str]

    @property
    def audio_seconds(self) -> float:
        return sum(recording.duration for recording in self.recordings)

    @property
    def byte_count(self) -> int:
        return self.mean_bytes + self.frame_bytes

    @property
    def mean_bytes(self) -> int:
        return len(self.missing_means) * len(self.mean_spec.layers) * self.width * 4

    @property
    def frame_bytes(self) -> int:
        """An estimate, up to two frames per clip too high."""
        if not (spec := self.frame_spec):
            return 0
        lengths = np.array([clip.sample_count for clip in self.recordings if clip.digest in self.missing_frames])
        row_count = np.minimum(-(-lengths // self.hop_length), spec.sampled or np.inf).sum()
        scale_bytes = 4 * (-(-lengths // WINDOW_SAMPLES)).sum() if spec.dtype == Dtype.INT8 else 0
        return int(row_count * np.dtype(spec.dtype).itemsize + scale_bytes) * len(spec.layers) * self.width

    def apply_option(self, option: str) -> "Job":
        """Return the job that an option such as `--frames 32` would give, apart from cached frames that it accepts."""
        job = replace(self, frame_spec=self.frame_spec and _SMALLER_FRAME_SPECS[option](self.frame_spec))
        if job.frame_spec:
            return job
        return job._select_recordings([clip for clip in job.recordings if clip.digest in job.missing_means])

    def split_for_workers(self, worker_count: int) -> list["Job"]:
        """Split into consecutive chunks, several per worker, so that all workers finish together."""
        chunk_length = np.clip(self.audio_seconds / (4 * worker_count), 1, 3600) * SAMPLE_RATE
        lengths = np.array([recording.sample_count for recording in self.recordings])
        chunks = defaultdict(list)
        for index, recording in zip((np.cumsum(lengths) - lengths) // chunk_length, self.recordings, strict=True):
            chunks[index].append(recording)
        return list(map(self._select_recordings, chunks.values()))

    def _select_recordings(self, recordings: list[Recording]) -> "Job":
        digests = frozenset(recording.digest for recording in recordings)
        missing_means, missing_frames = digests & self.missing_means, digests & self.missing_frames
        return replace(self, recordings=recordings, missing_means=missing_means, missing_frames=missing_frames)


@dataclass
class ExtractionPlan:
    backbone: Backbone
    feature_set: FeatureSet
    policy: PrecisionPolicy
    job: Job  # in `policy.minimum_cached`, until `select_precision`
    cached_count: int  # clips that need no encoding
    start_time: float  # Unix time before the cache was read

    def select_precision(self, has_bfloat16: bool) -> None:
        precision, job = self.policy.select_compute_precision(has_bfloat16), self.job
        frame_spec = job.frame_spec and replace(job.frame_spec, precision=precision)
        self.job = replace(job, mean_spec=replace(job.mean_spec, precision=precision), frame_spec=frame_spec)


def plan_extraction(
    root: Path,
    backbone: Backbone,
    recordings: Iterable[Recording],
    policy: PrecisionPolicy,
    frame_spec: FeatureSpec | None = None,
    dry_run: bool = False,
) -> ExtractionPlan:
    """Find the `recordings` whose means or frames the cache at `root` lacks. `policy` overrides the spec's precision.

    Unless `dry_run`, it first cleans up after crashed writers and verifies the checksums of the cached means.
    """
    start_time, checkpoint = time.time(), backbone.checkpoint
    if not dry_run:
        prepare_to_write(root)
    if checkpoint.hub_id == MFCC:  # always computed in float32
        policy = PrecisionPolicy(Precision.FP32)
    feature_set = backbone.load_feature_set(root)
    mean_spec = FeatureSpec.for_means(policy.minimum_cached, feature_set.layer_count)
    frame_spec = frame_spec and replace(frame_spec, precision=policy.minimum_cached)
    usable = {clip.digest: clip for clip in recordings if clip.sample_count >= feature_set.min_sample_count}
    if not dry_run:  # as fast as the audio scan; frames are too large, and are left to the verify command
        feature_set.verify_checksums(Tier.MEANS, usable)
    missing_means, missing_frames = (
        frozenset(usable).difference(feature_set.index_windows(spec).list_digests()) if spec else frozenset()
        for spec in (mean_spec, frame_spec)
    )
    missing = [clip for digest, clip in usable.items() if digest in missing_means or digest in missing_frames]
    directory, width = feature_set.directory, feature_set.width
    if missing and get_dimensions(backbone.shape) != get_dimensions(feature_set):
        raise CalmosError(f"The .json files in {directory} give the wrong shape for {checkpoint.name}. Delete them.")
    hop_length = backbone.shape.hop_length if missing else 1  # `shape` imports torch
    job = Job(checkpoint, directory, width, hop_length, mean_spec, frame_spec, missing, missing_means, missing_frames)
    return ExtractionPlan(backbone, feature_set, policy, job, len(usable) - len(missing), start_time)


def find_space_error(plans: Sequence[ExtractionPlan]) -> str | None:
    """If the plans exceed the free space, return a message that names the mildest option with which they fit."""
    root, jobs = plans[0].feature_set.root, [plan.job for plan in plans]
    free_bytes, required_bytes = get_free_bytes(root), sum(job.byte_count for job in jobs)
    if required_bytes <= free_bytes * _USABLE_SPACE_FRACTION:
        return None
    summary = f"This needs {decimal(required_bytes)}, and {root} has {decimal(free_bytes)} free."
    for option in _SMALLER_FRAME_SPECS:
        byte_count = sum(job.apply_option(option).byte_count for job in jobs)
        if byte_count <= free_bytes * _USABLE_SPACE_FRACTION:
            return f"{summary} With {option} it would take {decimal(byte_count)}."
    return f"{summary} Even the means alone do not fit: free some space, or pass another --cache."
