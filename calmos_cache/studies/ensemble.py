"""`--method ensemble`: for each case, target and seed, a weighted mean of the run's other cells."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter

import numpy as np
import polars as pl
from msgspec.structs import replace

from calmos_cache.common.errors import CalmosError
from calmos_cache.evaluation.entries import group_by_key
from calmos_cache.evaluation.results import SCALE_COLUMNS
from calmos_cache.models.composite import save_ensemble
from calmos_cache.models.config import FeatureProvenance
from calmos_cache.models.methods import ENSEMBLE
from calmos_cache.models.stacking import cross_fit_weights, fit_weights
from calmos_cache.models.uncertainty import fit_residual_interval
from calmos_cache.studies.cells import Cells, finish_cells
from calmos_cache.studies.plan import Plan
from calmos_cache.studies.records import CellDetails, CellKey, Record
from calmos_cache.training.recipes import Recipe

_CLIP_KEY = ["corpus", "split", "id"]


@dataclass(frozen=True)
class Ensemble:
    """The ensembles of one case and target. A seed's ensemble has that seed's networks, and the closed-form methods."""

    members: Sequence[Cells]
    key: CellKey
    stem: str

    def list_missing_seeds(self, finished_names: Container[str]) -> list[int]:
        networks = (cells for cells in self.members if not cells.implementation.is_closed_form)
        return [
            seed for seed in next(networks, self.members[0]).seeds if f"{self.stem}_seed{seed}" not in finished_names
        ]

    def list_member_names(self, seed: int) -> list[str]:
        return [cells.format_name(0 if cells.implementation.is_closed_form else seed) for cells in self.members]

    def supersedes(self, record: Record) -> bool:
        """Whether `record` has this ensemble's name, under any seed, but other members."""
        return record.stem == self.stem and record.details.members != self.list_member_names(record.seed)


def plan_ensembles(plan: Plan, finished_names: Container[str], jobs: Sequence[Cells]) -> Iterator[Ensemble]:
    """The members are the planned cells whose every seed is finished or in `jobs`. Raises CalmosError for too few."""
    if not plan.has_ensemble:
        return
    pending_stems = {cells.stem for job in jobs for cells in (job, *job.siblings)}
    available = [
        cells
        for cells in plan.cells
        if cells.stem in pending_stems or all(cells.format_name(seed) in finished_names for seed in cells.seeds)
    ]
    for members in group_by_key(available, lambda cells: (cells.key.trained_on, cells.key.case, cells.key.target)):
        members.sort(key=lambda cells: cells.stem)  # so that the order of the arguments changes nothing
        if len(members) < 2:
            raise CalmosError(
                f"--method {ENSEMBLE} needs two members, and has only {members[0].stem}. Add a method or a backbone, "
                f"or pass {ENSEMBLE} alone for the default methods."
            )
        key = _create_key(plan, members)
        yield Ensemble(members, key, plan.stems.assign_stem(key))


def _create_key(plan: Plan, members: Sequence[Cells]) -> CellKey:
    feature_sets = {entry.id: entry for cells in members for entry in cells.dataset.feature_sets}.values()
    by_name = dict(sorted((plan.format_backbone_name(entry.name, entry.id), entry) for entry in feature_sets))
    backbone = "+".join(by_name)
    return replace(
        members[0].key,
        backbone=backbone,
        backbone_names=[entry.name for entry in by_name.values()],
        feature_sets=[entry.id for entry in by_name.values()],
        method=ENSEMBLE,
        variant="",
        recipe=Recipe(plan.recipe.name, select=plan.recipe.select, calibration="none"),
        partition=next((cells.key.partition for cells in members if cells.key.backbone == backbone), None),
        max_layer=None,
        prior=None,
        head=None,
    )


def run_ensemble(ensemble: Ensemble, seed: int, records: Mapping[str, Record]) -> Record:
    """Fit and save one seed's ensemble. `records` has its members, by name."""
    start_time, cells = perf_counter(), ensemble.members[0]
    members = [records[name] for name in ensemble.list_member_names(seed)]
    clips, scores = _align_predictions(cells, members)

    is_val, folds = (clips["split"] == "val").to_numpy(), clips["fold"].to_numpy()
    val = clips.filter(is_val)
    low, high = val.select(SCALE_COLUMNS).to_numpy().T
    gains = np.ptp(cells.case.scale) / (high - low)  # to the model's scale, on which pooled corpora weigh alike
    errors = (scores[is_val] - val["mos"].to_numpy()[:, None]) * gains[:, None]
    units = val["unit"].to_numpy()

    # Another fold's validation clips are this fold's test clips, so each fold has its own weights.
    clip_weights = np.empty(scores.shape)
    for fold in np.unique(folds):
        rows = folds[is_val] == fold
        clip_weights[(folds == fold) & ~is_val] = fit_weights(errors[rows])
        clip_weights[(folds == fold) & is_val] = cross_fit_weights(errors[rows], units[rows])
    predictions = clips.drop("fold").with_columns(prediction=(clip_weights * scores).sum(1).round(6))

    weights = fit_weights(errors)
    details = _create_details(members, weights, perf_counter() - start_time)
    name, notes = f"{ensemble.stem}_seed{seed}", [*cells.case.notes, *_describe_exclusions(members, clips)]
    record = Record(name, ensemble.key, seed, None, details, notes, predictions, [], members[0].target_index)
    interval = fit_residual_interval((clip_weights[is_val] * errors).sum(1), units)

    out, used = cells.output_directory, np.flatnonzero(weights)
    directories = [out / members[index].model_path for index in used]
    description, metrics = record.describe_model(), record.seen_metrics
    save_ensemble(out / record.model_path, directories, weights[used].tolist(), 0, description, metrics, interval)
    finish_cells(out, cells.dataset.pool, [record])
    return record


def _align_predictions(first_cells: Cells, members: Sequence[Record]) -> tuple[pl.DataFrame, np.ndarray]:
    """Return the clips that all members hold out, with the first one's `fold`, and their scores [clips, members].

    Backbones may exclude different clips, such as the near duplicates that each finds.
    """
    folds = first_cells.held_out_clips.select("split", "id", "fold", corpus="source")
    clips = members[0].predictions.join(folds, on=_CLIP_KEY, maintain_order="left")
    names = [f"member{index}" for index in range(len(members))]
    for name, member in zip(names, members, strict=True):
        scores = member.predictions.select(*_CLIP_KEY, pl.col("prediction").alias(name))
        clips = clips.join(scores, on=_CLIP_KEY, maintain_order="left")
    return clips.drop(names), clips.select(names).to_numpy()


def _create_details(members: Sequence[Record], weights: np.ndarray, seconds: float) -> CellDetails:
    first = members[0].details
    return CellDetails(
        revisions=first.revisions,
        revision=first.revision,
        pinned=first.pinned,
        scale=first.scale,
        features_from=FeatureProvenance(),
        device="cpu",
        seconds=round(seconds, 2),
        members=[member.name for member in members],
        weights=weights.round(6).tolist(),
    )


def _describe_exclusions(members: Sequence[Record], clips: pl.DataFrame) -> list[str]:
    test_count = len(clips.filter(split="test"))
    if all(len(member.predictions.filter(split="test")) == test_count for member in members):
        return []
    return [f"The ensemble is tested on the {test_count:,} clips that all of its members are tested on."]
