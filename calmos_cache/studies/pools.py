"""A pool: the corpora on which one model is trained and tested for one target, as one table of clips."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from calmos_cache.common.digests import compute_digest, encode_canonical_json
from calmos_cache.common.errors import CalmosError, format_count, format_truncated_list
from calmos_cache.corpora.segments import get_recording_key
from calmos_cache.corpora.splits import MIN_SYSTEM_COUNT, complete_split, create_validation_split, drop_split_overlap
from calmos_cache.evaluation.results import OVERALL
from calmos_cache.store.revisions import GIVEN_SPLIT, Revision
from calmos_cache.studies.filters import Condition, apply_filters
from calmos_cache.studies.options import MIXED, StudyOptions
from calmos_cache.studies.targets import (
    DefaultTargets,
    describe_targets,
    list_unscored_corpora,
    select_labels,
    select_targets,
    validate_requested_targets,
)
from calmos_cache.training.task import TRAINING_SCALE, rescale_scores

IS_LABELED = pl.col("mos").is_not_null()  # a clip of a multi-target corpus may lack some targets


@dataclass(frozen=True)
class Grouping:
    """The independent unit of a corpus: what folds never divide, and what calibration and intervals count."""

    name: str  # "clip", "system" or the --split-by column
    column: str | None  # of `Revision.clips`

    @property
    def unit(self) -> pl.Expr:
        """A clip with no value in `column` is grouped by its recording. A skipped clip has no digest."""
        return pl.coalesce(*([self.column] if self.column else []), get_recording_key(), "id")

    def is_implied_by(self, split_by: str | None, clips: pl.DataFrame) -> bool:
        """Whether this is the grouping that a cell key with no `fold_unit` implies."""
        is_by_system = has_enough_systems(clips) if split_by == GIVEN_SPLIT else split_by == "system"
        return self == (BY_SYSTEM if is_by_system and not clips["system"].has_nulls() else BY_CLIP)


BY_CLIP = Grouping("clip", None)
BY_SYSTEM = Grouping("system", "system")


def select_grouping(corpus: str, clips: pl.DataFrame, split_by: str | None, fold_count: int | None) -> Grouping:
    """`clips` are the rows of the corpus index that are used, and `split_by` is the origin of their split."""
    has_groups = not clips["group"].has_nulls()
    if split_by == "system":
        return BY_SYSTEM
    if split_by == "clip" and has_groups:  # an explicit --split-by clip
        return BY_CLIP
    if split_by not in (None, GIVEN_SPLIT, "clip"):
        if has_groups:
            return Grouping(split_by, "group")
        if fold_count is not None:
            ids = clips.filter(pl.col("group").is_null())["id"]
            raise CalmosError(
                f"--folds must keep each {split_by} of {corpus} in one fold, but the cache has no {split_by} for "
                f"{format_count(len(ids), 'clip')}: {format_truncated_list(ids, 3)}. "
                "Run relabel on the table with that column."
            )
    is_given_by_system = split_by == GIVEN_SPLIT and _has_disjoint_systems(clips, fold_count or 0)
    return BY_SYSTEM if has_enough_systems(clips) or is_given_by_system else BY_CLIP


def describe_generalization(unit_name: str) -> str:
    """Describe what the test metrics of a split or of folds by `unit_name` estimate."""
    if unit_name == "system":
        return "A split by system estimates performance on new systems."
    if unit_name == "clip":
        return "A split by clip says nothing about new systems."
    return (
        f"A split by {unit_name} estimates performance on a new {unit_name}, and on new systems only if each "
        f"system has a single {unit_name}."
    )


def has_enough_systems(clips: pl.DataFrame) -> bool:
    """Whether a generated split groups by system by default."""
    return not clips["system"].has_nulls() and clips["system"].n_unique() >= MIN_SYSTEM_COUNT


def _has_disjoint_systems(clips: pl.DataFrame, min_count: int) -> bool:
    """Whether there are several splits and at least `min_count` systems, none of which occurs in two splits."""
    if clips["system"].has_nulls() or clips["split"].n_unique() < 2:
        return False
    return clips.n_unique(["system", "split"]) == clips["system"].n_unique() >= min_count


@dataclass(frozen=True)
class _Split:
    clips: pl.DataFrame  # `id` and `split`
    split_by: str | None
    is_regenerated: bool  # the corpus had no training clips
    has_generated_validation: bool  # taken from the training split


@dataclass(frozen=True, eq=False)
class Pool:
    members: Sequence[Revision]  # the corpora that may train
    unseen: Sequence[Revision]  # test-only corpora
    options: StudyOptions
    pinned: Collection[str] = ()  # corpora whose labels come from a table or revision id, not the current revision
    target: str | None = None  # None for each corpus's primary or only score

    @property
    def all_revisions(self) -> list[Revision]:
        """With all their targets."""
        return [*self.members, *self.unseen]

    @cached_property
    def revisions(self) -> list[Revision]:
        """With only the scores that `target` selects."""
        return [select_labels(revision, self.target) for revision in self.all_revisions]

    @cached_property
    def unscored_corpora(self) -> list[str]:
        return list_unscored_corpora(self.members, self.unseen, self.target)

    @property
    def target_notes(self) -> list[str]:
        return describe_targets(self.members, self.unseen, self.target)

    @property
    def is_pooled(self) -> bool:
        return self.options.protocol != "each"

    @property
    def name(self) -> str:
        return "pooled" if self.is_pooled else self.members[0].name

    @property
    def shared_settings(self) -> tuple[list[str], list[str], int]:
        """`where`, `unseen` and `folds`. All results in one output directory share them, so they are comparable."""
        unseen_names = [revision.name for revision in self.unseen]
        return list(map(str, self.options.conditions)), unseen_names, self.options.folds or 1

    @cached_property
    def digests(self) -> dict[str, str]:
        conditions = self.options.conditions
        return {revision.name: compute_filtered_digest(revision, conditions) for revision in self.revisions}

    @cached_property
    def clips(self) -> pl.DataFrame:
        """Every corpus's index after `apply_filters`, with its scale and `target`, the score on the training scale.

        Unselected and unlabeled clips remain, since their audio still excludes its copies from training. `split` is
        null for a clip with a copy in a later split of its corpus. `key` and `system_key` are `id` and `system`,
        qualified by corpus. `unit` is the independent unit of `groupings`, also qualified, and never null.
        """
        tables = []
        for revision in self.revisions:
            clips, splits = apply_filters(revision, self.options.conditions), self._splits[revision.name].clips
            if revision.name in self.unscored_corpora:
                clips = clips.with_columns(mos=pl.lit(None, pl.Float64))
            prefix = f"{revision.name}/" if len(self.revisions) > 1 else ""
            target = pl.Series(rescale_scores(clips["mos"].to_numpy(), revision.scale, TRAINING_SCALE))
            clips = clips.with_columns(unit=f"{revision.name}/" + self.groupings[revision.name].unit)
            clips = clips.drop("split").join(splits, on="id", how="left", maintain_order="left")
            clips = clips.with_columns(target=target, key=prefix + pl.col("id"), system_key=prefix + pl.col("system"))
            tables.append(clips.with_columns(scale_low=float(revision.scale[0]), scale_high=float(revision.scale[1])))
        return pl.concat(tables)

    @cached_property
    def groupings(self) -> dict[str, Grouping]:
        """By corpus name."""
        groupings = {}
        for revision in self.revisions:
            clips = apply_filters(revision, self.options.conditions)
            clips = clips.filter("is_selected", IS_LABELED, pl.col("skipped").is_null())
            split_by = self._splits[revision.name].split_by
            groupings[revision.name] = select_grouping(revision.name, clips, split_by, self.options.folds)
        return groupings

    @cached_property
    def nonempty_corpora(self) -> list[str]:
        """The members that have a selected clip with a score."""
        sources = set(self.clips.filter("is_selected", IS_LABELED)["source"].unique())
        return [revision.name for revision in self.members if revision.name in sources]

    @cached_property
    def filter_notes(self) -> list[str]:
        clips = pl.concat(apply_filters(revision, ()) for revision in self.revisions)
        return [condition.describe_exclusions(clips) for condition in self.options.conditions]

    @property
    def scale_notes(self) -> list[str]:
        scales = {revision.name: revision.scale for revision in self.revisions if revision.scale != TRAINING_SCALE}
        return [f"{name} is rated from {low:g} to {high:g}." for name, (low, high) in scales.items()]

    def describe_splits(self, names: Sequence[str]) -> list[str]:
        """Return notes on the origin of the splits of the members in `names`."""
        splits = {name: self._splits[name] for name in names}
        origins = defaultdict(list)
        for name, split in splits.items():
            origin = "as given with the labels" if split.split_by == GIVEN_SPLIT else f"70/15/15 by {split.split_by}"
            origins[origin].append(name)
        description = "; ".join(f"{origin} for {', '.join(corpora)}" for origin, corpora in origins.items())
        notes = [f"Splits: {description}." if len(names) > 1 else f"The split is {next(iter(origins))}."]
        if corpora := [name for name, split in splits.items() if split.is_regenerated]:
            notes.append(
                f"Given a new split, for lack of training clips: {', '.join(corpora)}. The metrics are not on their "
                "official test clips; --unseen keeps a corpus for testing."
            )
        if corpora := [name for name, split in splits.items() if split.has_generated_validation]:
            notes.append(f"For lack of validation clips, some were taken from training: {', '.join(corpora)}.")
        unit_names = {split.split_by for split in splits.values() if split.split_by} - {GIVEN_SPLIT}
        return notes + [describe_generalization(unit_name) for unit_name in sorted(unit_names)]

    def validate_clips(self) -> None:
        may_lack_scores = [revision.name for revision in self.revisions if revision.target] + self.unscored_corpora
        for (name,), clips in self.clips.filter("is_selected", pl.col("skipped").is_null()).group_by("source"):
            if name not in may_lack_scores and len(unlabeled := clips.filter(~IS_LABELED)["id"]):
                raise CalmosError(
                    f"{name} has no score for {len(unlabeled):,} of its {format_count(len(clips), 'clip')}: "
                    f"{format_truncated_list(unlabeled, 3)}. Run extract on a table of path,mos; "
                    "cached clips are not encoded again."
                )
        required_names = [*self.options.held_out_corpora, *(revision.name for revision in self.unseen)]
        selected_names = {member.name for member in self.members}.intersection(
            self.clips.filter("is_selected")["source"]
        )
        if not selected_names:
            required_names += [revision.name for revision in self.members]
        if empty_names := [name for name in required_names if self.clips.filter("is_selected", source=name).is_empty()]:
            raise CalmosError(
                f"No clip of {', '.join(empty_names)} is left. {' '.join(self.filter_notes)} Correct --where, or give "
                "those clips that column with relabel."
            )
        if self.options.protocol == "lodo" and len(selected_names) < 2:
            message = f"--protocol lodo needs two corpora, and has only {min(selected_names)}. Add a corpus."
            raise CalmosError(" ".join([message, *self.filter_notes]))

    @cached_property
    def _splits(self) -> dict[str, _Split]:
        return {revision.name: _resolve_split(revision, self.is_pooled) for revision in self.revisions}


def make_pools(
    members: Sequence[Revision],
    unseen: Sequence[Revision],
    options: StudyOptions,
    pinned: Collection[str] = (),
    default_targets: DefaultTargets = DefaultTargets.ALL,
) -> list[Pool]:
    """Return a pool for each target of each corpus, or of all together. The corpora's order changes no result."""
    members, unseen = (sorted(revisions, key=lambda revision: revision.name) for revisions in (members, unseen))
    names = [revision.name for revision in members]
    if not names or len(set(names)) < len(names):
        raise CalmosError(
            f"Pass each corpus once, not {', '.join(names) or 'none'}. To compare two sets of labels, use a separate "
            "--out for each."
        )
    all_names = names + [revision.name for revision in unseen]
    if repeated := [name for name in all_names if all_names.count(name) > 1]:
        raise CalmosError(f"--unseen {repeated[0]} is only for testing, so it cannot be passed a second time.")
    if unknown_names := [name for name in options.held_out_corpora if name not in names]:
        raise CalmosError(f"--hold-out cannot be {unknown_names[0]!r}. Choose from the corpora: {', '.join(names)}.")
    if options.protocol == "each":
        groups = [[member] for member in members]
    elif reserved := {MIXED, OVERALL}.intersection(all_names):
        raise CalmosError(f"Pooled results use the name {min(reserved)!r}. Extract that corpus under another --name.")
    else:
        groups = [members]
    validate_requested_targets(groups, options.target_names)
    pools = [
        Pool(group, unseen, options, pinned, target)
        for group in groups
        for target in select_targets(group, options.target_names, default_targets)
    ]
    for pool in pools:
        pool.validate_clips()
    return pools


def collect_filter_notes(pools: Sequence[Pool]) -> list[str]:
    """Return the notes on the clips and targets that are left out."""
    return list(dict.fromkeys(note for pool in pools for note in pool.filter_notes + pool.target_notes))


def compute_filtered_digest(revision: Revision, conditions: Sequence[Condition]) -> str:
    """Return a digest of a corpus's labels and of which clips `conditions` select."""
    if not conditions:
        return revision.labels_digest
    selection = apply_filters(revision, conditions)["is_selected"].to_list()
    return compute_digest(encode_canonical_json([revision.labels_digest, selection]))


def _resolve_split(revision: Revision, is_pooled: bool) -> _Split:
    """The split depends only on the corpus, so no filter, backbone or other corpus moves a clip."""
    clips, split_by = revision.clips.filter(pl.col("skipped").is_null()), revision.split_by
    # A pooled corpus with no training clips would otherwise count as seen.
    is_regenerated = is_pooled and "train" not in clips["split"]
    if is_regenerated:
        grouping = BY_SYSTEM if has_enough_systems(clips) else BY_CLIP
        split_by = grouping.name
        splits = complete_split(clips.select(grouping.unit).to_series().to_list(), [None] * len(clips))
        clips = clips.with_columns(split=pl.Series(splits, dtype=pl.String))
    clips = drop_split_overlap(clips, "digest")
    lacks_validation = "val" not in clips["split"]
    if lacks_validation:
        clips = create_validation_split(clips, "digest")
    return _Split(clips.select("id", "split"), split_by, is_regenerated, lacks_validation)
