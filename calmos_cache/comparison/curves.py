"""The geometry of an example's plot of score over time, which examples.html.jinja draws."""

from dataclasses import dataclass

import numpy as np
from matplotlib.ticker import MaxNLocator

from calmos_cache.comparison.listening import Example
from calmos_cache.corpora.ratings import Scale
from calmos_cache.scoring.timeline import Timeline

_MAX_CURVE_POINTS = 400
_SECONDS_PER_MINUTE = 60


@dataclass(frozen=True)
class TimelinePlot:
    """Positions are percentages of the plot's width and height, from its top left corner."""

    curves: list[str]  # SVG points, for each track
    time_ticks: list[tuple[str, float]]  # label and position
    score_ticks: list[tuple[str, float]]
    marker: float  # the example's worst time
    excerpt: list[float] | None  # the range that the candidate's player has, unless that is the entire clip


def create_timeline_plot(example: Example, scale: Scale) -> TimelinePlot | None:
    timelines = [_downsample_timeline(track.timeline) for track in example.tracks if track.timeline]
    if example.worst_time is None:
        return None
    duration = max(track.duration for track in example.tracks)
    scores = np.concatenate([scale, *(timeline.scores for timeline in timelines)])
    lowest, highest = scores.min(), scores.max()

    def locate_time(time: float) -> float:
        return round(float(100 * time / duration), 2)

    def locate_score(score: float) -> float:
        return round(float(100 * (highest - score) / (highest - lowest)), 2)

    unit, unit_seconds = ("min", _SECONDS_PER_MINUTE) if duration > 3 * _SECONDS_PER_MINUTE else ("s", 1)
    excerpt = example.tracks[0].excerpt
    return TimelinePlot(
        curves=[
            " ".join(f"{locate_time(time)},{locate_score(score)}" for time, score in zip(*timeline, strict=True))
            for timeline in timelines
        ],
        time_ticks=[
            (f"{tick:g} {unit}", locate_time(tick * unit_seconds)) for tick in _select_ticks(0, duration / unit_seconds)
        ],
        score_ticks=[(f"{tick:g}", locate_score(tick)) for tick in _select_ticks(lowest, highest)],
        marker=locate_time(example.worst_time),
        excerpt=[locate_time(excerpt.start), locate_time(excerpt.end)] if excerpt and excerpt.is_partial else None,
    )


def format_time(seconds: float) -> str:
    minutes, remainder = divmod(round(seconds, 1), _SECONDS_PER_MINUTE)
    return f"{minutes:.0f} min {remainder:.1f} s" if minutes else f"{remainder:.1f} s"


def _select_ticks(low: float, high: float) -> list[float]:
    return [tick for tick in MaxNLocator(7, steps=[1, 2, 5, 10]).tick_values(low, high) if low <= tick <= high]


def _downsample_timeline(timeline: Timeline) -> Timeline:
    """Keep the lowest point of each run of steps, so that a short drop in a long clip stays visible."""
    runs = np.array_split(np.arange(len(timeline.times)), min(len(timeline.times), _MAX_CURVE_POINTS))
    indices = [run[timeline.scores[run].argmin()] for run in runs]
    return Timeline(timeline.times[indices], timeline.scores[indices])
