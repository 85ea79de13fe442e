"""Resolve a MODEL argument to a model directory."""

from pathlib import Path

from calmos_cache.common.arguments import StrPath, expand_user
from calmos_cache.common.errors import CalmosError, format_error_list
from calmos_cache.common.hub import translate_hub_errors
from calmos_cache.models.composite import (
    MEMBERS_DIRECTORY,
    TARGETS_DIRECTORY,
    get_target_directory,
    read_target_model,
    select_target,
)
from calmos_cache.models.config import MultiTargetConfig
from calmos_cache.models.serialization import BACKBONE_DIRECTORY, CONFIG_FILE, LANDMARKS_FILE, WEIGHTS_FILE, read_config

PRETRAINED_DIRECTORY = Path(__file__).with_name("pretrained")
PRETRAINED_NAMES = "default", "fast"


def find_model_directory(model: StrPath) -> Path:
    """`model` is a local directory, else a pretrained model's name or a Hugging Face id with optional `@revision`."""
    hub_id, _, revision = str(model).partition("@")
    owner, _, name = hub_id.partition("/")
    # A path below an existing directory is never looked up on the Hub, where an untrusted model may have that name.
    if isinstance(model, str) and name and "/" not in name and not expand_user(owner or "/").exists():
        from huggingface_hub import snapshot_download

        patterns = [CONFIG_FILE, WEIGHTS_FILE, LANDMARKS_FILE]
        for subdirectory in BACKBONE_DIRECTORY, MEMBERS_DIRECTORY, TARGETS_DIRECTORY:  # `*` also matches a slash
            patterns += [f"{subdirectory}/*.json", f"{subdirectory}/*.safetensors"]
        try:
            with translate_hub_errors(hub_id):
                return Path(snapshot_download(hub_id, revision=revision or None, allow_patterns=patterns))
        except CalmosError as error:
            raise CalmosError(f"{model} is not a local directory. {error}") from error
    directory = expand_user(model)
    if (directory / CONFIG_FILE).is_file():
        return directory
    if model in PRETRAINED_NAMES:
        return PRETRAINED_DIRECTORY / model
    if config_paths := [*directory.glob(f"*/{CONFIG_FILE}"), *directory.glob(f"models/*/{CONFIG_FILE}")]:
        heading = f"{model} contains models. Pass one of them; the run's report names the best:"
        raise CalmosError(format_error_list(heading, sorted(path.parent for path in config_paths)))
    raise CalmosError(
        f"{model} is not a model directory. Pass one from a run's models/, a Hugging Face id, "
        f"or a pretrained model: {' or '.join(PRETRAINED_NAMES)}."
    )


def find_target_directory(model: StrPath, target: str | None = None) -> Path:
    """Like `find_model_directory`, but a multi-target model gives the member for `target`, by default its primary."""
    directory = find_model_directory(model)
    config = read_config(directory)
    name = select_target(directory, config, target)
    return get_target_directory(directory, str(name)) if isinstance(config, MultiTargetConfig) else directory


def find_head_directory(model: StrPath, target: str | None, purpose: str) -> Path:
    """Like `find_target_directory`, but reject an ensemble. `purpose` names the caller in that error."""
    directory = find_target_directory(model, target)
    read_target_model(directory).require_single_head(purpose)
    return directory
