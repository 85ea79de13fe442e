"""The corpus index: each revision lists a corpus's clips and labels, and names those that it replaces."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import msgspec
import polars as pl

from calmos_cache.common.arguments import parse_names
from calmos_cache.common.digests import compute_digest, encode_canonical_json
from calmos_cache.common.errors import CalmosError
from calmos_cache.common.files import require_known_format
from calmos_cache.common.progress import log
from calmos_cache.corpora.targets import (
    ALL_SCORES,
    change_primary_target,
    find_name_error,
    find_target,
    get_score_columns,
)
from calmos_cache.store import files
from calmos_cache.store.files import CorruptFileError, UnreadableFileError, list_content_files, translate_missing_file

REVISION_FORMAT = 1
MULTI_TARGET_FORMAT = 2  # only for revisions with targets, so that earlier releases read all others
CLIP_SCHEMA = pl.Schema(
    {
        "id": pl.String(),
        "digest": pl.String(),
        "duration": pl.Float64(),
        "mos": pl.Float64(),
        "variance": pl.Float64(),
        "ratings": pl.Int64(),
        "system": pl.String(),
        "split": pl.String(),
        "language": pl.String(),
        "kind": pl.String(),  # speech or singing
        "corpus": pl.String(),
        "group": pl.String(),  # the value of a custom --split-by column; serialized only if it has values
        "skipped": pl.String(),  # why a clip has no audio; null for the others
    }
)
GIVEN_SPLIT = "given"  # the `split_by` of a corpus whose table has a split column


class _Document(msgspec.Struct, omit_defaults=True):
    """The stored form of a Revision. docs/formats.md specifies it."""

    format: int
    clips: dict[str, list]  # polars validates the values against CLIP_SCHEMA
    scale: tuple[float, float]
    split_by: str | None
    skip_missing: bool
    replaces: tuple[str, ...]
    dropped: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    primary_target: str | None = None


@dataclass(frozen=True, eq=False)
class Revision:
    name: str
    clips: pl.DataFrame  # with the columns of `create_clip_schema`
    scale: tuple[float, float]
    split_by: str | None  # GIVEN_SPLIT, "clip", "system" or a column's name; None before there are labels
    skip_missing: bool  # whether results may come from the clips that were not skipped
    replaces: tuple[str, ...] = ()
    # Audio that only earlier revisions list. It identifies dropped clips where those revisions are absent.
    dropped_digests: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()  # two or more, or none for a single-target corpus and for a view
    primary_target: str | None = None  # the one of `targets` whose scores are the column `mos`
    target: str | None = None  # of a view, which `select_target` returns

    @cached_property
    def content(self) -> _Document:
        """The document without its history, for comparing two revisions."""
        columns = _serialize_clips(self.clips)
        version = MULTI_TARGET_FORMAT if self.targets else REVISION_FORMAT
        fields = self.scale, self.split_by, self.skip_missing
        return _Document(version, columns, *fields, (), targets=self.targets, primary_target=self.primary_target)

    @cached_property
    def id(self) -> str:
        return compute_digest(self.serialize_document())

    @property
    def reference(self) -> str:
        """The `NAME@ID` argument that selects this revision."""
        return f"{self.name}@{self.id[:8]}"

    @property
    def digests(self) -> list[str]:
        return self.clips["digest"].drop_nulls().to_list()

    @property
    def labels_digest(self) -> str:
        """Equal for any two revisions that train and score alike, whatever their history."""
        columns = "id", "digest", ALL_SCORES, "system", "split", "group"
        clips = self.clips.filter(pl.col("skipped").is_null()).select(columns)
        return compute_digest(encode_canonical_json([self.scale, _serialize_clips(clips)]))

    def conform_clips(self, targets: Iterable[str], primary_target: str | None) -> pl.DataFrame:
        """Return `clips` with the columns of a revision that has `targets` and `primary_target`."""
        clips = change_primary_target(self.clips, self.primary_target, primary_target)
        return conform_to_schema(clips, create_clip_schema(targets, primary_target))

    def select_target(self, name: str) -> "Revision":
        """Return a single-target view with the same clips, split and id. Clips that lack the target have a null `mos`.

        The case of `name` is ignored. Raises CalmosError if it is not in `targets`.
        """
        if not (target := find_target(name, self.targets)):
            choices = f"Choose from {', '.join(self.targets)}" if self.targets else "It has one score for each clip"
            raise CalmosError(f"The corpus {self.name} has no target {name!r}. {choices}.")
        columns = get_score_columns(target, self.primary_target)
        clips = self.clips.select(pl.col(columns.get(column, column)).alias(column) for column in CLIP_SCHEMA)
        view = replace(self, clips=clips, targets=(), primary_target=None, target=target)
        vars(view)["id"] = self.id
        return view

    def serialize_document(self) -> bytes:
        document = msgspec.structs.replace(self.content, replaces=self.replaces, dropped=self.dropped_digests)
        return files.serialize_document(document)


def create_clip_schema(targets: Iterable[str], primary_target: str | None) -> pl.Schema:
    """Return CLIP_SCHEMA, followed by the score columns of each target but the primary one."""
    columns = (pair for target in targets for pair in get_score_columns(target, primary_target).items())
    return pl.Schema({**CLIP_SCHEMA, **{column: CLIP_SCHEMA[name] for name, column in columns}})


def conform_to_schema(clips: pl.DataFrame, schema: pl.Schema = CLIP_SCHEMA) -> pl.DataFrame:
    """Return exactly the columns of `schema`, with nulls for those that `clips` lacks."""
    if clips.schema == schema:
        return clips
    return pl.concat([pl.DataFrame(schema=schema), clips], how="diagonal_relaxed").select(*schema).cast(schema)


def _serialize_clips(clips: pl.DataFrame) -> dict[str, list[object]]:
    """Omit an all-null `group` column, so that it affects neither the revision id nor `labels_digest`."""
    return (clips if clips["group"].count() else clips.drop("group")).to_dict(as_series=False)


def parse_revision(path: Path, data: bytes) -> Revision:
    """`path` is the file's location in a cache; it need not exist yet."""
    with files.parse_document(path, data, _Document, MULTI_TARGET_FORMAT) as document:
        if not document.targets:
            require_known_format(path, document.format, REVISION_FORMAT)
        _, columns, *fields = msgspec.structs.astuple(document)
        columns = {"group": [None] * len(columns["id"]), **columns}
        schema = create_clip_schema(document.targets, document.primary_target)
        clips = pl.DataFrame({name: columns[name] for name in schema}, schema=schema)
        _validate_document(document, clips)
    revision = Revision(path.parent.name, clips, *fields)
    vars(revision)["id"] = path.stem
    return revision


def _validate_document(document: _Document, clips: pl.DataFrame) -> None:
    if find_name_error(document.targets) or document.primary_target not in (document.targets or [None]):
        raise ValueError("invalid targets")
    low, high = document.scale
    is_finite = pl.all_horizontal(pl.col("duration").is_finite(), ALL_SCORES.is_finite())
    if not -math.inf < low < high < math.inf or clips["id"].has_nulls() or not clips.select(is_finite.all()).item():
        raise ValueError("invalid scale, id, duration or score")


class History:
    """All revisions of the corpus `name`, which may end in `@id` to select one.

    A corrupt or partly copied revision may be the newest, so none is current until it is repaired or superseded.
    `allow_corrupt` ignores such a revision, so that a command can recreate it.
    """

    def __init__(self, root: Path, name: str, allow_corrupt: bool = False) -> None:
        self.root, self.allow_corrupt = root, allow_corrupt
        self.name, _, self.pinned_id = name.partition("@")
        if not is_corpus_name(name):
            raise CalmosError(f"Invalid corpus name {name!r}. --name must have no slash, colon or leading dot.")
        self.directory = root / "corpora" / self.name
        self._paths = {path.stem: path for path in list_content_files(self.directory, ".json")}
        self._revisions: dict[str, Revision] = {}
        self.errors: dict[str, CorruptFileError] = {}  # of the revisions read so far, by id
        superseded_ids: set[str] = set()
        with translate_missing_file():
            latest_first = sorted(self._paths, key=lambda stem: -self._paths[stem].stat().st_mtime)
        for revision_id in latest_first:  # each lists all its ancestors, which need not be read
            if revision_id not in superseded_ids and (revision := self._load_revision(revision_id)):
                self._revisions[revision_id] = revision
                superseded_ids.update(revision.replaces)
                for replaced_id in superseded_ids.intersection(self._revisions):  # only heads stay in memory
                    del self._revisions[replaced_id]
        for path in self.directory.glob("*"):  # rsync and similar tools embed the final name in a temporary one
            match = re.search(rf"({files.DIGEST_PATTERN})\.json.", path.name)
            if match and match[1] not in self._paths:
                remedy = "Finish the copy, or delete it."
                self.errors[match[1]] = files.create_corruption_error(path, "it has a temporary name", remedy)
        if allow_corrupt:  # record every corrupt revision, so that `save` can delete it
            for path in sorted(set(self._paths.values()) - self.find_intact_files()):
                self._load_revision(path.stem)
        self.head_ids = tuple(sorted(self._revisions.keys() - superseded_ids))
        self.unreadable_ids = tuple(sorted(self.errors.keys() - superseded_ids))
        # A new revision lists all of these, so that a gap in a copy's history creates no conflicting heads.
        self.known_ids = tuple(sorted(superseded_ids.union(self.head_ids)))

    def _load_revision(self, revision_id: str) -> Revision | None:
        if revision_id not in self._revisions and revision_id not in self.errors:
            try:
                return parse_revision(self._paths[revision_id], files.read_cache_file(self._paths[revision_id]))
            except CorruptFileError as error:
                self.errors[revision_id] = error
        return self._revisions.get(revision_id)

    def find_intact_files(self) -> set[Path]:
        return set(filter(_is_intact, self._paths.values()))

    def read_clip_digests(self) -> set[str]:
        """Return the audio digests of all intact revisions."""
        revisions = filter(None, map(self._load_revision, self._paths))
        return {clip for revision in revisions for clip in revision.digests}

    def collect_errors(self) -> list[CorruptFileError]:
        for revision_id in self._paths:
            self._load_revision(revision_id)
        return list(self.errors.values())

    def require_intact_heads(self) -> None:
        if self.unreadable_ids:
            raise self.errors[self.unreadable_ids[0]]

    def get_head_revisions(self) -> list[Revision]:
        return [self._revisions[revision_id] for revision_id in self.head_ids]

    def get_head_digests(self) -> set[str]:
        return {digest for head in self.get_head_revisions() for digest in head.digests}

    def require_readable(self) -> None:
        """Raise if a possible head has no read permission. Unlike a corrupt one, it must not be superseded."""
        for revision_id in self.unreadable_ids:
            if isinstance(self.errors[revision_id], UnreadableFileError):
                raise self.errors[revision_id]

    def get_current(self) -> Revision | None:
        if self.pinned_id:
            revision_ids = [stem for stem in self._paths if stem.startswith(self.pinned_id)]
            if len(revision_ids) != 1:
                raise CalmosError(
                    f"{self.name}@{self.pinned_id} does not name one revision in {self.root}. "
                    f"It has {self._format_references(self._paths) or 'none'}."
                )
            revision = self._load_revision(revision_ids[0])
            if not revision:
                raise self.errors[revision_ids[0]]
            return self._revisions.setdefault(revision_ids[0], revision)
        if not self.allow_corrupt:
            self.require_intact_heads()
        self.require_readable()
        heads = self.get_head_revisions()
        if any(head.content != heads[0].content for head in heads[1:]):
            raise CalmosError(
                f"The corpus {self.name} has conflicting head revisions in {self.root}: "
                f"{self._format_references(self.head_ids)}. Pass one as the corpus. To supersede both, run "
                "relabel with it as --name, then push."
            )
        return heads[0] if heads else None

    def iterate_ancestors(self, revision: Revision) -> Iterator[Revision]:
        """Yield each present and intact ancestor in arbitrary order, parsing one at a time."""
        return filter(None, (self._load_revision(stem) for stem in revision.replaces if stem in self._paths))

    def save(self, revision: Revision) -> None:
        """Write `revision`, and delete the corrupt revisions that it replaces."""
        if revision.id not in self._revisions:
            data = revision.serialize_document()
            files.write_if_absent(self.directory / f"{compute_digest(data)}.json", data)
        for revision_id in self.errors.keys() & set(revision.replaces) & self._paths.keys():
            if not isinstance(self.errors[revision_id], UnreadableFileError):
                log.warning("Removed %s, an earlier revision that was corrupt.", self._paths[revision_id])
                self._paths[revision_id].unlink(missing_ok=True)

    def _format_references(self, revision_ids: Iterable[str]) -> str:
        return ", ".join(f"{self.name}@{revision_id[:8]}" for revision_id in revision_ids)


def _is_intact(path: Path) -> bool:
    with suppress(UnreadableFileError):
        return compute_digest(files.read_cache_file(path)) == path.stem
    return False


def is_corpus_name(name: str) -> bool:
    return name[:1] not in ("", ".", "@") and name.isprintable() and not set(name) & set("/\\:")


def is_corpus_directory(name: str) -> bool:
    return is_corpus_name(name) and "@" not in name


def list_corpus_directories(root: Path) -> list[str]:
    """Return their names, including those whose first revision is still being copied."""
    return sorted(directory.name for directory in root.glob("corpora/*") if is_corpus_directory(directory.name))


def list_corpora(root: Path) -> list[str]:
    return [name for name in list_corpus_directories(root) if list_content_files(root / "corpora" / name, ".json")]


def select_corpora(cached_names: list[str], requested: str | Iterable[str] | None, location: Path | str) -> list[str]:
    """`requested` is a list or a comma-separated string of corpus names, without `@id`. None selects all."""
    if requested is None:
        return cached_names
    arguments = parse_names([str(requested)] if requested in cached_names else requested)
    names = [unicodedata.normalize("NFC", name) for name in arguments]
    for name in names or [""]:
        if name not in cached_names:
            choices = ", ".join(cached_names) or "none"
            raise CalmosError(f"The cache {location} has no corpus {name!r}. It has {choices}.")
    return names
