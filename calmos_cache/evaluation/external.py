"""The records of external predictors: their stored form, the check of their scale, and the linear mapping."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import polars as pl

from calmos_cache.common.errors import CalmosError, format_count
from calmos_cache.common.files import require_known_format, write_atomically
from calmos_cache.corpora.ratings import Scale
from calmos_cache.evaluation.entries import BaseEntry
from calmos_cache.evaluation.results import (
    OVERALL,
    SCALE_COLUMNS,
    ResultKey,
    ScoredSplit,
    TableRow,
    join_notes,
    score_predictions,
)

LINEAR_MAPPING = "linear"  # in the `mapping` column
_FORMAT = 1
_FLOAT_COLUMNS = {"mos", "prediction", "constant_prediction", *SCALE_COLUMNS}
_COMMON_SCALE_MAXIMA = (1, 5, 10)
_SCALE_TOLERANCE = 0.1  # unclipped predictions may leave a scale by this fraction of its width
_MIN_MAPPING_CLIPS = 3


class ExternalRecord(msgspec.Struct, eq=False, dict=True):
    """One run of a predictor that was read from a table."""

    title: str
    columns: dict[str, str | int | None]  # those that identify its rows in a table
    predictions: pl.DataFrame  # see `score_predictions`
    notes: list[str] = []  # for the `note` of every row

    @cached_property
    def scale_mismatches(self) -> dict[str, str]:
        """By corpus, why its MSE would be meaningless. A study's own models and mapped predictions are on scale."""
        if self.columns.get("backbone") or self.columns.get("mapping"):
            return {}
        mismatches: dict[str, str] = {}
        for clips in self.predictions.partition_by(SCALE_COLUMNS):
            if cause := _describe_scale_mismatch(clips, clips.select(SCALE_COLUMNS).row(0)):
                corpora = [*clips["corpus"].unique(), *[OVERALL] * clips["seen"].any()]
                mismatches |= dict.fromkeys(corpora, cause)
        return mismatches

    @cached_property
    def evaluations(self) -> dict[ResultKey, ScoredSplit]:
        return {
            key: replace(scored, note=join_notes(scored.note, *self.notes), no_mse=self.scale_mismatches.get(key[0]))
            for key, scored in score_predictions(self.predictions).items()
        }


@dataclass(frozen=True, eq=False)
class ExternalEntry(BaseEntry[ExternalRecord]):
    @property
    def title(self) -> str:
        return self.records[0].title

    @property
    def method_label(self) -> str:
        return f"{self.columns['method']}{' (linear mapping)' if self.columns.get('mapping') else ''}"

    def build_summary_rows(self) -> Iterator[TableRow]:
        seed_count = None if self.columns.get("seed") is None else len(self.records)
        return self.iterate_summary_rows({"seeds": seed_count, "layer_label": ""})


def apply_linear_mapping(clips: pl.DataFrame, name: str) -> pl.DataFrame:
    """Map `prediction` to the true scores by least squares on the validation clips. The result is not clipped.

    One line serves all corpora, as a model's calibration does, so it is fitted to fractions of each clip's scale.
    """
    low, width = pl.col("scale_low"), pl.col("scale_high") - pl.col("scale_low")
    validation = clips.filter(split="val").select("prediction", (pl.col("mos") - low) / width)
    if len(validation) < _MIN_MAPPING_CLIPS or validation["prediction"].n_unique() < 2:
        raise CalmosError(
            f"--linear-mapping needs differing predictions for at least {_MIN_MAPPING_CLIPS} validation clips, and "
            f"{name} has {format_count(len(validation), 'validation clip')}. Add those predictions, or omit the option."
        )
    predicted, fractions = validation.to_numpy().T
    gain = np.cov(predicted, fractions)[0, 1] / predicted.var(ddof=1)
    fraction = fractions.mean() + gain * (pl.col("prediction") - predicted.mean())
    return clips.with_columns(prediction=low + width * fraction)


def _describe_scale_mismatch(clips: pl.DataFrame, scale: Scale) -> str | None:
    """Return the cause if the predictions are evidently not on `scale`, that of the true scores."""
    predicted, (low, high) = clips["prediction"].to_numpy(), scale
    excess = np.maximum(low - predicted, predicted - high) / (high - low)
    exceeds_scale = np.median(excess) > 1 or (excess > _SCALE_TOLERANCE).sum() > max(2, len(predicted) / 3)
    limits = [maximum * (1 + _SCALE_TOLERANCE) for maximum in _COMMON_SCALE_MAXIMA if 2 * maximum <= high]
    median_score = np.median(clips["mos"].to_numpy())
    fits_smaller_scale = any(predicted.max() <= limit < median_score for limit in limits)
    if not (exceeds_scale or fits_smaller_scale):
        return None
    return (
        f"no MSE: the predictions span {predicted.min():.3g} to {predicted.max():.3g}, but the true scores are on a "
        f"scale of {low:g} to {high:g}; pass --linear-mapping to map them to that scale"
    )


def write_document(path: Path, document: msgspec.Struct) -> None:
    """Write a structure that contains records as JSON."""
    content = msgspec.to_builtins(document, enc_hook=lambda table: table.to_dict(as_series=False))
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(msgspec.json.encode({"format": _FORMAT, **content}))


def read_document[Document](path: Path, document_type: type[Document]) -> Document:
    try:
        content = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
        require_known_format(path, content["format"], _FORMAT)
        return msgspec.convert(content, document_type, dec_hook=lambda _, columns: _decode_table(columns))
    except (msgspec.MsgspecError, KeyError, TypeError, pl.exceptions.PolarsError) as error:
        raise CalmosError(f"{path} is corrupt ({error}). Delete it, and pass its predictions again.") from error


def _decode_table(columns: dict[str, list[Any]]) -> pl.DataFrame:
    dtypes = {"seen": pl.Boolean, **dict.fromkeys(_FLOAT_COLUMNS, pl.Float64)}
    return pl.DataFrame(columns, {name: dtypes.get(name, pl.String) for name in columns})
