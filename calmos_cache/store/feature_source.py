"""The interface for reading one backbone's features clip by clip, and random access to a cache."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from calmos_cache.store.feature_sets import FeatureSet
from calmos_cache.store.features import FrameReader, MeanReader
from calmos_cache.store.layout import FeatureSpec


class FeatureSource(Protocol):
    """Clips are keyed by audio digest. A source may require their order to be fixed, with frames before means."""

    def iterate_frames(self, digest: str) -> Iterator[np.ndarray]:
        """Yield [layers, frames, width] for each window that has frames, so memory use is independent of duration."""

    def read_means(self, digest: str) -> np.ndarray:
        """Return float32 [layers, width]."""


class CachedFeatures:
    """Reads any cached clip. Construction is linear in the cache's size, and a lookup is not."""

    def __init__(
        self, feature_set: FeatureSet, mean_spec: FeatureSpec, frame_spec: FeatureSpec | None, exact_precision: bool
    ) -> None:
        self._feature_set = feature_set
        self._means = feature_set.index_windows(mean_spec, exact_precision)
        self._frames = feature_set.index_windows(frame_spec, exact_precision) if frame_spec else None

    def __contains__(self, digest: str) -> bool:
        return digest in self._means and (self._frames is None or digest in self._frames)

    def iterate_frames(self, digest: str) -> Iterator[np.ndarray]:
        if self._frames is not None:
            spec, windows = self._frames.request, self._frames.find_windows([digest])[0]
            reader = FrameReader(self._feature_set, windows, spec.layers, spec.sampled)
            yield from (frames for frames in map(reader.read_window, range(len(windows))) if frames.size)

    def read_means(self, digests: Sequence[str]) -> np.ndarray:
        """Return float32 [clips, layers, width] for cached clips. Each shard is opened once."""
        index = self._means
        windows, _ = index.find_windows(digests)
        locations = [(index.shards[shard], segment) for *_, shard, segment in windows.tolist()]
        return MeanReader(locations, index.request.layers, self._feature_set.width).read_clips(range(len(digests)))
