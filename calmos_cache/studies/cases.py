"""Cases: the partition of a pool into training, validation and test clips, by split, by LODO or in folds."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from calmos_cache.common.digests import compute_digest, encode_canonical_json
from calmos_cache.common.errors import CalmosError, format_count, format_truncated_list
from calmos_cache.corpora.ratings import Scale
from calmos_cache.corpora.splits import SPLITS, is_in_latest_split
from calmos_cache.evaluation.results import get_common_scale
from calmos_cache.studies.options import MIXED
from calmos_cache.studies.pools import IS_LABELED, Pool, describe_generalization

_IS_TUNING_CLIP = pl.col("is_tuning_clip")
_IS_TRAINED_ON = pl.col("is_trained_on")


class TooFewLabelsError(CalmosError):
    """Too few clips have scores to train and validate a model."""


class TuningLeakError(CalmosError):
    """Too few held-out clips remain without those that the backbone or the prior learned from."""


@dataclass(frozen=True)
class Upstream:
    """The weights that may have learned from a study's clips before it, as notes and errors name them."""

    backbone: str
    prior_name: str | None

    @property
    def name(self) -> str:
        return f"--from {self.prior_name}" if self.prior_name else self.backbone

    @property
    def verb(self) -> str:
        return "trained or validated" if self.prior_name else "fine-tuned"

    @property
    def noun(self) -> str:
        return "prior" if self.prior_name else "fine-tuned backbone"

    @property
    def alternative(self) -> str:
        return "a run without --from" if self.prior_name else "a pretrained backbone"

    @property
    def remedy(self) -> str:
        if self.prior_name:
            return "Omit --from, or pass a model that was trained on other clips."
        return "Use the pretrained backbone, or the split that it was fine-tuned with, or another corpus."


@dataclass(frozen=True)
class Partition:
    """Rows of `Dataset.clips`."""

    train: np.ndarray
    targets: np.ndarray  # of `train`, on the training scale
    val: np.ndarray
    test: np.ndarray


@dataclass(frozen=True, eq=False)
class Case:
    name: str | None  # under LODO, the held-out corpus, or MIXED
    seen_corpora: list[str]  # the corpora whose labels train or validate
    scale: Scale  # of the model
    partitions: list[Partition]  # several in a cross-validation
    notes: list[str]  # for the report
    # Both enter the cell key when set.
    partition_digest: str | None  # set if leak detection changed the partitions
    fold_unit: str | None = None  # set if the folds' grouping is not implied by the corpus's split


def make_cases(pool: Pool, clips: pl.DataFrame, upstream: Upstream) -> list[Case]:
    """`clips` is the pool's, with a `row` for each that can be used, and the columns of `Dataset._mark_leaks`."""
    options = pool.options
    if options.folds is not None:
        return [_create_fold_case(pool, clips.drop_nulls("row").filter(IS_LABELED), options.folds, upstream)]
    if options.protocol != "lodo":
        return [_create_split_case(pool, clips, None, upstream)]
    if len(pool.nonempty_corpora) < 2:
        raise TooFewLabelsError(
            f"--protocol lodo needs two corpora with scores, and has {len(pool.nonempty_corpora)}. Add a corpus, or "
            "omit --protocol."
        )
    names = [name for name in pool.nonempty_corpora if name in (options.held_out_corpora or pool.nonempty_corpora)]
    return [_create_split_case(pool, clips, name, upstream) for name in [*names, MIXED]]


def make_partition(train: pl.DataFrame, val: pl.DataFrame, test: pl.DataFrame) -> Partition:
    train_rows, val_rows, test_rows = (clips["row"].to_numpy().astype(np.int64) for clips in (train, val, test))
    return Partition(train_rows, train["target"].to_numpy(writable=True), val_rows, test_rows)


def _create_split_case(pool: Pool, clips: pl.DataFrame, name: str | None, upstream: Upstream) -> Case:
    test_only = [revision.name for revision in pool.unseen]
    if name and name != MIXED:
        test_only.insert(0, name)
    is_test_only = pl.col("source").is_in(test_only)
    clips = clips.with_columns(split=pl.when(is_test_only).then(pl.lit("test")).otherwise("split"))
    # Before unused clips are dropped, so that a test clip excludes its copies even if it is not scored.
    clips = clips.with_columns(
        is_used=is_in_latest_split("cluster").fill_null(False),
        is_exact_duplicate=~is_in_latest_split("digest").fill_null(False),
    )
    clips = clips.drop_nulls("row").filter(IS_LABELED)
    train, val, test = (clips.filter("is_used", split=split) for split in SPLITS)
    tuning_overlap = pl.concat([val.filter(_IS_TRAINED_ON), test.filter(_IS_TUNING_CLIP)])
    val, test = _exclude_tuning_clips(val, test, upstream)
    leak_notes = _describe_tuning_overlap(upstream, tuning_overlap, test, clips.filter(_IS_TUNING_CLIP))
    leak_notes += _describe_clips(
        f"Left out, as a copy at another gain or sample rate is held out (found with {upstream.backbone})",
        clips.filter(~pl.col("is_used"), ~pl.col("is_exact_duplicate")),
    )
    seen = sorted({*train["source"].unique(), *val["source"].unique()})
    unmerged_count = len(train)
    if pool.is_pooled:
        train = train.group_by("digest", maintain_order=True).agg(pl.first("row"), pl.mean("target"))
    if len(train) < 2 or len(val) < 2:
        corpora = ", ".join(member for member in pool.nonempty_corpora if member not in test_only) or pool.name
        exclusion = f", apart from that of {', '.join(test_only)}" if test_only else ""
        remedy = "" if test_only or pool.is_pooled else ", or pass --folds to cross-validate"
        causes = " ".join([*pool.filter_notes, *leak_notes])
        raise TooFewLabelsError(
            f"{corpora} has {len(train)} training and {len(val)} validation clips of distinct audio{exclusion}, and a "
            f"model needs two of each. Add clips to those splits{remedy}. {causes}".strip()
        )

    seen_test = test.filter(pl.col("source").is_in(seen))
    origin = f"Trained on {', '.join(seen)}, with " if pool.is_pooled else ""
    notes = [f"{origin}{len(train):,} training, {len(val):,} validation and {len(seen_test):,} test clips."]
    notes += pool.describe_splits(seen)
    if systems := set(seen_test["system_key"].drop_nulls()):
        notes.append(_describe_system_overlap(systems, clips.filter("is_used", split="train")))
    if untested := sorted(set(seen).difference(seen_test["source"].unique())):
        notes.append(
            f"With no test clips, the metrics of {', '.join(untested)} are optimistic: the validation clips also "
            "selected and calibrated the models."
        )
    if tested := [corpus for corpus in test_only if corpus not in pool.unscored_corpora]:
        sizes = ", ".join(f"{corpus} ({format_count(len(test.filter(source=corpus)), 'clip')})" for corpus in tested)
        if clips.filter(_IS_TUNING_CLIP, is_test_only).is_empty():
            notes.append(f"Used only for testing, with all clips: {sizes}.")
        else:
            name_of_weights = upstream.prior_name or upstream.backbone
            notes.append(f"Unseen by the head, but not by the {upstream.noun} {name_of_weights}: {sizes}.")
    scales = {revision.scale for revision in pool.members if revision.name in seen}
    if len(scales) > 1:
        notes.append("Each corpus's metrics are on its own scale. The overall ones, and the models, are on 1 to 5.")
    notes += pool.scale_notes
    if merged_count := unmerged_count - len(train):
        notes.append(f"Merged with the same audio in training, labels averaged: {format_count(merged_count, 'clip')}.")
    notes += _describe_clips("Left out, as the same audio is in another split", clips.filter("is_exact_duplicate"))
    partitions = [make_partition(train, val, test)]
    partition_digest = _compute_partition_digest(partitions) if leak_notes else None
    return Case(name, seen, get_common_scale(scales), partitions, notes + leak_notes, partition_digest)


def _create_fold_case(pool: Pool, clips: pl.DataFrame, fold_count: int, upstream: Upstream) -> Case:
    """Each fold is tested once and validates once. Units that a tuned backbone saw entirely always train."""
    (revision,) = pool.members
    grouping = pool.groupings[revision.name]
    # Without the corpus prefix, so that --name does not change the folds. Near duplicates share a fold by clip.
    unit = pl.col("unit").str.strip_prefix(f"{revision.name}/")
    clips = clips.with_columns(unit=pl.when(unit == pl.col("digest")).then("cluster").otherwise(unit))
    testable = clips.filter(~_IS_TUNING_CLIP)
    units = sorted(set(testable["unit"]), key=lambda unit: compute_digest(unit.encode()))
    is_tuned = len(testable) < len(clips)
    if is_tuned and testable.is_empty():
        raise _create_leak_error(upstream, f"every clip of {revision.name}")
    if not 3 <= fold_count <= min(len(units), len(testable) // 2):
        subject = f"--folds cannot be {fold_count} for the {format_count(len(units), grouping.name)} of {revision.name}"
        remedy = "Pass at least 3, and few enough that each fold has two clips."
        if is_tuned:
            subject += f" that {upstream.name} was not {upstream.verb} on"
            raise TuningLeakError(f"{subject}. {remedy} {upstream.remedy}")
        raise TooFewLabelsError(f"{subject}. {remedy}")
    folds = {unit: index % fold_count for index, unit in enumerate(units)}
    clips = clips.with_columns(fold=pl.col("unit").replace_strict(folds, default=-1))
    offset = _select_validation_offset(clips, fold_count)
    partitions = [_create_fold(clips, fold, (fold + offset) % fold_count) for fold in range(fold_count)]
    if any(len(rows.train) < 2 or not len(rows.val) for rows in partitions):
        raise TooFewLabelsError(
            f"--folds cannot be {fold_count}: too many clips of {revision.name} share their audio. Remove the copies, "
            "or omit --folds."
        )

    extent = f"{len(testable):,} of the" if is_tuned else "all"
    notes = [
        f"{fold_count}-fold cross-validation by {grouping.name} over {extent} {len(clips):,} clips.",
        describe_generalization(grouping.name),
        "Each fold selects its own layer and epoch; the layer shown is that of the saved model, refitted on all clips.",
        "Every clip also validates in one fold, so the best method's metrics are slightly optimistic.",
        *pool.scale_notes,
    ]
    tuning_clips = clips.filter(_IS_TUNING_CLIP)
    notes += _describe_tuning_overlap(upstream, tuning_clips, testable, tuning_clips)
    near_duplicates = clips.filter(pl.col("digest").n_unique().over("cluster") > 1)
    notes += _describe_clips(
        "Never trained on while their copies at another gain or sample rate are held out "
        f"(found with {upstream.backbone})",
        near_duplicates,
    )
    has_exclusions = is_tuned or len(near_duplicates) > 0 or offset != 1
    partition_digest = _compute_partition_digest(partitions) if has_exclusions else None
    fold_unit = None if grouping.is_implied_by(revision.split_by, clips) else grouping.name
    return Case(None, [revision.name], revision.scale, partitions, notes, partition_digest, fold_unit)


def _create_fold(clips: pl.DataFrame, test_fold: int, validation_fold: int) -> Partition:
    in_test, in_validation = pl.col("fold") == test_fold, pl.col("fold") == validation_fold
    has_test_copy, has_held_out_copy = in_test.any().over("cluster"), (in_test | in_validation).any().over("cluster")
    validation = clips.filter(in_validation, ~has_test_copy, ~_IS_TUNING_CLIP)
    return make_partition(clips.filter(~has_held_out_copy), validation, clips.filter(in_test, ~_IS_TUNING_CLIP))


def _select_validation_offset(clips: pl.DataFrame, fold_count: int) -> int:
    """Fold `i + offset` validates for fold `i`. The offset is 1 unless that pairs a fold with mostly its copies."""
    clips = clips.filter(~_IS_TUNING_CLIP).select("fold", "cluster")
    for offset in range(1, fold_count):
        excluded = clips.unique().with_columns(fold=(pl.col("fold") + offset) % fold_count, is_excluded=True)
        marked = clips.join(excluded, on=["fold", "cluster"], how="left")
        if marked.group_by("fold").agg(pl.col("is_excluded").is_not_null().mean())["is_excluded"].le(0.5).all():
            return offset
    return 1


def _exclude_tuning_clips(
    val: pl.DataFrame, test: pl.DataFrame, upstream: Upstream
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Clips that only selected the backbone may validate again."""
    clean_validation, clean_test = val.filter(~_IS_TRAINED_ON), test.filter(~_IS_TUNING_CLIP)
    for split_name, before, after in [("test", test, clean_test), ("validation", val, clean_validation)]:
        if empty_corpora := sorted(set(before["source"]).difference(after["source"])):
            raise _create_leak_error(upstream, f"every {split_name} clip of {', '.join(empty_corpora)}")
    return clean_validation, clean_test


def _create_leak_error(upstream: Upstream, description: str) -> TuningLeakError:
    subject = f"{upstream.name} was {upstream.verb} on {description}"
    return TuningLeakError(f"{subject}, so none of them is held out. {upstream.remedy}")


def _describe_system_overlap(test_systems: set[str], train: pl.DataFrame) -> str:
    shared_count, count = len(test_systems.intersection(train["system_key"])), len(test_systems)
    if not shared_count:
        return "No test system occurs in training."
    if count == 1:
        return "The only test system also occurs in training."
    subject = f"All {count:,}" if shared_count == count else f"{shared_count:,} of the {count:,}"
    return f"{subject} test systems also occur{'s' * (shared_count == 1)} in training."


def _describe_clips(heading: str, clips: pl.DataFrame) -> list[str]:
    if clips.is_empty():
        return []
    return [f"{heading}: {format_count(len(clips), 'clip')} ({format_truncated_list(clips['key'], 3)})."]


def _describe_tuning_overlap(
    upstream: Upstream, excluded: pl.DataFrame, test: pl.DataFrame, tuning_clips: pl.DataFrame
) -> list[str]:
    if excluded.is_empty():
        return []
    subject = f"{upstream.name} was {upstream.verb}"
    notes = [
        f"{subject} on {format_count(len(excluded), 'clip')} that would otherwise be held out "
        f"({format_truncated_list(excluded['key'], 3)}). Its metrics leave them out, so they are on other clips "
        f"than those of {upstream.alternative}."
    ]
    if shared_systems := set(test["system_key"].drop_nulls()).intersection(tuning_clips["system_key"]):
        notes.append(f"{subject} on other clips of {format_count(len(shared_systems), 'test system')}.")
    return notes


def _compute_partition_digest(partitions: list[Partition]) -> str:
    splits = [split.tolist() for rows in partitions for split in (rows.train, rows.val, rows.test)]
    return compute_digest(encode_canonical_json(splits))
