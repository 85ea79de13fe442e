"""The single resolver of corpus arguments, and the single writer of revisions.

Only a relabel changes or removes a cached label. Every other command may only create or extend a corpus.
"""

import logging
import shlex
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import fspath
from pathlib import Path

import polars as pl

from calmos_cache.common.arguments import StrPath, expand_user
from calmos_cache.common.errors import CalmosError, format_count, format_truncated_list, require_choice
from calmos_cache.common.progress import log
from calmos_cache.corpora.layouts import find_tables
from calmos_cache.corpora.names import match_names
from calmos_cache.corpora.reader import DEFAULT_SCALE, Corpus, TableOptions, get_corpus_name, read_corpus
from calmos_cache.corpora.splits import MIN_SYSTEM_COUNT
from calmos_cache.corpora.targets import change_primary_target, find_target, has_scores
from calmos_cache.store.cache import Cache, get_cache_root
from calmos_cache.store.label_diff import LabelDiff, compute_label_diff
from calmos_cache.store.label_merge import assign_splits, count_systems, create_revision, merge_labels
from calmos_cache.store.maintenance import prepare_to_write
from calmos_cache.store.revisions import GIVEN_SPLIT, History, Revision, conform_to_schema, is_corpus_name, list_corpora


@dataclass(frozen=True)
class UpdatePolicy:
    """Which changes a command may make to a cached corpus: --relabel and --others."""

    relabel: bool = False
    others: str | None = None  # whether to "keep" or "drop" the cached clips that the table omits

    def __post_init__(self) -> None:
        if self.others is not None:
            require_choice("--others", self.others, ("keep", "drop"))


@dataclass(frozen=True)
class ResolvedCorpus:
    revision: Revision
    is_pinned: bool  # whether the argument selects labels other than the current revision
    table_path: Path | None = None  # None for a cached name
    table_arguments: list[str] = field(default_factory=list)  # with which extract reads the same table


@dataclass(frozen=True)
class RevisionPlan:
    """A validated revision that has not been written."""

    history: History
    revision: Revision
    diffs: list[LabelDiff]  # one per head revision

    @property
    def is_committed(self) -> bool:
        return self.history.head_ids == (self.revision.id,)

    def format_summary(self) -> str:
        if self.is_committed:
            return f"{self.revision.reference} already has these labels."
        changes = [f"{diff.old.reference}: {diff.format_summary()}." for diff in self.diffs]
        return f"{self.revision.reference} replaces {' It also replaces '.join(changes) or 'no readable revision.'}"


def is_cached_name(argument: StrPath, cache: Cache) -> bool:
    """A cached name takes precedence over a directory of that name, for which `./NAME` or `NAME/` is the path."""
    text = unicodedata.normalize("NFC", fspath(argument))
    return is_corpus_name(text) and text.partition("@")[0] in list_corpora(cache.root) and not Path(argument).is_file()


def resolve_corpus(
    argument: StrPath, cache: Cache, table_options: TableOptions, *, allow_uncached: bool = False
) -> ResolvedCorpus:
    """Return the labels that `argument` denotes. Nothing is written.

    A cached name denotes its revision. A path denotes that table, joined to the cached corpus. With `allow_uncached`,
    the table may list clips that the cache lacks; those have a null `digest`, and no split is generated.
    """
    path = expand_user(argument)
    has_other_name = table_options.name not in (None, fspath(argument))  # --name applies only to a table
    if not path.exists() or (is_cached_name(argument, cache) and not has_other_name):
        return _resolve_name(fspath(argument), cache, table_options)
    name = table_options.name or get_corpus_name(path)
    table_arguments = [str(path), *table_options.format_arguments()]
    if allow_uncached and not table_options.name and name not in list_corpora(cache.root):
        corpus = read_corpus(path, replace(table_options, split_by=None), needs_audio=False)
        return ResolvedCorpus(create_revision(name, corpus), True, path, table_arguments)

    history, corpus = join_cached_audio(path, cache, table_options, allow_uncached)
    revision = merge_labels(history, corpus)
    if allow_uncached:
        revision = _detach_changed_audio(revision, corpus)
    else:
        validate_cached_audio(corpus, history.name)
        revision = assign_splits(revision, corpus, None)
    cached_revision = cache.load_revision(name)
    is_cached = revision.content == cached_revision.content
    if is_cached:
        revision = cached_revision
    elif revision.labels_digest != cached_revision.labels_digest:
        summary = compute_label_diff(cached_revision, revision).format_summary()
        log.warning("Using the labels in %s, not the cache's: %s.", path, summary)
    revision = select_table_target(revision, corpus, table_options)
    return ResolvedCorpus(revision, bool(history.pinned_id) or not is_cached, path, table_arguments)


def select_table_target(revision: Revision, corpus: Corpus, table_options: TableOptions) -> Revision:
    """If, without --target, the table gives one score of a multi-target `revision`, return that target's view."""
    if revision.primary_target and len(corpus.targets) < 2 and has_scores(corpus.clips) and not table_options.targets:
        return revision.select_target(corpus.primary_target or revision.primary_target)
    return revision


def read_label_table(history: History, path: Path, table_options: TableOptions, needs_audio: bool) -> Corpus:
    """Read `path`. The scale, the --split-by column and the targets default to those of the cached revision."""
    options, cached = table_options, history.get_current()
    if cached and has_scores(cached.clips):
        split_by = options.split_by or (None if cached.split_by == GIVEN_SPLIT else cached.split_by)
        scale = options.scale or cached.scale
        options = replace(options, scale=scale, split_by=split_by, cached_targets=cached.targets)
        # A score that --column selects by a target's name must not replace the primary target.
        columns = dict(options.columns or {})
        role = "dimension" if "dimension" in columns else "mos"
        if not options.targets and (target := find_target(columns.pop(role, ""), cached.targets)):
            options = replace(options, columns=columns, targets=(target,))
    return read_corpus(path, options, needs_audio=needs_audio)


def join_cached_audio(
    path: Path, cache: Cache, table_options: TableOptions, allow_uncached: bool = False
) -> tuple[History, Corpus]:
    """Read a table, and give each row the `id`, `digest`, `duration` and `skipped` of its cached clip."""
    name = table_options.name or get_corpus_name(path)
    cached_names = list_corpora(cache.root)
    if not table_options.name and name not in cached_names:
        raise CalmosError(
            f"The cache {cache.root} has no corpus {name!r}, which is the directory of {path}. It has "
            f"{', '.join(cached_names) or 'none yet'}. Give its corpus as --name, or run extract to add it."
        )
    cached_revision, history = cache.load_revision(name), cache.load_history(name)
    corpus = read_label_table(history, path, table_options, needs_audio=False)
    clips = _match_cached_ids(corpus.clips, cached_revision)
    unmatched_ids = clips.filter(~pl.col("is_cached"))["id"].to_list()
    if unmatched_ids and not allow_uncached:
        raise CalmosError(
            f"{path} has {format_count(len(unmatched_ids), 'clip')} with no single match in the cached corpus "
            f"{history.name}: {format_truncated_list(unmatched_ids, 3)}. Run extract on it first."
        )
    return history, replace(corpus, clips=clips.drop("is_cached"))


def validate_cached_audio(corpus: Corpus, name: str) -> None:
    """Reject the table of another corpus with the same file names. `corpus` comes from `join_cached_audio`."""
    if changed_ids := _find_changed_audio(corpus.clips):
        raise CalmosError(
            f"The audio beside {corpus.source} differs from the cached corpus {name} for "
            f"{format_count(len(changed_ids), 'clip')}: {format_truncated_list(changed_ids, 3)}. If this is another "
            "corpus, extract it under another --name and pass that. To replace the audio, run extract with --relabel."
        )


def validate_common_scale(clips_by_source: Mapping[str, pl.DataFrame]) -> None:
    """Reject one --scale for corpora on different scales: scores from 1 to 5 are also valid from 0 to 100."""
    scores = {source: clips["mos"].drop_nulls() for source, clips in clips_by_source.items() if "mos" in clips.columns}
    is_on_default_scale = {source: mos.is_between(*DEFAULT_SCALE).all() for source, mos in scores.items() if len(mos)}
    if len(set(is_on_default_scale.values())) > 1:
        sources = format_truncated_list(source for source, is_default in is_on_default_scale.items() if is_default)
        raise CalmosError(
            f"--scale applies to every corpus, but the scores of {sources} lie within 1 to 5 and the others' do not. "
            "Extract the corpora of each scale separately, then omit --scale."
        )


def plan_revision(
    history: History,
    corpus: Corpus,
    table_options: TableOptions,
    policy: UpdatePolicy,
    skip_missing: bool = False,
    backbones: Sequence[str] = (),
) -> RevisionPlan:
    """Build the next revision, and raise CalmosError if `policy` does not permit it. Nothing is written.

    `corpus.clips` must include `digest`, `duration` and `skipped`. `backbones` appear only in the suggested command.
    """
    history.require_readable()
    revision = merge_labels(history, corpus, keep_others=policy.others == "keep")
    revision = assign_splits(revision, corpus, table_options.split_by and table_options.split_by.lower())
    if skip_missing:
        revision = replace(revision, skip_missing=True)
    heads = history.get_head_revisions()
    known_digests = {digest for head in heads for digest in (*head.digests, *head.dropped_digests)}
    revision = replace(revision, dropped_digests=tuple(sorted(known_digests.difference(revision.digests))))
    if history.unreadable_ids == (revision.id,):  # the same bytes as the corrupt head, so no label changes
        return RevisionPlan(history, revision, [])
    if history.unreadable_ids:
        if not (policy.relabel and {"mos", "split"} <= set(corpus.clips.columns)):
            raise CalmosError(
                f"{history.errors[history.unreadable_ids[0]].path} is corrupt or only partly copied, and "
                f"{corpus.source} does not reproduce that revision. Copy or pull it again, or supersede it by running "
                "extract --relabel on a table with scores and a split."
            )
        revision = replace(revision, replaces=tuple(sorted(history.known_ids + history.unreadable_ids)))
    elif len(heads) == 1 and heads[0].content == revision.content:
        return RevisionPlan(history, heads[0], [])

    # The heads have the current labels, even if NAME@ID selected an older revision as the base.
    diffs = [compute_label_diff(head, revision, history.iterate_ancestors(head)) for head in heads]
    for diff in diffs:
        if not diff.is_extension and not (policy.relabel and (policy.others or not diff.removed)):
            arguments = [str(corpus.source), *table_options.format_arguments()]
            command = _format_relabel_command(history, diff, arguments, policy.others, backbones)
            raise CalmosError(diff.format_conflict(corpus.source, policy.relabel, policy.others, command))
        _validate_clip_split(diff, corpus)
    return RevisionPlan(history, revision, diffs)


def commit_revision(plan: RevisionPlan) -> None:
    """Write the planned revision. A command calls this last, so that a failure leaves the current revision current."""
    history, revision = plan.history, plan.revision
    if plan.is_committed and not history.errors:
        return
    latest = History(history.root, history.name)
    if revision.id not in latest.known_ids and not set(latest.head_ids) <= set(revision.replaces):
        raise CalmosError(
            f"Another command updated the corpus {history.name} while this one ran, so its labels were not committed. "
            "Run it again; its features are cached."
        )
    prepare_to_write(history.root)
    history.save(revision)


def _resolve_name(name: str, cache: Cache, table_options: TableOptions) -> ResolvedCorpus:
    revision = cache.load_revision(name)
    if table_options.name not in (None, name):
        raise CalmosError(f"{name} is a cached corpus, and --name applies only to a table. Omit --name.")
    if table_options.scale and tuple(table_options.scale) != revision.scale:
        raise CalmosError(
            f"{name} is cached on another scale, {revision.scale[0]:g} to {revision.scale[1]:g}. "
            "To change it, run relabel with --scale."
        )
    if difference := _compare_directory(name, revision, cache, table_options):
        message = f"{name} denotes the cached corpus, and the table in the directory {name}/ differs: {difference}."
        if table_options.columns:
            raise CalmosError(f"{message} --column applies only to a table, so pass {name}/ or omit --column.")
        log.warning("%s Using the cached labels; pass %s/ to use the table.", message, name)
    elif table_options.columns:
        log.warning("%s denotes the cached corpus, to which --column does not apply.", name)
    return ResolvedCorpus(revision, "@" in name)


def _compare_directory(name: str, revision: Revision, cache: Cache, table_options: TableOptions) -> str | None:
    """Summarize how the label table in the directory `name`, if there is one, differs from `revision`."""
    directory, history = Path(name), cache.load_history(name)
    log_filter = logging.Filter("none")  # rejects every record: warnings about an unused table would mislead
    log.addFilter(log_filter)
    try:
        if not (directory.is_dir() and find_tables(directory)):
            return None
        corpus = read_label_table(history, directory, replace(table_options, targets=None), needs_audio=False)
    except (CalmosError, OSError):  # every command rejects the path, so the name has only one meaning
        if table_options.columns:
            raise
        return None
    finally:
        log.removeFilter(log_filter)
    corpus = replace(corpus, clips=_match_cached_ids(corpus.clips, revision))
    diff = compute_label_diff(revision, merge_labels(history, corpus))
    return None if diff.is_empty else diff.format_summary()


def _match_cached_ids(clips: pl.DataFrame, revision: Revision) -> pl.DataFrame:
    """Replace each `id` by the cached one, and add `is_cached`, `digest`, `duration` and `skipped`."""
    matches = match_names(clips["id"], revision.clips["id"])
    cached_ids = pl.Series([ids[0] if len(ids) == 1 else None for ids in matches.values()], dtype=pl.String)
    # If other rows match exactly, an inexact match may be a new clip with the same file name.
    is_exact = cached_ids.eq_missing(clips["id"])
    is_cached = is_exact if is_exact.any() else cached_ids.is_not_null() & cached_ids.is_unique()
    clips = clips.with_columns(id=pl.when(is_cached).then(cached_ids).otherwise("id"), is_cached=is_cached)
    audio_columns = revision.clips.select("id", "digest", "duration", "skipped")
    return clips.join(audio_columns, on="id", how="left", maintain_order="left")


def _find_changed_audio(clips: pl.DataFrame) -> list[str]:
    """Return the ids of the clips whose `file` is present and decodes to another digest than the cached one."""
    clips = clips.drop_nulls(["file", "digest"])
    if clips.is_empty():
        return []
    # Imported here because probing by name must not load the audio libraries.
    from calmos_cache.audio.recordings import create_source
    from calmos_cache.audio.scanning import scan_files

    source_columns = ["file", "start", "end"] if "start" in clips.columns else ["file"]
    sources = [create_source(*row) for row in clips.select(source_columns).iter_rows()]
    results = scan_files("Checking", sources)
    pairs = zip(clips["id", "digest"].iter_rows(), results, strict=True)
    return [id for (id, digest), result in pairs if not isinstance(result, str) and result.digest != digest]


def _detach_changed_audio(revision: Revision, corpus: Corpus) -> Revision:
    """Clear the inherited values of the clips whose audio is not the cached audio."""
    changed_ids = _find_changed_audio(corpus.clips)
    if not changed_ids:
        return revision
    log.warning(
        "The audio of %s beside %s differs from the cached corpus %s, whose split and labels do not apply to them: %s.",
        *(format_count(len(changed_ids), "clip"), corpus.source, revision.name, format_truncated_list(changed_ids, 3)),
    )
    table_clips = corpus.clips.filter(pl.col("id").is_in(changed_ids)).drop("digest", "duration")
    table_clips = change_primary_target(table_clips, corpus.primary_target, revision.primary_target)
    table_clips = conform_to_schema(table_clips, revision.clips.schema)
    return replace(revision, clips=revision.clips.update(table_clips, on="id", include_nulls=True))


def _validate_clip_split(diff: LabelDiff, corpus: Corpus) -> None:
    """Reject a default split by clip once the corpus has enough systems for a split by system."""
    old, new = diff.old, diff.new
    is_default_clip_split = old.split_by == new.split_by == "clip" and not new.clips["group"].count()
    if is_default_clip_split and count_systems(old.clips) < MIN_SYSTEM_COUNT <= count_systems(new.clips):
        raise CalmosError(
            f"{corpus.source} increases {old.name} to {count_systems(new.clips)} systems, but its cached split is by "
            "clip, so test systems would also occur in training. To regenerate the split, run extract with --relabel "
            "--split-by system. To retain it, run extract with --split-by clip. relabel also accepts --split-by."
        )


def _format_relabel_command(
    history: History, diff: LabelDiff, table_arguments: list[str], others: str | None, backbones: Sequence[str]
) -> str:
    name = f"{history.name}@{history.pinned_id}" if history.pinned_id else history.name
    arguments = [table_arguments[0], "--name", name, *table_arguments[1:]]
    if others or diff.removed:
        arguments += ["--others", others or "drop"]
    if history.root != get_cache_root():
        arguments += ["--cache", str(history.root)]
    has_new_audio = len(diff.new.clips.join(diff.old.clips, on=["id", "digest"], how="anti", nulls_equal=True))
    if not (backbones and has_new_audio):
        return shlex.join(["calmos-cache", "relabel", *arguments])
    arguments += ["--relabel", "--backbone", ",".join(backbones), "--frames", "none"]
    if diff.new.skip_missing:
        arguments.append("--skip-missing")
    return shlex.join(["calmos-cache", "extract", *arguments])
