"""A score over time, for a head that is affine in the time means: its output is the mean of its frames' outputs."""

from typing import NamedTuple

import numpy as np
import polars as pl
from torch import Tensor
from torch.nn import functional

from calmos_cache.audio.recordings import Segment
from calmos_cache.common.constants import SAMPLE_RATE
from calmos_cache.common.errors import CalmosError, format_truncated_list
from calmos_cache.extraction.encode import WindowFeatures
from calmos_cache.models.config import ModelConfig
from calmos_cache.models.head import Head
from calmos_cache.scoring.inputs import Clip

STEP_SECONDS = 0.1
_STEP_SAMPLES = round(STEP_SECONDS * SAMPLE_RATE)
_KERNEL_RADIUS = 10  # steps
_KERNEL_SIGMA = 2.5  # steps: less follows the phones, and more blurs a defect of one second
_KERNEL = np.exp(-0.5 * np.square(np.arange(-_KERNEL_RADIUS, _KERNEL_RADIUS + 1) / _KERNEL_SIGMA))


class Timeline(NamedTuple):
    times: np.ndarray  # seconds from the start of the clip, at the center of each step
    scores: np.ndarray  # on the model's scale, but not clipped to it


class TimelineRecorder:
    """Reduces the encoder's output to a smoothed curve for each clip. `projection` is the head's [layers, width]."""

    def __init__(self, projection: Tensor) -> None:
        self.projection = projection
        self.deviations: dict[str, np.ndarray] = {}  # by digest: [steps], raw outputs minus their mean
        self._positions: list[np.ndarray] = []  # of the current clip's frames, in samples, for each window
        self._values: list[np.ndarray] = []
        self._sample_count = 0  # in those windows

    def add_windows(self, batch: list[WindowFeatures]) -> None:
        """Each clip's windows must arrive in order."""
        for features in batch:
            self._add_window(features)

    def _add_window(self, features: WindowFeatures) -> None:
        window, values = features.window, features.projections
        if window.index == 0:
            self._positions, self._values, self._sample_count = [], [], 0
        # Every encoder's frames cover its window evenly, to within its receptive field.
        self._positions.append(self._sample_count + (np.arange(len(values)) + 0.5) * len(window.samples) / len(values))
        self._values.append(values)
        self._sample_count += len(window.samples)
        if features.is_last:
            curve = _smooth_frames(np.concatenate(self._positions), np.concatenate(self._values), self._sample_count)
            self.deviations[window.digest] = curve - curve.mean()


def create_recorder(head: Head, config: ModelConfig, clips: list[Clip], device: str) -> TimelineRecorder:
    """Raises CalmosError unless `head` is affine and every clip has audio."""
    if not head.is_affine:
        description = f"{config.method} adapted from {config.prior.name}" if config.prior else config.method
        raise CalmosError(
            f"A timeline needs a model whose score is the mean of its frames' scores, and {description} is not "
            "one. Use default or fast, or train with --method linear or ridge, with only such a model as --from."
        )
    if names := [clip.name for clip in clips if clip.source is None and not clip.error]:
        raise CalmosError(
            f"A timeline needs audio, and the cache has only features: {format_truncated_list(names, 3)}. "
            "Pass the corpus's directory or label table instead of its name."
        )
    (backbone,) = config.backbones
    weight = head.get_buffer("weight").view(-1, backbone.width).float()
    projection = functional.pad(weight, (0, 0, config.layer or 0, 0))  # zeros for the layers below its own
    return TimelineRecorder(projection.to(device))


def _smooth_frames(positions: np.ndarray, values: np.ndarray, sample_count: int) -> np.ndarray:
    """Return the local mean of `values` at each step. `positions` are in samples."""
    step_count = max(1, round(sample_count / _STEP_SAMPLES))
    steps = (positions // _STEP_SAMPLES).astype(int).clip(max=step_count - 1)
    sums, counts = (np.convolve(np.bincount(steps, weights, step_count), _KERNEL) for weights in (values, None))
    return sums[_KERNEL_RADIUS:-_KERNEL_RADIUS] / counts[_KERNEL_RADIUS:-_KERNEL_RADIUS]  # unbiased at the edges too


def create_timeline(scores: np.ndarray, sample_count: int) -> Timeline:
    times = (np.arange(len(scores)) + 0.5) * STEP_SECONDS
    return Timeline(times.clip(max=sample_count / SAMPLE_RATE), scores)


def create_timeline_table(clips: list[Clip], timelines: list[Timeline | None]) -> pl.DataFrame:
    """Return `path`, `time` and `score` for each step of the unscanned `clips`. A segment's times are its file's."""
    paths, times, scores = [], [np.empty(0)], [np.empty(0)]
    for clip, timeline in zip(clips, timelines, strict=True):
        if timeline:
            paths += [clip.name] * len(timeline.times)
            times.append(timeline.times + (clip.source.start if isinstance(clip.source, Segment) else 0))
            scores.append(timeline.scores)
    columns = {"time": np.concatenate(times).round(6), "score": np.concatenate(scores)}
    return pl.DataFrame({"path": pl.Series(paths, dtype=pl.String), **columns})
