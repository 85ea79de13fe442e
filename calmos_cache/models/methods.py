"""The table of methods, cheapest first."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import polars as pl

from calmos_cache.common.constants import MFCC
from calmos_cache.common.errors import CalmosError, format_count, format_error_list
from calmos_cache.common.progress import ProgressCallback
from calmos_cache.models import kernel, linear, pooling, ridge
from calmos_cache.models.attention import TransformerHead, Vivit
from calmos_cache.models.head import Head, InputSpec
from calmos_cache.training.recipes import OPTIONAL_SETTINGS, Recipe, RecipeOverrides
from calmos_cache.training.task import FitResult, TrainingTask

ENSEMBLE = "ensemble"  # combines the other methods' results, so it is not in METHODS


@dataclass(frozen=True)
class Method:
    head_class: type[Head]
    fit: Callable[[TrainingTask, Sequence[int], ProgressCallback], Iterator[FitResult]]  # a fit per seed, in order
    # A fit for each of several targets with the same training clips. Without it, `fit` runs once for each target.
    fit_targets: Callable[[Sequence[TrainingTask], ProgressCallback], list[FitResult]] | None = None
    is_closed_form: bool = False  # it has no seed and no epochs
    has_offset_drift: bool = False  # its outputs' offset varies between epochs, so calibration is never shrunk
    is_default: bool = True  # it runs when no method is named
    is_fine_tuning: bool = False  # it trains the backbone, so its task needs `tuning`
    accepts_layer: bool = False
    accepts_max_layer: bool = False  # it reads the means of every layer of its task
    accepts_prior: bool = False  # it uses `TrainingTask.prior_outputs`, and is closed-form
    combines_backbones: bool = False  # it also runs on several backbones at once
    backbone: str | None = None  # the only one that it supports
    fingerprint: str | None = None  # of a custom head's code
    defaults: RecipeOverrides = field(default_factory=lambda: RecipeOverrides())
    lodo_defaults: RecipeOverrides = field(default_factory=lambda: RecipeOverrides())  # override under that protocol
    paper_defaults: RecipeOverrides = field(default_factory=lambda: RecipeOverrides())  # override under that recipe

    @property
    def input_spec(self) -> InputSpec:
        """What it reads from the cache. Fine-tuning reads audio instead of frames."""
        return InputSpec() if self.is_fine_tuning else self.head_class.input_spec

    @property
    def max_seconds(self) -> dict[str, int]:
        """The clip duration limit of each split that has one."""
        spec = self.input_spec
        limits = {"train": spec.max_training_seconds, "val": spec.max_scoring_seconds, "test": spec.max_scoring_seconds}
        return {split: limit for split, limit in limits.items() if limit}

    def bind_backbone(self, layer_count: int, width: int) -> "Method":
        """Return the method for features of this shape. A custom head's input and fingerprint depend on it."""
        return self

    def get_frame_layers(self, layer_count: int, recipe: Recipe) -> tuple[int, ...]:
        """Return the layers whose frames must be cached."""
        return self.input_spec.get_frame_layers(recipe.layer, layer_count)

    def adapt_recipe(self, recipe: Recipe, protocol: str = "each") -> Recipe:
        """Return the recipe as this method runs it. Ignored options are reset, so they do not invalidate results."""
        if self.is_closed_form:
            return Recipe(recipe.name, select=recipe.select, calibration=recipe.calibration)
        recipe = recipe.apply_defaults(self.defaults)
        if protocol == "lodo":
            recipe = recipe.apply_defaults(self.lodo_defaults)
        if recipe.name == "paper":
            recipe = recipe.apply_defaults(self.paper_defaults)
        if self.is_fine_tuning or self.defaults or "lr" in recipe.explicit_keys:
            recipe = replace(recipe, full_epoch=None)
        if self.has_offset_drift and recipe.calibration != "none":
            recipe = replace(recipe, calibration="fitted")
        return replace(recipe, layer=recipe.layer if self.accepts_layer else None, explicit_keys=())

    def is_current(self, recipe: Recipe) -> bool:
        """Whether a stored recipe agrees with this method on the settings that no option controls."""
        expected = Recipe().apply_defaults(self.paper_defaults if recipe.name == "paper" else {})
        return all(getattr(recipe, key) == getattr(expected, key) for key in OPTIONAL_SETTINGS)

    def validate_durations(self, name: str, split: str, clips: pl.DataFrame) -> None:
        """`clips` has the columns `key` and `duration`."""
        limit = self.max_seconds.get(split)
        if limit and len(long_clips := clips.filter(pl.col("duration") > limit)):
            heading = (
                f"{name} accepts clips of at most {limit} s in the {split} split, which has "
                f"{format_count(len(long_clips), 'longer clip')}. Split them, or pass --where 'duration<={limit}':"
            )
            lines = [f"{key} ({seconds:.1f} s)" for key, seconds in long_clips["key", "duration"].iter_rows()]
            raise CalmosError(format_error_list(heading, lines))


def _run_fine_tuning(
    head_class: type[Head], task: TrainingTask, seeds: Sequence[int], report_progress: ProgressCallback
) -> Iterator[FitResult]:
    from calmos_cache.models.finetuning import fine_tune  # imports the encoders and the audio libraries

    return fine_tune(head_class, task, seeds, report_progress)


_SECOND_PAPER_DEFAULTS = RecipeOverrides(epochs=500, paper_initialization=True)
_create_opt_in_method = partial(Method, has_offset_drift=True, is_default=False, paper_defaults=_SECOND_PAPER_DEFAULTS)
_create_all_layer_regression = partial(Method, is_closed_form=True, accepts_max_layer=True, accepts_prior=True)

METHODS = {
    "ridge": Method(ridge.LinearModel, ridge.fit_ridge_layers, ridge.fit_ridge_targets, is_closed_form=True),
    "linear": _create_all_layer_regression(
        linear.AllLayerLinear, linear.fit_all_layer_linear, linear.fit_linear_targets, is_default=False
    ),
    "kernel": _create_all_layer_regression(
        kernel.KernelRidge, kernel.fit_kernel_ridge, kernel.fit_kernel_targets, combines_backbones=True
    ),
    "ll": Method(pooling.MlpHead, pooling.fit_last_layer),
    "ws": Method(pooling.WeightedSum, pooling.fit_weighted_sum, accepts_max_layer=True),
    "bl": Method(pooling.MlpHead, pooling.fit_best_layer),
    "am": Method(pooling.AdaptersAndMean, pooling.fit_adapters_and_mean, has_offset_drift=True),
    "transformer": _create_opt_in_method(
        TransformerHead,
        TransformerHead.fit,
        accepts_layer=True,
        defaults=RecipeOverrides(paper="lodo", select="mse", lr=1e-4, batch_size=4, patience=10),
        lodo_defaults=RecipeOverrides(patience=16),
    ),
    "vivit": _create_opt_in_method(
        Vivit,
        Vivit.fit,
        backbone=MFCC,
        defaults=RecipeOverrides(paper="lodo", select="mse", lr=1e-5, batch_size=8, patience=10),
        lodo_defaults=RecipeOverrides(patience=16),
        paper_defaults=_SECOND_PAPER_DEFAULTS | {"batch_size": 128, "patience": 50},  # 64 clips x 2 accumulations
    ),
    "ft": _create_opt_in_method(
        pooling.MlpHead,
        partial(_run_fine_tuning, pooling.MlpHead),
        is_fine_tuning=True,
        accepts_layer=True,
        paper_defaults=RecipeOverrides(backbone_dropout=False),
    ),
    "ft-transformer": _create_opt_in_method(
        TransformerHead,
        partial(_run_fine_tuning, TransformerHead),
        is_fine_tuning=True,
        accepts_layer=True,
        defaults=RecipeOverrides(paper="lodo", select="mse", lr=1e-5, batch_size=4, patience=7),
    ),
}
CUSTOM_METHOD = replace(METHODS["ll"], is_default=False)  # a user's head replaces `head_class` and `fit`


def get_method_sort_key(name: str) -> tuple[int, str]:
    """Built-in methods sort cheapest first, then other names alphabetically, then the ensemble."""
    return list(METHODS).index(name) if name in METHODS else len(METHODS) + (name == ENSEMBLE), name
