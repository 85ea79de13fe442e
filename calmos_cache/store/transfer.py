"""State and planning shared by push and pull."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from calmos_cache.common.errors import CalmosError, format_count, format_error_list
from calmos_cache.common.progress import log, map_in_threads
from calmos_cache.store.feature_sets import FeatureSet
from calmos_cache.store.files import IO_THREAD_COUNT, CorruptFileError, UnreadableFileError
from calmos_cache.store.layout import Tier
from calmos_cache.store.remotes import Remote
from calmos_cache.store.shards import Shard


@dataclass(frozen=True)
class Transfer:
    """What push or pull transferred, or with `dry_run` would transfer.

    Attributes:
        remote: The URL, without credentials.
        file_count, byte_count: Of the transferred files.
        file_sizes: Each one's size, by its path within the cache.
        present_count: The number of files that the destination already had.
        has_omitted_frames: Whether the source has frames that were not requested.
    """

    remote: str
    file_count: int
    byte_count: int
    present_count: int
    file_sizes: dict[str, int] = field(repr=False)
    has_omitted_frames: bool = False


@dataclass(frozen=True, eq=False)
class ShardSubset:
    """The segments of a local shard that make up one remote file."""

    shard: Shard
    mask: np.ndarray  # bool [segments]

    @classmethod
    def from_clips(cls, shard: Shard, clips: set[str]) -> "ShardSubset":
        return cls(shard, np.array([clip in clips for clip in shard.clips]))

    @property
    def path(self) -> Path:
        return self.shard.path.with_name(self.shard.get_subset_name(self.mask))


def match_subsets(shards: list[Shard], remote_clips: dict[Path, list[str] | None]) -> list[ShardSubset]:
    """Return the files of `remote_clips` that are bit-for-bit subsets of one of `shards`."""
    paths_by_first_clip = defaultdict(list)
    for path, clips in remote_clips.items():
        if clips:
            paths_by_first_clip[clips[0]].append(path)
    if not paths_by_first_clip:
        return []
    matches = []
    for shard in shards:
        for clip in paths_by_first_clip.keys() & shard.clips:
            for path in paths_by_first_clip[clip]:
                subset = ShardSubset.from_clips(shard, set(remote_clips[path] or ()))
                if subset.path == path:
                    matches.append(subset)
    return matches


@dataclass
class TransferRun:
    remote: Remote
    transferred_sizes: dict[Path, int] = field(default_factory=dict)
    present_count: int = 0
    source_tiers: set[str] = field(default_factory=set)
    errors: list[CorruptFileError] = field(default_factory=list)

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Record a corrupt or unreadable file, so that it blocks no other."""
        try:
            yield
        except CorruptFileError as error:
            self.errors.append(error)

    def discard_unselected_errors(self, corpora: list[str] | None, feature_sets: list[FeatureSet] | None) -> None:
        """Keep the errors that concern `corpora` and `feature_sets`. None selects all."""
        feature_set_ids = None if feature_sets is None else [entry.id for entry in feature_sets]
        selection = {"corpora": corpora, "features": feature_set_ids}

        def is_selected(error: CorruptFileError) -> bool:
            section, *names = error.path.relative_to(self.remote.root).parts
            selected_names = selection[section]
            return selected_names is None or not names or names[0] in selected_names

        self.errors = list(filter(is_selected, self.errors))

    def read_indexes(self, paths: Iterable[Path]) -> dict[Path, list[str] | None]:
        paths = list(paths)
        indexes = map_in_threads("Reading the shards' indexes", self.remote.read_clip_digests, paths, IO_THREAD_COUNT)
        return dict(zip(paths, indexes, strict=True))

    def read_shard_indexes(self, feature_sets: dict[Path, FeatureSet], sizes: dict[Path, int]) -> list[Shard]:
        """Return the remote shards with a valid index, and record the others. `feature_sets` is keyed by directory."""

        def read_index(path: Path) -> Shard | None:
            with self.collect_errors():
                return feature_sets[path.parents[1]].validate_shard(self.remote.read_shard_index(path, sizes[path]))
            return None

        shards = map_in_threads("Reading the shards' indexes", read_index, list(sizes), IO_THREAD_COUNT)
        return list(filter(None, shards))

    def warn_if_no_frames(self, tiers: Iterable[Tier], source: Path | str) -> None:
        if Tier.FRAMES in tiers and Tier.FRAMES not in self.source_tiers:
            log.warning("%s has no frames for the selected corpora and backbones.", source)

    def raise_errors(self, remedy: str, format_path: Callable[[Path], str] = str) -> None:
        lines = sorted({f"{format_path(error.path)}: {error.reason}" for error in self.errors})
        if not lines:
            return
        noun = "corrupt or partly copied file"
        if any(isinstance(error, UnreadableFileError) for error in self.errors):
            noun = "unreadable or corrupt file"
            remedy = f"Where permission is denied, the file's owner can run chmod g+rX on it. {remedy}"
        heading = f"Skipped {format_count(len(lines), noun)}. {remedy}"
        if self.remote.dry_run:
            heading = f"Nothing was written. Without --dry-run, the error would be: {heading}"
        raise CalmosError(format_error_list(heading, lines))

    def summarize_transfer(self, has_omitted_frames: bool) -> Transfer:
        root = self.remote.root
        sizes = {path.relative_to(root).as_posix(): size for path, size in sorted(self.transferred_sizes.items())}
        return Transfer(
            self.remote.name, len(sizes), sum(sizes.values()), self.present_count, sizes, has_omitted_frames
        )


def sort_revisions(sizes: dict[Path, int], head_ids: Collection[str]) -> list[Path]:
    """Return the heads, then the others from about the oldest: each lists all its ancestors, so sizes grow.

    `History` reads the last-written file first and skips its ancestors, so this order makes it read few files.
    """
    return sorted(sizes, key=lambda path: (path.stem not in head_ids, sizes[path]))
