"""Readers of one corpus's features from one feature set. Values are verified as they are read."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from itertools import product
from typing import Any

import numpy as np

from calmos_cache.common.errors import CalmosError, format_count, format_truncated_list
from calmos_cache.common.precision import Precision
from calmos_cache.store.feature_sets import FeatureSet
from calmos_cache.store.files import list_content_files
from calmos_cache.store.layout import Dtype, FeatureSpec, Tier, count_sampled_frames, select_frame_indices
from calmos_cache.store.revisions import Revision
from calmos_cache.store.shards import Shard

_MAX_GAP_ROWS = 4  # reading through a shorter gap costs less than a seek
_BLOCK_VECTORS = 2048  # rows times layers per read, which fit in the CPU cache
_RUN_VALUES = 2 << 20  # per coalesced read of frames


class NotCachedError(CalmosError):
    """The cache lacks features that extract could add."""


class Features:
    """The features of every usable clip of a corpus. Construction raises CalmosError if any mean is missing.

    `ids` and `clips` (a polars table) list the usable clips, and `skipped` the ids of the others. `layers` is the
    layer count, and `width` the length of a layer's vectors.
    """

    def __init__(
        self,
        revision: Revision,
        feature_set: FeatureSet,
        skip_missing: bool = False,
        precision: Precision = Precision.INT8,
        frame_dtype: Dtype = Dtype.INT8,
    ) -> None:
        """`precision` and `frame_dtype` are the least exact that may be read."""
        self.revision, self.feature_set = revision, feature_set
        self._precision, self._frame_dtype = Precision(precision), frame_dtype
        self.layers, self.width = feature_set.layer_count, feature_set.width
        is_unusable = feature_set.is_unusable()
        self.skipped: list[str] = revision.clips.filter(is_unusable)["id"].to_list()
        self.clips = revision.clips.filter(~is_unusable).drop("skipped")
        self.ids: list[str] = self.clips["id"].to_list()
        # A forked process deadlocks in polars, so no other method uses it.
        self._digests: list[str] = self.clips["digest"].to_list()
        means, missing_ids = self._find_windows(Tier.MEANS, range(self.layers), None)
        if missing_ids:
            raise NotCachedError(
                f"{feature_set.root} has no {feature_set.name} features for {len(missing_ids):,} of the "
                f"{format_count(len(self.ids), 'clip')} of {revision.name}: {format_truncated_list(missing_ids, 3)}. "
                f"Run extract on that corpus, or finish copying the cache.{self._format_corrupt_files(Tier.MEANS)}"
            )
        if not self.ids or (self.skipped and not (skip_missing or revision.skip_missing)):
            raise CalmosError(
                f"{format_count(len(self.skipped), 'clip')} of {revision.name} could not be encoded: "
                f"{format_truncated_list(self.skipped, 3)}. Repair the audio and run extract, or pass --skip-missing."
            )
        self._shards = feature_set.list_shards(Tier.MEANS)
        self._shard_indices, self._segment_indices = means["shard"], means["segment"]

    @cached_property
    def mean(self) -> np.ndarray:
        """float32 [clips, layers, width]: each layer's mean over time."""
        return self.read_means()

    @property
    def targets(self) -> tuple[str, ...]:
        """The score names of a corpus with several, such as SIG, BAK and OVRL. Empty for a single target."""
        return self.revision.targets

    @property
    def frame_layers(self) -> tuple[int, ...]:
        """The layers that `frames` returns."""
        return self._default_frame_reader.layers

    @property
    def sources(self) -> dict[str, int]:
        """The number of clips whose mean is read from shards of each spec, by the label that results store."""
        return _count_specs((self._shards[index] for index in self._shard_indices.tolist()), str)

    def read_means(
        self, layers: Sequence[int] | None = None, rows: Sequence[int] | np.ndarray | None = None
    ) -> np.ndarray:
        """Return `mean[rows][:, layers]`, float32 [rows, layers, width], without reading the other values.

        `rows` index `ids`; None selects all rows or layers. Raises CalmosError for an unknown layer or a corrupt shard.
        """
        layers = self._resolve_layers(layers)
        selection = slice(None) if rows is None else (rows,)
        shard_indices, segments = self._shard_indices[selection], self._segment_indices[selection]
        means = np.empty((len(segments), len(layers), self.width), np.float32)
        order = np.lexsort((segments, shard_indices))
        # A run is a sequence of nearby rows in one shard.
        is_run_end = (np.diff(shard_indices[order]) != 0) | (np.diff(segments[order]) > _MAX_GAP_ROWS)
        runs = np.split(order, np.flatnonzero(is_run_end) + 1) if len(order) else []

        def read_block(run: np.ndarray, layer_slice: slice) -> None:
            first, last = int(segments[run[0]]), int(segments[run[-1]])
            values = self._shards[shard_indices[run[0]]].read_segments(layers[layer_slice], first, last + 1)
            if (np.diff(segments[run]) != 1).any():
                values = values[:, segments[run] - first]
            means[run, layer_slice] = values.swapaxes(0, 1)

        blocks = []
        for run in runs:
            step = max(1, _BLOCK_VECTORS // int(segments[run[-1]] + 1 - segments[run[0]]))
            blocks += [(run, slice(start, start + step)) for start in range(0, len(layers), step)]
        # Threads are faster only for blocks above 1 MiB, which are read and copied without the GIL.
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as executor:
            map_blocks = executor.map if means.nbytes > len(blocks) << 20 else map
            list(map_blocks(lambda block: read_block(*block), blocks))
        return means

    def create_mean_reader(self, layers: Sequence[int] | None = None) -> "MeanReader":
        """Return a reader of `layers` (None: all) for shuffled batches. `read_means` is faster for adjacent rows."""
        shards = map(self._shards.__getitem__, self._shard_indices.tolist())
        locations = list(zip(shards, self._segment_indices.tolist(), strict=True))
        return MeanReader(locations, tuple(self._resolve_layers(layers)), self.width)

    def argsort_by_location(self, rows: np.ndarray) -> np.ndarray:
        """Return the permutation that sorts `rows` by the position of their means on disk."""
        return np.lexsort((self._segment_indices[rows], self._shard_indices[rows]))

    def frames(self, id: str) -> np.ndarray:
        """Return the frames of the clip `id` as [frame_layers, frames, width]: float16, or float32 if stored as int8.

        Raises CalmosError if `id` is not in `ids`, or if the cache lacks frames for any clip.
        """
        if id not in self._rows_by_id:
            examples = format_truncated_list(self.ids, 3)
            raise CalmosError(f"{self.revision.name} has no clip {id!r}. Its ids begin {examples}.")
        return self._default_frame_reader.read_clip(self._rows_by_id[id])

    def create_frame_reader(self, layers: Sequence[int] | None = None) -> "FrameReader":
        """Return a reader of the most frames that every clip has of `layers`; for None, of the most layers.

        Raises NotCachedError if any clip has none.
        """
        specs = {shard.spec for shard in self.feature_set.list_shards(Tier.FRAMES)}
        layer_sets = {spec.layers for spec in specs} if layers is None else {tuple(self._resolve_layers(layers))}
        sample_counts = sorted({spec.sampled for spec in specs}, key=lambda count: -(count or np.inf))
        for layer_set in sorted(layer_sets, key=lambda layer_set: (-len(layer_set), layer_set)):
            for sampled in sample_counts:
                windows, missing_ids = self._find_windows(Tier.FRAMES, layer_set, sampled)
                if not missing_ids:
                    return FrameReader(self.feature_set, windows, layer_set, sampled)
        subject = self.feature_set.name
        if layers is not None:
            subject = f"every layer of {subject}" if len(layers) == self.layers else f"layers {layers} of {subject}"
        raise NotCachedError(
            f"The cache lacks frames of {subject} for some or all of {self.revision.name}. Run extract on it with "
            f"--frames 32 or --frames all, or pull with --frames.{self._format_corrupt_files(Tier.FRAMES)}"
        )

    @cached_property
    def _default_frame_reader(self) -> "FrameReader":
        return self.create_frame_reader()

    @cached_property
    def _rows_by_id(self) -> dict[str, int]:
        return {id: row for row, id in enumerate(self.ids)}

    def _format_corrupt_files(self, tier: Tier) -> str:
        directory = self.feature_set.directory / tier
        paths = [path for path in self.feature_set.errors if path.parent == directory]
        paths += list_content_files(directory, ".damaged")
        return f" Corrupt, partly copied or unreadable: {format_truncated_list(paths, 3)}." if paths else ""

    def _resolve_layers(self, layers: Sequence[int] | None) -> list[int]:
        if layers is None:
            return list(range(self.layers))
        if invalid := [layer for layer in layers if not -self.layers <= layer < self.layers]:
            raise CalmosError(f"{self.feature_set.name} has no layer {invalid[0]}. It has 0 to {self.layers - 1}.")
        return [range(self.layers)[layer] for layer in layers]

    def _find_windows(self, tier: Tier, layers: Sequence[int], sampled: int | None) -> tuple[np.ndarray, list[str]]:
        """Return each clip's windows in order, and the ids of the clips that lack any.

        The least exact shard used is as exact as the cache allows. Precisions are mixed only if that precision
        does not cover every clip.
        """
        stored = {shard.spec.precision for shard in self.feature_set.list_shards(tier)}
        candidates = [value for value in Precision if value in stored and value.is_at_least(self._precision)]
        for precision, exact_precision in product(candidates or [self._precision], (True, False)):
            request = FeatureSpec(tier, precision, self._frame_dtype, tuple(layers), sampled)
            index = self.feature_set.index_windows(request, exact_precision, self._digests)
            windows, missing_rows = index.find_windows(self._digests)
            if not len(missing_rows):
                break
        return windows, [self.ids[row] for row in missing_rows.tolist()]


class _Reader:
    _locations: list[Any]  # tuples that begin with a Shard

    def __getstate__(self) -> dict[str, Any]:
        """Omit the shards' indexes, which grow with the cache. Each is loaded again by its first read."""
        copy_shard = cache(Shard.copy_without_index)
        return vars(self) | {"_locations": [(copy_shard(shard), *fields) for shard, *fields in self._locations]}


class MeanReader(_Reader):
    """Reads the means of any clips, and retains none. `locations` has each clip's shard and segment."""

    def __init__(self, locations: list[tuple[Shard, int]], layers: tuple[int, ...], width: int) -> None:
        self._locations, self.layers, self.width = locations, layers, width

    def read_clips(self, clips: Sequence[int]) -> np.ndarray:
        """Return float32 [clips, layers, width]. Each shard is opened once."""
        means = np.empty((len(clips), len(self.layers), self.width), np.float32)
        outputs = defaultdict(list)
        for index, clip in enumerate(clips):
            shard, segment = self._locations[clip]
            outputs[shard].append((segment, means[index]))
        for shard, shard_outputs in outputs.items():
            shard.read_means_into(self.layers, shard_outputs)
        return means


class FrameReader(_Reader):
    """Reads frames by window or by clip. `windows` comes from `WindowIndex.find_windows`, and orders the clips."""

    def __init__(
        self, feature_set: FeatureSet, windows: np.ndarray, layers: tuple[int, ...], sampled: int | None
    ) -> None:
        self.layers, self.sampled, self.width, self._windows = layers, sampled, feature_set.width, windows
        shards = feature_set.list_shards(Tier.FRAMES)
        records = windows.tolist()
        self._locations = [(shards[shard], segment, row_count) for _, _, row_count, shard, segment in records]
        # A shard with all frames serves a sampled request by returning the same sample.
        frame_counts = [count_sampled_frames(rows, sampled, index, count) for index, count, rows, _, _ in records]
        self.window_frame_counts = np.array(frame_counts)
        self.first_windows = np.append(np.flatnonzero(windows["window"] == 0), len(windows))
        self.clip_frame_counts = np.add.reduceat(self.window_frame_counts, self.first_windows[:-1])

    @property
    def dtype(self) -> str:
        """The name of the narrowest type that represents every window as it is read."""
        is_half = all(shard.spec.dtype == Dtype.FLOAT16 for shard, *_ in self._locations)
        return "float16" if is_half else "float32"

    @property
    def spec_counts(self) -> dict[FeatureSpec, int]:
        """The number of clips whose first window is read from shards of each spec."""
        shards = (self._locations[window][0] for window in self.first_windows[:-1].tolist())
        return _count_specs(shards, lambda spec: spec)

    def get_window_indices(self, clip: int) -> range:
        return range(self.first_windows[clip], self.first_windows[clip + 1])

    def argsort_clips(self, clips: np.ndarray) -> np.ndarray:
        """Return the permutation that sorts `clips` by the position of their first windows on disk."""
        return self._argsort_windows(self.first_windows[clips])

    def group_adjacent_windows(self, windows: np.ndarray) -> list[np.ndarray]:
        """Partition the indices of `windows` into runs for `read_adjacent_windows`, in their order on disk."""
        order = self._argsort_windows(windows)
        records, lengths = self._windows[windows[order]], self.window_frame_counts[windows[order]]
        is_sampled = records["rows"] != lengths  # only a part of its segment is read
        block_indices = np.cumsum(lengths) * len(self.layers) * self.width // _RUN_VALUES
        is_gap = (np.diff(records["shard"]) != 0) | (np.diff(records["segment"]) != 1)
        is_run_end = is_gap | is_sampled[:-1] | is_sampled[1:] | (np.diff(block_indices) != 0)
        return np.split(order, np.flatnonzero(is_run_end) + 1) if len(order) else []

    def read_adjacent_windows(self, windows: np.ndarray) -> list[np.ndarray]:
        """Return [layers, frames, width] for each window of a run, with one read for each layer."""
        if len(windows) == 1:
            return [self.read_window(windows[0])]
        shard, first, _ = self._locations[windows[0]]
        values = shard.read_segments(self.layers, first, first + len(windows))
        return np.split(values, np.cumsum(self.window_frame_counts[windows[:-1]]), axis=1)

    def read_window(self, window: int, frames: np.ndarray | None = None) -> np.ndarray:
        """Return [layers, frames, width]. `frames` contains indices into the window; None selects all."""
        shard, segment, row_count = self._locations[window]
        if frames is None and row_count == self.window_frame_counts[window]:
            return shard.read_segments(self.layers, segment, segment + 1)
        rows = select_frame_indices(row_count, self.window_frame_counts[window])
        return shard.read_rows(self.layers, segment, rows if frames is None else rows[frames])

    def read_clip(self, clip: int, frames: np.ndarray | None = None) -> np.ndarray:
        """Return [layers, frames, width]. `frames` contains ascending indices into the clip; None selects all."""
        blocks, start = [], 0
        for window in self.get_window_indices(clip):
            stop = start + self.window_frame_counts[window]
            window_frames = None if frames is None else frames[(frames >= start) & (frames < stop)] - start
            if window_frames is None or len(window_frames):
                blocks.append(self.read_window(window, window_frames))
            start = stop
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=1)

    def _argsort_windows(self, windows: np.ndarray) -> np.ndarray:
        return np.lexsort((self._windows["segment"][windows], self._windows["shard"][windows]))


def _count_specs[Key](shards: Iterable[Shard], get_key: Callable[[FeatureSpec], Key]) -> dict[Key, int]:
    counts = Counter[Key]()
    for shard, count in Counter(shards).items():
        counts[get_key(shard.spec)] += count
    return dict(counts)
