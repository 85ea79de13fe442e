"""`--where`: conditions on a clip's row in the corpus index."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from operator import eq, ge, gt, le, lt, ne

import polars as pl

from calmos_cache.common.errors import CalmosError, format_count, format_truncated_list, require_choice
from calmos_cache.store.revisions import CLIP_SCHEMA, Revision

_OPERATORS = {"=": eq, "!=": ne, "<": lt, "<=": le, ">": gt, ">=": ge}
_CASE_INSENSITIVE_COLUMNS = ("language", "kind", "split")


@dataclass(frozen=True)
class Condition:
    column: str
    operator: str
    values: tuple[str, ...]  # alternatives

    def __str__(self) -> str:
        return f"{self.column}{self.operator}{','.join(self.values)}"

    @property
    def is_numeric(self) -> bool:
        return CLIP_SCHEMA[self.column].is_numeric()

    @property
    def operand(self) -> pl.Expr:
        if self.is_numeric:
            return pl.col(self.column)
        text = pl.col(self.column).str.normalize("NFC")
        return text.str.to_lowercase() if self.column in _CASE_INSENSITIVE_COLUMNS else text

    @property
    def predicate(self) -> pl.Expr:
        """Null where the clip's value is unknown."""
        if self.is_numeric:
            return _OPERATORS[self.operator](self.operand, float(self.values[0]))
        return self.operand.is_in(self.values) == (self.operator == "=")

    def describe_exclusions(self, clips: pl.DataFrame) -> str:
        """`clips` is the result of `apply_filters`, for any number of corpora."""
        exclusions = []
        for (name,), rows in clips.group_by("source", maintain_order=True):
            if len(failing := rows.filter(~self.predicate)):
                values = failing[self.column].unique(maintain_order=True)
                examples = "" if self.is_numeric else f" ({format_truncated_list(values, 3)})"
                exclusions.append(f"{format_count(len(failing), 'clip')} of {name}{examples}")
            if null_count := rows[self.column].null_count():
                exclusions.append(f"{format_count(null_count, 'clip')} of {name} whose {self.column} is unknown")
        present = clips.select(self.operand).to_series()
        absent = [] if self.is_numeric else [repr(value) for value in self.values if value not in present]
        typo_hint = f" No clip has the {self.column} {' or '.join(absent)}." if absent else ""
        return f"--where {self} left out {'; '.join(exclusions) or 'nothing'}.{typo_hint}"


def parse_condition(text: str) -> Condition:
    match = re.fullmatch(r"\s*(\w+)\s*(!=|<=|>=|==|[=<>])\s*([^=<>].*)", text)
    if not match or re.search(r"\w\s*(!=|[<>])|[,;& ]\w+=", match[3]):
        raise CalmosError(
            f"--where cannot be {text!r}. Give one condition for each --where, in quotes: 'language=en,fr', "
            "'kind!=singing' or 'duration<10'."
        )
    column, operator = match[1].lower(), match[2].replace("==", "=")
    require_choice("--where's column", column, [name for name in CLIP_SCHEMA if name != "skipped"])
    value_text = unicodedata.normalize("NFC", match[3].lower() if column in _CASE_INSENSITIVE_COLUMNS else match[3])
    condition = Condition(column, operator, tuple(sorted({value.strip(" '\"") for value in value_text.split(",")})))
    if operator not in ("=", "!=") and not condition.is_numeric:
        raise CalmosError(f"--where cannot be {text!r}: {column} is text. Compare it by = or !=.")
    if condition.is_numeric and ("," in value_text or not _is_number(condition.values[0])):
        raise CalmosError(f"--where cannot be {text!r}. Compare {column} with one number, such as 2.5.")
    return condition


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False


def apply_filters(revision: Revision, conditions: Sequence[Condition]) -> pl.DataFrame:
    """Return the corpus index with `source`, the corpus name, and `is_selected`. A null value fails a condition."""
    clips = revision.clips.with_columns(pl.col("corpus").fill_null(revision.name), source=pl.lit(revision.name))
    predicates = (condition.predicate.fill_null(False) for condition in conditions)
    return clips.with_columns(is_selected=pl.all_horizontal(pl.lit(True), *predicates))
