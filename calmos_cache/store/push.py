"""The `push` command. Files are named by their content, so it sends the difference of two listings."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from os import fspath
from pathlib import Path

import numpy as np

from calmos_cache.common.arguments import StrPath
from calmos_cache.common.digest_cache import use_read_only_digests
from calmos_cache.common.digests import compute_digest
from calmos_cache.common.errors import format_count
from calmos_cache.common.progress import log, map_in_threads
from calmos_cache.store import files
from calmos_cache.store.cache import open_cache
from calmos_cache.store.feature_sets import FeatureSet, exclude_incomplete, read_descriptions, select_feature_sets
from calmos_cache.store.files import IO_THREAD_COUNT, CorruptFileError, UnreadableFileError
from calmos_cache.store.inventory import warn_if_incomplete
from calmos_cache.store.layout import Tier
from calmos_cache.store.maintenance import list_unreadable_directories, prepare_to_write
from calmos_cache.store.remotes import Remote
from calmos_cache.store.revisions import History, list_corpora, parse_revision, select_corpora
from calmos_cache.store.shards import Shard
from calmos_cache.store.transfer import ShardSubset, Transfer, TransferRun, match_subsets, sort_revisions


def push(
    url: StrPath,
    *,
    cache: StrPath | None = None,
    corpus: str | Iterable[str] | None = None,
    backbone: StrPath | Iterable[StrPath] | None = None,
    frames: bool = False,
    history: bool = False,
    repair: bool = False,
    dry_run: bool = False,
) -> Transfer:
    """Upload the files of the directory `cache` that `url` lacks, and return their count and size.

    `corpus` and `backbone` restrict the upload, and `frames` adds the frames to the means. Dropped clips, and the
    revisions that list them, are sent only with `history`. `repair` also verifies the remote's copies, and replaces
    those that are corrupt. Raises CalmosError for an unknown name, a failed connection or a corrupt local file.
    `dry_run` makes the same checks and returns the same result, but writes to neither cache.
    """
    store = open_cache(cache)
    store.require_nonempty()
    root, tiers = store.root, list(Tier) if frames else [Tier.MEANS]
    corpora = select_corpora(list_corpora(root), corpus, root)
    descriptions, description_errors = read_descriptions(root)
    with use_read_only_digests(dry_run):
        feature_sets = select_feature_sets(descriptions, backbone, root)
    histories = list(map(store.load_history, corpora))
    for corpus_history in histories:
        with suppress(UnreadableFileError):  # reported after the other corpora are sent
            corpus_history.require_intact_heads()
    shards = (shard for entry in feature_sets for tier in tiers for shard in entry.list_shards(tier))
    clips = _select_clips(histories, shards, include_dropped=history, include_unlisted=corpus is None)

    with Remote(fspath(url), root, dry_run) as remote:
        run = _Uploader(remote, errors=list(description_errors.values()), repair=repair)
        run.errors += map(files.create_permission_error, list_unreadable_directories(root))
        run.discard_unselected_errors(None if corpus is None else corpora, None if backbone is None else feature_sets)
        remote.prepare_to_upload()
        run.send_features(exclude_incomplete(feature_sets, description_errors), tiers, clips)
        run.warn_if_no_frames(tiers, root)
        # Revisions go last, so that nobody pulls a corpus before its features are uploaded.
        if any(not isinstance(error, UnreadableFileError) for error in run.errors):
            run.raise_errors(f"No revision was sent. Run extract or pull to repair {root}, then push again:")
        for corpus_history in histories:
            run.send_revisions(corpus_history, include_dropped=history)
    run.raise_errors("The other files were pushed:")
    warn_if_incomplete(store, corpora, descriptions)
    frame_shards = (path for entry in feature_sets for path in (entry.directory / Tier.FRAMES).glob("*.h5"))
    return run.summarize_transfer(has_omitted_frames=not frames and any(frame_shards))


def _select_clips(
    histories: list[History], shards: Iterable[Shard], include_dropped: bool, include_unlisted: bool
) -> set[str]:
    """Return the digests to push. Unlisted clips are those in no revision, such as an unfinished extract's."""
    current_clips = {clip for history in histories for clip in history.get_head_digests()}
    if not (include_dropped or include_unlisted):
        return current_clips
    other_clips = {clip for shard in shards for clip in shard.clips} - current_clips
    dropped_clips = {clip for history in histories if other_clips for clip in other_clips & history.read_clip_digests()}
    selected_clips = current_clips | dropped_clips if include_dropped else current_clips
    return selected_clips | (other_clips - dropped_clips) if include_unlisted else selected_clips


@dataclass
class _Uploader(TransferRun):
    repair: bool = False

    def send_features(self, feature_sets: list[FeatureSet], tiers: Iterable[Tier], clips: set[str]) -> None:
        uploads: dict[Path, ShardSubset] = {}
        for feature_set in {entry.id: entry for entry in feature_sets}.values():
            has_clips = False
            for tier in tiers:
                subsets = [ShardSubset.from_clips(shard, clips) for shard in feature_set.list_shards(tier)]
                if subsets := [subset for subset in subsets if subset.mask.any()]:
                    has_clips = True
                    self.source_tiers.add(tier)
                    uploads |= self._plan_uploads(feature_set.directory / tier, subsets)
            for path, error in feature_set.errors.items():
                self.errors += [error if isinstance(error, CorruptFileError) else files.create_permission_error(path)]
            if has_clips:
                remote_sizes = self.remote.list_files(feature_set.directory, ".json")
                for path in (entry.description_path for entry in feature_sets if entry.id == feature_set.id):
                    if not self._is_document_present(path, remote_sizes):
                        self._upload_file(path, path)
        sizes = [round(subset.shard.byte_count * subset.mask.mean()) for subset in uploads.values()]
        title = "Checking" if self.remote.dry_run else "Pushing"
        map_in_threads(title, self._send_shard, list(uploads.values()), IO_THREAD_COUNT, sizes)

    def send_revisions(self, history: History, include_dropped: bool) -> None:
        """Without `include_dropped`, withhold the revisions that list a clip that no head lists."""
        if history.unreadable_ids:
            self.errors += [history.errors[revision_id] for revision_id in history.unreadable_ids]
            return
        remote_sizes = self.remote.list_files(history.directory, ".json")
        previous_count, withheld_count, dropped_digests = len(self.transferred_sizes), 0, set[str]()
        current_clips = history.get_head_digests()
        local_sizes = {path: path.stat().st_size for path in files.list_content_files(history.directory, ".json")}
        for path in sort_revisions(local_sizes, history.head_ids):
            if self._is_document_present(path, remote_sizes):
                continue
            try:
                clips = parse_revision(path, files.read_cache_file(path)).digests
            except UnreadableFileError as error:
                self.errors.append(error)
                continue
            except CorruptFileError as error:  # it is superseded, so the corpus is usable without it
                log.warning("%s", error)
                continue
            if include_dropped or path in remote_sizes or current_clips.issuperset(clips):
                self._upload_file(path, path)
            else:
                withheld_count += 1
                dropped_digests.update(set(clips) - current_clips)
        if withheld_count:
            revisions = format_count(withheld_count, "earlier revision")
            log.info("Skipped the dropped clips of %s, and %s. --history sends them.", history.name, revisions)
        unknown_ids = {path.stem for path in remote_sizes}.difference(history.known_ids)
        if unknown_ids and len(self.transferred_sizes) > previous_count:
            log.warning(
                "%s has %s of %s that this cache has not seen. Pull, and ls will report whether they conflict.",
                *(self.remote.name, format_count(len(unknown_ids), "revision"), history.name),
            )
        self._record_dropped_clips(history, dropped_digests, is_up_to_date=not unknown_ids)

    def _record_dropped_clips(self, history: History, digests: set[str], is_up_to_date: bool) -> None:
        """Supersede each head whose `dropped` omits any of `digests`, as revisions without that key do.

        The withheld ancestors would be the only record, and an outdated table on another machine would restore them.
        """
        for head in history.get_head_revisions():
            if digests.issubset(head.dropped_digests):
                continue
            if not is_up_to_date:  # a new revision would conflict with the remote's
                log.warning("The remote may not list the dropped clips of %s. Pull, then push.", head.name)
                return
            dropped_digests = tuple(sorted(digests.union(head.dropped_digests)))
            revision = replace(head, replaces=tuple(sorted([*head.replaces, head.id])), dropped_digests=dropped_digests)
            path = history.directory / f"{revision.id}.json"
            prepare_to_write(history.root, self.remote.dry_run)
            files.require_writable(path)
            if self.remote.dry_run:
                self.transferred_sizes[path] = len(revision.serialize_document())
                continue
            history.save(revision)
            self._upload_file(path, path)
            log.info("%s has the labels of %s, and lists its dropped clips.", revision.reference, head.reference)

    def _plan_uploads(self, directory: Path, subsets: list[ShardSubset]) -> dict[Path, ShardSubset]:
        """Return the entries of `subsets` that no remote file contains, and with `repair` the corrupt remote files."""
        remote_sizes = self.remote.list_files(directory, ".h5")
        shards = [subset.shard for subset in subsets]
        copies = [
            ShardSubset(shard, np.ones(len(shard.segments), bool))
            for shard in shards
            if shard.path in remote_sizes and (self.repair or remote_sizes[shard.path] >= shard.byte_count)
        ]
        if self.repair or not all(subset.mask.all() for subset in subsets):
            copies += match_subsets(shards, self.read_indexes(remote_sizes.keys() - {shard.path for shard in shards}))
        corrupt_copies = []
        if self.repair:
            paths = [copy.path for copy in copies]
            results = map_in_threads("Verifying the remote shards", self.remote.is_shard_intact, paths, IO_THREAD_COUNT)
            corrupt_copies = [copy for copy, is_intact in zip(copies, results, strict=True) if not is_intact]
        remote_masks = defaultdict(list)
        for copy in copies:
            remote_masks[copy.shard].append(copy.mask)
        missing = [entry for entry in subsets if not any(mask[entry.mask].all() for mask in remote_masks[entry.shard])]
        self.present_count += max(len(subsets) - len(missing) - len(corrupt_copies), 0)
        return {subset.path: subset for subset in missing + corrupt_copies}

    def _is_document_present(self, path: Path, remote_sizes: dict[Path, int]) -> bool:
        with suppress(UnreadableFileError):
            has_same_size = remote_sizes.get(path) == path.stat().st_size
            if has_same_size and (not self.repair or compute_digest(self.remote.read_bytes(path)) == path.stem):
                self.present_count += 1
                return True
        return False

    def _send_shard(self, subset: ShardSubset) -> None:
        subset.shard.may_quarantine = not self.remote.dry_run
        with self.collect_errors():
            if subset.mask.all():
                subset.shard.verify_checksums()
                self._upload_file(subset.shard.path, subset.path)
                return
            with tempfile.TemporaryDirectory() as temporary_root:
                directory = Path(temporary_root, "features", subset.path.parents[1].name)
                self._upload_file(subset.shard.write_subset(directory, subset.mask), subset.path)

    def _upload_file(self, source: Path, path: Path) -> None:
        self.remote.upload_file(source, path)
        self.transferred_sizes[path] = source.stat().st_size
