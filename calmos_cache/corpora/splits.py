"""Splits: their names, and how one is generated for a corpus that has none."""

import re
from collections import Counter
from pathlib import Path

import polars as pl

from calmos_cache.common.digests import compute_digest

SPLITS = ("train", "val", "test")
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "development"], "val"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
_SPLIT_FRACTIONS = {"train": 0.70, "val": 0.15, "test": 0.15}
MIN_SYSTEM_COUNT = 20  # with fewer, a split by system would leave too few in validation and test to rank


def complete_split(groups: list[str | None], splits: list[str | None]) -> list[str | None]:
    """Give a split to each clip that has a group but no split, without dividing a group or moving a clip.

    The result depends on the groups' names and sizes alone: not on a seed, the labels or the rows' order.
    """
    clips = list(zip(groups, splits, strict=True))
    assigned = dict(sorted((group, split) for group, split in clips if group and split))
    sizes = Counter(group for group, split in clips if group and not split)
    clip_counts = Counter(split for group, split in clips if group and split)
    for group in sizes.keys() & assigned.keys():
        clip_counts[assigned[group]] += sizes[group]
    pending = sorted(sizes.keys() - assigned.keys(), key=lambda group: compute_digest(group.encode()))
    for index, group in enumerate(pending):
        empty_splits = [split for split in _SPLIT_FRACTIONS if not clip_counts[split]]
        candidates = empty_splits if len(pending) - index <= len(empty_splits) else _SPLIT_FRACTIONS
        fill_ratios = {name: (clip_counts[name] + sizes[group] / 2) / _SPLIT_FRACTIONS[name] for name in candidates}
        assigned[group] = min(fill_ratios, key=fill_ratios.__getitem__)
        clip_counts[assigned[group]] += sizes[group]
    return [split or (assigned[group] if group else None) for group, split in clips]


def tokenize_stem(path: Path) -> list[str]:
    return re.findall("[a-z]+", path.stem.lower().removesuffix("set"))


def normalize_split() -> pl.Expr:
    """The column `split`, with each usual spelling as one of SPLITS."""
    return pl.col("split").str.to_lowercase().replace_strict(SPLIT_NAMES, default=pl.col("split"))


def parse_split_name(text: str) -> str | None:
    """The one split that `text` names, perhaps with a qualifier: `train-clean-100`, `Test set`, `dev1`."""
    words = [word.removesuffix("set") for word in re.findall("[a-z]+", text.lower())]
    splits = {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 and {"no", "non", "not", "pre"}.isdisjoint(words) else None


def infer_file_split(path: Path) -> str | None:
    """`train.csv`, `bvcc_dev.csv` and `TESTSET` each name one split."""
    splits = {SPLIT_NAMES[word] for word in tokenize_stem(path) if word in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 else None


def is_in_latest_split(key: str, order: tuple[str, ...] = SPLITS) -> pl.Expr:
    """Whether no row with the same `key` is in a later split. Null for a row with none."""
    rank = pl.col("split").replace_strict({split: rank for rank, split in enumerate(order)}, default=None)
    return rank == rank.max().over(key)


def drop_split_overlap(rows: pl.DataFrame, key: str) -> pl.DataFrame:
    """Audio that occurs in several splits stays in the latest, so that no test clip is trained on.

    If that would empty training, training takes precedence over validation.
    """
    for order in (SPLITS, ("val", "train", "test")):
        retained = rows.filter(is_in_latest_split(key, order).fill_null(True))
        if ("train" in retained["split"]) == ("train" in rows["split"]):
            break
    return retained


def create_validation_split(clips: pl.DataFrame, key: str) -> pl.DataFrame:
    """Move a tenth of training to validation, chosen by `key` alone: the same on every disk."""
    keys = sorted(set(clips.filter(split="train")[key]), key=lambda text: compute_digest(text.encode()))
    is_validation = pl.col(key).is_in(keys[: max(len(keys) // 10, 2)]) & (pl.col("split") == "train")
    return clips.with_columns(split=pl.when(is_validation).then(pl.lit("val")).otherwise("split"))
