"""A cell is one case, target, backbone, method and seed. Running one saves its model and a record of its results."""

import shutil
import time
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np
import polars as pl
import torch

from calmos_cache import __version__
from calmos_cache.common.clip_usage import ClipUsage
from calmos_cache.common.digests import compute_digest, encode_canonical_json
from calmos_cache.common.precision import Precision
from calmos_cache.common.progress import ProgressCallback, scale_progress, track_progress
from calmos_cache.evaluation.results import OVERALL, SCALE_COLUMNS, score_layers
from calmos_cache.models.composite import save_multi_target
from calmos_cache.models.config import FeatureProvenance
from calmos_cache.models.methods import Method
from calmos_cache.models.serialization import SharedFiles, save_model
from calmos_cache.runtime.devices import select_float64_device, use_device
from calmos_cache.runtime.torch_modes import enable_training
from calmos_cache.studies.cases import Case, Partition, make_partition
from calmos_cache.studies.datasets import Dataset, build_validation_ratings, get_statistics_version, select_rows
from calmos_cache.studies.layer_intervals import compute_layer_intervals
from calmos_cache.studies.options import MIXED
from calmos_cache.studies.pools import Pool
from calmos_cache.studies.records import CellDetails, CellKey, LayerRow, Record, write_record
from calmos_cache.studies.targets import get_primary_target, list_shared_targets
from calmos_cache.training.calibration import adapt_calibration
from calmos_cache.training.recipes import Recipe
from calmos_cache.training.task import FitResult, FixedSettings, TrainingTask, TuningInputs, calibrate_outputs

STATE_DIRECTORY = "state"  # in --out
_FEW_TRAINING_CLIPS = 500


@dataclass(frozen=True)
class InitialProbe:
    """The trained probe that fine-tuning starts from."""

    weights_digest: str
    note: str


@dataclass(frozen=True)
class Cells:
    """The cells of one case, target, backbone and method. Their seeds run together, on one device."""

    dataset: Dataset
    case: Case
    method: str
    implementation: Method  # of `method`
    recipe: Recipe
    seeds: Sequence[int]
    output_directory: Path
    tuning: TuningInputs | None = None
    max_layer: int | None = None
    initial_probe: InitialProbe | None = None
    stem: str = ""  # of the file names; `Plan` assigns it
    siblings: Sequence["Cells"] = ()  # of other targets, which this job fits with the same factorizations

    @cached_property
    def key(self) -> CellKey:
        dataset, pool = self.dataset, self.dataset.pool
        first_digest, *other_digests = pool.digests.values()
        where, unseen, folds = pool.shared_settings
        return CellKey(
            corpus="+".join(self.case.seen_corpora),
            labels=compute_digest(encode_canonical_json(pool.digests)) if other_digests else first_digest,
            trained_on=pool.name,
            protocol=pool.options.protocol,
            case=self.case.name,
            corpora=pool.digests,
            where=where,
            unseen=unseen,
            folds=folds,
            backbone=dataset.backbone,
            backbone_names=[feature_set.name for feature_set in dataset.feature_sets],
            feature_sets=[feature_set.id for feature_set in dataset.feature_sets],
            method=self.method,
            variant=self._format_variant(),
            recipe=self.recipe,
            partition=self.case.partition_digest,
            fold_unit=self.case.fold_unit,
            start=self.initial_probe.weights_digest if self.initial_probe else None,
            version=__version__,
            statistics=get_statistics_version(self.held_out_clips, self.recipe.calibration),
            max_layer=self.max_layer,
            prior=dataset.prior.entry if dataset.prior else None,
            head=self.implementation.fingerprint,
            target=pool.target,
        )

    @property
    def held_out_clips(self) -> pl.DataFrame:
        return self.dataset.select_held_out_clips(self.case)

    @property
    def model_stem(self) -> str:
        """The same for every target."""
        return self.key.get_model_stem(self.stem)

    def _format_variant(self) -> str:
        applies = {
            f"layer {self.recipe.layer}": self.recipe.layer not in (None, self.dataset.layer_count - 1),
            f"max layer {self.max_layer}": self.max_layer is not None,
            "adapted": self.dataset.prior is not None,
        }
        return ", ".join(label for label, is_set in applies.items() if is_set)

    @property
    def frame_layers(self) -> tuple[int, ...]:
        return self.implementation.get_frame_layers(self.dataset.layer_count, self.recipe)

    @property
    def feature_provenance(self) -> FeatureProvenance:
        """Of the cached features that the method reads. Raises NotCachedError."""
        if self.implementation.is_fine_tuning:
            return FeatureProvenance()
        return self.dataset.get_feature_provenance(self.frame_layers)

    @property
    def notes(self) -> list[str]:
        notes = [*self.case.notes, *self.dataset.notes, *([self.initial_probe.note] if self.initial_probe else [])]
        if prior := self.dataset.prior:
            notes.append(f"The methods marked adapted use {prior.entry.name} as their prior.")
            if self._last_layer != self.max_layer:
                notes.append(f"The prior reads up to layer {self._last_layer}, so scoring computes those layers too.")
        if not self.implementation.is_closed_form and len(self.case.partitions[0].train) < _FEW_TRAINING_CLIPS:
            notes.append(f"Fewer than {_FEW_TRAINING_CLIPS} training clips are too few to judge the neural methods.")
        recipe = self.recipe
        peaks = {recipe.get_peak_lr(recipe.count_epoch_steps(len(rows.train))) for rows in self.case.partitions}
        if max(peaks) > recipe.lr:
            rates = " or ".join(f"{peak:.3g}" for peak in sorted(peaks))  # folds may differ
            notes.append(f"An epoch has few steps, so the peak learning rate was {rates}, not {recipe.lr:g}.")
        if sampled := self.feature_provenance.sampled:
            subject = f"{self.method} on {self.dataset.backbone}"
            notes.append(f"{subject} read only the {sampled} frames per clip that the cache stores.")
        return notes

    def format_name(self, seed: int) -> str:
        return f"{self.stem}_seed{seed}"

    @property
    def state_directory(self) -> Path | None:
        """For the checkpoints of a long fit, until the job is done. Fine-tuning has a job for each seed."""
        if not (self.tuning or self.frame_layers):
            return None
        job_name = self.format_name(self.seeds[0]) if self.tuning else self.stem
        inputs = [self.key.to_json(), msgspec.to_builtins(self.feature_provenance)]
        digest = compute_digest(encode_canonical_json(inputs))
        return self.output_directory / STATE_DIRECTORY / f"{job_name}_{digest[:12]}"

    def create_task(self, partition: Partition, device: str, fold: int | str) -> TrainingTask:
        features = self.dataset.features
        val, test = (rows[features[0].argsort_by_location(rows)] for rows in (partition.val, partition.test))
        val_ratings = build_validation_ratings(select_rows(self.held_out_clips, "val", val)) if len(val) else None
        recipe = adapt_calibration(self.recipe, val_ratings)
        state = self.state_directory / f"fold-{fold}" if self.state_directory else None
        if state:
            state.mkdir(parents=True, exist_ok=True)
        task = TrainingTask(
            features, partition.train, partition.targets, val, val_ratings, test, recipe, device, {}, self.tuning, state
        )
        return task.limit_layers(self._last_layer)

    def fit_task(
        self, task: TrainingTask, seeds: Sequence[int], report_progress: ProgressCallback
    ) -> Iterator[FitResult]:
        method, prior = self.implementation, self.dataset.prior
        if prior:
            return prior.fit_adapted(method, task, self.max_layer, seeds, report_progress)
        return method.fit(task, seeds, report_progress)

    @property
    def _last_layer(self) -> int | None:
        """That the method or its prior reads, or None without `max_layer`."""
        prior = self.dataset.prior
        return max(self.max_layer, prior.entry.layers[-1]) if prior and self.max_layer is not None else self.max_layer


def merge_target_jobs(jobs: Sequence[Cells]) -> list[Cells]:
    """Merge the jobs that differ only in target and train on the same clips, if their method can share the work."""
    groups: dict[Hashable, list[Cells]] = {}
    for index, cells in enumerate(jobs):
        dataset = cells.dataset
        key: Hashable = index
        if cells.implementation.fit_targets and not dataset.prior:
            rows = [partition.train for partition in cells.case.partitions]
            rows += [dataset.labeled_clips["row"].to_numpy()] if len(rows) > 1 else []  # those of the refit
            key = cells.model_stem, dataset.sibling or dataset, *(values.tobytes() for values in rows)
        groups.setdefault(key, []).append(cells)
    return [replace(first, siblings=siblings) if siblings else first for first, *siblings in groups.values()]


@dataclass(frozen=True)
class _Outcome:
    """One cell's task and fit for each fold, and the fit that is saved."""

    cells: Cells
    tasks: Sequence[TrainingTask]
    fits: Sequence[FitResult]
    final: FitResult


@enable_training()
def run_cells(cells: Cells, device: str) -> list[Record]:
    if cells.implementation.is_closed_form:
        device = str(select_float64_device(device))
    targets, fold_count = [cells, *cells.siblings], len(cells.case.partitions)
    tasks = [
        [target.create_task(partition, device, fold) for fold, partition in enumerate(target.case.partitions)]
        for target in targets
    ]
    has_folds = fold_count > 1
    records = []
    allow_tf32 = cells.recipe.compute_precision != Precision.FP32
    title = cells.model_stem if cells.siblings else cells.stem
    with use_device(device, allow_tf32), track_progress(title, 1) as report_progress:
        report_progress = scale_progress(report_progress, fold_count + has_folds)
        start_time = time.perf_counter()
        by_fold: Iterable[Iterable[list[FitResult]]]
        by_fold = (_fit_targets(cells, fold, cells.seeds, report_progress) for fold in zip(*tasks, strict=True))
        if has_folds:
            by_fold = ([list(map(_release_model, fits)) for fits in by_seed] for by_seed in by_fold)
        for seed, *seed_fits in zip(cells.seeds, *by_fold, strict=True):
            by_target = zip(targets, tasks, zip(*seed_fits, strict=True), strict=True)
            outcomes = [_Outcome(target, target_tasks, fits, fits[0]) for target, target_tasks, fits in by_target]
            if has_folds:
                refit_progress = scale_progress(report_progress, len(cells.seeds))
                (finals,) = _fit_targets(cells, list(map(_create_refit_task, outcomes)), [seed], refit_progress)
                outcomes = [replace(outcome, final=final) for outcome, final in zip(outcomes, finals, strict=True)]
            records += _save_cells(outcomes, seed, (time.perf_counter() - start_time) / len(targets))
            start_time = time.perf_counter()
    if state := cells.state_directory:  # also remove this job's abandoned states from other options
        for directory in state.parent.iterdir():
            if directory.name.rpartition("_")[0] == state.name.rpartition("_")[0]:
                shutil.rmtree(directory)
    return records


def _fit_targets(
    cells: Cells, tasks: Sequence[TrainingTask], seeds: Sequence[int], report_progress: ProgressCallback
) -> Iterable[list[FitResult]]:
    """`tasks` are those of `cells` and its siblings. Return their fits for each seed."""
    if cells.siblings and cells.implementation.fit_targets:
        return [cells.implementation.fit_targets(tasks, report_progress)] * len(seeds)
    return ([fit] for fit in cells.fit_task(tasks[0], seeds, report_progress))


def _save_cells(outcomes: Sequence[_Outcome], seed: int, seconds: float) -> list[Record]:
    cells, records = outcomes[0].cells, [_create_record(outcome, seed, seconds) for outcome in outcomes]
    shared = None if cells.key.target is None else SharedFiles()
    for outcome, record in zip(outcomes, records, strict=True):
        _save_cell_model(outcome, record, shared)
    finish_cells(cells.output_directory, cells.dataset.pool, records)
    return records


def finish_cells(output_directory: Path, pool: Pool, records: Sequence[Record]) -> None:
    """Mark cells as done whose models are saved. They differ only in target, and `pool` is that of any of them."""
    if primary_target := pool.target and get_primary_target(pool.members):
        save_multi_target(output_directory / records[0].model_root, list_shared_targets(pool.members), primary_target)
    for record in records:
        write_record(output_directory, record)


def _save_cell_model(outcome: _Outcome, record: Record, shared: SharedFiles | None) -> None:
    cells, tasks, fits, final = outcome.cells, outcome.tasks, outcome.fits, outcome.final
    directory, prior = cells.output_directory, cells.dataset.prior
    usage = prior.clip_usage if prior else ClipUsage()
    if len(tasks) > 1:  # the refit also trains on a clip that every fold excludes for its copies
        usage |= ClipUsage(frozenset(cells.dataset.labeled_clips["digest"]))
    description, metrics = record.describe_model(), record.seen_metrics
    save_model(directory / record.model_path, tasks, fits, final, description, metrics, usage, shared)


def _release_model(fit: FitResult) -> FitResult:
    return replace(fit, model=torch.nn.Identity(), tuned_backbone=None)


def _create_refit_task(outcome: _Outcome) -> TrainingTask:
    """Train at the layer that was best over all folds, for their median number of epochs."""
    cells, tasks, fits = outcome.cells, outcome.tasks, outcome.fits
    settings: FixedSettings = {}
    pairs = list(zip(tasks, fits, strict=True))
    if layers := fits[0].layer_outputs:
        scores = {n: sum(task.compute_selection_score(fit.layer_outputs[n]) for task, fit in pairs) for n in layers}
        settings["layer"] = max(scores, key=scores.__getitem__)
    if epochs := [fit.details.epoch for fit in fits if fit.details.epoch is not None]:
        settings["epoch"] = int(np.median(epochs))
    clips = cells.dataset.labeled_clips
    task = cells.create_task(make_partition(clips, clips.clear(), clips.clear()), tasks[0].device, "all")
    return replace(task, fixed_settings=settings)


def _create_record(outcome: _Outcome, seed: int, seconds: float) -> Record:
    """Test labels are first read here, after every selection."""
    cells, tasks, fits, final = outcome.cells, outcome.tasks, outcome.fits, outcome.final
    pool, case = cells.dataset.pool, cells.case
    splits = [(split, rows) for task in tasks for split, rows in [("val", task.val), ("test", task.test)]]
    columns = "row", "id", "system", "unit", "split", "mos", "variance", "ratings", "constant_prediction"
    clips = pl.concat(select_rows(cells.held_out_clips, split, rows) for split, rows in splits)
    clips = clips.select(*columns, *SCALE_COLUMNS, corpus="source", seen=pl.col("source").is_in(case.seen_corpora))
    low, high = clips.select(SCALE_COLUMNS).to_numpy().T

    def compute_scores(outputs: list[np.ndarray]) -> pl.Series:
        pairs = zip(tasks, outputs, strict=True)
        fractions = np.concatenate([calibrate_outputs(raw, task.fit_calibration(raw), (0, 1)) for task, raw in pairs])
        return pl.Series((low + fractions * (high - low)).round(6))

    layer_scores = {
        f"prediction:{layer}": compute_scores([fit.layer_outputs[layer] for fit in fits])
        for layer in fits[0].layer_outputs
    }
    clips = clips.with_columns(prediction=compute_scores([fit.outputs for fit in fits]), **layer_scores)
    clips = clips.sort("corpus", pl.col("split") == "test", "row").drop("row")
    seen_corpus = case.seen_corpora[0] if len(case.seen_corpora) == 1 else OVERALL
    tested_corpus = seen_corpus if case.name in (None, MIXED) else case.name
    curve_keys = {(seen_corpus, "val", "utterance"), (tested_corpus, "test", "utterance")}
    layers = [
        LayerRow(
            layer=layer,
            intervals=compute_layer_intervals(scored) if scored.key in curve_keys else None,
            **msgspec.structs.asdict(scored.result),
        )
        for layer, scored in score_layers(clips, list(fits[0].layer_outputs))
    ]
    details = CellDetails(
        revisions={revision.name: revision.id for revision in pool.revisions},
        revision="+".join(revision.id for revision in pool.members if revision.name in case.seen_corpora),
        pinned=[revision.name for revision in pool.revisions if revision.name in pool.pinned],
        scale=case.scale,
        features_from=cells.feature_provenance,
        device=tasks[0].device,
        seconds=round(seconds, 2),
        **msgspec.structs.asdict(final.details),
    )
    predictions = clips.drop(*layer_scores)
    record = Record(cells.format_name(seed), cells.key, seed, final.layer, details, cells.notes, predictions, layers)
    if pool.target is not None:
        record.target_index = list_shared_targets(pool.members).index(pool.target)
    return record
