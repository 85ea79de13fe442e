"""Training settings. Nothing heavy is imported here."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, TypedDict, Unpack

from calmos_cache.common.constants import RECIPES, SELECTION_METRICS
from calmos_cache.common.errors import CalmosError, require_choice
from calmos_cache.common.precision import AUTO, Precision, PrecisionPolicy

_MAX_LR_FACTOR = 10
_WARMUP_STEPS = 500
_TRAINING_PRECISIONS = Precision.FP32, Precision.BF16
# Omitted from `Recipe.settings` at their defaults, so that they change the keys of only the cells that they affect.
OPTIONAL_SETTINGS = {"paper_initialization": False, "backbone_dropout": True}


class RecipeOverrides(TypedDict, total=False):
    """The fields of `Recipe` that an option or a method can set. For an option, None leaves the field unchanged."""

    epochs: int | None
    lr: float | None
    batch_size: int | None
    patience: int | None
    select: str | None
    precision: str | None
    layer: int | None
    paper: str
    paper_initialization: bool
    backbone_dropout: bool


@dataclass(frozen=True)
class Recipe:
    """The defaults are CAL-MOS's main runs. The field names are stored keys."""

    name: str = "paper"
    epochs: int = 100
    lr: float = 5e-5  # the peak learning rate
    batch_size: int = 64
    patience: int = 20  # epochs; 0 disables early stopping
    select: str = "srcc"  # the validation metric that selects the epoch and the layer
    precision: str = Precision.FP32.value  # or AUTO, until `resolve_precision`
    warmup_share: float | None = None  # the maximum fraction of all steps
    full_epoch: int | None = None  # steps; a shorter epoch raises the learning rate in proportion
    sampled_frames: int | None = None  # that A+M trains on, per clip and step
    calibration: str = "none"  # or "fitted" by least squares, or that fit "shrunk" toward the identity
    paper: str = "cal-mos"  # the optimizer: CAL-MOS's, or "lodo" for a constant rate with torch's AdamW defaults
    layer: int | None = None  # the only one that is read; None lets the method select
    paper_initialization: bool = False  # encoder layers start as copies of the first, and ViViT's CLS token at zero
    backbone_dropout: bool = True  # during fine-tuning
    explicit_keys: tuple[str, ...] = ()  # the fields that the user set, which a method's defaults do not override

    @property
    def settings(self) -> dict[str, object]:
        """The stored form, which msgspec converts back to a Recipe."""
        omitted = [("explicit_keys", self.explicit_keys), *OPTIONAL_SETTINGS.items()]
        return {key: value for key, value in asdict(self).items() if (key, value) not in omitted}

    @property
    def compute_precision(self) -> Precision:
        return Precision.FP32 if self.precision == AUTO else Precision(self.precision)

    def resolve_precision(self, has_bfloat16: bool) -> "Recipe":
        policy = PrecisionPolicy.parse(self.precision, _TRAINING_PRECISIONS)
        return replace(self, precision=(policy.requested or policy.select_compute_precision(has_bfloat16)).value)

    def apply_defaults(self, defaults: RecipeOverrides) -> "Recipe":
        changes: dict[str, Any] = {key: value for key, value in defaults.items() if key not in self.explicit_keys}
        return replace(self, **changes)

    def get_peak_lr(self, steps_per_epoch: int) -> float:
        return self.lr * min(max((self.full_epoch or 0) / steps_per_epoch, 1), _MAX_LR_FACTOR)

    def count_epoch_steps(self, clip_count: int) -> int:
        return -(-clip_count // self.batch_size)

    def get_lr(self, step: int, steps_per_epoch: int) -> float:
        """Warm up linearly from a fifth of the peak, then decay to that value by a half cosine."""
        if self.paper == "lodo":
            return self.lr
        step_count = self.epochs * steps_per_epoch
        warmup = _WARMUP_STEPS if self.warmup_share is None else min(_WARMUP_STEPS, int(self.warmup_share * step_count))
        if step < warmup:
            factor = step / warmup
        else:
            factor = (1 + math.cos(math.pi * (step - warmup) / max(step_count - 1 - warmup, 1))) / 2
        return self.get_peak_lr(steps_per_epoch) * (0.2 + 0.8 * factor)


_DEFAULT = Recipe("default", precision=AUTO, warmup_share=0.1, full_epoch=20, sampled_frames=8, calibration="shrunk")


def make_recipe(name: str, **overrides: Unpack[RecipeOverrides]) -> Recipe:
    """Return the recipe `name` with the user's overrides, validated."""
    require_choice("--recipe", name, RECIPES)
    changes: dict[str, Any] = {key: value for key, value in overrides.items() if value is not None}
    recipe = replace(_DEFAULT if name == "default" else Recipe(), explicit_keys=tuple(changes), **changes)
    require_choice("--select", recipe.select, SELECTION_METRICS)
    PrecisionPolicy.parse(recipe.precision, _TRAINING_PRECISIONS)
    for option, value in {"--epochs": recipe.epochs, "--lr": recipe.lr, "--batch-size": recipe.batch_size}.items():
        if not 0 < value < math.inf:
            raise CalmosError(f"{option} cannot be {value}. Pass a positive number.")
    if recipe.patience < 0:
        raise CalmosError(f"--patience cannot be {recipe.patience}. Pass an epoch count, or 0 for no early stopping.")
    return recipe


def format_selection_score(score: float, select: str) -> str:
    """Format the metric `select`, undoing the negation that makes a higher score better."""
    return f"{-score if select.endswith('mse') else score:.3f}" if math.isfinite(score) else "-"
