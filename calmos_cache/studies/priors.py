"""Load and validate the model of `probe --from`."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import polars as pl

from calmos_cache.common.arguments import StrPath
from calmos_cache.common.digests import compute_digest
from calmos_cache.common.errors import CalmosError
from calmos_cache.corpora.targets import find_target
from calmos_cache.models.adaptation import Prior
from calmos_cache.models.composite import find_target_directories
from calmos_cache.models.config import PriorEntry
from calmos_cache.models.location import find_head_directory, find_model_directory
from calmos_cache.models.serialization import CONFIG_FILE, read_model
from calmos_cache.store.provenance import derive_model_clip_usage
from calmos_cache.store.revisions import GIVEN_SPLIT, Revision
from calmos_cache.studies.pools import Pool

SMALL_CORPUS_FOLDS = 5
_SMALL_CORPUS_SIZES = range(2 * SMALL_CORPUS_FOLDS, 101)  # in clips; a fold needs two


def find_start_directory(model: StrPath, target: str | None) -> Path:
    """Return `model`'s directory or, if it has several targets, its member for `target` or else its primary one."""
    directory = find_model_directory(model)
    return find_head_directory(directory, find_target(target or "", find_target_directories(directory)), "--from")


def load_priors(model: StrPath, cache_root: Path, pools: Sequence[Pool]) -> dict[str | None, Prior]:
    """Return the prior of each pool's target."""
    directory = find_model_directory(model)
    members = {pool.target: find_start_directory(directory, pool.target) for pool in pools}
    revisions = [revision for pool in pools for revision in pool.all_revisions]
    priors = {
        path: load_prior(model if path == directory else path, cache_root, revisions) for path in {*members.values()}
    }
    return {target: priors[path] for target, path in members.items()}


def load_prior(model: StrPath, cache_root: Path, revisions: Iterable[Revision] = ()) -> Prior:
    """The cache's revisions, and `revisions`, identify the training clips of a model that does not list them."""
    directory = find_model_directory(model)
    head, config = read_model(directory)
    if head.input_spec.frames != "none" or len(config.backbones) > 1:
        raise CalmosError(
            f"--from cannot be {model}, which is {config.method} on {config.backbone}. Pass a model on the time "
            "means of one backbone: default, fast, or one of the methods linear, ridge, kernel, ll, bl and ws."
        )
    usage, missing_revisions = derive_model_clip_usage(directory, cache_root, revisions)
    if missing_revisions:
        raise CalmosError(
            f"--from {model} does not list its training clips, and the cache lacks its labels, "
            f"{', '.join(missing_revisions)}, so those clips could be tested. Pull or extract that corpus with its "
            "original labels, or train the model again."
        )
    digest = compute_digest((directory / CONFIG_FILE).read_bytes())  # that file has the digest of the weights
    return Prior(directory, PriorEntry.from_config(config, digest), config.backbones[0], head, usage)


def needs_cross_validation(pool: Pool) -> bool:
    """Whether the corpus holds out no clips itself, has too few for a generated split, and can be folded."""
    revision = pool.members[0]
    has_own_split = revision.split_by == GIVEN_SPLIT and (revision.clips["split"] != "train").any()
    if pool.options.folds is not None or pool.is_pooled or pool.unseen or has_own_split:
        return False
    clips = pool.clips.filter("is_selected", pl.col("skipped").is_null())
    return len(clips) in _SMALL_CORPUS_SIZES and clips["unit"].n_unique() >= SMALL_CORPUS_FOLDS
