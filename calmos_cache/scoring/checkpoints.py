"""Locate the checkpoints of a saved model's backbones."""

from pathlib import Path

from calmos_cache.backbones.checkpoints import Checkpoint, find_checkpoint
from calmos_cache.common.errors import CalmosError
from calmos_cache.models.config import BackboneEntry
from calmos_cache.models.serialization import BACKBONE_DIRECTORY


def validate_checkpoints(directory: Path, backbones: list[BackboneEntry], checkpoints: list[Checkpoint]) -> None:
    """Reject other weights in place of a backbone's. Those that it was fine-tuned from are accepted, and unused."""
    supplied_ids = {checkpoint.feature_set_id for checkpoint in checkpoints}
    known_ids = {entry.id for entry in backbones} | {entry.tuned_from for entry in backbones}
    unmatched_backbones = [entry for entry in backbones if supplied_ids.isdisjoint([entry.id, entry.tuned_from])]
    unknown_checkpoints = [checkpoint for checkpoint in checkpoints if checkpoint.feature_set_id not in known_ids]
    if unmatched_backbones and unknown_checkpoints:
        raise _create_mismatch_error(directory, unmatched_backbones[0], unknown_checkpoints[0])


def find_backbone_checkpoint(directory: Path, backbone: BackboneEntry, checkpoints: list[Checkpoint]) -> Checkpoint:
    """Search `checkpoints`, then the model's `directory` if `backbone` was fine-tuned, or else the Hub."""
    for checkpoint in checkpoints:
        if checkpoint.feature_set_id == backbone.id:
            return checkpoint
    weights_path = f"{BACKBONE_DIRECTORY}/model.safetensors"
    if backbone.tuned_from and not any(directory.glob(f"{weights_path}*")):  # transformers might unpickle another file
        raise CalmosError(f"{directory} lacks {weights_path}. Copy the complete directory again.")
    location = str(directory / BACKBONE_DIRECTORY) if backbone.tuned_from else backbone.hub_id
    if not location:
        reference = f"{backbone.name}@{backbone.id[:8]}"
        raise CalmosError(f"{directory} was trained on local weights, {reference}. Pass their directory as --backbone.")
    checkpoint = find_checkpoint(location)
    if checkpoint.feature_set_id != backbone.id:
        raise _create_mismatch_error(directory, backbone, checkpoint)
    return checkpoint


def _create_mismatch_error(directory: Path, backbone: BackboneEntry, checkpoint: Checkpoint) -> CalmosError:
    remedy = "Pass their directory or id@revision as --backbone."
    if backbone.tuned_from:
        remedy = f"Omit --backbone, and leave {BACKBONE_DIRECTORY}/ as it was saved."
    return CalmosError(
        f"{directory} was trained on {backbone.name}@{backbone.id[:8]}, and takes no other weights, "
        f"such as {checkpoint.hub_id or checkpoint.directory}@{checkpoint.feature_set_id[:8]}. {remedy}"
    )
