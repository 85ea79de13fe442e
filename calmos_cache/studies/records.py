"""Cell keys, cell names, and the records in `--out`/cells from which every table and figure is computed."""

import json
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from calmos_cache.common.digests import compute_digest, encode_canonical_json
from calmos_cache.common.files import parse_bounded_json, require_known_format, write_atomically
from calmos_cache.evaluation.results import (
    OVERALL,
    ResultKey,
    ResultRow,
    ScoredSplit,
    TableRow,
    pool_seen_clips,
    score_predictions,
)
from calmos_cache.models.card import format_layers
from calmos_cache.models.composite import get_target_directory
from calmos_cache.models.config import FeatureProvenance, ModelDescription, PriorEntry
from calmos_cache.models.methods import CUSTOM_METHOD, METHODS, Method
from calmos_cache.studies.options import MIXED
from calmos_cache.training.recipes import Recipe
from calmos_cache.training.task import FitDetails

RECORD_FORMAT = 1  # also that of a file with no `format`
_REQUIRED_COLUMNS = {
    **dict.fromkeys(["corpus", "split", "id", "system"], pl.String),
    **dict.fromkeys(["mos", "variance", "prediction", "scale_low", "scale_high"], pl.Float64),
    "ratings": pl.Int64,
    "seen": pl.Boolean,
}
_OPTIONAL_COLUMNS = {"unit": pl.String, "constant_prediction": pl.Float64}  # absent from early records
_IDENTITY_FIELDS = ("trained_on", "case", "backbone", "backbone_names", "method", "variant")
_PARSE_ERRORS = ValueError, KeyError, TypeError, AttributeError, RecursionError, pl.exceptions.PolarsError
_MAX_SCORE = 1e30  # excludes NaN and infinity, and keeps squared errors finite
_MAX_STEM_BYTES = 180  # of a file name's 255, which also holds the seed and temporary suffixes
_MAX_TARGET_BYTES = 20


class CellKey(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """All that determines a cell's results, except the seed and the precision of the cached features.

    Finished results and state directory names depend on `to_json`, so a new field needs a default, which it omits.
    """

    corpus: str  # the seen corpora, joined by "+"
    labels: str  # digest
    trained_on: str
    protocol: str
    case: str | None
    corpora: dict[str, str]  # label digests, by corpus name
    where: list[str]
    unseen: list[str]
    folds: int
    backbone: str
    backbone_names: list[str]
    feature_sets: list[str]
    method: str
    variant: str  # "layer N" if that is not the last layer; "max layer N"; "adapted"
    recipe: Recipe
    partition: str | None = None
    fold_unit: str | None = None
    start: str | None  # digest of the initial probe's weights
    version: str
    statistics: int | None = None
    max_layer: int | None = None
    prior: PriorEntry | None = None
    head: str | None = None  # the fingerprint of a custom head
    target: str | None = None  # None for a single-target corpus

    @property
    def recipe_method(self) -> Method | None:
        """The method whose defaults `recipe` is based on, without any user's code. None for an unknown name."""
        return CUSTOM_METHOD if self.head else METHODS.get(self.method)

    @property
    def case_name(self) -> str:
        """`bvcc`, `pooled`, `pooled-mixed` or `pooled-without-bvcc`."""
        if self.case is None:
            return self.trained_on
        return f"{self.trained_on}-{MIXED}" if self.case == MIXED else f"{self.trained_on}-without-{self.case}"

    @property
    def columns(self) -> TableRow:
        """The columns that identify the cell's rows in a table, except the seed and the layer."""
        columns = {name: getattr(self, name) for name in ("trained_on", "case", "backbone", "method")}
        return columns | {"recipe": self.recipe.name, "target": self.target}

    @property
    def stem_suffix(self) -> str:
        """What distinguishes the cell's file names from those of the other targets."""
        if self.target is None:
            return ""
        is_plain = re.fullmatch(r"[\w-]+", self.target) and len(self.target.encode()) <= _MAX_TARGET_BYTES
        return "_" + (self.target if is_plain else compute_digest(self.target.encode())[:12])

    def get_model_stem(self, stem: str) -> str:
        """Return the part of the cell's `stem` that all targets share."""
        return stem.removesuffix(self.stem_suffix)

    def to_json(self) -> Mapping[str, object]:
        return {**msgspec.to_builtins(self), "recipe": self.recipe.settings}


class CellDetails(FitDetails, kw_only=True):
    """The details of a fit, and the provenance of its labels and features."""

    revisions: dict[str, str]  # ids, by corpus name
    revision: str  # ids of the seen corpora, joined by "+"
    pinned: list[str] | msgspec.UnsetType = msgspec.UNSET  # see `Pool.pinned`; absent from early records
    scale: tuple[float, float]
    features_from: FeatureProvenance
    device: str
    seconds: float
    members: list[str] | None = None  # the names of an ensemble's cells
    weights: list[float] | None = None  # of `members`; its model omits those of weight 0


class LayerRow(ResultRow, frozen=True, kw_only=True):
    layer: int
    intervals: dict[str, tuple[float, float]] | None = None  # by metric, for the rows that the curves show


class Record(msgspec.Struct, eq=False, dict=True):
    """The results of one cell."""

    name: str
    key: CellKey = msgspec.field(name="inputs")
    seed: int
    layer: int | None
    details: CellDetails
    notes: list[str]
    predictions: pl.DataFrame  # validation and test clips
    layers: list[LayerRow]  # empty unless the method compares layers
    target_index: int | msgspec.UnsetType = msgspec.UNSET  # among the corpus's targets, to order the tables

    @property
    def stem(self) -> str:
        return self.name.rpartition("_")[0]

    @property
    def model_path(self) -> Path:
        """The cell's model directory, relative to --out."""
        target = self.key.target
        return self.model_root if target is None else get_target_directory(self.model_root, target)

    @property
    def model_root(self) -> Path:
        """The directory in models/ that the targets share, relative to --out. For a single target, `model_path`."""
        return Path("models", f"{self.key.get_model_stem(self.stem)}_{self.name.rpartition('_')[2]}")

    @property
    def columns(self) -> TableRow:
        return {**self.key.columns, "seed": self.seed, "layer": self.layer}

    @property
    def layer_label(self) -> str:
        return format_layers(self.layer, self.key.max_layer)

    @property
    def description(self) -> Mapping[str, object]:
        """The cell's entry in run.json."""
        settings = {"name": self.name, **self.key.to_json(), "seed": self.seed, "layer": self.layer}
        return {**settings, **msgspec.to_builtins(self.details), "notes": self.notes}

    def describe_model(self) -> ModelDescription:
        """Return `description` without the details of the fit."""
        fit_keys = {*FitDetails.__struct_encode_fields__, "members", "weights"}
        content = {name: value for name, value in self.description.items() if name not in fit_keys}
        return msgspec.convert(content, ModelDescription)

    @property
    def seen_metrics(self) -> list[ResultRow]:
        """For the model's card. Only the seen corpora are on the model's scale."""
        return [scored.result for key, scored in self.evaluations.items() if key[0] == self.seen_corpus]

    @cached_property
    def evaluations(self) -> dict[ResultKey, ScoredSplit]:
        return score_predictions(self.predictions)

    @cached_property
    def seen_corpus(self) -> str:
        """The corpus that the model was trained on, or OVERALL for several."""
        first, *others = self.predictions.filter("seen")["corpus"].unique()
        return OVERALL if others else first

    @cached_property
    def test_clips_digest(self) -> str:
        return compute_digest(encode_canonical_json(self.predictions.filter(split="test")["corpus", "id"].rows()))

    def select_clips(self, corpus: str, split: str) -> pl.DataFrame:
        is_overall = corpus == self.seen_corpus == OVERALL
        clips = pool_seen_clips(self.predictions) if is_overall else self.predictions.filter(corpus=corpus)
        return clips.filter(split=split)

    def evaluate_shared_clips(self, corpus: str, other: "Record") -> dict[ResultKey, ScoredSplit]:
        """Evaluate on `other`'s test clips of `corpus`, with its units, so that the resamples are paired."""
        cache_key = corpus, other.test_clips_digest
        if cache_key not in self._shared_evaluations:
            units = other.select_clips(corpus, "test").select("id", "unit")
            clips = units.join(self.select_clips(corpus, "test").drop("unit"), on="id", maintain_order="left")
            self._shared_evaluations[cache_key] = score_predictions(clips)
        return self._shared_evaluations[cache_key]

    @cached_property
    def _shared_evaluations(self) -> dict[tuple[str, str], dict[ResultKey, ScoredSplit]]:
        return {}

    def fill_optional_columns(self, held_out_clips: pl.DataFrame) -> "Record":
        """Return a copy with `unit` and `constant_prediction` from the result of `select_held_out_clips`."""
        columns = held_out_clips.select("split", "id", *_OPTIONAL_COLUMNS, corpus="source")
        predictions = self.predictions.drop(*_OPTIONAL_COLUMNS)
        predictions = predictions.join(columns, on=["corpus", "split", "id"], how="left", maintain_order="left")
        return msgspec.structs.replace(self, predictions=predictions)

    def compute_selection_score(self, select: str) -> float:
        scored = self.evaluations[self.seen_corpus, "val", select.rpartition("-")[0] or "utterance"]
        return scored.ratings.compute_selection_score(scored.predicted, select)


def write_record(output_directory: Path, record: Record) -> None:
    content = msgspec.to_builtins(record, enc_hook=lambda table: table.to_dict(as_series=False))
    with write_atomically(output_directory / "cells" / f"{record.name}.json") as temporary_path:
        # Not msgspec's encoder, which would write an infinite selection score as null.
        temporary_path.write_text(json.dumps({"format": RECORD_FORMAT, **content, "inputs": record.key.to_json()}))


def read_records(output_directory: Path) -> list[Record]:
    """Skip a corrupt record, so that its cell runs again. Raise CalmosError for one of a newer format."""
    records = []
    for path in sorted(output_directory.glob("cells/*.json")):
        with suppress(*_PARSE_ERRORS):
            content = parse_bounded_json(path.read_bytes())
            require_known_format(path, content.get("format", 1), RECORD_FORMAT)
            record = msgspec.convert(content, Record, dec_hook=lambda _, value: _decode_predictions(value))
            if _is_consistent(record, path):
                records.append(record)
    return records


def _is_consistent(record: Record, path: Path) -> bool:
    """Whether the tables can be computed from `record`. Its name is also a path that a later run moves."""
    clips, (low, high) = record.predictions, record.details.scale
    is_valid = pl.all_horizontal(
        pl.col("corpus", "id", "seen").is_not_null(),
        pl.col("mos", "prediction", "scale_low", "scale_high").abs() < _MAX_SCORE,
        pl.col("scale_low") < pl.col("scale_high"),
        pl.col("split").is_in(["val", "test"]),
    )
    return (
        unicodedata.normalize("NFC", record.name) == unicodedata.normalize("NFC", path.stem)
        and -_MAX_SCORE < low < high < _MAX_SCORE
        and len(clips.filter(is_valid)) == len(clips)
        and clips["seen"].any()
    )


def _decode_predictions(columns: dict[str, list[Any]]) -> pl.DataFrame:
    schema = _REQUIRED_COLUMNS | _OPTIONAL_COLUMNS
    columns = {name: [None] * len(columns["id"]) for name in _OPTIONAL_COLUMNS} | columns
    return pl.DataFrame({name: columns[name] for name in schema}, schema)


class StemRegistry:
    """Distinct file names for the cells of one output directory, also on case-insensitive file systems."""

    def __init__(self, output_directory: Path) -> None:
        self._model_directories = {
            _normalize_stem(directory.name.rpartition("_")[0]): directory
            for directory in output_directory.glob("models/*_seed*")
        }
        self._owners: dict[str, tuple[str, str]] = {}  # normalized stem -> (stem, identity)

    def assign_stem(self, key: CellKey) -> str:
        """Add a hash if another cell, planned or saved, has the readable stem. A resumed cell gets the same result."""
        return self._assign_model_stem(key) + key.stem_suffix

    def _assign_model_stem(self, key: CellKey) -> str:
        components = (
            key.case_name,
            key.backbone,
            key.method,
            key.variant.replace(", ", "_").replace(" ", ""),
            key.recipe.name,
        )
        readable_stem = "_".join(filter(None, components))
        identity = _compute_identity(key.to_json())
        truncated_stem = readable_stem.encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
        suffixed_stem = f"{truncated_stem}-{compute_digest(encode_canonical_json([readable_stem, identity]))[:8]}"
        for stem in (suffixed_stem, readable_stem):
            if self._get_owner(stem) == (stem, identity):
                return stem
        is_available = truncated_stem == readable_stem and self._get_owner(readable_stem) is None
        stem = readable_stem if is_available else suffixed_stem
        self._owners[_normalize_stem(stem)] = stem, identity
        return stem

    def _get_owner(self, stem: str) -> tuple[str, str] | None:
        key = _normalize_stem(stem)
        if key not in self._owners and key in self._model_directories:
            with suppress(OSError, ValueError, KeyError, TypeError):  # an incomplete model is overwritten
                description = json.loads((self._model_directories[key] / "model.json").read_bytes())
                name = self._model_directories[key].name if "targets" in description else description["name"]
                self._owners[key] = name.rpartition("_")[0], _compute_identity(description)
        return self._owners.get(key)


def _compute_identity(description: Mapping[str, object]) -> str:
    return compute_digest(encode_canonical_json([description[name] for name in _IDENTITY_FIELDS]))


def _normalize_stem(stem: str) -> str:
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", stem).upper().casefold())
