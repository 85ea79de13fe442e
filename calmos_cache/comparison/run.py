"""The compare command: score and measure each system's clips, then write the report."""

import os
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import fields
from pathlib import Path

import polars as pl

from calmos_cache.audio.subprocesses import get_reader_count
from calmos_cache.common.arguments import StrPath, expand_user
from calmos_cache.common.errors import CalmosError
from calmos_cache.common.outputs import open_output_directory
from calmos_cache.common.progress import map_in_threads
from calmos_cache.comparison.acoustics import measure_audio
from calmos_cache.comparison.gate import GateLimits
from calmos_cache.comparison.inputs import list_system_clips
from calmos_cache.comparison.listening import collect_examples
from calmos_cache.comparison.results import Comparison
from calmos_cache.models.head import HeadFactories
from calmos_cache.models.location import find_target_directory
from calmos_cache.scoring.inputs import Clip
from calmos_cache.scoring.model import Model, load_model
from calmos_cache.scoring.table import format_scoring_errors
from calmos_cache.scoring.timeline import Timeline


def compare(
    model: StrPath | Model,
    folders: Iterable[StrPath],
    *,
    margin: float = GateLimits.margin,
    max_clip_drop: float | None = GateLimits.max_clip_drop,
    max_loudness_change: float = GateLimits.max_loudness_change,
    max_high_band_change: float = GateLimits.max_high_band_change,
    max_duration_change: float = GateLimits.max_duration_change,
    max_truncated_increase: float = GateLimits.max_truncated_increase,
    max_unfamiliar_increase: float = GateLimits.max_unfamiliar_increase,
    max_distance_ratio: float = GateLimits.max_distance_ratio,
    max_count_drop: float = GateLimits.max_count_drop,
    out: StrPath | None = None,
    embed_audio: bool = True,
    target: str | None = None,
    backbone: StrPath | Iterable[StrPath] | None = None,
    device: str = "auto",
    precision: str = "auto",
    cache: StrPath | None = None,
    heads: HeadFactories | None = None,
) -> Comparison:
    """Score, rank and gate systems against a baseline. Clips are paired by file name.

    Args:
        model: A model directory, a Hugging Face id, or a loaded model, for which the last five arguments are ignored.
        folders: A directory of audio files for each system. The first is the baseline.
        margin, max_*: The gate's limits. They are the command's options; infinity disables a `max_` limit.
        out: A directory in which to write comparison.html, .json and .csv.
        embed_audio: Whether the page contains the worst clips' audio, which anyone who has the page can then play.
        target: The target to compare, of a model that has several. By default, its primary target.
        backbone, device, precision, cache, heads: As in `load_model`.

    Returns:
        The tables `systems`, `differences`, `worst`, `audio` and `clips`, and the gate's `failures`.

    Raises:
        CalmosError: There are fewer than two systems, one has no usable audio, or a limit or the model is invalid.
    """
    arguments = locals()
    paths = [folders] if isinstance(folders, str | os.PathLike) else folders
    directories = list(map(expand_user, paths))
    if len(directories) < 2:
        raise CalmosError(f"compare needs two or more directories, the baseline first; got {len(directories)}.")
    limits = GateLimits(**{field.name: arguments[field.name] for field in fields(GateLimits)})
    files = list_system_clips(directories)
    with open_output_directory(out, "compare", files["path"]) if out else nullcontext() as output_directory:
        if isinstance(model, Model):
            scorer = model.select_target(target)
        else:
            scorer = load_model(find_target_directory(model, target), backbone, device, precision, cache, heads=heads)
        (config,) = scorer.target_configs.values()
        name = f"{config.name} ({config.target})" if config.target else config.name
        clips, timelines = _score_files(scorer, files, has_page=bool(output_directory))
        comparison = Comparison(name, config.scale, _add_measurements(clips), limits)
        if output_directory:
            from calmos_cache.comparison.report import write_report  # matplotlib is slow to import

            write_report(comparison, collect_examples(comparison, scorer, timelines, embed_audio), output_directory)
    return comparison


def _score_files(model: Model, files: pl.DataFrame, has_page: bool) -> tuple[pl.DataFrame, dict[str, Timeline]]:
    """Also return, by path, the timelines that the page can have without more encoding."""
    inputs = [Clip(path, Path(path)) for path in files["path"]]
    # One precision for all systems: a paired test can detect the difference between two precisions.
    if has_page and model.has_timeline:
        scores = model.score_timelines(inputs, same_precision=True, encode_cached=False)
    else:
        scores = model.score_clips(inputs, same_precision=True)
    clips = files.drop("path").hstack(scores.table).with_columns(distance=pl.Series(scores.distances, dtype=pl.Float64))
    for system_clips in clips.partition_by("system", maintain_order=True):
        if system_clips["prediction"].is_null().all():
            system, first_error = system_clips["system"][0], format_scoring_errors(system_clips)[0]
            raise CalmosError(f"No audio file of {system} can be used. {first_error}")
    return clips, {clip.name: timeline for clip, timeline in zip(inputs, scores.timelines, strict=True) if timeline}


def _add_measurements(clips: pl.DataFrame) -> pl.DataFrame:
    paths = clips.drop_nulls("prediction").select("path").unique()
    measurements = map_in_threads("Measuring", measure_audio, list(map(Path, paths["path"])), get_reader_count())
    return clips.join(paths.hstack(pl.DataFrame(measurements)), on="path", how="left", maintain_order="left")
