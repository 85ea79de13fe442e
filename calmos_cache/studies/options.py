"""The options that `probe`, `finetune` and a pipeline's studies share."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from calmos_cache.common.arguments import StrPath, parse_names, parse_paths
from calmos_cache.common.errors import CalmosError, require_choice
from calmos_cache.common.progress import log
from calmos_cache.corpora.ratings import Scale
from calmos_cache.models.methods import METHODS, Method
from calmos_cache.runtime.workers import Workers
from calmos_cache.store.labels import TableOptions
from calmos_cache.studies.filters import Condition, parse_condition
from calmos_cache.training.recipes import Recipe, make_recipe

MIXED = "mixed"  # the LODO case that holds out no corpus
_MAX_SEED_COUNT = 10_000  # a plan lists every cell in memory
_PROTOCOLS = ("each", "pooled", "lodo")
_RECIPE_OPTIONS = ("epochs", "lr", "batch_size", "patience", "select", "precision", "layer")


@dataclass(frozen=True)
class StudyOptions:
    """`probe` documents the fields."""

    cache: StrPath | None = None
    name: str | None = None
    scale: Scale | None = None
    column: Mapping[str, str] | None = None
    target: str | Iterable[str] | None = None
    skip_missing: bool = False
    protocol: str = "each"
    hold_out: str | Iterable[str] = ()
    unseen: StrPath | Iterable[StrPath] = ()
    where: str | Iterable[str] = ()
    folds: int | None = None
    recipe: str = "default"
    epochs: int | None = None
    lr: float | None = None
    batch_size: int | None = None
    patience: int | None = None
    select: str | None = None
    precision: str | None = None
    layer: int | None = None
    max_layer: int | None = None
    seeds: int = 1
    seed: int = 0
    device: str = "auto"
    scheduler: str | None = None

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> "StudyOptions":
        """Take the fields from `arguments`, the `locals()` of a function with parameters of the same names."""
        return cls(**{field.name: arguments[field.name] for field in fields(cls) if field.name in arguments})

    @property
    def table_options(self) -> TableOptions:
        """For the training corpora only, not for `unseen`."""
        return TableOptions(self.scale, self.column, name=self.name, targets=self.target_names or None)

    @cached_property
    def target_names(self) -> list[str]:
        names = parse_names(self.target or [])
        if self.target is not None and not names:
            raise CalmosError(f"--target cannot be {self.target!r}. Pass names such as SIG,BAK, or omit it.")
        return [unicodedata.normalize("NFC", name) for name in names]

    @cached_property
    def requested_recipe(self) -> Recipe:
        return make_recipe(self.recipe, **{name: getattr(self, name) for name in _RECIPE_OPTIONS})

    def resolve_recipe(self, workers: Workers) -> Recipe:
        """Return the requested recipe with the precision `auto` resolved for `workers`."""
        return self.requested_recipe.resolve_precision(workers.has_bfloat16)

    @cached_property
    def conditions(self) -> list[Condition]:
        return sorted(set(map(parse_condition, parse_paths(self.where))), key=str)

    @cached_property
    def held_out_corpora(self) -> list[str]:
        return [name for names in parse_paths(self.hold_out) for name in parse_names(names)]

    def validate_for_methods(self, methods: Sequence[str], table: Mapping[str, Method] = METHODS) -> None:
        require_choice("--protocol", self.protocol, _PROTOCOLS)
        if not 1 <= self.seeds <= _MAX_SEED_COUNT:
            raise CalmosError(f"--seeds must be at least 1 and at most {_MAX_SEED_COUNT:,}; got {self.seeds}.")
        if not 0 <= self.seed < 2**32:
            raise CalmosError(f"--seed must be in [0, 2**32); got {self.seed}.")
        if self.held_out_corpora and self.protocol != "lodo":
            raise CalmosError(
                f"--hold-out {','.join(self.held_out_corpora)} requires --protocol lodo. Add that or, for a "
                "test-only corpus, pass --unseen."
            )
        if self.folds is not None and (self.protocol != "each" or self.unseen):
            raise CalmosError("--folds cross-validates each corpus alone. Pass it without --protocol and --unseen.")
        if self.requested_recipe.layer is not None and not any(table[method].accepts_layer for method in methods):
            supported = ", ".join(name for name, method in METHODS.items() if method.accepts_layer)
            raise CalmosError(
                f"--layer {self.layer} applies to none of the chosen methods, only to {supported}. "
                "Omit it, or change --method."
            )
        if self.max_layer is not None:
            self._validate_max_layer(methods, table)
        self.conditions  # noqa: B018 (parsing validates them)

    def _validate_max_layer(self, methods: Sequence[str], table: Mapping[str, Method]) -> None:
        option = f"--max-layer {self.max_layer}"
        ignoring = [method for method in methods if not table[method].accepts_max_layer]
        if len(ignoring) == len(methods):
            supported = ", ".join(name for name, method in METHODS.items() if method.accepts_max_layer)
            raise CalmosError(
                f"{option} applies to none of the chosen methods, only to {supported}. Omit it, or change --method."
            )
        if ignoring:
            log.warning("%s does not apply to %s, which may read any layer.", option, ", ".join(ignoring))
