"""The bytes of a cache, attributed to its corpora."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import numpy as np
import polars as pl

from calmos_cache.store.contents import Contents
from calmos_cache.store.layout import Tier
from calmos_cache.store.shards import Shard

_SEGMENT_SCHEMA = pl.Schema({"digest": pl.String(), "id": pl.String(), "kind": pl.String(), "bytes": pl.Float64()})


class FeatureSetSize(TypedDict):
    name: str
    id: str
    bytes: int
    tiers: dict[str, int]  # bytes by `TierEntry.kind`


class CorpusSize(TypedDict):
    bytes: int  # `label_bytes` plus those of `feature_sets`
    label_bytes: int  # of all its revisions
    shared_bytes: int  # the part of `bytes` that also counts for another corpus
    feature_sets: list[FeatureSetSize]


@dataclass(frozen=True)
class CacheSizes:
    corpora: dict[str, CorpusSize]  # with the keys of `Contents.revisions`
    total_bytes: int
    shared_bytes: int  # of the clips that several corpora list, counted once
    other_bytes: int  # in no corpus's size


def compute_sizes(contents: Contents, clips: pl.DataFrame) -> CacheSizes:
    """`clips` has each clip's `digest`, and its key in `contents.revisions` as `name`."""
    names = {entry.id: entry.name for entry in reversed(contents.feature_sets)}
    feature_sets = {entry.id: entry for entry in contents.feature_sets}.values()
    shards = [shard for entry in feature_sets for tier in Tier for shard in entry.list_shards(tier)]
    segments = pl.concat([pl.DataFrame(schema=_SEGMENT_SCHEMA), *map(_measure_segments, shards)])
    corpus_count = pl.col("name").str.split("@").list.first().n_unique().over("digest")
    owners = clips.select("name", "digest").unique().with_columns(is_shared=corpus_count > 1)
    owned_segments = segments.with_row_index().join(owners, on="digest", maintain_order="left")

    file_sizes = contents.file_sizes | {shard.path: shard.byte_count for shard in shards}
    directory_sizes: Counter[Path] = Counter()
    for path, size in file_sizes.items():
        directory_sizes[path.parent] += size
    directories = {name: contents.root / "corpora" / revision.name for name, revision in contents.revisions.items()}

    shared_bytes = pl.col("bytes").filter("is_shared").sum().alias("shared")
    totals = owned_segments.group_by("name", "id", "kind", maintain_order=True).agg(pl.sum("bytes"), shared_bytes)
    tier_rows = totals.with_columns(pl.col("bytes", "shared").round().cast(pl.Int64)).rows_by_key("name")
    corpora = {
        name: _summarize_corpus(tier_rows.get(name, []), directory_sizes[directory], names)
        for name, directory in directories.items()
    }
    owned_bytes, shared_total = owned_segments.unique("index").select(pl.sum("bytes"), shared_bytes).row(0)
    label_bytes = sum(directory_sizes[directory] for directory in set(directories.values()))
    total_bytes = sum(file_sizes.values())
    return CacheSizes(corpora, total_bytes, round(shared_total), total_bytes - label_bytes - round(owned_bytes))


def _summarize_corpus(rows: list[tuple[str, str, int, int]], label_bytes: int, names: dict[str, str]) -> CorpusSize:
    """Each row has a feature set's id, a tier's kind, its bytes and its shared bytes. `names` is keyed by id."""
    entries: dict[str, FeatureSetSize] = {}
    for set_id, kind, byte_count, _ in rows:
        entry = entries.setdefault(set_id, FeatureSetSize(name=names[set_id], id=set_id, bytes=0, tiers={}))
        entry["bytes"] += byte_count
        entry["tiers"][kind] = byte_count
    return CorpusSize(
        bytes=label_bytes + sum(entry["bytes"] for entry in entries.values()),
        label_bytes=label_bytes,
        shared_bytes=sum(shared_bytes for *_, shared_bytes in rows),
        feature_sets=list(entries.values()),
    )


def _measure_segments(shard: Shard) -> pl.DataFrame:
    """Divide the file's size, with its index, among the segments in proportion to their rows."""
    rows = np.maximum(shard.segments["rows"], 1).astype(np.float64)
    columns = {"digest": shard.clips, "id": shard.path.parents[1].name, "kind": str(shard.spec)}
    return pl.DataFrame({**columns, "bytes": rows * shard.byte_count / rows.sum()}, schema=_SEGMENT_SCHEMA)
