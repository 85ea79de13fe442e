"""Predictions -> rows of the result tables, for probes and for external predictions alike."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import msgspec
import numpy as np
import polars as pl

from calmos_cache.common.constants import METRICS
from calmos_cache.evaluation.metrics import DECIMALS, Bootstrap, Ratings

NAME_COLUMNS = ["corpus", "backbone", "method", "recipe"]
SCORE_COLUMNS = ["layer", "seed", "case", "split", "level", "n", *METRICS]
INTERVAL_COLUMNS = [f"{metric}_{bound}" for metric in METRICS for bound in ("low", "high")]
ORIGIN_COLUMNS = ["trained_on", "seen"]
RESULT_COLUMNS = [*NAME_COLUMNS, *SCORE_COLUMNS, *INTERVAL_COLUMNS, "note", *ORIGIN_COLUMNS]
RESULT_COLUMNS += ["constant_mse", "target", "mapping"]
STD_COLUMNS = [f"{metric}_std" for metric in METRICS]  # over seeds
SCALE_COLUMNS = ["scale_low", "scale_high"]
OVERALL = "overall"  # the `corpus` of a row that pools all seen corpora
NO_DIFFERENCE = "no detectable difference"  # the verdict when an interval covers zero

_FLOAT_COLUMNS = "mos prediction difference low high when_seen when_unseen gap published_mse published_srcc"
_P_VALUE_COLUMNS = ["p_value", "p_adjusted"]
_COLUMN_TYPES = {
    **dict.fromkeys(["layer", "seed", "seeds", "n"], pl.Int64),
    **dict.fromkeys([*METRICS, *INTERVAL_COLUMNS, "constant_mse", *_FLOAT_COLUMNS.split()], pl.Float64),
    **dict.fromkeys([*STD_COLUMNS, *_P_VALUE_COLUMNS], pl.Float64),
    "seen": pl.Boolean,
}

type ResultKey = tuple[str, str, str]  # corpus, split and level
type TableRow = Mapping[str, str | float | None]  # by column name


class ResultRow(msgspec.Struct, frozen=True, kw_only=True):
    """The metrics of one corpus, split and level; None if undefined. Records and model.json store these fields."""

    corpus: str
    split: str
    level: str
    n: int  # clips or systems
    mse: float | None
    lcc: float | None
    srcc: float | None
    ktau: float | None
    note: str | None = None
    seen: bool | None = None  # whether the model was trained on other clips of the corpus
    constant_mse: float | None = None  # of always predicting the training mean

    def to_columns(self, bootstrap: Bootstrap | None = None) -> TableRow:
        """With `bootstrap`, use its estimates, add INTERVAL_COLUMNS, and explain a missing interval in `note`."""
        columns = msgspec.structs.asdict(self)
        if not bootstrap:
            return columns
        intervals, reason = bootstrap.compute_intervals(), bootstrap.reason
        if not reason and (np.isnan(intervals[:, 0]) & ~np.isnan(bootstrap.estimate)).any():
            reason = "no interval for correlations: they are undefined in over 1% of the resamples"
        values = map(convert_nan_to_none, [*bootstrap.estimate, *intervals.ravel()])
        columns.update(zip([*METRICS, *INTERVAL_COLUMNS], values, strict=True), note=join_notes(self.note, reason))
        return columns


@dataclass(frozen=True, eq=False)
class ScoredSplit:
    """The clips from which one `ResultRow` is computed."""

    key: ResultKey
    seen: bool | None
    ratings: Ratings
    predicted: np.ndarray
    constant_predictions: np.ndarray  # the training mean for each clip; NaN if unknown
    note: str | None = None
    no_mse: str | None = None  # if set, why the MSE is left out

    @cached_property
    def result(self) -> ResultRow:
        corpus, split, level = self.key
        mse, lcc, srcc, ktau = map(convert_nan_to_none, self.ratings.compute_metrics(self.predicted, level))
        constant_errors = self.ratings.aggregate_scores(self.constant_predictions - self.ratings.mos, level)
        return ResultRow(
            corpus=corpus,
            split=split,
            level=level,
            n=self.ratings.count_items(level),
            mse=None if self.no_mse else mse,
            lcc=lcc,
            srcc=srcc,
            ktau=ktau,
            note=join_notes(self.no_mse, self.ratings.explain_undefined(self.predicted, level), self.note),
            seen=self.seen,
            constant_mse=convert_nan_to_none(np.mean(constant_errors**2)),
        )

    @cached_property
    def bootstrap(self) -> Bootstrap:
        bootstrap = self.ratings.run_bootstrap(self.predicted, self.key[2])
        if self.no_mse:
            bootstrap.estimate[METRICS.index("mse")] = bootstrap.replicates[:, METRICS.index("mse")] = np.nan
        return bootstrap


def score_predictions(predictions: pl.DataFrame) -> dict[ResultKey, ScoredSplit]:
    """Group one model's predictions by corpus, split and level.

    The columns are `corpus`, `split`, `id`, `system`, `unit`, `mos`, `prediction`, `constant_prediction`, `seen`
    and SCALE_COLUMNS. A null `unit` defaults to the clip's system or, without one, to the clip.
    """
    return {scored.key: scored for scored, _ in _iterate_splits(predictions)}


def score_layers(predictions: pl.DataFrame, layers: Sequence[int]) -> Iterator[tuple[int, ScoredSplit]]:
    """As `score_predictions`, for the column `prediction:LAYER` of each of `layers`. They share their `Ratings`."""
    splits = list(_iterate_splits(predictions)) if layers else []
    for layer in layers:
        for scored, clips in splits:
            yield layer, replace(scored, predicted=clips[f"prediction:{layer}"].to_numpy())


def _iterate_splits(predictions: pl.DataFrame) -> Iterator[tuple[ScoredSplit, pl.DataFrame]]:
    """Yield each corpus, split and level, with its clips."""
    for (corpus, split), clips in predictions.group_by("corpus", "split", maintain_order=True):
        ratings = _build_ratings(clips)
        for level in ratings.levels:
            yield ScoredSplit((corpus, split, level), clips["seen"][0], ratings, *_get_predictions(clips)), clips
    if predictions.filter("seen").drop_nulls(SCALE_COLUMNS)["corpus"].n_unique() > 1:
        for clips in pool_seen_clips(predictions).partition_by("split"):
            yield from _iterate_pooled_splits(clips)


def get_common_scale(scales: Iterable[Sequence[float]]) -> tuple[float, float]:
    """Return the scale if all `scales` are equal, else (1, 5)."""
    first, *others = {(low, high) for low, high in scales}
    return (1.0, 5.0) if others else first


def pool_seen_clips(predictions: pl.DataFrame) -> pl.DataFrame:
    """Return the clips of the seen corpora on a common scale, with ids and systems prefixed by their corpus."""
    clips = predictions.filter("seen")
    low, high = get_common_scale(clips.select(SCALE_COLUMNS).unique().rows())
    gain = (high - low) / (pl.col("scale_high") - pl.col("scale_low"))
    if "variance" in clips.columns:
        clips = clips.with_columns(pl.col("variance") * gain**2)
    scores = (pl.col(r"^(mos|constant_prediction|prediction(:\d+)?)$") - pl.col("scale_low")) * gain + low
    return clips.with_columns(
        scores.round(10),  # keeps equal scores tied
        id=pl.col("corpus") + "/" + pl.col("id"),
        system=pl.col("corpus") + "/" + pl.col("system"),
        scale_low=low,
        scale_high=high,
    )


def _iterate_pooled_splits(clips: pl.DataFrame) -> Iterator[tuple[ScoredSplit, pl.DataFrame]]:
    split = clips["split"][0]
    yield ScoredSplit((OVERALL, split, "utterance"), True, _build_ratings(clips), *_get_predictions(clips)), clips
    excluded = clips.filter(pl.col("system").is_null())["corpus"].unique(maintain_order=True).to_list()
    clips = clips.filter(~pl.col("corpus").is_in(excluded))
    if len(clips):
        note = f"overall at system level is without {', '.join(excluded)}, for lack of systems" if excluded else None
        scored = ScoredSplit((OVERALL, split, "system"), True, _build_ratings(clips), *_get_predictions(clips), note)
        yield scored, clips


def _build_ratings(clips: pl.DataFrame) -> Ratings:
    units = clips["unit"].fill_null(clips["system"])
    return Ratings(clips["mos"].to_numpy(), clips["system"].to_list(), units.to_list(), clips["corpus"].to_list())


def _get_predictions(clips: pl.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    return clips["prediction"].to_numpy(), clips["constant_prediction"].to_numpy()


def join_notes(*notes: str | None) -> str | None:
    return "; ".join(filter(None, notes)) or None


def convert_nan_to_none(value: float) -> float | None:
    return None if np.isnan(value) else float(value)


def build_table(rows: Sequence[TableRow], columns: list[str]) -> pl.DataFrame:
    """A column that a row lacks is null. Floats are rounded."""
    schema = {column: _COLUMN_TYPES.get(column, pl.String) for column in columns}
    table = pl.DataFrame({column: [row.get(column) for row in rows] for column in columns}, schema=schema)
    return table.with_columns(
        pl.col(pl.Float64).exclude(_P_VALUE_COLUMNS).round(DECIMALS),
        *(pl.col(name).round_sig_figs(DECIMALS) for name in _P_VALUE_COLUMNS if name in columns),
    )
