"""The table of scores: its columns for one score or for several targets, and its errors."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import polars as pl

from calmos_cache.common.errors import CalmosError, format_error_list
from calmos_cache.models.config import SingleTargetConfig
from calmos_cache.scoring.inputs import Clip
from calmos_cache.scoring.timeline import Timeline

_STATUS_SCHEMA = {"unfamiliar": pl.Boolean, "problem": pl.String}


class ScoreColumns(NamedTuple):
    score: str = "prediction"
    low: str = "low"
    high: str = "high"

    @classmethod
    def for_target(cls, target: str) -> "ScoreColumns":
        return cls(target, f"{target}_low", f"{target}_high")


class ClipResult(NamedTuple):
    scores: Sequence[float]  # for each target
    distance: float  # from the training clips; above 1 is `unfamiliar`


class ClipScores(NamedTuple):
    """Each field has an entry for each input clip. Those of an unscored clip are None."""

    table: pl.DataFrame  # the result of `Model.score`
    distances: list[float | None]
    timelines: list[Timeline | None]


def collect_scores(
    clips: Sequence[Clip],
    results: Mapping[str, ClipResult],
    timelines: Mapping[str, Timeline],
    configs: Mapping[ScoreColumns, SingleTargetConfig],
) -> ClipScores:
    """`results` and `timelines` are by digest. This runs no query, which would deadlock in a forked child."""
    score_schema = {name: pl.Float64 for columns in configs for name in columns}

    def create_row(clip: Clip) -> list[object]:
        if clip.digest not in results:
            return [clip.name, *[None] * len(score_schema), None, clip.error or "its features are not finite"]
        scores, distance = results[clip.digest]
        row: list[object] = [clip.name]
        for score, config in zip(scores, configs.values(), strict=True):
            (lowest, highest), radius = config.scale, config.interval.radius
            interval = (None, None) if radius is None else (max(score - radius, lowest), min(score + radius, highest))
            row += [score, *interval]
        return [*row, distance > 1, None]

    schema = {"path": pl.String, **score_schema, **_STATUS_SCHEMA}
    return ClipScores(
        pl.DataFrame(list(map(create_row, clips)), schema, orient="row"),
        [results[clip.digest].distance if clip.digest in results else None for clip in clips],
        [timelines.get(clip.digest) if clip.digest in results else None for clip in clips],
    )


def require_all_scored(scores: pl.DataFrame) -> None:
    if errors := format_scoring_errors(scores):
        raise CalmosError(errors[0] if len(errors) == 1 else format_error_list("Repair or exclude:", errors))


def format_scoring_errors(scores: pl.DataFrame) -> list[str]:
    """Return a message for each row of `Model.score` that has no score."""
    return [f"{path} cannot be scored: {error}." for path, error in scores["path", "problem"].iter_rows() if error]
