"""The `verify` command: check every file of a cache against its digests."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from calmos_cache.common.arguments import StrPath
from calmos_cache.common.progress import map_in_threads
from calmos_cache.store import files
from calmos_cache.store.cache import open_cache
from calmos_cache.store.feature_sets import read_descriptions
from calmos_cache.store.inventory import warn_if_incomplete
from calmos_cache.store.layout import Tier
from calmos_cache.store.maintenance import list_unreadable_directories, prepare_to_write
from calmos_cache.store.revisions import list_corpora
from calmos_cache.store.shards import Shard, has_corrupt_index


@dataclass(frozen=True)
class Verification:
    """`faults` maps each corrupt or unreadable file to the reason. `shard_count` and `byte_count` are of all shards."""

    shard_count: int
    byte_count: int
    faults: dict[Path, str]


def verify(cache: StrPath | None = None) -> Verification:
    """Read every file in the directory `cache`, and return the corrupt and unreadable ones as `faults`.

    Corrupt shards are quarantined, so that `extract` or `pull` replaces them. Raises CalmosError for an empty cache.
    """
    store = open_cache(cache)
    store.require_nonempty()
    prepare_to_write(store.root)
    feature_sets, description_errors = read_descriptions(store.root)
    errors = {path: error.reason for path, error in description_errors.items()}
    errors |= dict.fromkeys(list_unreadable_directories(store.root), "it cannot be read")
    corpora = list_corpora(store.root)
    for history in map(store.load_history, corpora):
        errors |= {error.path: error.reason for error in history.collect_errors()}

    openers: dict[Path, Callable[[Path], Shard]] = {entry.directory: entry.open_shard for entry in feature_sets}
    sizes: dict[Path, int] = {}
    for directory in sorted(set(files.list_feature_directories(store.root)) - errors.keys()):
        for tier in Tier:
            shard_paths = files.list_content_files(directory / tier, ".h5")
            sizes |= {path: path.stat().st_size for path in shard_paths}
            if shard_paths and not files.list_content_files(directory, ".json"):
                errors[directory] = "the JSON file that describes it is missing"
            for path in files.list_content_files(directory / tier, ".damaged"):
                if path.with_suffix(".h5") not in sizes:
                    errors[path] = "it is quarantined, and not yet replaced"

    def verify_shard(path: Path) -> None:
        try:
            with suppress(files.RemovedFileError):
                openers.get(path.parents[1], Shard)(path).verify_checksums()
        except files.CorruptFileError as error:
            if has_corrupt_index(path):  # a checksum mismatch has already quarantined it
                files.quarantine_shard(path)
            errors[path] = error.reason
        except OSError as error:
            errors[path] = f"it cannot be read: {error.strerror}"

    map_in_threads("Checking", verify_shard, list(sizes), files.IO_THREAD_COUNT, list(sizes.values()))
    if not errors:  # otherwise they explain the missing features
        warn_if_incomplete(store, corpora, feature_sets)
    return Verification(len(sizes), sum(sizes.values()), dict(sorted(errors.items())))
