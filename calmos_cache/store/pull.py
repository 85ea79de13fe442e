"""The `pull` command. Files are named by their content, so it fetches the difference of two listings."""

import time
from collections.abc import Iterable
from contextlib import suppress
from os import fspath
from pathlib import Path

from rich.filesize import decimal

from calmos_cache.common.arguments import StrPath
from calmos_cache.common.digest_cache import use_read_only_digests
from calmos_cache.common.errors import CalmosError
from calmos_cache.common.progress import map_in_threads
from calmos_cache.store import files
from calmos_cache.store.cache import Cache, get_cache_root
from calmos_cache.store.feature_sets import (
    FeatureSet,
    exclude_incomplete,
    list_feature_sets,
    parse_description,
    read_descriptions,
    select_feature_sets,
)
from calmos_cache.store.files import CorruptFileError, UnreadableFileError
from calmos_cache.store.inventory import warn_if_incomplete
from calmos_cache.store.layout import Tier
from calmos_cache.store.maintenance import prepare_to_write, remove_corrupt_files
from calmos_cache.store.remotes import Remote
from calmos_cache.store.revisions import History, is_corpus_directory, parse_revision, select_corpora
from calmos_cache.store.shards import Shard
from calmos_cache.store.transfer import Transfer, TransferRun, match_subsets, sort_revisions


def pull(
    url: StrPath,
    *,
    cache: StrPath | None = None,
    corpus: str | Iterable[str] | None = None,
    backbone: StrPath | Iterable[StrPath] | None = None,
    frames: bool = False,
    dry_run: bool = False,
) -> Transfer:
    """Download from `url` the files that are missing or corrupt in the directory `cache`; return their count and size.

    `corpus` and `backbone` restrict the download, and `frames` adds the frames to the means. Raises CalmosError for
    an unknown name, a failed connection, insufficient disk space or a corrupt remote file. `dry_run` returns the same
    result and writes nothing; it reads only the index of a remote shard, and so cannot detect corrupt values.
    """
    root, start_time, tiers = get_cache_root(cache), time.time(), list(Tier) if frames else [Tier.MEANS]
    with Remote(fspath(url), root, dry_run) as remote, use_read_only_digests(dry_run):
        run = _Downloader(remote)
        remote_revisions, descriptions = run.list_revisions(), run.read_descriptions()
        if not (remote_revisions or descriptions or run.errors):
            raise remote.create_missing_error()
        corpora = select_corpora(list(remote_revisions), corpus, remote.name)
        feature_sets = select_feature_sets(descriptions, backbone, remote.name)
        run.discard_unselected_errors(None if corpus is None else corpora, None if backbone is None else feature_sets)

        intact_paths = {entry.description_path for entry in read_descriptions(root)[0]}
        feature_sets = exclude_incomplete(feature_sets, {error.path for error in run.errors} - intact_paths)

        restorable_shards = prepare_to_write(root, dry_run)
        histories = [History(root, name) for name in corpora]
        clips = None if corpus is None else {clip for history in histories for clip in history.read_clip_digests()}
        revision_sizes: dict[Path, int] = {}
        for history in histories:
            revision_sizes |= run.plan_revisions(history, remote_revisions[history.name], clips)
        by_directory = {feature_set.directory: feature_set for feature_set in feature_sets}
        if dry_run:
            by_directory = {
                directory: _create_read_only_view(entry, tiers, restorable_shards)
                for directory, entry in by_directory.items()
            }
        shard_sizes: dict[Path, int] = {}
        for feature_set in by_directory.values():
            for tier in tiers:
                with run.collect_errors():
                    shard_sizes |= run.plan_shards(feature_set, tier, clips)
        run.warn_if_no_frames(tiers, remote.name)
        has_omitted_frames = not frames and any(map(run.has_remote_frames, feature_sets))
        _require_free_space(root, sum(revision_sizes.values()) + sum(shard_sizes.values()))

        # Revisions go first, so that a reader of a partial pull gets an error instead of outdated labels.
        for path in revision_sizes:
            run.fetch_revision(path)
        changed_directories = {path.parents[1] for path in shard_sizes}
        for feature_set in feature_sets:
            if feature_set.directory in changed_directories or (feature_set.directory / Tier.MEANS).is_dir():
                run.write_document(feature_set.description_path, feature_set.serialize_description())
        run.fetch_shards(by_directory, shard_sizes)
    remedy = "The other files were pulled. To replace these, run push --repair from an intact cache:"
    run.raise_errors(remedy, remote.format_path)
    if dry_run:
        return run.summarize_transfer(has_omitted_frames)
    for feature_set in by_directory.values():
        remove_corrupt_files(feature_set, tiers, start_time)
    # Reuse the instances whose shards are already open and still current.
    reusable = {entry.reference: entry for entry in by_directory.values() if entry.directory not in changed_directories}
    local_feature_sets = [reusable.get(entry.reference, entry) for entry in list_feature_sets(root)]
    warn_if_incomplete(Cache(root), corpora, local_feature_sets)
    return run.summarize_transfer(has_omitted_frames)


def _create_read_only_view(feature_set: FeatureSet, tiers: list[Tier], restorable_shards: list[Shard]) -> FeatureSet:
    """Return `feature_set` as it would be after `prepare_to_write`, with shards that are never quarantined."""
    shards = {shard.path: shard for tier in tiers for shard in feature_set.list_shards(tier)}
    for shard in restorable_shards:
        if shard.path.parents[1] == feature_set.directory:
            with suppress(CorruptFileError):
                shards[shard.path] = feature_set.validate_shard(shard)
    for shard in shards.values():
        shard.may_quarantine = False
    return feature_set.replace_shards(list(shards.values()))


def _require_free_space(root: Path, required_bytes: int) -> None:
    if required_bytes > (available_bytes := files.get_free_bytes(root)):
        raise CalmosError(
            f"pull needs {decimal(required_bytes)}, and {root} has {decimal(available_bytes)} free. Free some space, "
            "or pull less: with --corpus or --backbone, or without --frames."
        )


class _Downloader(TransferRun):
    def read_descriptions(self) -> list[FeatureSet]:
        parent, feature_sets = self.remote.root / "features", []
        for name in self.remote.list_directories(parent):
            if files.is_content_name(name, ""):
                with self.collect_errors():
                    for path in self.remote.list_files(parent / name, ".json"):
                        with self.collect_errors():
                            feature_sets.append(parse_description(path, self.remote.read_bytes(path)))
        return feature_sets

    def list_revisions(self) -> dict[str, dict[Path, int]]:
        """Return the size of each revision file, by corpus."""
        parent, revisions = self.remote.root / "corpora", {}
        for name in filter(is_corpus_directory, self.remote.list_directories(parent)):
            try:
                if sizes := self.remote.list_files(parent / name, ".json"):
                    revisions[name] = sizes
            except UnreadableFileError as error:
                self.errors.append(error)
                revisions[name] = {}
        return revisions

    def plan_revisions(
        self, history: History, remote_sizes: dict[Path, int], clips: set[str] | None
    ) -> dict[Path, int]:
        """Return the missing revisions' sizes in download order, and add their clips to `clips`.

        Returns none if a head cannot be read, since an ancestor would then appear to be current.
        """
        intact_paths = history.find_intact_files()
        missing = {path: size for path, size in remote_sizes.items() if path not in intact_paths}
        self.present_count += len(remote_sizes) - len(missing)
        superseded_ids, errors = set(history.known_ids), {}
        for path in sorted(missing, key=lambda path: -missing[path]):
            if clips is None and path.stem in superseded_ids:
                continue
            try:
                revision = parse_revision(path, self.remote.read_bytes(path))
            except CorruptFileError as error:
                errors[path.stem] = error
                continue
            superseded_ids.update(revision.replaces)
            if clips is not None:
                clips.update(revision.digests)
        if errors.keys() - superseded_ids:
            self.errors += errors.values()
            return {}
        head_ids = {path.stem for path in missing} - superseded_ids
        return {path: missing[path] for path in sort_revisions(missing, head_ids)}

    def fetch_revision(self, path: Path) -> None:
        with self.collect_errors():
            data = self.remote.read_bytes(path)
            parse_revision(path, data)
            self.write_document(path, data)

    def write_document(self, path: Path, data: bytes) -> None:
        if files.has_content(path, data):
            self.present_count += 1
            return
        files.require_writable(path)
        if not self.remote.dry_run:
            files.write_if_absent(path, data)
        self.transferred_sizes[path] = len(data)

    def has_remote_frames(self, feature_set: FeatureSet) -> bool:
        try:
            return bool(self.remote.list_files(feature_set.directory / Tier.FRAMES, ".h5"))
        except UnreadableFileError:  # pulling the means needs no permission for the frames
            return False

    def plan_shards(self, feature_set: FeatureSet, tier: Tier, clips: set[str] | None) -> dict[Path, int]:
        """Return the size of each missing shard that contains any of `clips`, or of all for None."""
        remote_sizes = self.remote.list_files(feature_set.directory / tier, ".h5")
        if tier == Tier.MEANS:  # frames would take too long, and are left to verify
            feature_set.verify_checksums(tier, clips)
        shards = feature_set.list_shards(tier)
        present_paths = remote_sizes.keys() & {shard.path for shard in shards}
        remote_clips = self.read_indexes(remote_sizes.keys() - present_paths if shards or clips is not None else [])
        present_paths |= {subset.path for subset in match_subsets(shards, remote_clips)}
        self.present_count += len(present_paths)
        missing = {path: size for path, size in remote_sizes.items() if path not in present_paths}
        for path, shard_clips in remote_clips.items():
            if clips is not None and shard_clips and clips.isdisjoint(shard_clips):
                missing.pop(path, None)
        if missing or present_paths:
            self.source_tiers.add(tier)
        return missing

    def fetch_shards(self, feature_sets: dict[Path, FeatureSet], sizes: dict[Path, int]) -> None:
        """`feature_sets` is keyed by directory."""
        for path in {path.parent: path for path in sizes}.values():
            files.require_writable(path)
        if self.remote.dry_run:
            shards = self.read_shard_indexes(feature_sets, sizes)
            self.transferred_sizes |= {shard.path: shard.byte_count for shard in shards}
            return

        def fetch_shard(path: Path) -> None:
            with self.collect_errors():
                with files.write_cache_file(path) as temporary_path:
                    self.remote.download_file(path, temporary_path)
                    shard = feature_sets[path.parents[1]].open_shard(path, temporary_path)
                    shard.verify_checksums()
                self.transferred_sizes[path] = shard.byte_count

        map_in_threads("Pulling", fetch_shard, list(sizes), files.IO_THREAD_COUNT, list(sizes.values()))
