"""The extract command: corpora and backbones -> cached features and labels."""

import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache as memoize
from pathlib import Path
from typing import TYPE_CHECKING

from calmos_cache.audio.retention import SampleBudget
from calmos_cache.common.arguments import StrPath, parse_layers, parse_names, parse_paths
from calmos_cache.common.constants import FRAME_DTYPES
from calmos_cache.common.errors import CalmosError, require_choice
from calmos_cache.common.precision import PrecisionPolicy
from calmos_cache.corpora.reader import TableOptions, get_corpus_name
from calmos_cache.corpora.targets import parse_targets
from calmos_cache.extraction.corpus import AudioCorpus, collect_recordings, log_excluded_clips, require_common_scale
from calmos_cache.extraction.overlap import BackgroundScan, find_backbones
from calmos_cache.extraction.plan import plan_extraction
from calmos_cache.extraction.run import run_extraction
from calmos_cache.store.cache import Cache, get_cache_root
from calmos_cache.store.labels import UpdatePolicy
from calmos_cache.store.layout import Dtype, FeatureSpec, Tier

if TYPE_CHECKING:  # a run that finds everything cached imports no torch
    from calmos_cache.runtime.workers import Workers


@dataclass(frozen=True)
class ExtractionSummary:
    """What one backbone encoded, or would encode in a dry run. Identical audio counts as one clip.

    Attributes:
        backbone, feature_set: The name and the id of the feature set.
        encoded, cached: The number of clips that it encoded, and of those that needed no encoding.
        precision, audio_seconds, bytes: Of the encoded clips.
    """

    backbone: str
    feature_set: str
    precision: str
    encoded: int
    cached: int
    audio_seconds: float
    bytes: int
    load_seconds: float  # that this process spent on identifying and loading the model


def extract(
    corpora: StrPath | Iterable[StrPath],
    backbone: StrPath | Iterable[StrPath],
    *,
    cache: StrPath | None = None,
    name: str | None = None,
    device: str = "auto",
    precision: str = "auto",
    frames: str | int | None = "all",
    frame_layers: str | int | Iterable[int] = "all",
    frame_dtype: str = "float16",
    scale: tuple[float, float] | None = None,
    column: Mapping[str, str] | None = None,
    target: str | Iterable[str] | None = None,
    split_by: str | None = None,
    relabel: bool = False,
    others: str | None = None,
    skip_missing: bool = False,
    dry_run: bool = False,
    part: str = "1/1",
    scheduler: str | None = None,
) -> list[ExtractionSummary]:
    """Encode the clips that the cache lacks, commit the labels, and return a summary for each backbone.

    Args:
        corpora: Label tables, directories in a published layout, or directories of audio.
        backbone: Short names, Hugging Face ids or directories.
        cache: The cache directory, if not the default one.
        name, scale, column, split_by: The corpus name, the (lowest, highest) score, the table's column for each
            role, and the unit of a generated split.
        target: The names of several scores to store for each clip: a table's columns, or its rating dimensions.
        device, scheduler: The devices to encode on, and the address of a Dask scheduler.
        precision: "auto", "fp32", "bf16" or "int8".
        frames, frame_layers, frame_dtype: The frames to store per clip ("all", a count or "none"), their layers,
            and their type ("float16" or "int8").
        relabel, others: Also apply changes to cached labels, and "keep" or "drop" the clips that the table omits.
        skip_missing: Exclude the clips whose audio is missing or unusable.
        dry_run: Write nothing.
        part: "I/N", to encode only the Ith of N equal partitions.

    Raises:
        CalmosError: If an argument is invalid, the labels conflict with the cache, or clips cannot be encoded. In the
            last case the other clips are cached, and no labels are committed.
    """
    policy = PrecisionPolicy.parse(precision)
    require_choice("--frame-dtype", frame_dtype, FRAME_DTYPES)
    stores_frames, sampled_count = _parse_frames(frames)
    part_slice = _parse_part(part)
    root, update_policy = get_cache_root(cache), UpdatePolicy(relabel, others)
    targets = parse_targets(target)
    sources = [
        AudioCorpus(Cache(root), path, TableOptions(scale, column, split_by, corpus_name, targets), update_policy)
        for corpus_name, path in _assign_corpus_names(parse_paths(corpora), name).items()
    ]
    if scale:
        require_common_scale(sources)
    if not (backbone_names := parse_names(backbone)):
        raise CalmosError("Pass at least one --backbone.")
    # Only then does a clip that is uncached certainly get encoded, and by this process.
    is_local = not (dry_run or scheduler or "," in device or device == "cuda:all") and part_slice.step == 1
    budget = SampleBudget.for_device(_may_select_gpu(device)) if is_local else None

    with ExitStack() as stack:

        @memoize
        def get_workers() -> "Workers":
            from calmos_cache.runtime.workers import start_workers  # imports torch

            return stack.enter_context(start_workers(device, scheduler))

        scan = stack.enter_context(BackgroundScan(sources, skip_missing, budget))
        backbones = find_backbones(backbone_names, policy.minimum_cached, root)
        feature_sets = [entry.load_feature_set(root) for entry in backbones]
        frame_specs = []
        for feature_set in feature_sets:
            layers = parse_layers("--frame-layers", frame_layers, feature_set.layer_count)
            spec = FeatureSpec(Tier.FRAMES, policy.minimum_cached, Dtype(frame_dtype), layers, sampled_count)
            frame_specs.append(spec if stores_frames else None)
        if is_local and scan.wait_for_uncached_clip(feature_sets) is feature_sets[0]:  # one model in memory at a time
            workers = get_workers()
            backbones[0].preload_encoder(workers.devices[0], policy.select_compute_precision(workers.has_bfloat16))
        scan.wait_for_completion()

        audio_errors = [error for source in sources for error in source.plan_labels(backbones, skip_missing)]
        if skip_missing or dry_run:
            log_excluded_clips(audio_errors)
            audio_errors = []
        recordings = list(collect_recordings(sources).values())[part_slice]
        plans = [
            plan_extraction(root, entry, recordings, policy, frame_spec, dry_run)
            for entry, frame_spec in zip(backbones, frame_specs, strict=True)
        ]
        has_work = any(plan.job.recordings for plan in plans)
        run_extraction(plans, get_workers() if has_work else None, audio_errors, dry_run)
    if not dry_run:
        for source in sources:
            source.commit_labels()
    return [
        ExtractionSummary(
            backbone=plan.feature_set.name,
            feature_set=plan.feature_set.id,
            precision=str(plan.job.mean_spec.precision),
            encoded=len(plan.job.recordings),
            cached=plan.cached_count,
            audio_seconds=plan.job.audio_seconds,
            bytes=plan.job.byte_count,
            load_seconds=plan.backbone.load_seconds,
        )
        for plan in plans
    ]


def _may_select_gpu(device: str) -> bool:
    """Resolving auto would delay the scan until torch is imported."""
    return device.startswith("cuda") or (device == "auto" and Path("/dev/nvidiactl").exists())


def _assign_corpus_names(paths: list[str], name: str | None) -> dict[str, str]:
    paths_by_name = {name or get_corpus_name(path): path for path in paths}
    if not paths or len(paths_by_name) < len(paths):
        raise CalmosError(
            "Each corpus needs a distinct name: extract them one at a time, each with its --name. "
            "For a corpus with one table per split, pass their directory."
        )
    return paths_by_name


def _parse_frames(frames: str | int | None) -> tuple[bool, int | None]:
    """Return whether to store frames, and how many per clip if not all."""
    text = str(frames).lower()
    if text in ("all", "none"):
        return text == "all", None
    if not text.isdecimal() or not 0 < int(text) < 10**9:
        raise CalmosError(f"--frames cannot be {frames!r}. Pass all, none, or the number of frames per clip.")
    return True, int(text)


def _parse_part(part: str) -> slice:
    match = re.fullmatch(r"(\d+)/(\d+)", part)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise CalmosError(f"--part cannot be {part!r}. Pass I/N, with I from 1 to N.")
    return slice(int(match[1]) - 1, None, int(match[2]))
