"""Read the clip usage of a saved model or a fine-tuned backbone."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import polars as pl

from calmos_cache.backbones.checkpoints import Checkpoint
from calmos_cache.common.clip_usage import ClipUsage
from calmos_cache.common.errors import CalmosError
from calmos_cache.common.progress import log
from calmos_cache.store.revisions import History, Revision

_MODEL_CONFIG_FILE = "model.json"


def read_model_clip_usage(model_directory: Path, root: Path) -> ClipUsage:
    usage, missing_revisions = derive_model_clip_usage(model_directory, root)
    for reference in missing_revisions:
        log.warning(
            f"Cannot identify the training clips of {model_directory}: the cache lacks revision {reference}. Scores "
            "on that corpus are not held out. Pull or extract it with its original labels, then rerun this command."
        )
    return usage


def derive_model_clip_usage(
    model_directory: Path, root: Path, known_revisions: Iterable[Revision] = ()
) -> tuple[ClipUsage, list[str]]:
    """If model.json lists no clips, derive a superset from the revisions that it names; also return those missing."""
    config = json.loads((model_directory / _MODEL_CONFIG_FILE).read_bytes())
    if usage := ClipUsage.from_json(config.get("clip_usage")):
        return usage, []
    revisions, missing_revisions = {revision.id: revision for revision in known_revisions}, []
    for name, revision_id in config["revisions"].items():
        if f"+{name}+" not in f"+{config['corpus']}+":  # it joins the corpora that trained or validated with "+"
            continue
        try:
            revision = revisions.get(revision_id) or History(root, f"{name}@{revision_id}").get_current()
        except CalmosError:
            missing_revisions.append(f"{name}@{revision_id[:8]}")
            continue
        assert revision
        clips = revision.clips.drop_nulls("digest")
        # Cross-validation refits on every clip, and pooling re-splits a corpus that has no training split.
        if config["folds"] > 1 or "train" not in clips["split"]:
            clips = clips.with_columns(split=pl.lit("train"))
        usage |= ClipUsage(*(frozenset(clips.filter(split=split)["digest"]) for split in ("train", "val")))
    return usage, missing_revisions


def read_backbone_clip_usage(checkpoint: Checkpoint, root: Path) -> ClipUsage:
    """From its config.json or, if that lists no clips, from the model directory that contains it."""
    if checkpoint.clip_usage or checkpoint.hub_id:
        return checkpoint.clip_usage
    model_directory = checkpoint.directory.resolve().parent
    with suppress(OSError, ValueError, LookupError, TypeError):  # the parent need not be a model directory
        (backbone,) = json.loads((model_directory / _MODEL_CONFIG_FILE).read_bytes())["backbones"]
        if backbone["tuned_from"] and backbone["id"] == checkpoint.feature_set_id:
            return read_model_clip_usage(model_directory, root)
    return ClipUsage()
