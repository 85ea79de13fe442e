"""The records of clips in audio files: a `Source` before it is scanned, and a `Recording` after."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from calmos_cache.common.constants import SAMPLE_RATE

MAX_SECONDS = 24 * 3600  # of an audio file


@dataclass(frozen=True)
class Segment:
    """A time range of a file, in seconds. `end` is None for the end of the file."""

    path: Path
    start: float
    end: float | None


Source = Path | Segment


class FrameRange(NamedTuple):
    """A segment's position in its file, in frames at `rate`."""

    start: int
    stop: int
    rate: int
    is_seekable: bool


@dataclass(frozen=True)
class Recording:
    """A file that has been decoded once and passed the checks, or a segment of one."""

    path: Path
    digest: str  # of the mono samples and their rate
    duration: float  # seconds
    size_and_mtime: tuple[int, int]  # detects a change between scanning and encoding
    frame_range: FrameRange | None = None  # None for the entire file
    samples: np.ndarray | None = field(default=None, compare=False, repr=False)  # at 16 kHz, if the scan retained them

    @property
    def sample_count(self) -> int:
        return count_samples(self.duration)

    @property
    def spool_key(self) -> str:
        """Empty unless it is read through the spool. Sorting by it keeps such a file's segments adjacent."""
        return str(self.path) if self.frame_range and not self.frame_range.is_seekable else ""


def count_samples(seconds: float) -> int:
    """Samples at 16 kHz."""
    return int(seconds * SAMPLE_RATE + 0.5)


def create_source(file: str | Path, start: float | None = None, end: float | None = None) -> Source:
    return Path(file) if start is None and end is None else Segment(Path(file), start or 0.0, end)


def get_path(source: Source) -> Path:
    return source.path if isinstance(source, Segment) else source


def format_too_short(sample_count: int, min_sample_count: int) -> str:
    duration_ms, min_duration_ms = 1000 * sample_count // SAMPLE_RATE, 1000 * min_sample_count / SAMPLE_RATE
    return f"it lasts {duration_ms} ms, and the backbone needs {min_duration_ms:g} ms"
