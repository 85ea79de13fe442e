"""The cache lookup: from audio digests to shard segments. It avoids polars, which deadlocks in a forked process."""

from collections.abc import Sequence
from itertools import chain, count, repeat

import numpy as np

from calmos_cache.store.layout import FeatureSpec
from calmos_cache.store.shards import Shard

# One record per window. `shard` indexes `WindowIndex.shards`; the first three fields are those of its segment.
WINDOW_RECORD = np.dtype([(name, np.int64) for name in ("window", "windows", "rows", "shard", "segment")])


class WindowIndex:
    """The location of each window of the clips that have all their windows in shards that serve `request`.

    An earlier shard has priority. `exact_precision` excludes the shards that are more exact than `request`.
    `digests` restricts the index to those clips. Construction is linear in the cache's size, and a lookup is not.
    """

    def __init__(
        self, shards: Sequence[Shard], request: FeatureSpec, exact_precision: bool, digests: Sequence[str] | None
    ) -> None:
        self.shards, self.request = shards, request
        shard_digests = {
            index: shard.clips
            for index, shard in enumerate(shards)
            if shard.spec.can_serve(request) and (shard.spec.precision == request.precision or not exact_precision)
        }
        if digests is None:
            digests = list(chain.from_iterable(shard_digests.values()))
        self._clip_indices = dict(zip(digests, count()))

        tables, keys = [np.empty(0, WINDOW_RECORD)], [np.empty(0, np.int64)]
        for shard_index, segment_digests in shard_digests.items():
            clip_indices = self._get_clip_indices(segment_digests)
            segment_indices = np.flatnonzero(clip_indices >= 0)
            table = np.empty(len(segment_indices), WINDOW_RECORD)
            table["shard"], table["segment"] = shard_index, segment_indices
            for name in "window", "windows", "rows":
                table[name] = shards[shard_index].segments[name][segment_indices]
            tables.append(table)
            keys.append(clip_indices[segment_indices] << 32 | table["window"])
        unique_keys, first_indices = np.unique(np.concatenate(keys), return_index=True)
        windows, clip_indices = np.concatenate(tables)[first_indices], unique_keys >> 32
        is_complete = np.bincount(clip_indices)[clip_indices] == windows["windows"]
        is_complete &= ~np.isin(clip_indices, clip_indices[~is_complete])  # a clip's window counts may disagree
        self._windows = windows[is_complete]  # sorted by clip, then by window
        # The extra last count is 0, for the clip index -1 of an unknown digest.
        self._window_counts = np.bincount(clip_indices[is_complete], minlength=len(digests) + 1)
        self._window_stops = self._window_counts.cumsum()

    def __contains__(self, digest: str) -> bool:
        return bool(self._window_counts[self._clip_indices.get(digest, -1)])

    def list_digests(self) -> list[str]:
        is_complete = self._window_counts.tolist()
        return [digest for digest, index in self._clip_indices.items() if is_complete[index]]

    def find_windows(self, digests: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the WINDOW_RECORDs of the cached clips, in the order of `digests`, and the indices of the others."""
        clip_indices = self._get_clip_indices(digests)
        counts, stops = self._window_counts[clip_indices], self._window_stops[clip_indices]
        window_indices = np.repeat(stops - counts.cumsum(), counts) + np.arange(counts.sum())
        return self._windows[window_indices], np.flatnonzero(counts == 0)

    def _get_clip_indices(self, digests: Sequence[str]) -> np.ndarray:
        return np.fromiter(map(self._clip_indices.get, digests, repeat(-1)), np.int64, len(digests))
