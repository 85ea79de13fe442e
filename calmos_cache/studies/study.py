"""Running plans in one output directory. Earlier results are reused if they are compatible, otherwise archived."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from calmos_cache.common.archive import archive_paths
from calmos_cache.common.arguments import StrPath, resolve_path
from calmos_cache.common.errors import CalmosError, format_count
from calmos_cache.common.outputs import STUDY_REPORT_NAMES, open_output_directory, validate_output_directory
from calmos_cache.common.progress import log
from calmos_cache.models.composite import TARGETS_DIRECTORY, get_target_directory, save_multi_target
from calmos_cache.models.config import MultiTargetConfig
from calmos_cache.models.custom_method import CustomMethod
from calmos_cache.models.methods import ENSEMBLE, get_method_sort_key
from calmos_cache.models.serialization import CARD_FILE, CONFIG_FILE, WEIGHTS_FILE, read_config
from calmos_cache.runtime.workers import Workers
from calmos_cache.store.features import NotCachedError
from calmos_cache.store.revisions import Revision
from calmos_cache.studies.cases import TuningLeakError
from calmos_cache.studies.cells import STATE_DIRECTORY, Cells, run_cells
from calmos_cache.studies.datasets import Dataset, get_statistics_version
from calmos_cache.studies.ensemble import plan_ensembles, run_ensemble
from calmos_cache.studies.options import MIXED
from calmos_cache.studies.plan import Plan
from calmos_cache.studies.pools import Pool, compute_filtered_digest
from calmos_cache.studies.records import CellKey, Record, read_records
from calmos_cache.studies.report import write_report
from calmos_cache.studies.results import PublishedMetrics, Results, RunSettings
from calmos_cache.studies.targets import list_shared_targets, select_labels

_MAX_WRITE_FRACTION = 0.1  # of the run time; rewriting all tables after every cell would take quadratic time


def select_reusable_results(records: Sequence[Record], plan: Plan) -> list[Record]:
    """Return the records that may be shown together with the plan's.

    All records in an output directory have the same filters, unseen corpora and folds, one set of labels for each
    corpus and target, and one pool. Under each protocol, a method has one recipe, one `max_layer` and, for each
    target, one prior. A custom head has one version of its code under all protocols.
    """
    planned = {cells.stem: cells for cells in plan.cells}
    revisions = {revision.name: revision for pool in plan.pools for revision in pool.all_revisions}
    pool_corpora = {pool.name: pool.digests.keys() for pool in plan.pools}
    settings_by_method = {cells.method: _get_method_settings(cells.key) for cells in plan.cells}
    priors = {(cells.method, cells.key.target): cells.key.prior for cells in plan.cells}
    has_targets = {cells.model_stem: cells.key.target is not None for cells in plan.cells}

    @cache
    def load_current(corpus: str) -> Revision | None:
        return plan.cache.load_history(corpus).get_current()

    @cache
    def has_labels(corpus: str, target: str | None, digest: str, is_pinned: bool) -> bool:
        try:
            revision = revisions.get(corpus) or (None if is_pinned else load_current(corpus))
        except CalmosError:
            return False
        if not revision:  # removing a corpus does not invalidate its results
            return True
        return compute_filtered_digest(select_labels(revision, target), plan.options.conditions) == digest

    def has_target(key: CellKey) -> bool:
        """A planned pool must still have the target, even if another one has the same scores."""
        members = next((pool.members for pool in plan.pools if pool.name == key.trained_on), None)
        return key.target is None or members is None or key.target in list_shared_targets(members)

    def is_reusable(record: Record) -> bool:
        key = record.key
        if not (plan.out / record.model_path / (CONFIG_FILE if record.details.members else WEIGHTS_FILE)).is_file():
            return False
        if cells := planned.get(record.stem):
            return cells.key == key and _has_same_features(cells, record)
        settings, pinned = _get_method_settings(key), record.details.pinned or ()
        return (
            (key.recipe_method.is_current(key.recipe) if key.recipe_method else key.method == ENSEMBLE)
            and plan.has_same_head(key)
            and plan.pools[0].shared_settings == (key.where, key.unseen, key.folds)
            and plan.has_same_partitions(key)
            and all(has_labels(corpus, key.target, digest, corpus in pinned) for corpus, digest in key.corpora.items())
            and pool_corpora.get(key.trained_on, key.corpora.keys()) == key.corpora.keys()
            and has_target(key)
            and has_targets.get(key.get_model_stem(record.stem), key.target is not None) == (key.target is not None)
            and "+".join(map(plan.format_backbone_name, key.backbone_names, key.feature_sets)) == key.backbone
            and (key.protocol != plan.options.protocol or settings_by_method.get(key.method, settings) == settings)
            and (key.protocol != plan.options.protocol or priors.get((key.method, key.target), key.prior) == key.prior)
        )

    def is_reproducible(record: Record) -> bool:
        method = plan.method_table.get(record.key.method)
        return not isinstance(method, CustomMethod) or method.reproduces_model(plan.out / record.model_path)

    reusable = _upgrade_records(list(filter(is_reproducible, filter(is_reusable, records))), plan, planned)
    names = {record.name for record in reusable}
    return [record for record in reusable if names.issuperset(record.details.members or ())]


def _get_method_settings(key: CellKey) -> tuple[object, ...]:
    return replace(key.recipe, layer=None), key.max_layer


class Study:
    """A context manager that locks `out`. On exit, even by an exception, it writes the tables and the report."""

    def __init__(self, out: StrPath, published: PublishedMetrics | None = None) -> None:
        self.out, self.published = resolve_path(out), published
        validate_output_directory(self.out, "probe")
        self.records = read_records(self.out)
        self.results: Results
        self._settings: RunSettings | None = None
        self._skipped: list[str] = []
        self._next_write_time = 0.0
        self._written_count: int | None = None  # of the records in the tables; None if those are outdated

    def __enter__(self) -> "Study":
        with ExitStack() as stack:
            stack.enter_context(open_output_directory(self.out, "probe"))
            self.records = read_records(self.out)  # again, now that no other run can add to them
            self._lock = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        with self._lock:
            with suppress(OSError):  # not empty while a fit is unfinished
                (self.out / STATE_DIRECTORY).rmdir()
            if self._settings and self.records:
                if self._written_count != len(self.records):
                    self._write_tables()
                write_report(self.results)

    def run_plan(self, plan: Plan, workers: Workers) -> None:
        reusable = select_reusable_results(self.records, plan)
        reusable_names = {record.name for record in reusable}
        jobs = plan.create_jobs(reusable_names)
        ensembles = list(plan_ensembles(plan, reusable_names, jobs))
        reusable = [record for record in reusable if not any(ensemble.supersedes(record) for ensemble in ensembles)]
        reusable_names = {record.name for record in reusable}
        (self.out / "cells").mkdir(parents=True, exist_ok=True)
        if stale := [record for record in self.records if record.name not in reusable_names]:
            _protect_start_model(plan, stale)
            archive_stale_results(self.out, stale)
        if reusable and not self._settings:
            log.info("Reused %s from an earlier run into %s.", format_count(len(reusable), "result"), self.out)
        self.records, self._written_count = reusable, None
        self._skipped = list(dict.fromkeys(self._skipped + plan.skipped))
        options = plan.options
        self._settings = RunSettings(
            *plan.pools[0].shared_settings, options.protocol, plan.recipe, options.seed, options.seeds, options.device
        )
        if stale and reusable:
            self._write_tables()

        for finished in workers.map(run_cells, jobs):
            self.records += finished
            log.info(
                "%s: done in %.1f s.", _format_job_name(finished), sum(record.details.seconds for record in finished)
            )
            if time.monotonic() >= self._next_write_time:
                self._write_tables()
        records = {record.name: record for record in self.records}
        for ensemble in ensembles:
            self.records += [run_ensemble(ensemble, seed, records) for seed in ensemble.list_missing_seeds(records)]

    def _write_tables(self) -> None:
        assert self._settings
        records = sorted(self.records, key=_get_sort_key)
        self.results = Results(self.out, records, self._settings, self._skipped, self.published)
        _ = self.results.results  # each record's intervals are computed only once, so they are not timed
        start_time = time.monotonic()
        self.results.write_tables()
        self._written_count = len(records)
        self._next_write_time = start_time + (time.monotonic() - start_time) / _MAX_WRITE_FRACTION


def _format_job_name(records: Sequence[Record]) -> str:
    first = records[0]
    return first.stem if first.stem == records[-1].stem else first.key.get_model_stem(first.stem)


def _get_sort_key(record: Record) -> tuple[str | int, ...]:
    key = record.key
    case_order = key.protocol != "each", key.trained_on, key.case == MIXED, key.case or ""
    target_order = record.target_index or 0, key.target or ""
    return (
        *case_order,
        *target_order,
        key.backbone,
        *get_method_sort_key(key.method),
        key.recipe.layer or 0,
        record.seed,
    )


def _protect_start_model(plan: Plan, stale: Sequence[Record]) -> None:
    stale_directories = {(plan.out / record.model_path).resolve() for record in stale}
    if directories := stale_directories & plan.list_start_directories():
        raise CalmosError(f"This run would supersede its own --from model, {min(directories)}. Pass another --out.")


def archive_stale_results(output_directory: Path, stale: Sequence[Record]) -> None:
    """Move the records, their models, and the tables that show them to a new directory in `superseded`."""
    cell_paths = [path for record in stale for path in (f"cells/{record.name}.json", record.model_path)]
    paths = [output_directory / path for path in (*STUDY_REPORT_NAMES, "tables", *cell_paths)]
    archive = archive_paths(output_directory, paths)
    for root in {record.model_root for record in stale if record.key.target is not None}:
        _redescribe_targets(output_directory / root, archive / root)
    log.warning("Moved %s from other labels, features or settings to %s.", format_count(len(stale), "result"), archive)


def _redescribe_targets(directory: Path, archived_directory: Path) -> None:
    """Update a multi-target model, some or all of whose members were moved to `archived_directory`."""
    with suppress(CalmosError):  # a corrupt model is described again when its cells run
        if isinstance(config := read_config(directory), MultiTargetConfig):
            for path in archived_directory, directory:
                if any((get_target_directory(path, target) / CONFIG_FILE).is_file() for target in config.targets):
                    save_multi_target(path, config.targets, config.primary_target)
    with suppress(OSError):  # unless it is empty
        (directory / TARGETS_DIRECTORY).rmdir()
        for name in (CONFIG_FILE, CARD_FILE):
            (directory / name).unlink(missing_ok=True)
        directory.rmdir()


def _has_same_features(cells: Cells, record: Record) -> bool:
    try:
        return cells.feature_provenance == record.details.features_from
    except NotCachedError:  # removing features does not invalidate their results
        return True


def _upgrade_records(records: list[Record], plan: Plan, planned: dict[str, Cells]) -> list[Record]:
    """Add units to records that predate them and leak detection, and omit those whose numbers would now change.

    A record outside the plan is checked against its corpora and backbones. If the cache lacks those, it is retained.
    """

    @cache
    def find_dataset(protocol: str, corpora: tuple[str, ...], feature_set_ids: tuple[str, ...]) -> Dataset | None:
        feature_sets = [entry for set_id in feature_set_ids for entry in plan.feature_sets if entry.id == set_id]
        revisions = {revision.name: revision for pool in plan.pools for revision in pool.all_revisions}
        unseen = plan.pools[0].unseen
        names = sorted(set(corpora).difference(revision.name for revision in unseen))
        members = list(filter(None, (revisions.get(n) or plan.cache.load_history(n).get_current() for n in names)))
        if len(members) < len(names) or len(feature_sets) < len(feature_set_ids):
            return None
        return Dataset(Pool(members, unseen, replace(plan.options, protocol=protocol, hold_out=())), feature_sets, "")

    def upgrade_record(record: Record) -> Record | None:
        key = record.key
        if not record.predictions["unit"].has_nulls():
            return record
        if cells := planned.get(record.stem):
            return record.fill_optional_columns(cells.dataset.select_held_out_clips(cells.case))
        try:
            dataset = find_dataset(key.protocol, tuple(key.corpora), tuple(key.feature_sets))
            if not dataset or dataset.pool.digests != key.corpora:
                return record
            (case,) = (case for case in dataset.cases if case.name == key.case)
        except TuningLeakError:
            return None
        except CalmosError:
            return record
        clips = dataset.select_held_out_clips(case)
        is_stale = case.partition_digest or case.fold_unit or get_statistics_version(clips, key.recipe.calibration)
        return None if is_stale else record.fill_optional_columns(clips)

    return list(filter(None, map(upgrade_record, records)))
