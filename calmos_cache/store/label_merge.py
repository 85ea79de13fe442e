"""Merge a label table with a corpus's history into a candidate revision. Nothing here writes to the cache."""

from dataclasses import replace

import polars as pl

from calmos_cache.common.errors import CalmosError, format_truncated_list
from calmos_cache.common.progress import log
from calmos_cache.corpora.reader import Corpus
from calmos_cache.corpora.segments import get_recording_key
from calmos_cache.corpora.splits import MIN_SYSTEM_COUNT, complete_split
from calmos_cache.corpora.targets import (
    HAS_SCORE,
    change_primary_target,
    get_score_columns,
    has_scores,
    validate_targets,
)
from calmos_cache.store.label_diff import match_clips
from calmos_cache.store.revisions import GIVEN_SPLIT, History, Revision, conform_to_schema, create_clip_schema

_METADATA_COLUMNS = ("system", "split", "language", "kind", "corpus", "group")
_IS_LABELED = pl.col("digest").is_not_null() & HAS_SCORE


def create_revision(name: str, corpus: Corpus, replaces: tuple[str, ...] = ()) -> Revision:
    """Return `corpus` as a revision that inherits nothing. A single target's name is not stored."""
    targets, primary_target = (corpus.targets, corpus.primary_target) if len(corpus.targets) > 1 else ((), None)
    clips = conform_to_schema(corpus.clips, create_clip_schema(targets, primary_target))
    split_by = GIVEN_SPLIT if "split" in corpus.clips.columns else None
    return Revision(name, clips, corpus.scale, split_by, False, replaces, (), targets, primary_target)


def merge_labels(history: History, corpus: Corpus, keep_others: bool = False) -> Revision:
    """Return `corpus` as a revision, with the columns that it omits inherited from the cache.

    `corpus.clips` must include `digest`, `duration` and `skipped`. `keep_others` retains cached clips that it omits.
    """
    base = history.get_current()
    if not base:
        return create_revision(history.name, corpus, history.known_ids)

    indices = match_clips(corpus.clips, base.clips)
    base = _add_targets(base, corpus, indices)
    table_clips = change_primary_target(corpus.clips, corpus.primary_target, base.primary_target)
    has_split = "split" in table_clips.columns
    clips = conform_to_schema(table_clips, base.clips.schema)
    cached_labels = _find_cached_labels(clips, indices, history, base)
    clips = _inherit_columns(clips, cached_labels, table_clips.columns, base)
    # A table that only repeats a generated split does not turn it into a given one.
    split_by = GIVEN_SPLIT if has_split and not clips["split"].equals(cached_labels["split"]) else base.split_by
    scale = corpus.scale if "mos" in corpus.clips.columns else base.scale
    if scale != base.scale and has_scores(clips.drop(table_clips.columns, strict=False)):
        raise CalmosError(
            f"{corpus.source} is on another scale than the cached targets that it omits. To change --scale, give "
            f"every target: {', '.join(base.targets)}."
        )

    clips = clips.with_columns(cached_row=indices)
    if keep_others:
        other_clips = base.clips.with_row_index("cached_row").join(clips, on="cached_row", how="anti")
        if scale != base.scale and has_scores(other_clips):
            raise CalmosError(
                f"{corpus.source} is on another scale than the clips that --others keep would retain. "
                "To change --scale, list every clip."
            )
        if duplicate_ids := other_clips.join(clips, on="id", how="semi")["id"].to_list():
            raise CalmosError(
                f"{corpus.source} moves other cached audio to the ids {format_truncated_list(duplicate_ids, 3)}, "
                "so --others keep cannot retain the clips that have them. List every clip."
            )
        clips = pl.concat([clips, other_clips], how="diagonal")
    if keep_others or not indices.has_nulls():  # row order affects labels_digest, so reordering a table must not
        clips = clips.sort("cached_row", nulls_last=True, maintain_order=True)
    clips = clips.drop("cached_row")
    revision = replace(
        base, clips=clips, scale=scale, split_by=split_by, replaces=history.known_ids, dropped_digests=()
    )
    if keep_others and history.pinned_id:
        dropped_digests = {*base.dropped_digests, *_find_dropped_clips(history, base)["digest"]}
        for head in history.get_head_revisions():
            revision = _append_head_clips(revision, head, dropped_digests)
    return revision


def assign_splits(revision: Revision, corpus: Corpus, requested_split_by: str | None) -> Revision:
    """Assign a split to each labelled clip that has none. A different `requested_split_by` regenerates the split."""
    clips, split_by = revision.clips, revision.split_by
    if requested_split_by and "split" in corpus.clips.columns:
        raise CalmosError(
            f"{corpus.source} has a split column, so --split-by {requested_split_by} cannot apply. "
            "Omit --split-by, or remove that column."
        )
    if requested_split_by and requested_split_by != split_by:
        has_current_group = pl.col("id").is_in(corpus.clips["id"].implode()) & ("group" in corpus.clips.columns)
        clips = clips.with_columns(split=pl.lit(None, pl.String), group=pl.when(has_current_group).then("group"))
        split_by = None

    unassigned_clips = clips.filter(_IS_LABELED, pl.col("split").is_null())
    if len(unassigned_clips):
        if not split_by:
            split_by = requested_split_by or ("system" if count_systems(clips) >= MIN_SYSTEM_COUNT else "clip")
            log.info("%s has no split: made one of 70/15/15, by %s.", corpus.source, split_by)
        # A split by clip keeps duplicates of a clip, and the segments of a file, together.
        keys = {"clip": get_recording_key(), "system": pl.col("system"), GIVEN_SPLIT: pl.col("split")}
        key = keys.get(split_by, pl.col("group"))
        if ungrouped_ids := unassigned_clips.filter(key.is_null())["id"].to_list():
            raise CalmosError(
                f"{corpus.source} needs a {'split' if split_by == GIVEN_SPLIT else split_by} column to assign a "
                f"split to {format_truncated_list(ungrouped_ids, 3)}. Add that column, with a value for each clip."
            )
        groups = clips.select(pl.when(_IS_LABELED).then(key)).to_series()
        splits = complete_split(groups.to_list(), clips["split"].to_list())
        clips = clips.with_columns(split=pl.Series(splits, dtype=pl.String))
    if split_by == "clip" and (requested_split_by or clips["group"].count()):
        clips = clips.with_columns(group="digest")  # distinguishes an explicit --split-by clip from the default
    elif split_by == GIVEN_SPLIT:
        clips = clips.with_columns(group=pl.when(pl.col("group").ne_missing(pl.col("digest"))).then("group"))
    return replace(revision, clips=clips, split_by=split_by)


def count_systems(clips: pl.DataFrame) -> int:
    return clips.filter(_IS_LABELED)["system"].drop_nulls().n_unique()


def _add_targets(base: Revision, corpus: Corpus, indices: pl.Series) -> Revision:
    """Return `base` with null columns for the targets that only `corpus` has. `indices` come from `match_clips`.

    The scores of a single-target `base` become the target that agrees with them, so that the primary labels persist.
    """
    targets = tuple(dict.fromkeys(base.targets + corpus.targets))
    if len(targets) < 2:
        return base
    validate_targets(targets)

    def has_cached_scores(target: str | None) -> bool:
        cached_scores = base.clips["mos"].gather(indices)
        scores = corpus.clips[get_score_columns(target, corpus.primary_target)["mos"]]
        return (scores.eq_missing(cached_scores) | cached_scores.is_null()).all()

    candidates = [corpus.primary_target, *corpus.targets]
    primary_target = base.primary_target or next(filter(has_cached_scores, candidates), corpus.primary_target)
    clips = base.conform_clips(targets, primary_target)
    return replace(base, clips=clips, targets=targets, primary_target=primary_target)


def _append_head_clips(revision: Revision, head: Revision, dropped_digests: set[str]) -> Revision:
    """Append the clips that only `head` lists, except those that the selected revision dropped."""
    clips = head.conform_clips(revision.targets, revision.primary_target)
    clips = clips.filter(match_clips(clips, revision.clips).is_null())
    clips = clips.filter(~pl.col("digest").is_in(dropped_digests).fill_null(False))
    if clips.is_empty():
        return revision
    has_duplicate_ids = len(clips.join(revision.clips, on="id", how="semi"))
    if has_duplicate_ids or (head.scale != revision.scale and has_scores(clips)):
        raise CalmosError(
            f"--others keep cannot retain {format_truncated_list(clips['id'], 3)} of {head.reference}, whose scale "
            "or ids conflict with the selected revision. Run extract --relabel on a table that lists every clip."
        )
    if head.split_by != revision.split_by and revision.split_by != GIVEN_SPLIT:  # assign_splits regenerates it
        clips = clips.with_columns(split=pl.lit(None, pl.String), group=pl.lit(None, pl.String))
    clips = pl.concat([revision.clips, clips])
    return replace(revision, clips=clips, skip_missing=revision.skip_missing or head.skip_missing)


def _find_cached_labels(clips: pl.DataFrame, indices: pl.Series, history: History, base: Revision) -> pl.DataFrame:
    """Return each clip's latest cached row: its match in `base`, else a row with its digest, else a row of nulls."""
    records = base.clips
    if indices.has_nulls():
        records = pl.concat([records, _find_dropped_clips(history, base)])
        first_records = records.with_row_index().unique("digest", keep="first")
        indices = indices.fill_null(clips.join(first_records, on="digest", how="left", maintain_order="left")["index"])
    return records.select(pl.all().gather(indices))


def _find_dropped_clips(history: History, base: Revision) -> pl.DataFrame:
    """Return the latest row of each digest that only ancestors of `base` list. Memory is independent of their count."""
    dropped_clips = pl.DataFrame(schema={**base.clips.schema, "generation": pl.Int32})
    for ancestor in history.iterate_ancestors(base):
        clips = ancestor.conform_clips(base.targets, base.primary_target)
        clips = clips.drop_nulls("digest").join(base.clips, on="digest", how="anti", maintain_order="left")
        clips = clips.with_columns(generation=pl.lit(len(ancestor.replaces), pl.Int32))
        if ancestor.split_by != base.split_by:  # the split has been regenerated since
            clips = clips.with_columns(split=pl.lit(None, pl.String), group=pl.lit(None, pl.String))
        latest_first = pl.concat([dropped_clips, clips]).sort("generation", descending=True, maintain_order=True)
        dropped_clips = latest_first.unique("digest", keep="first", maintain_order=True)
    return dropped_clips.drop("generation")


def _inherit_columns(
    clips: pl.DataFrame, cached_labels: pl.DataFrame, table_columns: list[str], base: Revision
) -> pl.DataFrame:
    """Fill the columns that are not in `table_columns` from `cached_labels`, which has one row per clip."""
    clips = clips.with_columns(cached_labels[column] for column in _METADATA_COLUMNS if column not in table_columns)
    # A score belongs to the audio that was rated, and `variance` and `ratings` belong to that score.
    has_same_audio = (cached_labels["digest"] == clips["digest"]).fill_null(True)
    for target in base.targets or [None]:
        columns, is_inherited = get_score_columns(target, base.primary_target), has_same_audio
        if columns["mos"] in table_columns:
            is_inherited = has_same_audio & cached_labels[columns["mos"]].eq_missing(clips[columns["mos"]])
        omitted_columns = [column for column in columns.values() if column not in table_columns]
        clips = clips.with_columns(pl.when(is_inherited).then(cached_labels[column]) for column in omitted_columns)
    return clips
