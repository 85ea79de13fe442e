"""One pass of an encoder, for several heads that each read their own selection of its frames."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from tempfile import SpooledTemporaryFile

import numpy as np

from calmos_cache.store.feature_source import FeatureSource
from calmos_cache.store.layout import Dtype, FeatureSpec, count_sampled_frames, select_frame_indices

_MAX_RESIDENT_BYTES = 1 << 28  # of one clip's frames; the rest of a long recording goes to a temporary file


def merge_frame_specs(specs: Collection[FeatureSpec]) -> FeatureSpec:
    """Return a spec from whose frames those of each of `specs` can be derived."""
    layers = tuple(sorted({layer for spec in specs for layer in spec.layers}))
    merged = replace(next(iter(specs)), layers=layers)
    if all((spec.dtype, spec.sampled) == (merged.dtype, merged.sampled) for spec in specs):
        return merged
    return replace(merged, dtype=Dtype.FLOAT16, sampled=None)


class FrameSpool(SpooledTemporaryFile[bytes]):
    """Keeps the current clip's frames from `source`, which yields them only once and in the layout of `spec`."""

    def __init__(self, source: FeatureSource, spec: FeatureSpec) -> None:
        super().__init__(_MAX_RESIDENT_BYTES)
        self.source, self.spec = source, spec
        self._digest: str | None = None
        self.window_count = 0

    def load_clip(self, digest: str) -> None:
        """Afterwards, `np.load` reads each of the clip's windows in turn."""
        if digest != self._digest:
            self.seek(0)
            self._digest, self.window_count = digest, 0
            for frames in self.source.iterate_frames(digest):
                np.save(self, frames)
                self.window_count += 1
        self.seek(0)


@dataclass(frozen=True)
class FrameSelection:
    """A FeatureSource that selects, samples and rounds the frames of `spool` as the cache does for `spec`."""

    spool: FrameSpool
    spec: FeatureSpec

    def iterate_frames(self, digest: str) -> Iterator[np.ndarray]:
        spool, spec = self.spool, self.spec
        spool.load_clip(digest)
        layer_indices = [spool.spec.layers.index(layer) for layer in spec.layers]
        for window_index in range(spool.window_count):
            frames = np.load(spool)[layer_indices]
            if spec.sampled != spool.spec.sampled:
                count = count_sampled_frames(frames.shape[1], spec.sampled, window_index, spool.window_count)
                frames = frames[:, select_frame_indices(frames.shape[1], count)]
            if frames.size:
                yield frames if spec.dtype == spool.spec.dtype else _round_to_int8(frames.astype(np.float32))

    def read_means(self, digest: str) -> np.ndarray:
        return self.spool.source.read_means(digest)


def _round_to_int8(frames: np.ndarray) -> np.ndarray:
    scales = abs(frames).max(1, keepdims=True).clip(1e-30) / 127
    return (frames / scales).round() * scales
