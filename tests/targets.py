"""Multi-target corpora for tests."""

from dataclasses import replace

import numpy as np
import polars as pl

from calmos_cache.corpora.targets import get_score_columns
from calmos_cache.store.revisions import History, create_clip_schema


def add_targets(cache_directory, scores=None, corpus="corpus", primary_target="OVRL"):
    """Commit and return a revision of the cached `corpus` whose `mos` is `primary_target`, after the other targets.

    `scores` maps each other target to one score or None for each clip, or to a polars expression. By default, SIG
    is `mos` plus noise, and BAK is `mos` reversed, and missing for every seventh clip.
    """
    history = History(cache_directory, corpus)
    revision = history.get_current()
    if scores is None:
        (low, high), mos = revision.scale, revision.clips["mos"].to_numpy()
        noise = np.random.default_rng(0).normal(0, (high - low) / 20, len(mos))
        reversed_scores = [None if row % 7 == 3 else low + high - score for row, score in enumerate(mos)]
        scores = {"SIG": (mos + noise).clip(low, high).round(3), "BAK": reversed_scores}
    targets = (*scores, primary_target)
    schema = create_clip_schema(targets, primary_target)
    clips = pl.concat([pl.DataFrame(schema=schema), revision.clips], how="diagonal")
    for target, values in scores.items():
        column = values if isinstance(values, pl.Expr) else pl.Series(values, dtype=pl.Float64)
        clips = clips.with_columns(column.cast(pl.Float64).alias(get_score_columns(target, primary_target)["mos"]))
    revision = replace(
        revision, clips=clips, targets=targets, primary_target=primary_target, replaces=history.known_ids
    )
    history.save(revision)
    return revision
