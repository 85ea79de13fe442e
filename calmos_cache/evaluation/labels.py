"""Rows of predictions -> the same rows with their true scores, splits and units."""

import polars as pl

from calmos_cache.common.errors import CalmosError, format_count, format_truncated_list
from calmos_cache.common.progress import log
from calmos_cache.corpora.targets import find_target
from calmos_cache.evaluation.reader import RUN_COLUMNS, match_ids, reject_repeated_predictions
from calmos_cache.store.revisions import GIVEN_SPLIT, Revision

type LabeledRun = tuple[pl.DataFrame, list[str]]  # one run's clips, and notes on those that were excluded


def select_targets(rows: pl.DataFrame, revision: Revision | None, requested: tuple[str, ...]) -> pl.DataFrame:
    """Keep the `requested` targets, or all. Predictions with no target get the requested or the primary one."""
    source, names = rows["source"][0], rows["target"].drop_nulls().unique(maintain_order=True).to_list()
    if names and requested:
        rows = rows.filter(pl.col("target").is_in([name for name in names if find_target(name, requested)]))
        if rows.is_empty():
            raise CalmosError(
                f"--target cannot be {requested[0]!r}: {source} predicts {', '.join(names)}. Pass one of those."
            )
    elif len(requested) > 1:
        raise CalmosError(f"{source} has one column of predictions. Pass one --target, or name it after its target.")
    elif requested:
        rows = rows.with_columns(target=pl.lit(requested[0]))
    elif revision and revision.primary_target and rows["target"].has_nulls():
        log.info("%s is scored on %s, the primary target. --target selects another.", source, revision.primary_target)
        rows = rows.with_columns(pl.col("target").fill_null(revision.primary_target))
    if revision and not revision.targets and rows["target"].n_unique() > 1:
        raise CalmosError(f"{source} predicts {', '.join(names)}, but {revision.name} has one score. Pass --target.")
    return rows


def split_runs(rows: pl.DataFrame) -> list[LabeledRun]:
    """For rows that contain their true scores."""
    reject_repeated_predictions(rows, [*RUN_COLUMNS, "corpus", "split"])
    return [(run.with_columns(_fill_training_mean()), []) for run in rows.partition_by(*RUN_COLUMNS)]


def _fill_training_mean() -> pl.Expr:
    training_mean = pl.col("mos").filter(pl.col("split") == "train").mean().over("corpus")
    return pl.col("constant_prediction").fill_null(training_mean)


def join_runs(rows: pl.DataFrame, revision: Revision, allow_partial: bool) -> list[LabeledRun]:
    source, corpora = rows["source"][0], rows["corpus"].unique().sort()
    if rows["method"].is_not_null().all() and len(corpora) > 1:
        # Corpora may share ids, so other corpora's predictions must not be joined to these labels.
        if revision.name not in corpora:
            raise CalmosError(f"{source} has predictions for {format_truncated_list(corpora)}. Pass one as --labels.")
        rows = rows.filter(corpus=revision.name)
    runs = []
    for (target,), target_rows in rows.group_by("target", maintain_order=True):
        view = revision.select_target(target) if revision.targets else revision
        labels, target_rows = (
            _select_labels(view),
            target_rows.with_columns(target=pl.lit(view.target or target, pl.String)),
        )
        for run in target_rows.partition_by(*RUN_COLUMNS):
            runs.append(_join_labels(run, labels, f"{source} and {revision.name}", allow_partial))
    return runs


def _select_labels(revision: Revision) -> pl.DataFrame:
    if revision.clips["mos"].is_null().all():
        raise CalmosError(f"{revision.name} has no scores. Pass a table of path,mos as --labels.")
    has_custom_groups = revision.split_by not in (None, GIVEN_SPLIT, "clip", "system")
    labels = revision.clips.drop_nulls("mos").select(
        "id", "mos", "system", "split", "corpus", "skipped",
        unit="group" if has_custom_groups else pl.lit(None, pl.String),
        constant_prediction=pl.lit(None, pl.Float64),
    )  # fmt: skip
    return labels.with_columns(_fill_training_mean())


def _join_labels(run: pl.DataFrame, labels: pl.DataFrame, sources: str, allow_partial: bool) -> LabeledRun:
    """Return each prediction with its label, and notes that count the ids on one side only."""
    run = match_ids(run, labels["id"])
    is_study = run["method"].is_not_null().any()
    reject_repeated_predictions(run.drop_nulls("id"), ["split"] if is_study else [])
    shared_columns = pl.col("split", "corpus", "system", "unit", "constant_prediction").name.prefix("run_")
    clips = run.select("source", "line", "id", "prediction", "seen", *RUN_COLUMNS, shared_columns)
    clips = clips.join(labels, on="id", maintain_order="left")
    if clips.is_empty():
        first_ids = f"{run['original_id'][0]!r} and {labels['id'][0]!r}"
        raise CalmosError(
            f"{sources} have no id in common; the first are {first_ids}. Use the labels' ids, or pass --column id=NAME."
        )

    # A study may define other splits: folds, or validation clips taken from training.
    has_same_split = pl.col("split").is_null() | (pl.col("split") == pl.col("run_split"))
    predicted_splits = (clips.filter(has_same_split) if is_study else clips).select("split", "corpus").unique()
    expected = labels.join(predicted_splits, on=predicted_splits.columns, how="semi", nulls_equal=True)
    missing = expected.join(clips, on="id", how="anti")
    missing_ids = missing.filter(pl.col("skipped").is_null())["id"]  # a clip without audio cannot be predicted
    if len(missing_ids) and not allow_partial:
        raise CalmosError(
            f"{sources}: no prediction for {len(missing_ids):,} of {format_count(len(expected), 'labelled clip')} "
            f"({format_truncated_list(missing_ids, 3)}). Predict them, or pass --allow-partial to exclude them."
        )
    unmatched_ids = {
        "predictions with no label": run.filter(pl.col("id").is_null())["original_id"],
        "labels with no prediction": missing["id"],
    }
    notes = []
    for reason, ids in unmatched_ids.items():
        if len(ids):
            notes.append(f"{reason}: {len(ids):,}")
            log.warning("Excluded %s: %s (%s).", reason, format_count(len(ids), "clip"), format_truncated_list(ids, 3))
    return clips.with_columns(
        *(pl.coalesce(name, f"run_{name}") for name in ("corpus", "system")),
        *(pl.coalesce(f"run_{name}", name).alias(name) for name in ("unit", "constant_prediction")),
        split="run_split" if is_study else pl.coalesce("split", "run_split"),
        scale_low=pl.lit(None, pl.Float64),
        scale_high=pl.lit(None, pl.Float64),
    ), notes
