"""The precision of matrix products, and the one rule that selects it for every command."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from calmos_cache.common.errors import require_choice

AUTO = "auto"


class Precision(StrEnum):
    """In order of increasing rounding error. The values are those of --precision and of stored files."""

    FP32 = "fp32"
    BF16 = "bf16"
    INT8 = "int8"

    @property
    def error_rank(self) -> int:
        return list(Precision).index(self)

    def is_at_least(self, minimum: "Precision") -> bool:
        return self.error_rank <= minimum.error_rank


PRECISION_CHOICES = (AUTO, *map(str, Precision))


def get_lowest_precision(precisions: Iterable[Precision]) -> Precision:
    return max(precisions, key=lambda precision: precision.error_rank)


@dataclass(frozen=True)
class PrecisionPolicy:
    """A --precision value: which cached features satisfy it, and the precision for computing missing ones."""

    requested: Precision | None  # None for auto
    default: Precision = Precision.BF16  # for auto; a saved model's is that of its training features
    prefers_int8: bool = False  # auto computes in int8 where that is the fastest precision

    @classmethod
    def parse(cls, value: str, choices: Iterable[Precision] = Precision) -> "PrecisionPolicy":
        require_choice("--precision", value, (AUTO, *choices))
        return cls(None if value == AUTO else Precision(value))

    @property
    def minimum_cached(self) -> Precision:
        return self.requested or self.default

    def select_compute_precision(self, has_bfloat16: bool, has_fast_int8: bool = False) -> Precision:
        """Without bfloat16 instructions on every device, float32 is faster than bfloat16, and satisfies it."""
        if self.prefers_int8 and has_fast_int8 and not self.requested:
            return Precision.INT8
        return Precision.FP32 if self.minimum_cached == Precision.BF16 and not has_bfloat16 else self.minimum_cached
