"""The worst clips beside their baselines, for the page: each one's score over time, and an excerpt of its audio."""

import base64
import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import soundfile
import soxr

from calmos_cache.audio.decoders import open_audio
from calmos_cache.audio.samples import mix_to_mono
from calmos_cache.common.errors import CalmosError
from calmos_cache.common.progress import log
from calmos_cache.comparison.results import Comparison
from calmos_cache.scoring.inputs import Clip
from calmos_cache.scoring.model import Model
from calmos_cache.scoring.timeline import Timeline

_EXAMPLE_COUNT = 5  # divided among the candidates, rounding up
_MAX_EXCERPT_SECONDS = 20
_MAX_PAGE_SAMPLES = 5_000_000  # of all excerpts: at most 14 MB, at 16 bits in base64
_MIN_SAMPLE_RATE, _MAX_SAMPLE_RATE = 8000, 48_000  # Hz, that every browser plays


@dataclass(frozen=True)
class Excerpt:
    start: float  # seconds
    end: float
    is_partial: bool  # whether it omits some of the clip
    flac: bytes  # lossless, since a codec's artifacts would be mistaken for the system's

    @property
    def data_url(self) -> str:
        return f"data:audio/flac;base64,{base64.b64encode(self.flac).decode()}"


@dataclass(frozen=True)
class Track:
    """One system's version of a clip."""

    system: str
    score: float
    duration: float  # seconds
    timeline: Timeline | None
    excerpt: Excerpt | None


@dataclass(frozen=True)
class Example:
    name: str
    tracks: list[Track]  # the candidate's and then, if it has that name, the baseline's
    worst_time: float | None  # seconds; None without timelines
    is_aligned: bool  # whether `worst_time` is that of the largest drop from the baseline, not of the lowest score


def collect_examples(
    comparison: Comparison, model: Model, timelines: dict[str, Timeline], embed_audio: bool
) -> list[Example]:
    """`timelines` is by path, for the clips that scoring encoded."""
    count_per_system = -(-_EXAMPLE_COUNT // len(comparison.baseline_differences))
    worst = comparison.worst.group_by("system", maintain_order=True).head(count_per_system)
    groups = []
    for system, name, change in worst["system", "name", "change"].iter_rows():
        systems = [system] if change is None else [system, comparison.names[0]]
        groups.append(pl.concat(comparison.clips.filter(system=member, name=name) for member in systems))
    paths = [path for clips in groups for path in clips["path"]]
    if model.has_timeline:
        timelines = timelines | _compute_timelines(model, [path for path in paths if path not in timelines])
    max_sample_count = _MAX_PAGE_SAMPLES // len(paths) if paths and embed_audio else None
    return [_create_example(clips, timelines, max_sample_count) for clips in groups]


def _compute_timelines(model: Model, paths: list[str]) -> dict[str, Timeline]:
    """For clips that were scored from the cache, which needed no weights. The comparison stands without them."""
    if not paths:
        return {}
    try:
        timelines = model.score_timelines([Clip(path, Path(path)) for path in paths], same_precision=True).timelines
    except CalmosError as error:
        log.warning("The page omits the score over time. %s", error)
        return {}
    return {path: timeline for path, timeline in zip(paths, timelines, strict=True) if timeline}


def _create_example(clips: pl.DataFrame, timelines: dict[str, Timeline], max_sample_count: int | None) -> Example:
    candidate, *baselines = map(timelines.get, clips["path"])
    worst_time, is_aligned = None, False
    if candidate:
        aligned = [
            baseline.scores for baseline in baselines if baseline and len(baseline.times) == len(candidate.times)
        ]
        worst_time, is_aligned = float(candidate.times[np.argmin(candidate.scores - sum(aligned))]), bool(aligned)
    tracks = []
    for system, path, score, duration in clips["system", "path", "prediction", "duration"].iter_rows():
        excerpt = None
        if max_sample_count:
            sample_rate = _get_playable_rate(max(clips["sample_rate"]))
            seconds = min(duration, _MAX_EXCERPT_SECONDS, max_sample_count / sample_rate)
            start = float(np.clip((worst_time or 0) - seconds / 2, 0, duration - seconds))
            excerpt = Excerpt(start, start + seconds, seconds < duration, _encode_excerpt(Path(path), start, seconds))
        tracks.append(Track(system, score, duration, timelines.get(path), excerpt))
    return Example(clips["name"][0], tracks, worst_time, is_aligned)


def _get_playable_rate(sample_rate: int) -> int:
    return min(max(sample_rate, _MIN_SAMPLE_RATE), _MAX_SAMPLE_RATE)


def _encode_excerpt(path: Path, start: float, seconds: float) -> bytes:
    """Return the mono mix as 16-bit FLAC, without the file's metadata. The gain is 1, unless that would clip."""
    with open_audio(path) as decoder:
        rate, chunks, position = decoder.rate, [], 0
        first, stop = round(start * rate), round((start + seconds) * rate)
        for block in decoder.blocks:
            if position + len(block) > first:
                chunks.append(mix_to_mono(block[max(first - position, 0) : stop - position]))
            position += len(block)
            if position >= stop:
                break
    samples, playable_rate = np.concatenate(chunks), _get_playable_rate(rate)
    if playable_rate != rate:
        samples = soxr.resample(samples, rate, playable_rate)
    buffer = io.BytesIO()
    soundfile.write(buffer, samples / abs(samples).max(initial=1), playable_rate, "PCM_16", format="FLAC")
    return buffer.getvalue()
