"""The `ls` command: the contents of a cache, their sizes and the missing features, from the indexes alone."""

from collections.abc import Iterable
from itertools import chain
from os import fspath
from pathlib import Path
from typing import TypedDict, cast

import msgspec
import polars as pl

from calmos_cache.common.arguments import StrPath
from calmos_cache.common.errors import format_count
from calmos_cache.common.precision import Precision
from calmos_cache.common.progress import log
from calmos_cache.corpora.targets import HAS_SCORE
from calmos_cache.store.cache import Cache, open_cache
from calmos_cache.store.contents import Contents, load_head_revisions, read_local_contents, read_remote_contents
from calmos_cache.store.feature_sets import FeatureSet
from calmos_cache.store.layout import FeatureSpec, Tier
from calmos_cache.store.remotes import Remote, is_url, redact_credentials
from calmos_cache.store.revisions import CLIP_SCHEMA, Revision
from calmos_cache.store.sizes import CorpusSize, compute_sizes


class CorpusEntry(CorpusSize):
    name: str
    revision: str
    clips: int
    labelled: int
    hours: float
    scale: tuple[float, float]
    split_by: str | None
    splits: dict[str, int]
    targets: list[str]  # empty for a single-target corpus


class Coverage(TypedDict):
    name: str  # of the corpus
    covered: int  # clips with features, of `clips`
    clips: int
    hours: float


class TierEntry(TypedDict):
    kind: str  # the label of the FeatureSpec whose fields follow
    tier: str
    precision: str
    dtype: str
    layers: tuple[int, ...]
    sampled: int | None
    shards: int
    bytes: int
    corpora: list[Coverage]


class FeatureSetEntry(TypedDict):
    name: str
    id: str
    layers: int
    width: int
    bytes: int  # of its shards
    tiers: list[TierEntry]


class Inventory(TypedDict):
    """A dictionary with these keys.

    Attributes:
        location: A directory, or a URL without credentials.
        bytes: The size of all files.
        shared_bytes: The size of the clips that several corpora list.
        other_bytes: The size in no corpus: unlisted clips, descriptions, and corrupt, temporary or unrelated files.
        corpora, feature_sets: A dictionary for each, with the values that `ls` prints.
        notes: Messages, such as those about conflicting revisions.
    """

    location: str
    bytes: int
    shared_bytes: int
    other_bytes: int
    corpora: list[CorpusEntry]
    feature_sets: list[FeatureSetEntry]
    notes: list[str]


def list_cache(cache: StrPath | None = None) -> Inventory:
    """Return what `ls --json` prints for `cache`: a directory, or a URL that `pull` accepts.

    Only listings and indexes are read. Raises CalmosError if there is no cache, or if the connection fails.
    """
    contents = _read_contents(cache)
    feature_sets, clips = contents.feature_sets, _concatenate_clips(contents.revisions)
    notes = contents.notes + _describe_missing_means(feature_sets, clips) + _describe_unlisted_clips(contents, clips)
    sizes = compute_sizes(contents, clips)
    return Inventory(
        location=contents.location,
        bytes=sizes.total_bytes,
        shared_bytes=sizes.shared_bytes,
        other_bytes=sizes.other_bytes,
        corpora=[_describe_corpus(name, head, sizes.corpora[name]) for name, head in contents.revisions.items()],
        feature_sets=[_describe_feature_set(feature_set, clips) for feature_set in feature_sets],
        notes=list(dict.fromkeys(notes)),
    )


def warn_if_incomplete(store: Cache, corpora: Iterable[str], feature_sets: list[FeatureSet]) -> None:
    """Log each of `corpora` that a reader would reject, with the reason."""
    revisions, notes = load_head_revisions(store, corpora)
    for note in notes + _describe_missing_means(feature_sets, _concatenate_clips(revisions)):
        log.warning("%s", note)


def _read_contents(cache: StrPath | None) -> Contents:
    if cache is None or not is_url(url := fspath(cache)) or Path(url).is_dir():
        return read_local_contents(open_cache(cache))
    with Remote(url, Path(redact_credentials(url))) as remote:
        return read_local_contents(open_cache(remote.directory)) if remote.directory else read_remote_contents(remote)


def _concatenate_clips(revisions: dict[str, Revision]) -> pl.DataFrame:
    """Return one table, with each clip's corpus as `name`, so that many corpora cost no more than one large one."""
    tables = {"": pl.DataFrame(schema=CLIP_SCHEMA)} | {name: revision.clips for name, revision in revisions.items()}
    return pl.concat(clips.select(*CLIP_SCHEMA, name=pl.lit(name)) for name, clips in tables.items())


def _describe_missing_means(feature_sets: list[FeatureSet], clips: pl.DataFrame) -> list[str]:
    notes, uncached_names = [], set(clips["name"].unique())
    remedy = "Finish copying the cache, or run extract."
    for feature_set in feature_sets:
        marked = _mark_cached(clips, feature_set, _list_mean_digests(feature_set))
        is_complete = pl.col("is_cached").all().over("name")
        complete = marked.filter(is_complete)
        # A clip that was cached for another, complete corpus is no evidence of an unfinished copy.
        partial = marked.filter("is_cached", ~is_complete).join(complete, on="digest", how="anti")
        uncached_names.difference_update(complete["name"].unique(), partial["name"].unique())
        notes += [
            f"{feature_set.reference} has means for only {row['covered']:,} of the "
            f"{format_count(row['clips'], 'clip')} of {row['name']}. {remedy}"
            for row in _compute_coverage(marked.join(partial, on="name", how="semi"))
        ]
    return notes + [f"{name} has no features. {remedy}" for name in sorted(uncached_names)]


def _describe_unlisted_clips(contents: Contents, clips: pl.DataFrame) -> list[str]:
    """Cached clips that no revision lists are the only evidence of a missing revision."""
    digests = {digest for entry in contents.feature_sets for digest in _list_mean_digests(entry)}
    digests.difference_update(clips["digest"].to_list())
    if digests:
        digests.difference_update(chain.from_iterable(contents.earlier_digests))
    cause = "An extract or a copy may be unfinished, or they came in shards that another corpus shares."
    return [f"No corpus here lists {format_count(len(digests), 'cached clip')}. {cause}"] if digests else []


def _describe_corpus(name: str, revision: Revision, size: CorpusSize) -> CorpusEntry:
    clips = revision.clips.filter(pl.col("skipped").is_null())
    return {
        "name": name,
        "revision": revision.id,
        "clips": len(clips),
        "labelled": len(clips.filter(HAS_SCORE)),
        "hours": float(clips["duration"].sum()) / 3600,
        "scale": revision.scale,
        "split_by": revision.split_by,
        "splits": {split: int((clips["split"] == split).sum()) for split in ("train", "val", "test")},
        "targets": list(revision.targets),
        **size,
    }


def _describe_feature_set(entry: FeatureSet, clips: pl.DataFrame) -> FeatureSetEntry:
    shards, tiers = [shard for tier in Tier for shard in entry.list_shards(tier)], []
    for spec in dict.fromkeys(shard.spec for shard in shards):
        sizes = [shard.byte_count for shard in shards if shard.spec == spec]
        digests = entry.index_windows(spec, exact_precision=True).list_digests()
        corpora = _compute_coverage(_mark_cached(clips, entry, digests))
        totals = {"shards": len(sizes), "bytes": sum(sizes), "corpora": corpora}
        tiers.append(cast(TierEntry, {"kind": str(spec), **msgspec.to_builtins(spec), **totals}))
    byte_count = sum(shard.byte_count for shard in shards)
    return FeatureSetEntry(
        name=entry.name, id=entry.id, layers=entry.layer_count, width=entry.width, bytes=byte_count, tiers=tiers
    )


def _list_mean_digests(feature_set: FeatureSet) -> list[str]:
    return feature_set.index_windows(FeatureSpec.for_means(Precision.INT8, feature_set.layer_count)).list_digests()


def _mark_cached(clips: pl.DataFrame, feature_set: FeatureSet, digests: list[str]) -> pl.DataFrame:
    """Return the usable clips, with the column `is_cached` true for those in `digests`."""
    is_cached = pl.col("digest").is_in(pl.Series(digests, dtype=pl.String).implode())
    return clips.filter(~feature_set.is_unusable()).select("name", "digest", "duration", is_cached=is_cached)


def _compute_coverage(marked: pl.DataFrame) -> list[Coverage]:
    """Return one entry per corpus that has a cached clip."""
    hours = pl.col("duration").filter("is_cached").sum() / 3600
    counts = marked.group_by("name").agg(covered=pl.sum("is_cached"), clips=pl.len(), hours=hours)
    return cast(list[Coverage], counts.filter(pl.col("covered") > 0).sort("name").to_dicts())
