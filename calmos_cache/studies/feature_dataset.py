"""A PyTorch dataset over one corpus's cached features, with the splits that `probe` uses."""

import operator
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import polars as pl
import torch
from torch.utils.data import Dataset

from calmos_cache.common.arguments import parse_layers
from calmos_cache.common.errors import CalmosError, format_count, format_truncated_list, require_choice
from calmos_cache.common.progress import log
from calmos_cache.corpora.splits import (
    SPLIT_NAMES,
    SPLITS,
    create_validation_split,
    drop_split_overlap,
    is_in_latest_split,
)
from calmos_cache.corpora.targets import find_target
from calmos_cache.store.features import Features, FrameReader, MeanReader
from calmos_cache.store.layout import Tier
from calmos_cache.studies.duplicates import find_near_duplicates
from calmos_cache.training.collation import BufferPool, FrameItems, Item

_ALL = "all"


class FeatureDataset(Dataset[Item]):
    """The clips of one split of `features`, the result of `open_cache().features()`, as (features, score) tensors.

    - `split`: "train", "val" or "test" for the clips that have a score and that `probe` uses in that split; or "all"
      for every usable clip, with a NaN score if it has none.
    - `tier`: "means" for float32 [layers, width], or "frames" for float32 [layers, frames, width], which
      `collate_frames` pads.
    - `layers`: an index, indices in any order, or text such as "0-12". None selects every cached layer.
    - `target`: for a corpus with several targets, a name for a scalar score, or a list of names for a score of
      [targets], with NaN for a missing one. None selects the primary target.

    `ids`, `rows` (indices into `features.ids`) and `scores` (on the corpus's scale) are in the order of the items.
    `layers` lists the selected indices. Construction raises CalmosError for an invalid argument, an empty split or
    missing frames, and reading an item raises it for a corrupt shard.
    """

    def __init__(
        self,
        features: Features,
        split: str = "train",
        tier: str = "means",
        layers: int | str | Iterable[int] | None = None,
        target: str | Sequence[str] | None = None,
    ) -> None:
        if not isinstance(features, Features):
            raise CalmosError(
                f"features cannot be a {type(features).__name__}. Pass open_cache().features(corpus, backbone)."
            )
        split = SPLIT_NAMES.get(str(split), split)
        require_choice("split", split, (*SPLITS, _ALL))
        require_choice("tier", tier, tuple(Tier))
        create_reader = features.create_mean_reader if tier == Tier.MEANS else features.create_frame_reader
        self._reader: MeanReader | FrameReader = create_reader(_parse_layer_selection(layers, features.layers))
        self.layers, self.width = self._reader.layers, features.width
        self._pool = BufferPool()

        # A forked worker deadlocks in polars, so only the constructor uses it.
        scores = _read_scores(features, target)
        self._rows = np.arange(len(scores)) if split == _ALL else _select_rows(features, split, scores)
        self._scores = scores[self._rows]
        self.ids = [features.ids[row] for row in self._rows.tolist()]

    @property
    def rows(self) -> np.ndarray:
        return self._rows.copy()

    @property
    def scores(self) -> torch.Tensor:
        return torch.from_numpy(self._scores.copy())

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Item:
        (item,) = self.__getitems__([index])
        return item

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Item]:
        """Return the items of a batch, which DataLoader requests at once. They share no memory with the dataset."""
        indices = list(map(operator.index, indices))
        rows, scores = self._rows[indices].tolist(), torch.from_numpy(self._scores[indices])
        if isinstance(self._reader, MeanReader):
            return list(zip(torch.from_numpy(self._reader.read_clips(rows)), scores, strict=True))
        return FrameItems.from_reader(self._reader, rows, scores, self._pool)


def _parse_layer_selection(layers: int | str | Iterable[int] | None, layer_count: int) -> list[int] | None:
    if layers is None:
        return None
    if isinstance(layers, str):
        return list(parse_layers("layers", layers, layer_count))
    layers = layers.tolist() if isinstance(layers, np.ndarray | torch.Tensor) else layers
    indices: list[Any] = list(layers) if isinstance(layers, Iterable) else [layers]
    if not indices or not all(isinstance(index, Integral) and not isinstance(index, bool) for index in indices):
        raise CalmosError(f"layers cannot be {layers!r}. Pass one or more indices in 0-{layer_count - 1}.")
    return list(map(int, indices))


def _read_scores(features: Features, target: str | Sequence[str] | None) -> np.ndarray:
    """Return float32 [clips], or [clips, targets] for a list, with NaN for a missing score."""
    revision = features.revision
    if target is not None and not isinstance(target, str):
        names = list(target) if isinstance(target, Iterable) else []
        if not names or not all(isinstance(name, str) for name in names):
            raise CalmosError(f"target cannot be {target!r}. Pass a target's name, or a list of one or more names.")
        return np.stack([_read_scores(features, name) for name in names], axis=1)
    if target is not None and not (revision.target and find_target(target, [revision.target])):
        revision = revision.select_target(target)
    clips = revision.clips.filter(~features.feature_set.is_unusable())
    return clips["mos"].to_numpy().astype(np.float32)


def _select_rows(features: Features, split: str, scores: np.ndarray) -> np.ndarray:
    """Return the indices into `features.ids` of the clips of `split` that have a score."""
    rows = np.flatnonzero(_resolve_splits(features).eq_missing(split).to_numpy())
    has_score = ~np.isnan(scores[rows]).all(axis=tuple(range(1, scores.ndim)))
    name, rows = features.revision.name, rows[has_score]
    if not len(rows):
        raise CalmosError(
            f"{name} has no clip with a score in split={split!r}, apart from any that would leak between splits. "
            f"Pass split={_ALL!r} for every clip, or run relabel on a table with scores in that split."
        )
    listed_ids = features.clips.filter(split=split)["id"]
    if omitted_ids := listed_ids.filter(~listed_ids.is_in(features.clips["id"].gather(rows).implode())).to_list():
        log.warning(
            "split=%r omits %s of %s (%s): each has no score, is needed for validation, or would leak between splits.",
            split,
            format_count(len(omitted_ids), "clip"),
            name,
            format_truncated_list(omitted_ids, 3),
        )
    return rows


def _resolve_splits(features: Features) -> pl.Series:
    """Return the split of each clip of `features` in a `probe` of its corpus alone; null for an excluded clip."""
    clips = features.revision.clips
    splits = drop_split_overlap(clips.filter(pl.col("skipped").is_null()), "digest")
    if "val" not in splits["split"]:
        splits = create_validation_split(splits, "digest")
    clips = clips.drop("split").join(splits.select("id", "split"), on="id", how="left", maintain_order="left")
    digest, split, usage = pl.col("digest"), pl.col("split"), features.feature_set.clip_usage
    clips = clips.with_columns(cluster=digest.replace(find_near_duplicates([features])))
    is_trained_on = digest.is_in(usage.trained).any().over("cluster")
    is_tuning_clip = digest.is_in(usage.trained | usage.validated).any().over("cluster")
    is_seen_by_backbone = ((split == "val") & is_trained_on) | ((split == "test") & is_tuning_clip)
    clips = clips.with_columns(split=pl.when(is_in_latest_split("cluster"), ~is_seen_by_backbone).then(split))
    return clips.filter(~features.feature_set.is_unusable())["split"]
