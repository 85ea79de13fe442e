"""Targets: the named scores of a corpus that has several for each clip, such as SIG, BAK and OVRL.

In a table of clips, the primary target has the columns SCORE_COLUMNS, and each other one has `mos:NAME` and so on.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence

import polars as pl

from calmos_cache.common.errors import CalmosError

SCORE_COLUMNS = ("mos", "variance", "ratings")
ALL_SCORES = pl.col("^mos(:.*)?$")  # the `mos` column of every target
HAS_SCORE = pl.any_horizontal(pl.lit(False), ALL_SCORES.is_not_null())
OVERALL_PATTERN = r"(.*_)?(ovrl|ovr|overall)(_.*)?|mos|quality"  # of a normalized name for overall quality

_MAX_NAME_LENGTH = 60  # characters, so that a name in UTF-8 is a valid directory name
_WINDOWS_DEVICES = r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?"
# predict's own columns. It also writes NAME_low and so on, for each target.
_OUTPUT_COLUMNS = ("path", "time", "prediction", "low", "high", "unfamiliar", "problem", "distance")


def get_score_columns(target: str | None, primary_target: str | None) -> dict[str, str]:
    """Map each of SCORE_COLUMNS to the column that holds it for `target`."""
    return {name: name if target == primary_target else f"{name}:{target}" for name in SCORE_COLUMNS}


def change_primary_target(clips: pl.DataFrame, old: str | None, new: str | None) -> pl.DataFrame:
    """Rename the score columns of `clips`, whose primary target is `old`. An unnamed target, None, equals any other."""
    if None in (old, new):
        return clips
    pairs = [(get_score_columns(target, old), get_score_columns(target, new)) for target in (old, new)]
    return clips.rename({before[name]: after[name] for before, after in pairs for name in SCORE_COLUMNS}, strict=False)


def has_scores(clips: pl.DataFrame) -> bool:
    return clips.select(HAS_SCORE.any()).item()


def find_target(name: str, targets: Iterable[str]) -> str | None:
    """Return the one of `targets` that equals `name`, ignoring case and the kind of word separator."""
    return next((target for target in targets if _normalize_name(target) == _normalize_name(name)), None)


def select_primary_target(targets: Sequence[str]) -> str:
    """Return the first target that names overall quality, else the first target."""
    return next((name for name in targets if re.fullmatch(OVERALL_PATTERN, _normalize_name(name))), targets[0])


def parse_targets(value: str | Iterable[str] | None) -> tuple[str, ...]:
    """Parse and validate --target: a list or a comma-separated string."""
    names = value.split(",") if isinstance(value, str) else value or ()
    targets = tuple(unicodedata.normalize("NFC", str(name).strip()) for name in names)
    validate_targets(targets)
    return targets


def validate_targets(targets: Sequence[str]) -> None:
    if error := find_name_error(targets):
        raise CalmosError(f"{error} Correct --target, or rename it in the table.")


def find_name_error(targets: Sequence[str]) -> str | None:
    """Return why `targets` cannot be the names of directories and of predict's columns, if they cannot."""
    names: dict[str, str] = {}
    for target in targets:
        if not _is_safe_name(target):
            return (
                f"A target cannot be called {target[:100]!r}: its name must be a portable directory name of at most "
                f"{_MAX_NAME_LENGTH} letters and digits, with only spaces, '_', '-' or '.' between them."
            )
        if earlier := names.get(key := _normalize_name(target)):
            return f"The targets {earlier!r} and {target!r} are duplicates: case and word separators are ignored."
        names[key] = target
    for key, target in names.items():
        prefix, _, suffix = key.rpartition("_")
        if suffix in _OUTPUT_COLUMNS and (not prefix or prefix in names):
            return f"A target cannot be called {target!r}, since predict writes another column of that name."
    return None


def _is_safe_name(name: str) -> bool:
    is_word = [character.isalnum() or unicodedata.category(character) in ("Mn", "Mc") for character in name]
    separators = {character for character, flag in zip(name, is_word, strict=True) if not flag}
    has_valid_characters = name[:1].isalnum() and is_word[-1] and separators <= set(" _-.")
    return has_valid_characters and len(name) <= _MAX_NAME_LENGTH and not re.fullmatch(_WINDOWS_DEVICES, name.lower())


def _normalize_name(name: str) -> str:
    return re.sub("[ _-]+", "_", unicodedata.normalize("NFKC", name).casefold())
