"""Resampling to 16 kHz, for files and arrays. The result does not depend on the sizes of the blocks."""

from collections.abc import Iterable, Iterator

import numpy as np
import soxr

from calmos_cache.common.constants import SAMPLE_RATE


def resample_blocks(blocks: Iterable[np.ndarray], rate: int) -> Iterator[np.ndarray]:
    """`blocks` are mono float32 at `rate` Hz."""
    if rate == SAMPLE_RATE:
        yield from blocks
        return
    resampler = soxr.ResampleStream(rate, SAMPLE_RATE, 1, quality="HQ")
    yield from map(resampler.resample_chunk, blocks)
    yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


def resample_file_blocks(blocks: Iterable[np.ndarray], rate: int) -> Iterator[np.ndarray]:
    """Yield at least `Recording.sample_count` samples. soxr may return one fewer if the exact length ends in .5."""
    yield from resample_blocks(blocks, rate)
    if rate != SAMPLE_RATE:
        yield np.zeros(1, np.float32)
