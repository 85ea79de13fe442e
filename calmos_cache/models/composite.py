"""Composite models: directories whose members are model directories. model.json holds no path to a member."""

import operator
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import msgspec

from calmos_cache.common.clip_usage import ClipUsage
from calmos_cache.common.digests import compute_files_digest
from calmos_cache.common.errors import CalmosError, format_truncated_list
from calmos_cache.common.files import write_atomically
from calmos_cache.common.progress import log
from calmos_cache.corpora.targets import find_target
from calmos_cache.evaluation.results import ResultRow
from calmos_cache.models.card import render_ensemble_card, render_multi_target_card
from calmos_cache.models.config import (
    AnyModelConfig,
    EnsembleConfig,
    MemberEntry,
    ModelConfig,
    ModelDescription,
    MultiTargetConfig,
    PredictionInterval,
    SingleTargetConfig,
)
from calmos_cache.models.serialization import (
    BACKBONE_DIRECTORY,
    CARD_FILE,
    CONFIG_FILE,
    LANDMARKS_FILE,
    WEIGHTS_FILE,
    link_or_copy,
    read_config,
    translate_load_errors,
    write_description,
)

TARGETS_DIRECTORY, MEMBERS_DIRECTORY = "targets", "members"


@dataclass(frozen=True)
class TargetModel:
    """The model of one target: an ensemble, or a single head that is its own only member."""

    directory: Path
    config: SingleTargetConfig
    members: dict[Path, ModelConfig]  # by directory

    def require_single_head(self, purpose: str) -> None:
        """`purpose` is the feature that does not support an ensemble."""
        if isinstance(self.config, EnsembleConfig):
            weights = {path: entry.weight for path, entry in zip(self.members, self.config.members, strict=True)}
            path = max(weights, key=weights.__getitem__)
            raise CalmosError(
                f"{purpose} does not support an ensemble, such as {self.directory}. Pass one of its members; "
                f"{path} ({self.members[path].method}) has the largest weight."
            )


def get_target_directory(directory: Path, target: str) -> Path:
    return directory / TARGETS_DIRECTORY / target


def find_target_directories(directory: Path) -> dict[str, Path]:
    """Return each target's member directory, or nothing for a single-target model."""
    config = read_config(directory)
    targets = config.targets if isinstance(config, MultiTargetConfig) else []
    return {target: get_target_directory(directory, target) for target in targets}


def select_target(directory: Path, config: AnyModelConfig, target: str | None) -> str | None:
    """Return the stored name of `target`, which ignores case, or else the primary target, and log that choice."""
    if isinstance(config, MultiTargetConfig):
        names = config.targets
        if target is None and len(names) > 1:
            message = "Using %s, the primary of the model's targets %s. --target selects another."
            log.warning(message, config.primary_target, format_truncated_list(names))
        if target is None:
            return config.primary_target
    elif target is None:
        return config.target
    else:
        names = [config.target] if config.target else []
    if match := find_target(str(target), names):
        return match
    remedy = f"Choose from {format_truncated_list(names, 10)}." if names else "It has one unnamed score: omit --target."
    raise CalmosError(f"--target cannot be {target!r} for {directory}. {remedy}")


def save_multi_target(directory: Path, targets: Sequence[str], primary_target: str) -> None:
    """Write model.json and the card for those of `targets` that have a complete member directory, at least one.

    The first of them replaces a `primary_target` that has none.
    """
    saved_targets = None
    # Another process may add a member, and have its description overwritten by this one.
    while (present := _list_present_targets(directory, targets)) != saved_targets:
        models = [read_target_model(get_target_directory(directory, target)) for target in present]
        members = [model.config for model in models]
        content: dict[str, Any] = msgspec.structs.asdict(members[0]) | {
            "targets": present,
            "primary_target": primary_target if primary_target in present else present[0],
            "clip_usage": _merge_clip_usage(members),
        }
        config = MultiTargetConfig(**{name: content[name] for name in MultiTargetConfig.__struct_fields__})
        head_configs = [member for model in models for member in model.members.values()]
        write_description(directory, config, render_multi_target_card(config, members, head_configs))
        saved_targets = present


def _list_present_targets(directory: Path, targets: Sequence[str]) -> list[str]:
    return [target for target in targets if (get_target_directory(directory, target) / CONFIG_FILE).is_file()]


def save_ensemble(
    directory: Path,
    member_directories: Sequence[Path],
    weights: Sequence[float],
    offset: float,
    description: ModelDescription,
    metrics: Sequence[ResultRow],
    interval: PredictionInterval,
) -> None:
    """Copy the members, which are single heads on `description.scale`, into `directory`, and describe their sum."""
    members = [_read_member_config(source, description) for source in member_directories]
    (directory / CONFIG_FILE).unlink(missing_ok=True)  # the directory is incomplete until it is written again
    shutil.rmtree(directory / MEMBERS_DIRECTORY, ignore_errors=True)
    entries = []
    for index, (source, member, weight) in enumerate(zip(member_directories, members, weights, strict=True)):
        _copy_model(source, directory / MEMBERS_DIRECTORY / str(index))
        entries.append(MemberEntry(member.name, compute_files_digest([source / CONFIG_FILE]), float(weight)))
    config = EnsembleConfig(
        **msgspec.structs.asdict(description),
        members=entries,
        offset=float(offset),
        interval=interval,
        metrics=list(metrics),
        clip_usage=_merge_clip_usage(members),
    )
    write_description(directory, config, render_ensemble_card(config, members))


def _copy_model(source: Path, destination: Path) -> None:
    """Weights are linked, since each seed's ensemble has the same kernel, which can take hundreds of megabytes."""
    for path in [source / WEIGHTS_FILE, *source.glob(LANDMARKS_FILE)]:
        link_or_copy(path, destination / path.name)
    for path in [*source.glob(f"{BACKBONE_DIRECTORY}/*"), source / CARD_FILE, source / CONFIG_FILE]:
        with write_atomically(destination / path.relative_to(source)) as temporary_path:
            shutil.copyfile(path, temporary_path)


def _merge_clip_usage(members: Iterable[SingleTargetConfig]) -> ClipUsage:
    return reduce(operator.or_, (member.clip_usage or ClipUsage() for member in members))


def read_target_models(directory: Path) -> tuple[AnyModelConfig, list[TargetModel]]:
    """Return any model's model.json, and the model of each target. Raises CalmosError if a model.json is invalid."""
    config = read_config(directory)
    if not isinstance(config, MultiTargetConfig):
        return config, [_read_members(directory, config)]
    models = [read_target_model(get_target_directory(directory, target)) for target in config.targets]
    with translate_load_errors(directory):
        for target, model in zip(config.targets, models, strict=True):
            if not find_target(model.config.target or target, [target]):
                raise ValueError(f"{TARGETS_DIRECTORY}/{target} has the model of {model.config.target}")
    return config, models


def read_target_model(directory: Path) -> TargetModel:
    return _read_members(directory, read_config(directory))


def _read_members(directory: Path, config: AnyModelConfig) -> TargetModel:
    if isinstance(config, ModelConfig):
        return TargetModel(directory, config, {directory: config})
    with translate_load_errors(directory):
        if isinstance(config, MultiTargetConfig):
            raise ValueError("a target's model cannot have `targets`")
        members = {}
        for index, entry in enumerate(config.members):
            member_directory = directory / MEMBERS_DIRECTORY / str(index)
            members[member_directory] = _read_member_config(member_directory, config)
            if compute_files_digest([member_directory / CONFIG_FILE]) != entry.digest:
                raise ValueError(f"{MEMBERS_DIRECTORY}/{index} does not match {CONFIG_FILE}")
        return TargetModel(directory, config, members)


def _read_member_config(directory: Path, ensemble: ModelDescription) -> ModelConfig:
    config = read_config(directory)
    with translate_load_errors(directory):
        if not isinstance(config, ModelConfig):
            raise ValueError("an ensemble's member cannot have `members` or `targets`")
        if config.scale != tuple(ensemble.scale):
            raise ValueError(f"its `scale` is {config.scale}, and the ensemble's is {ensemble.scale}")
        return config
