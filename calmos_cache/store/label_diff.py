"""The differences between two revisions of a corpus."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from calmos_cache.common.errors import format_count, format_error_list, format_truncated_list, join_lines
from calmos_cache.corpora.ratings import Scale
from calmos_cache.corpora.targets import SCORE_COLUMNS, get_score_columns, has_scores
from calmos_cache.store.revisions import Revision

# Each compared column, with the noun that messages use for it.
_COLUMN_NOUNS = {
    "digest": "audio",
    "mos": "scores",
    "variance": "rating variances",
    "ratings": "rating counts",
    "system": "systems",
    "split": "splits",
    "language": "languages",
    "kind": "kinds",
    "corpus": "subsets",
    "group": "groups",
}
_REVERTIBLE_COLUMNS = ("mos", "system", "split", "language", "kind", "corpus")


@dataclass(frozen=True)
class LabelDiff:
    """Lists contain clip ids. Data frames have one row per cell: `id`, `column`, and `old` and `new` as text."""

    old: Revision
    new: Revision
    added: list[str]
    removed: list[str]
    renamed: list[str]
    changed: pl.DataFrame  # cells whose old value was not null
    filled: pl.DataFrame  # cells whose old value was null
    reverted: Sequence[str] = ()  # clips with a changed or filled value that an ancestor of `old` had
    restored: Sequence[str] = ()  # added clips that an ancestor of `old` listed

    @property
    def changed_scale(self) -> Scale | None:
        """The new scale, if it differs from the scale of the old scores."""
        has_changed = self.old.scale != self.new.scale and has_scores(self.old.clips)
        return self.new.scale if has_changed else None

    @property
    def is_extension(self) -> bool:
        """Whether `new` only adds clips, renames clips or fills nulls, and undoes no earlier relabel."""
        return not (self.removed or len(self.changed) or self.reverted or self.restored or self.changed_scale)

    @property
    def is_empty(self) -> bool:
        return self.is_extension and not (self.added or self.renamed or len(self.filled))

    def format_summary(self) -> str:
        clip_counts = {"added": len(self.added), "removed": len(self.removed), "renamed": len(self.renamed)}
        for column, noun in _get_column_nouns(*_merge_targets(self.old, self.new)).items():
            clip_counts[f"with other {noun}"] = len(self.changed.filter(column=column))
            clip_counts[f"with new {noun}"] = len(self.filled.filter(column=column))
        changes = [f"{format_count(count, 'clip')} {change}" for change, count in clip_counts.items() if count]
        if self.changed_scale:
            changes.append("scale {:g} to {:g} instead of {:g} to {:g}".format(*self.new.scale, *self.old.scale))
        sentences = [", ".join(changes) or "the same clips and labels"]
        if self.reverted:
            clips = f"{format_count(len(self.reverted), 'clip')} ({format_truncated_list(self.reverted, 3)})"
            sentences.append(f"This reverts corrections to {clips}")
        if self.restored:
            clips = f"{format_count(len(self.restored), 'dropped clip')} ({format_truncated_list(self.restored, 3)})"
            sentences.append(f"This restores {clips}")
        return ". ".join(sentences)

    def format_conflict(self, source: Path, is_relabel: bool, others: str | None, command: str) -> str:
        """Return the error for the table `source`, with a line per changed cell and per removed clip."""
        heading = f"{source} conflicts with the cached labels of {self.old.reference}: {self.format_summary()}."
        details = [f"{id}: {column} {old} -> {new or 'null'}" for id, column, old, new in self.changed.iter_rows()]
        details += [f"{id}: removed" for id in self.removed]
        lines = [format_error_list(heading, details) if details else heading]
        if self.removed and others != "keep":
            lines.append(
                f"It retains only {len(self.old.clips) - len(self.removed):,} of the {len(self.old.clips):,} clips. "
                "Pass --others keep to retain the others, or --others drop to remove them."
            )
        if not is_relabel:
            lines += ["Only relabel and extract --relabel change labels. For a separate corpus, pass another --name."]
        return join_lines([*lines, "To apply these differences, run:", command], "  ")


def match_clips(clips: pl.DataFrame, cached_clips: pl.DataFrame) -> pl.Series:
    """Return each clip's row index in `cached_clips`, or null. No index occurs twice.

    Clips match by id and digest, else by digest (a renamed file), else by id (changed or unavailable audio).
    """
    unmatched = clips.select("id", "digest").with_row_index("row")
    candidates = cached_clips.select("id", "digest").with_row_index("cached_row")
    indices = pl.repeat(None, len(clips), dtype=pl.UInt32, eager=True)
    for keys in (["id", "digest"], ["digest"], ["id"]):
        occurrence = pl.col("id").rank("ordinal").over(keys).alias("occurrence")  # pairs duplicates in id order
        pairs = unmatched.with_columns(occurrence).join(candidates.with_columns(occurrence), on=[*keys, "occurrence"])
        indices.scatter(pairs["row"], pairs["cached_row"])
        unmatched = unmatched.join(pairs, on="row", how="anti")
        candidates = candidates.join(pairs, on="cached_row", how="anti")
    return indices


def compute_label_diff(old: Revision, new: Revision, ancestors: Iterable[Revision] = ()) -> LabelDiff:
    """`ancestors` are those of `old`. They are consumed one at a time, and only if the revisions differ."""
    indices = match_clips(new.clips, old.clips)
    targets = _merge_targets(old, new)
    old_clips = old.conform_clips(*targets)[indices.drop_nulls()]
    new_clips = new.conform_clips(*targets).filter(indices.is_not_null())
    cells = _compare_cells(old_clips, new_clips, _get_column_nouns(*targets))
    if old.split_by == "clip":  # the group is then derived from the digest
        cells = cells.filter(pl.col("column") != "group")
    diff = LabelDiff(
        old,
        new,
        added=new.clips["id"].filter(indices.is_null()).to_list(),
        removed=old.clips.join(old_clips, on="id", how="anti", maintain_order="left")["id"].to_list(),
        renamed=new_clips["id"].filter(new_clips["id"] != old_clips["id"]).to_list(),
        changed=cells.filter(pl.col("old").is_not_null()),
        filled=cells.filter(pl.col("old").is_null()),
    )
    return _search_ancestors(diff, ancestors)


def _merge_targets(old: Revision, new: Revision) -> tuple[list[str], str | None]:
    """Return the targets of either revision, and the one whose scores are the column `mos` in a diff."""
    return list(dict.fromkeys(old.targets + new.targets)), new.primary_target or old.primary_target


def _get_column_nouns(targets: Iterable[str], primary_target: str | None) -> dict[str, str]:
    nouns = dict(_COLUMN_NOUNS)
    for target in targets:
        columns = get_score_columns(target, primary_target)
        nouns |= {columns[name]: f"{target} {_COLUMN_NOUNS[name]}" for name in SCORE_COLUMNS}
    return nouns


def _compare_cells(old_clips: pl.DataFrame, new_clips: pl.DataFrame, columns: Iterable[str]) -> pl.DataFrame:
    """The two data frames contain the same clips in the same order."""
    cells = []
    for column in columns:
        differs = old_clips[column].ne_missing(new_clips[column])
        name, separator, target = column.partition(":")
        if name in ("variance", "ratings"):  # implied by a change of the score that they describe
            score_column = f"mos{separator}{target}"
            differs &= old_clips[score_column].eq_missing(new_clips[score_column])
        values = new_clips.select("id", column=pl.lit(column), old=old_clips[column], new=column)
        cells.append(values.filter(differs).cast(pl.String))
    return pl.concat(cells)


def _search_ancestors(diff: LabelDiff, ancestors: Iterable[Revision]) -> LabelDiff:
    """Return `diff` with `reverted` and `restored`."""
    is_revertible = pl.col("column").str.replace(":.*", "").is_in(_REVERTIBLE_COLUMNS)
    cells = pl.concat([diff.changed, diff.filled]).filter(is_revertible)
    if cells.is_empty() and not diff.added:
        return diff
    targets = _merge_targets(diff.old, diff.new)
    edited_clips = {
        str(column): diff.new.conform_clips(*targets).join(column_cells, on="id", how="semi")
        for (column,), column_cells in cells.group_by("column")
    }
    added_clips = diff.new.clips.filter(pl.col("id").is_in(diff.added))
    added_audio = added_clips.join(diff.old.clips, on="digest", how="anti")  # excludes copies of cached clips
    reverted: set[str] = set()
    restored = set(added_audio.filter(pl.col("digest").is_in(diff.old.dropped_digests))["id"])
    for ancestor in ancestors:
        ancestor_clips = ancestor.conform_clips(*targets)
        for column, clips in edited_clips.items():
            reverted.update(clips.join(ancestor_clips, on=["digest", column], how="semi")["id"])
        restored.update(added_clips.join(ancestor.clips, on="id", how="semi")["id"])
        restored.update(added_audio.join(ancestor.clips, on="digest", how="semi")["id"])
    return replace(diff, reverted=sorted(reverted), restored=sorted(restored))
