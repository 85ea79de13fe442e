"""Checks and cleanup before and after a command modifies a cache."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from calmos_cache.common.errors import CalmosError
from calmos_cache.store.feature_sets import FeatureSet, read_descriptions
from calmos_cache.store.files import UnreadableFileError, is_content_name, list_content_files
from calmos_cache.store.shards import Shard, has_corrupt_index

TEMPORARY_FILE_TTL_SECONDS = 3600  # a running writer appends continuously, and renames its file within seconds


def prepare_to_write(root: Path, dry_run: bool = False) -> list[Shard]:
    """Run `prepare_to_remove`, and restore the quarantined shards that are intact.

    A copy in progress or one failed read looks like corruption, and `remove_corrupt_files` would delete the shard.
    A dry run changes nothing, and returns the shards that it would restore.
    """
    prepare_to_remove(root, dry_run)
    restorable_shards = []
    for path in _list_files(_list_directories(root), ".damaged"):
        with suppress(CalmosError, OSError):
            shard = Shard(path.with_suffix(".h5"), path)
            shard.verify_checksums()
            if dry_run:
                restorable_shards.append(shard)
            else:
                path.replace(shard.path)
    return restorable_shards


def prepare_to_remove(root: Path, dry_run: bool = False) -> None:
    """Reject symbolic links, which may point outside the cache, and delete the temporary files of crashed writers."""
    directories = _list_directories(root)
    for directory in filter(Path.is_symlink, directories):
        raise CalmosError(f"{directory} is a link. Delete it, or replace it with the directory that it points to.")
    if dry_run:
        return
    for directory in directories:
        paths = (path for path in directory.glob(".*.tmp") if is_content_name(path.name[1:], ".tmp"))
        _remove_older_files(paths, time.time() - TEMPORARY_FILE_TTL_SECONDS)


def list_unreadable_directories(root: Path) -> list[Path]:
    """Every other listing treats these as empty."""
    return [path for path in _list_directories(root) if _is_denied(lambda path: list(path.iterdir()), path)]


def list_unreadable_revisions(root: Path) -> list[Path]:
    paths = _list_files(root.glob("corpora/*"), ".json")
    return [path for path in paths if _is_denied(lambda path: path.open("rb").close(), path)]


def remove_corrupt_files(feature_set: FeatureSet, tiers: Iterable[str], start_time: float) -> None:
    """Call after a successful run. A file modified since `start_time` is retained: it may be a copy in progress."""
    errors = read_descriptions(feature_set.root)[1]
    paths = [path for path, error in errors.items() if not isinstance(error, UnreadableFileError)]
    paths = [path for path in paths if path.parent == feature_set.directory]
    _remove_older_files([*paths, *filter(has_corrupt_index, feature_set.errors)], start_time)
    _remove_older_files(_list_files((feature_set.directory / tier for tier in tiers), ".damaged"), time.time())


def _is_denied(access: Callable[[Path], object], path: Path) -> bool:
    try:
        access(path)
    except (PermissionError, FileNotFoundError, NotADirectoryError) as error:
        return isinstance(error, PermissionError)
    return False


def _list_directories(root: Path) -> list[Path]:
    patterns = "corpora", "corpora/*", "features", "features/*", "features/*/means", "features/*/frames"
    return [directory for pattern in patterns for directory in root.glob(pattern)]


def _list_files(directories: Iterable[Path], suffix: str) -> list[Path]:
    return [path for directory in directories for path in list_content_files(directory, suffix)]


def _remove_older_files(paths: Iterable[Path], cutoff_time: float) -> None:
    for path in paths:
        with suppress(OSError):  # another process may have removed it, or another user may own it
            if path.stat().st_mtime < cutoff_time:
                path.unlink()
