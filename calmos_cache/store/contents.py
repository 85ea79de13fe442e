"""The indexes and file sizes of a local or remote cache. No feature values are read, and nothing is written."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from calmos_cache.common.errors import CalmosError
from calmos_cache.common.progress import map_in_threads
from calmos_cache.store.cache import Cache
from calmos_cache.store.feature_sets import FeatureSet, exclude_incomplete, list_feature_sets, parse_description
from calmos_cache.store.files import IO_THREAD_COUNT, create_permission_error, is_content_name
from calmos_cache.store.layout import Tier
from calmos_cache.store.maintenance import list_unreadable_directories, list_unreadable_revisions
from calmos_cache.store.remotes import Remote
from calmos_cache.store.revisions import Revision, is_corpus_directory, list_corpora, parse_revision
from calmos_cache.store.shards import Shard
from calmos_cache.store.transfer import TransferRun


@dataclass(frozen=True)
class Contents:
    location: str  # a directory, or a URL without credentials
    root: Path
    file_sizes: dict[Path, int]  # of every file below `root`
    revisions: dict[str, Revision]  # see `load_head_revisions`
    feature_sets: list[FeatureSet]
    earlier_digests: Iterable[Iterable[str]]  # the clips of each corpus's superseded revisions; may be lazy
    notes: list[str]


def load_head_revisions(store: Cache, corpora: Iterable[str]) -> tuple[dict[str, Revision], list[str]]:
    """Return each corpus's current revision; if it has none, each head as `name@id`, and the error message."""
    revisions, notes = {}, []
    for name in corpora:
        try:
            revisions[name] = store.load_revision(name)
        except CalmosError as error:
            notes.append(str(error))
            revisions |= {head.reference: head for head in store.load_history(name).get_head_revisions()}
    return revisions, notes


def read_local_contents(store: Cache) -> Contents:
    root, corpora = store.root, list_corpora(store.root)
    revisions, notes = load_head_revisions(store, corpora)
    unreadable_paths = list_unreadable_directories(root) + list_unreadable_revisions(root)
    notes += [str(create_permission_error(path)) for path in unreadable_paths]
    sizes = {}
    for directory, _, names in root.walk():
        for path in map(directory.joinpath, names):
            with suppress(OSError):  # a concurrent writer renames its temporary files
                sizes[path] = path.stat().st_size
    earlier_digests = (store.load_history(name).read_clip_digests() for name in corpora)
    return Contents(str(root), root, sizes, revisions, list_feature_sets(root), earlier_digests, notes)


def read_remote_contents(remote: Remote) -> Contents:
    """Read one recursive listing, the head revisions, the descriptions and each shard's index."""
    reader, notes = _RemoteReader(remote), []
    revisions: dict[str, Revision] = {}
    sizes, reader.errors = remote.list_tree()
    revision_sizes: dict[str, dict[Path, int]] = defaultdict(dict)
    description_paths, shard_sizes = [], {}
    for path, size in sorted(sizes.items()):
        match path.relative_to(remote.root).parts:
            case "corpora", corpus, name if is_corpus_directory(corpus) and is_content_name(name, ".json"):
                revision_sizes[corpus][path] = size
            case "features", set_id, name if is_content_name(set_id, "") and is_content_name(name, ".json"):
                description_paths.append(path)
            case "features", _, Tier.MEANS | Tier.FRAMES, name if is_content_name(name, ".h5"):
                shard_sizes[path] = size
    if not (revision_sizes or description_paths or reader.errors):
        raise remote.create_missing_error()

    histories = list(revision_sizes.values())
    for heads in map_in_threads("Reading the revisions", reader.read_head_revisions, histories, IO_THREAD_COUNT):
        if any(head.content != heads[0].content for head in heads[1:]):
            revisions |= {head.reference: head for head in heads}
            references = ", ".join(head.reference for head in heads)
            notes.append(
                f"The corpus {heads[0].name} has conflicting head revisions: {references}. To supersede them, "
                "pull, run relabel with one of them as --name, then push."
            )
        elif heads:
            revisions[heads[0].name] = heads[0]
    feature_sets = reader.read_feature_sets(description_paths, shard_sizes)
    notes += sorted(f"Cannot read {remote.format_path(error.path)}: {error.reason}." for error in reader.errors)
    earlier_digests = [revision.dropped_digests for revision in revisions.values()]
    return Contents(remote.name, remote.root, sizes, revisions, feature_sets, earlier_digests, notes)


class _RemoteReader(TransferRun):
    def read_head_revisions(self, sizes: dict[Path, int]) -> list[Revision]:
        """Read the largest file first: a revision lists all its ancestors, which then need no download."""
        heads: dict[str, Revision] = {}
        superseded_ids: set[str] = set()
        for path in sorted(sizes, key=lambda path: -sizes[path]):
            if path.stem not in superseded_ids:
                with self.collect_errors():
                    heads[path.stem] = parse_revision(path, self.remote.read_bytes(path))
                    superseded_ids.update(heads[path.stem].replaces)
                    heads = {key: head for key, head in heads.items() if key not in superseded_ids}
        return [heads[key] for key in sorted(heads)]

    def read_feature_sets(self, description_paths: list[Path], shard_sizes: dict[Path, int]) -> list[FeatureSet]:
        """Return one entry per name and id, as `list_feature_sets` does."""
        descriptions = []
        for path in description_paths:
            with self.collect_errors():
                descriptions.append(parse_description(path, self.remote.read_bytes(path)))
        descriptions = exclude_incomplete(descriptions, [error.path for error in self.errors])
        by_directory = {entry.directory: entry for entry in descriptions}
        sizes = {path: size for path, size in shard_sizes.items() if path.parents[1] in by_directory}
        shards: dict[Path, list[Shard]] = defaultdict(list)
        for shard in self.read_shard_indexes(by_directory, sizes):
            shards[shard.path.parents[1]].append(shard)
        by_name = {(entry.name, entry.id): entry for entry in descriptions if shards[entry.directory]}
        return [entry.replace_shards(shards[entry.directory]) for _, entry in sorted(by_name.items())]
