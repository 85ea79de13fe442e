"""What a shard stores, and which requests it can serve."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from calmos_cache.common.precision import Precision


class Tier(StrEnum):
    MEANS = "means"
    FRAMES = "frames"


class Dtype(StrEnum):
    """The type of the stored values, in order of increasing rounding error."""

    FLOAT32 = "float32"
    FLOAT16 = "float16"
    INT8 = "int8"


@dataclass(frozen=True)
class FeatureSpec:
    tier: Tier
    precision: Precision  # of the encoder's matrix products
    dtype: Dtype
    layers: tuple[int, ...]
    sampled: int | None = None  # frames stored per clip, or None for all

    def __post_init__(self) -> None:
        """Convert strings to the enums. An unknown value raises ValueError."""
        vars(self).update(tier=Tier(self.tier), precision=Precision(self.precision), dtype=Dtype(self.dtype))

    @classmethod
    def for_means(cls, precision: Precision, layer_count: int) -> "FeatureSpec":
        return cls(Tier.MEANS, precision, Dtype.FLOAT32, tuple(range(layer_count)))

    @property
    def error_ranks(self) -> tuple[int, int]:
        return self.precision.error_rank, list(Dtype).index(self.dtype)

    def can_serve(self, request: "FeatureSpec") -> bool:
        """Whether this is at least as exact as `request`, and has its layers and frames."""
        return (
            self.tier == request.tier
            and all(rank <= limit for rank, limit in zip(self.error_ranks, request.error_ranks, strict=True))
            and set(self.layers) >= set(request.layers)
            and self.sampled in (None, request.sampled)
        )

    def __str__(self) -> str:
        """Results and models store this label, so its text must not change."""
        if self.tier == Tier.MEANS:
            return f"{self.precision} means"
        first, last = self.layers[0], self.layers[-1]
        layers = f"{first}-{last}" if 1 < len(self.layers) == last - first + 1 else ",".join(map(str, self.layers))
        sampling = f"{self.sampled} a clip" if self.sampled else "all"
        return f"{self.precision} frames ({sampling}, layer{'s' * (first != last)} {layers}, {self.dtype})"


def parse_label_precision(label: str) -> Precision:
    """Return the precision of a `str(FeatureSpec)` that a stored result or model records."""
    return Precision(label.partition(" ")[0])


def count_sampled_frames(frame_count: int, sampled: int | None, window_index: int, window_count: int) -> int:
    """Return how many frames of a window are stored. A clip's windows are equal, so they share `sampled` equally."""
    if sampled is None:
        return frame_count
    edges = window_index, window_index + 1
    start, stop = ((2 * sampled * edge + window_count) // (2 * window_count) for edge in edges)
    return min(frame_count, stop - start)


def select_frame_indices(frame_count: int, sample_count: int) -> np.ndarray:
    """Return the index of the middle frame of each of `sample_count` equal intervals."""
    return (2 * np.arange(sample_count) + 1) * frame_count // (2 * max(sample_count, 1))
