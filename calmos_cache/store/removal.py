"""The `rm` command. Retained segments are rewritten before their shard is deleted."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from rich.filesize import decimal

from calmos_cache.common.arguments import StrPath, parse_names
from calmos_cache.common.errors import CalmosError, format_count, format_truncated_list
from calmos_cache.common.files import is_disk_full
from calmos_cache.common.progress import log, track_progress
from calmos_cache.store import files
from calmos_cache.store.cache import open_cache
from calmos_cache.store.feature_sets import FeatureSet, read_descriptions, select_feature_sets
from calmos_cache.store.files import CorruptFileError, RemovedFileError, list_content_files
from calmos_cache.store.layout import Tier
from calmos_cache.store.maintenance import list_unreadable_directories, prepare_to_remove
from calmos_cache.store.revisions import History, list_corpora, list_corpus_directories, parse_revision, select_corpora
from calmos_cache.store.shards import Shard


@dataclass
class Removal:
    """A planned removal. The cache is unchanged until `carry_out`."""

    root: Path
    corpus_paths: set[Path] | None = None  # at planning time; a new revision may list the removed clips
    summary_lines: list[str] = field(default_factory=list)
    _rewrites: list[tuple[Shard, np.ndarray]] = field(default_factory=list)  # each with its retained segments
    _file_sizes: dict[Path, int] = field(default_factory=dict)  # in order of deletion

    @property
    def byte_count(self) -> int:
        """The bytes that `carry_out` frees, to within the size of the rewritten shards' indexes."""
        rewrite_bytes = sum(shard.byte_count - _estimate_size(shard, mask) for shard, mask in self._rewrites)
        return sum(self._file_sizes.values()) + rewrite_bytes

    @property
    def is_empty(self) -> bool:
        return not (self._file_sizes or self._rewrites)

    def add_files(self, paths: Iterable[Path]) -> None:
        self._file_sizes |= {path: path.stat().st_size for path in paths}

    def add_clips(self, feature_set: FeatureSet, tier: Tier, clips: set[str]) -> int:
        """Plan the removal of `clips` from `tier`, and return how many of them it contains."""
        cached_clips: set[str] = set()
        for shard in feature_set.list_shards(tier):
            cached_clips |= clips.intersection(shard.clips)
            mask = np.array([clip not in clips for clip in shard.clips])
            if not mask.any():
                self._file_sizes[shard.path] = shard.byte_count
            elif not mask.all():
                self._rewrites.append((shard, mask))
        return len(cached_clips)

    def carry_out(self) -> int:
        """Return the bytes freed. Raises CalmosError if a revision was added since planning, or the disk is full."""
        prepare_to_remove(self.root)
        if self.corpus_paths is not None and _list_corpus_files(self.root) - self.corpus_paths:
            raise CalmosError(f"The corpora in {self.root} have changed. Nothing was removed; run rm again.")
        # Deleting shards first frees space for the rewrites. Revisions are last, so that a failed run can be repeated.
        shard_sizes = {path: size for path, size in self._file_sizes.items() if path.suffix != ".json"}
        _unlink_files(shard_sizes)
        freed_bytes = self._rewrite_shards(sum(shard_sizes.values()))
        documents = [path for path in self._file_sizes if path not in shard_sizes]
        _unlink_files(documents)
        for directory in {path.parent for path in documents}:
            for empty_directory in [*(directory / tier for tier in Tier), directory]:
                with suppress(OSError):  # it may still contain a temporary or foreign file
                    empty_directory.rmdir()
        return freed_bytes + sum(self._file_sizes[path] for path in documents)

    def _rewrite_shards(self, freed_bytes: int) -> int:
        """Replace each partly removed shard, and return the new total of `freed_bytes`."""
        # Smallest output first: on a full disk, each rewrite frees space for the next.
        rewrites = sorted(self._rewrites, key=lambda rewrite: _estimate_size(*rewrite))
        with track_progress("Rewriting shared shards", len(rewrites)) as report_progress:
            for index, (shard, mask) in enumerate(rewrites):
                try:
                    new_path = shard.write_subset(shard.path.parents[1], mask)
                    freed_bytes += shard.byte_count - new_path.stat().st_size
                    _unlink_files([shard.path])
                except (CorruptFileError, RemovedFileError) as error:
                    log.warning("%s", error)
                except CalmosError as error:
                    if isinstance(error.__cause__, OSError) and is_disk_full(error.__cause__):
                        raise self._create_disk_full_error(rewrites[index:], freed_bytes) from error
                    raise
                report_progress(1)
        return freed_bytes

    def _create_disk_full_error(self, rewrites: list[tuple[Shard, np.ndarray]], freed_bytes: int) -> CalmosError:
        peak_bytes = reclaimed_bytes = 0
        for shard, mask in rewrites:
            new_size = _estimate_size(shard, mask)
            peak_bytes = max(peak_bytes, new_size - reclaimed_bytes)
            reclaimed_bytes += shard.byte_count - new_size
        available_bytes = files.get_free_bytes(self.root)
        # Under a quota, the file system reports space that the user cannot allocate.
        required_bytes = peak_bytes - available_bytes if available_bytes < peak_bytes else peak_bytes
        return CalmosError(
            f"Insufficient disk space in {self.root}. Freed {decimal(freed_bytes)}, but rm needs about "
            f"{decimal(required_bytes + files.BLOCK_BYTES)} more to rewrite {format_count(len(rewrites), 'shard')} "
            f"with other clips. Free that much and run it again, to reclaim another {decimal(reclaimed_bytes)}. "
            "rm --frames or --backbone, without --corpus, needs no free space."
        )


def _estimate_size(shard: Shard, mask: np.ndarray) -> int:
    """Return an upper bound on the bytes of a shard that contains the segments selected by `mask`."""
    removed_rows = int(shard.segments["rows"][~mask].sum())
    return shard.byte_count - removed_rows * len(shard.spec.layers) * shard.width * shard.dtype.itemsize


def plan_removal(
    *,
    cache: StrPath | None = None,
    corpus: str | Iterable[str] | None = None,
    backbone: StrPath | Iterable[StrPath] | None = None,
    frames: bool = False,
    old_revisions: bool = False,
) -> Removal:
    """Return a plan to remove data from the directory `cache`. Raises CalmosError for an unknown name or no selection.

    Each of `corpus`, `backbone` and `frames` narrows the selection; either of the last two retains the revisions.
    `corpus` may name a superseded revision as `NAME@ID`; `old_revisions` selects all of a corpus's superseded ones.
    """
    root = open_cache(cache).root
    if old_revisions and corpus is None:
        raise CalmosError("--old-revisions requires --corpus. Pass the corpora whose superseded revisions to remove.")
    corpora = {} if corpus is None else _select_revisions(root, corpus, old_revisions)
    if not (corpora or frames) and backbone is None:
        raise CalmosError("rm requires --corpus, --backbone or --frames. ls lists the valid names.")
    feature_sets = select_feature_sets(read_descriptions(root)[0], backbone, root)
    removal = Removal(root, _list_corpus_files(root) if corpora else None)
    tiers = [Tier.FRAMES] if frames else list(Tier)

    clips = _select_unshared_clips(removal, corpora) if corpora else set()
    for feature_set in {entry.id: entry for entry in feature_sets}.values():
        names = ", also called ".join(entry.reference for entry in feature_sets if entry.id == feature_set.id)
        for tier in tiers:
            if not corpora:
                directory = feature_set.directory / tier
                paths = list_content_files(directory, ".h5") + list_content_files(directory, ".damaged")
                removal.add_files(paths)
                if paths:
                    removal.summary_lines.append(f"Remove all the {tier} of {names}.")
            elif count := removal.add_clips(feature_set, tier, clips):
                removal.summary_lines.append(f"Remove the {tier} of {format_count(count, 'clip')} from {names}.")
        if not (corpora or frames):
            removal.add_files(list_content_files(feature_set.directory, ".json"))
    if backbone is None and not frames:
        for name, paths in corpora.items():
            removal.add_files(paths)
            if len(paths) == len(list_content_files(root / "corpora" / name, ".json")):
                revision_count = format_count(len(paths), "revision")
                removal.summary_lines.append(f"Remove the labels and the split of {name}, in {revision_count}.")
            elif paths:
                removal.summary_lines.append(f"Remove {format_count(len(paths), 'superseded revision')} of {name}.")
    return removal


def _select_unshared_clips(removal: Removal, corpora: dict[str, list[Path]]) -> set[str]:
    """Return the digests that only the revision files in `corpora` list."""
    root = removal.root
    clips = _read_clip_digests(path for paths in corpora.values() for path in paths)
    for directory in list_unreadable_directories(root):
        if directory.is_relative_to(root / "corpora"):
            raise CalmosError(f"{directory} cannot be read, and may list the same clips. Its owner can run chmod g+rX.")
    for name in list_corpus_directories(root):
        retained_paths = set(list_content_files(root / "corpora" / name, ".json")).difference(corpora.get(name, ()))
        if name not in corpora:
            History(root, name).require_intact_heads()  # otherwise its clips are unknown
        if shared_clips := clips & _read_clip_digests(retained_paths):
            clips -= shared_clips
            removal.summary_lines.append(f"Keep {format_count(len(shared_clips), 'clip')} that {name} uses.")
    return clips


def _select_revisions(root: Path, corpus: str | Iterable[str], old_revisions: bool) -> dict[str, list[Path]]:
    """Return the revision files to remove, by corpus. Heads are last, so that no ancestor is briefly current."""
    cached_names = list_corpora(root)
    selection: dict[str, list[Path]] = {}
    for argument in parse_names([str(corpus)] if corpus in cached_names else corpus) or [""]:
        name, separator, id_prefix = argument.partition("@")
        (name,) = select_corpora(cached_names, [name], root)
        history = History(root, name)
        paths = list_content_files(history.directory, ".json")
        newest_ids = history.head_ids + history.unreadable_ids
        if separator or old_revisions:
            history.require_intact_heads()
            superseded_paths = [path for path in paths if path.stem not in newest_ids]
            paths = [path for path in superseded_paths if path.stem.startswith(id_prefix)]
            if separator and not (id_prefix and len(paths) == 1):
                choices = format_truncated_list([f"{name}@{path.stem[:8]}" for path in superseded_paths]) or "none"
                raise CalmosError(
                    f"{argument} does not name one superseded revision; {name} has {choices}. "
                    f"A current revision is removed only with its corpus, by --corpus {name}."
                )
        selection[name] = sorted({*selection.get(name, ()), *paths}, key=lambda path: path.stem in newest_ids)
    return selection


def _read_clip_digests(revision_paths: Iterable[Path]) -> set[str]:
    """Return the digests in the revisions that are not corrupt. An unreadable one raises UnreadableFileError."""
    clips: set[str] = set()
    for path in revision_paths:
        data = files.read_cache_file(path)
        with suppress(CorruptFileError):
            clips.update(parse_revision(path, data).digests)
    return clips


def _list_corpus_files(root: Path) -> set[Path]:
    return set(root.glob("corpora/*/*"))


def _unlink_files(paths: Iterable[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
