"""A dataset: a pool with one backbone's features, its cases, and their held-out clips.

Only near-duplicate detection needs the features to be extracted.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import or_

import numpy as np
import polars as pl

from calmos_cache.common.errors import format_count
from calmos_cache.common.precision import Precision
from calmos_cache.evaluation.metrics import MIN_RESAMPLED_UNITS, Ratings, count_effective_units
from calmos_cache.evaluation.results import get_common_scale
from calmos_cache.models.adaptation import Prior
from calmos_cache.models.config import FeatureProvenance
from calmos_cache.models.serialization import BACKBONE_DIRECTORY
from calmos_cache.models.uncertainty import MIN_EXCHANGEABLE_UNITS
from calmos_cache.store.feature_sets import FeatureSet
from calmos_cache.store.features import Features, NotCachedError
from calmos_cache.store.layout import Dtype, FeatureSpec
from calmos_cache.store.revisions import CLIP_SCHEMA, Revision
from calmos_cache.studies.cases import Case, Partition, TooFewLabelsError, Upstream, make_cases
from calmos_cache.studies.duplicates import add_near_duplicates, find_near_duplicates
from calmos_cache.studies.pools import BY_CLIP, IS_LABELED, Pool
from calmos_cache.training.calibration import MIN_ASYMPTOTIC_UNITS, adapt_calibration
from calmos_cache.training.recipes import Recipe
from calmos_cache.training.task import TRAINING_SCALE

_MAX_NEW_SYSTEM_SHARE = 0.1  # of the clips; a split by clip leaves a few rare systems out of training
_STATISTICS_VERSION = 2


@dataclass(frozen=True, eq=False)
class Dataset:
    pool: Pool
    feature_sets: Sequence[FeatureSet]  # several only for summed kernels
    backbone: str  # as the results name it
    precision: Precision | None = None  # the minimum, which also excludes int8 frames; None accepts any
    prior: Prior | None = None  # of every method on this dataset
    sibling: "Dataset | None" = None  # of another target, with the same clips and features, which are then shared
    _held_out_clips: dict[Case, pl.DataFrame] = field(default_factory=dict, init=False)
    _provenances: dict[tuple[int, ...], FeatureProvenance] = field(default_factory=dict, init=False)

    @property
    def layer_count(self) -> int:
        return self.feature_sets[0].layer_count

    @cached_property
    def clips(self) -> pl.DataFrame:
        """The pool's selected and usable clips, in the order of `Features.ids`. Some may lack the target."""
        return self._indexed_clips.drop_nulls("row")

    @cached_property
    def labeled_clips(self) -> pl.DataFrame:
        return self.clips.filter(IS_LABELED)

    def has_same_features(self, other: "Dataset") -> bool:
        """For two datasets of one plan. A filter on scores selects other clips for each target."""
        if self.pool.name != other.pool.name or self.backbone != other.backbone:
            return False
        return self.pool.clips["is_selected"].equals(other.pool.clips["is_selected"])

    @cached_property
    def corpora(self) -> list[str]:
        return sorted(self.clips["source"].unique())

    @cached_property
    def cases(self) -> list[Case]:
        upstream = Upstream(self.backbone, self.prior.entry.name if self.prior else None)
        return make_cases(self.pool, self._mark_leaks(self._indexed_clips), upstream)

    @cached_property
    def features(self) -> list[Features]:
        """They contain no scores, so no method can read a test label."""
        if self.sibling:
            return self.sibling.features
        pool = self.pool
        index = self._indexed_clips.filter("is_selected")
        index = index.with_columns(id="key", system="system_key", mos=None, variance=None, ratings=None)
        name, scale = "+".join(pool.digests), get_common_scale(revision.scale for revision in pool.members)
        may_skip = [revision.name for revision in pool.revisions if revision.skip_missing or pool.options.skip_missing]
        index = index.remove(pl.col("row").is_null(), pl.col("source").is_in(may_skip))  # Features rejects the others
        revision = Revision(name, index.select(*CLIP_SCHEMA).cast(CLIP_SCHEMA), scale, None, False)
        minimums = (self.precision, Dtype.FLOAT16) if self.precision else (Precision.INT8, Dtype.INT8)
        return [Features(revision, feature_set, False, *minimums) for feature_set in self.feature_sets]

    def find_uncached_corpora(self, request: FeatureSpec) -> list[str]:
        """Return the corpora that have a clip in `clips` for which the cache cannot satisfy `request`."""
        cached_digests = self.feature_sets[0].index_windows(request).list_digests()
        return sorted(self.clips.filter(~pl.col("digest").is_in(cached_digests))["source"].unique())

    def get_feature_provenance(self, frame_layers: tuple[int, ...]) -> FeatureProvenance:
        """Describe the cached frames of `frame_layers` or, if that is empty, the means. Raises NotCachedError."""
        if self.sibling:
            return self.sibling.get_feature_provenance(frame_layers)
        if frame_layers in self._provenances:
            return self._provenances[frame_layers]
        if frame_layers:
            reader = self.features[0].create_frame_reader(frame_layers)
            precisions = sorted({spec.precision.value for spec in reader.spec_counts})
            provenance = FeatureProvenance(frames=precisions, sampled=reader.sampled, dtype=reader.dtype)
        else:
            provenance = FeatureProvenance(means=[features.sources for features in self.features])
        return self._provenances.setdefault(frame_layers, provenance)

    @cached_property
    def notes(self) -> list[str]:
        notes = [*self.pool.filter_notes, *self.pool.target_notes, *self.unverified_backbone_notes]
        if pinned := [revision.reference for revision in self.pool.revisions if revision.name in self.pool.pinned]:
            notes.append(
                f"The labels are from a table or a revision id, and may not be the cache's current ones: "
                f"{', '.join(pinned)}."
            )
        if len(sources := self.features[0].sources) > 1:
            mix = " and ".join(f"{kind} for {format_count(count, 'clip')}" for kind, count in sources.items())
            notes.append(f"The features of {self.feature_sets[0].name} mix precisions: {mix}.")
        if unusable_count := len(self.pool.clips.filter("is_selected")) - len(self.clips):
            notes.append(f"Left out for lack of usable audio: {format_count(unusable_count, 'clip')}.")
        if count := len(self.clips.filter(~IS_LABELED, ~pl.col("source").is_in(self.pool.unscored_corpora))):
            notes.append(f"Left out for lack of a score for this target: {format_count(count, 'clip')}.")
        unknown = pl.col("system").is_null()
        if count := len(self.labeled_clips.filter(unknown, ~unknown.all().over("source"))):
            notes.append(
                f"The labels name no system for {format_count(count, 'clip')}, so a split with such a clip has no "
                "system-level metrics."
            )
        return notes

    @property
    def unverified_backbone_notes(self) -> list[str]:
        """`finetune` saves to MODEL/backbone, so a feature set of that name should know its training clips."""
        return [
            f"{entry.reference} may be fine-tuned, but the cache has no record of its training clips, so they may be "
            "scored as held out. To record them, run extract again with --backbone MODEL/backbone."
            for entry in self.feature_sets
            if entry.name == BACKBONE_DIRECTORY and not entry.hub_id and not entry.training_clip_digests
        ]

    def validate_selection_metric(self, case: Case, select: str) -> None:
        """Reject a metric that is undefined even for perfect predictions, since it cannot select anything."""
        by_fold = [partition.val for partition in case.partitions]
        # Adaptation selects nothing within a fold, whose few scores may all be equal.
        for rows in [np.concatenate(by_fold)] if self.prior else by_fold:
            ratings = build_validation_ratings(self.clips[rows])
            lacks_systems = select.startswith("system") and "system" not in ratings.levels
            if lacks_systems or ratings.compute_selection_score(ratings.mos, select) == -np.inf:
                raise TooFewLabelsError(
                    f"--select {select} is undefined on the validation clips of {', '.join(case.seen_corpora)}: "
                    "they have too few systems or distinct scores. Pass --select mse."
                )

    def select_held_out_clips(self, case: Case) -> pl.DataFrame:
        """Return a row for each fold and held-out clip, with the clip's `unit` and `constant_prediction`."""
        if case in self._held_out_clips:
            return self._held_out_clips[case]
        folds = [_select_fold(self.clips, rows, fold) for fold, rows in enumerate(case.partitions)]
        split_by_clip = [name for name, grouping in self.pool.groupings.items() if grouping == BY_CLIP]
        source, system = pl.col("source"), pl.col("system")
        # The errors of one system's clips are correlated, unless the model has learned that system's mean score.
        has_new_systems = pl.col("is_new_system").mean() > _MAX_NEW_SYSTEM_SHARE
        has_many_systems = system.drop_nulls().n_unique() >= MIN_RESAMPLED_UNITS
        uses_systems = source.is_in(split_by_clip) & (has_new_systems | has_many_systems).over("source", "split")
        system_unit = pl.when(uses_systems).then(source + "/" + system)
        clips = pl.concat(folds).with_columns(unit=pl.coalesce(system_unit, "unit"))
        return self._held_out_clips.setdefault(case, clips)

    def _mark_leaks(self, clips: pl.DataFrame) -> pl.DataFrame:
        """Add `cluster`, which a clip shares with its exact and near duplicates, and two flags for the cluster.

        `is_tuning_clip`: a backbone or the prior was trained or selected on it. `is_trained_on`: trained on it.
        """
        usage = reduce(or_, (feature_set.clip_usage for feature_set in self.feature_sets))
        if self.prior:
            usage |= add_near_duplicates(self.prior.clip_usage, self.features[0])
        digest = pl.col("digest")
        return clips.with_columns(cluster=digest.replace(self._representatives)).with_columns(
            is_tuning_clip=digest.is_in(usage.trained | usage.validated).any().over("cluster"),
            is_trained_on=digest.is_in(usage.trained).any().over("cluster"),
        )

    @cached_property
    def _representatives(self) -> dict[str, str]:
        """Near duplicates are searched among all clips, whichever targets they have."""
        try:
            return self.sibling._representatives if self.sibling else find_near_duplicates(self.features)
        except NotCachedError:  # a plan made before extraction only validates and estimates; it is made again to run
            return {}

    @cached_property
    def _indexed_clips(self) -> pl.DataFrame:
        is_used = pl.col("is_selected") & ~self.feature_sets[0].is_unusable()
        return self.pool.clips.with_columns(row=pl.when(is_used).then(is_used.cum_sum() - 1))


def select_rows(held_out_clips: pl.DataFrame, split: str, rows: np.ndarray) -> pl.DataFrame:
    """Return the clips at `rows` of `Dataset.clips`, in that order."""
    clips = held_out_clips.filter(split=split)
    indices = pl.DataFrame({"row": rows}, schema={"row": clips.schema["row"]})
    return indices.join(clips, on="row", how="left", maintain_order="left", validate="1:1")


def get_statistics_version(held_out_clips: pl.DataFrame, calibration: str) -> int | None:
    """Return `CellKey.statistics`, which is set only if a small-sample or pooling rule affects the cell's numbers.

    The finished results of other cells thus stay valid when those rules change.
    """
    clips, recipe = held_out_clips.filter(split="val"), Recipe(calibration=calibration)
    calibrates_on_few_units = calibration != "none" and any(
        fold.effective_unit_count < MIN_ASYMPTOTIC_UNITS or adapt_calibration(recipe, fold) != recipe
        for fold in map(build_validation_ratings, clips.partition_by("fold"))
    )
    units = clips["unit"]
    is_clustered = not units.is_unique().all()
    has_few_clusters = is_clustered and count_effective_units(units.rank("dense").to_numpy()) < MIN_EXCHANGEABLE_UNITS
    has_custom_units = is_clustered and not units.equals(clips["source"] + "/" + clips["system"])
    is_pooled = clips["source"].n_unique() > 1
    return _STATISTICS_VERSION if calibrates_on_few_units or has_few_clusters or has_custom_units or is_pooled else None


def build_validation_ratings(clips: pl.DataFrame) -> Ratings:
    """`clips` are rows of `Dataset.clips` or of `select_held_out_clips`. Scores are on the training scale."""
    return Ratings(clips["target"].to_numpy(), *(clips[name].to_list() for name in ("system_key", "unit", "source")))


def _select_fold(clips: pl.DataFrame, rows: Partition, fold: int) -> pl.DataFrame:
    train = clips["source", "system_key", "target"][rows.train]
    held_out = pl.concat(
        clips[indices].with_columns(split=pl.lit(split)) for split, indices in [("val", rows.val), ("test", rows.test)]
    )
    # A corpus that did not train gets the mean of those that did.
    corpus_means = dict(train.group_by("source").agg(pl.mean("target")).rows())
    mean_target = pl.col("source").replace_strict(corpus_means, default=train["target"].mean())
    scale_share = (mean_target - TRAINING_SCALE[0]) / (TRAINING_SCALE[1] - TRAINING_SCALE[0])
    scale_width = pl.col("scale_high") - pl.col("scale_low")
    constant_prediction = (pl.col("scale_low") + scale_share * scale_width).round(6)
    is_new_system = ~pl.col("system_key").is_in(train["system_key"].drop_nulls().unique().implode()).fill_null(True)
    return held_out.with_columns(fold=fold, is_new_system=is_new_system, constant_prediction=constant_prediction)
