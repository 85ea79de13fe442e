"""A model directory: tensors in safetensors, everything else in JSON, and a card. Nothing is pickled."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path

import msgspec
import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from calmos_cache.backbones.checkpoints import find_checkpoint
from calmos_cache.common.clip_usage import ClipUsage
from calmos_cache.common.digests import compute_files_digest
from calmos_cache.common.errors import CalmosError
from calmos_cache.common.files import require_known_format, write_atomically
from calmos_cache.evaluation.results import ResultRow
from calmos_cache.models.adaptation import build_head
from calmos_cache.models.card import render_model_card
from calmos_cache.models.config import (
    MODEL_FORMAT,
    AnyModelConfig,
    BackboneEntry,
    ModelConfig,
    ModelDescription,
    decode_config,
)
from calmos_cache.models.custom_head import CustomHead, load_custom_head
from calmos_cache.models.head import Head, HeadFactories, InputSpec
from calmos_cache.models.kernel import KernelRidge
from calmos_cache.models.methods import METHODS
from calmos_cache.models.uncertainty import OutlierDetector, fit_outlier_detector, fit_prediction_interval
from calmos_cache.training.loop import translate_write_errors
from calmos_cache.training.task import FitResult, TrainingTask, collect_clip_usage

WEIGHTS_FILE, CONFIG_FILE, CARD_FILE, BACKBONE_DIRECTORY = "model.safetensors", "model.json", "README.md", "backbone"
LANDMARKS_FILE = "landmarks.safetensors"
_DETECTOR_PREFIX, _LANDMARKS_PREFIX = "familiar.", "landmarks."  # of tensor names
_LOAD_ERRORS = OSError, ValueError, LookupError, TypeError, ArithmeticError, RuntimeError, SafetensorError

LandmarkCache = dict[str, dict[str, Tensor]]  # the tensors of each landmarks.safetensors that was read, by digest


@dataclass
class SharedFiles:
    """What the targets of one job have in common, so that it is computed and written once."""

    _detectors: dict[tuple[bytes, bytes, int | None], OutlierDetector] = field(default_factory=dict)
    _landmark_files: dict[nn.Module, tuple[Path, str]] = field(default_factory=dict)  # path and digest

    def fit_outlier_detector(self, task: TrainingTask, fit: FitResult) -> OutlierDetector:
        key = task.train.tobytes(), task.val.tobytes(), fit.layer
        if fit.tuned_backbone or key not in self._detectors:
            self._detectors[key] = fit_outlier_detector(task, fit)
        return self._detectors[key]

    def write_landmarks(self, directory: Path, head: nn.Module) -> str | None:
        """Write or link landmarks.safetensors, and return its digest; None unless `head` is a kernel."""
        if not isinstance(head, KernelRidge):
            return None
        key, path = head.landmarks[0], directory / LANDMARKS_FILE
        if key in self._landmark_files:
            link_or_copy(self._landmark_files[key][0], path)
        else:
            self._landmark_files[key] = path, _write_tensors(path, head.landmarks.state_dict(prefix=_LANDMARKS_PREFIX))
        return self._landmark_files[key][1]


def save_model(
    directory: Path,
    tasks: Sequence[TrainingTask],
    fits: Sequence[FitResult],
    final: FitResult,
    description: ModelDescription,
    metrics: Sequence[ResultRow],
    extra_usage: ClipUsage | None = None,
    shared: SharedFiles | None = None,
) -> None:
    """Save `final`. `tasks` and `fits` are those of each fold or, without cross-validation, the one that gave it.

    `extra_usage` has the clips that `final` learned from outside `tasks`. `shared` is for a multi-target job.
    """
    head_class = final.model if isinstance(final.model, CustomHead) else METHODS[description.method].head_class
    backbones = [BackboneEntry.from_feature_set(features.feature_set) for features in tasks[0].features]
    if final.tuned_backbone:
        backbones = [_save_backbone(final, backbones[0], directory / BACKBONE_DIRECTORY)]
    calibrations = [task.fit_calibration(fit.outputs) for task, fit in zip(tasks, fits, strict=True)]
    usage = collect_clip_usage(tasks) | (extra_usage or ClipUsage())
    can_be_inherited = head_class.supports_fine_tuning or head_class.input_spec.frames == "none"  # through --from
    detector = (shared or SharedFiles()).fit_outlier_detector(tasks[0], final)
    landmark_weights = shared.write_landmarks(directory, final.model) if shared else None
    config = ModelConfig(
        **msgspec.structs.asdict(description),
        details=final.details,
        backbones=backbones,
        frame_dtype=_get_frame_dtype(head_class.input_spec, tasks[0], final),
        calibration=tuple(np.mean(calibrations, axis=0).tolist()),
        interval=fit_prediction_interval(tasks, [fit.outputs for fit in fits], description.scale),
        metrics=list(metrics),
        weights=write_weights(directory, final.model, detector, has_landmarks_file=bool(landmark_weights)),
        landmark_weights=landmark_weights,
        clip_usage=usage if can_be_inherited else None,
    )
    write_description(directory, config, render_model_card(config))


def write_weights(directory: Path, head: nn.Module, detector: OutlierDetector, has_landmarks_file: bool = False) -> str:
    """Write model.safetensors, and return its digest."""
    tensors = head.state_dict() | {_DETECTOR_PREFIX + name: tensor for name, tensor in vars(detector).items()}
    if has_landmarks_file:
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(_LANDMARKS_PREFIX)}
    else:
        (directory / LANDMARKS_FILE).unlink(missing_ok=True)  # an earlier model's training data
    return _write_tensors(directory / WEIGHTS_FILE, tensors)


def _write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> str:
    with translate_write_errors(path.parent), write_atomically(path) as temporary_path:
        save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, temporary_path)
    return compute_files_digest([path])


def link_or_copy(source: Path, destination: Path) -> None:
    """Saved weights are replaced and never modified, so two models can share one inode."""
    with write_atomically(destination) as temporary_path:
        try:
            temporary_path.hardlink_to(source)
        except OSError:  # the file system has no hard links
            shutil.copyfile(source, temporary_path)


def write_description(directory: Path, config: AnyModelConfig, card: str) -> None:
    """Write the card and then model.json, which completes the directory."""
    for name, text in [(CARD_FILE, card), (CONFIG_FILE, json.dumps(config.to_json(), indent=1))]:
        with write_atomically(directory / name) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")
    for path in filter(
        Path.exists, [directory / WEIGHTS_FILE, directory / LANDMARKS_FILE]
    ):  # safetensors ignores umask
        path.chmod((directory / CONFIG_FILE).stat().st_mode)


def _save_backbone(fit: FitResult, original: BackboneEntry, directory: Path) -> BackboneEntry:
    assert fit.tuned_backbone and fit.layer is not None
    shutil.rmtree(directory, ignore_errors=True)  # a killed save leaves a temporary file as large as the weights
    with translate_write_errors(directory):
        fit.tuned_backbone.save(directory)
    for path in directory.iterdir():  # durable before the training state is deleted
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    tuned = find_checkpoint(str(directory))
    entry = msgspec.structs.replace(original, layer_count=fit.layer + 1, tuned_from=original.id)
    return msgspec.structs.replace(entry, id=tuned.feature_set_id, identity=msgspec.to_builtins(tuned.feature_identity))


def _get_frame_dtype(input_spec: InputSpec, task: TrainingTask, fit: FitResult) -> str | None:
    layers = input_spec.get_frame_layers(fit.layer, task.features[0].layers)
    if not layers:
        return None
    is_float16 = fit.tuned_backbone or task.features[0].create_frame_reader(layers).dtype == "float16"
    return "float16" if is_float16 else "int8"


def read_config(directory: Path) -> AnyModelConfig:
    """Raises CalmosError if model.json is missing or corrupt, or has a newer format."""
    with translate_load_errors(directory):
        content = json.loads(_require_regular_file(directory / CONFIG_FILE).read_bytes())
        require_known_format(directory / CONFIG_FILE, content["format"], MODEL_FORMAT)
        return decode_config(content)


def read_model(
    directory: Path, heads: HeadFactories | None = None, landmarks: LandmarkCache | None = None
) -> tuple[Head, ModelConfig]:
    """Read a single head. Raises CalmosError if a file is missing or corrupt, or has a newer format."""
    config = read_config(directory)
    if not isinstance(config, ModelConfig):
        raise CalmosError(f"{directory} consists of several models. Pass one from its members/ or targets/.")
    with translate_load_errors(directory):
        if not config.head and config.method not in METHODS:
            raise ValueError(f"its method {config.method!r} is unknown")
        tensors = _read_tensors(directory / WEIGHTS_FILE, config.weights)
        if digest := config.landmark_weights:
            landmarks = {} if landmarks is None else landmarks
            if digest not in landmarks:
                landmarks[digest] = _read_tensors(directory / LANDMARKS_FILE, digest)
            tensors |= landmarks[digest]
        layer_counts = list(map(config.get_layer_count, config.backbones))
        shapes = [(count, backbone.width) for count, backbone in zip(layer_counts, config.backbones, strict=True)]
        read_outlier_detector(directory).validate_shapes(shapes)  # before a head of that size is allocated
        head_tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(_DETECTOR_PREFIX)}
        if config.head:
            head: Head = load_custom_head(directory, config, head_tensors, heads)
        else:
            head = build_head(config, head_tensors).eval()
        if head.input_spec.frames == "none":
            _validate_output_shape(head, [(count - (config.layer or 0), width) for count, width in shapes])
        elif config.frame_dtype not in ("float16", "int8"):
            raise ValueError(f"`frame_dtype` cannot be {config.frame_dtype!r}")
        return head, config


@torch.no_grad()
def _validate_output_shape(head: Head, shapes: Sequence[tuple[int, int]]) -> None:
    """A closed-form head is built from tensors of any shape. `shapes` has each backbone's layer count and width."""
    output = head(*(torch.zeros(count, 1, width, dtype=torch.float32, device="cpu") for count, width in shapes))
    if output.shape != (1, 1):
        raise ValueError(f"its output for one clip has the shape {list(output.shape)}")


def _read_tensors(path: Path, digest: str) -> dict[str, Tensor]:
    if compute_files_digest([_require_regular_file(path)]) != digest:
        raise ValueError(f"{path.name} does not match {CONFIG_FILE}")
    return load_file(path)


def _require_regular_file(path: Path) -> Path:
    """Return `path`. Reading a pipe or a link to a device might never end."""
    if not path.is_file():
        raise FileNotFoundError(f"it lacks the file {path.name}")
    return path


def read_outlier_detector(directory: Path) -> OutlierDetector:
    with translate_load_errors(directory), safe_open(directory / WEIGHTS_FILE, "pt") as file:
        return OutlierDetector(*(file.get_tensor(_DETECTOR_PREFIX + entry.name) for entry in fields(OutlierDetector)))


@contextmanager
def translate_load_errors(directory: Path) -> Iterator[None]:
    """Report every failure to read a corrupt model with one message."""
    try:
        yield
    except _LOAD_ERRORS as error:
        raise CalmosError(f"{directory} is not a valid model ({error}). Pass one from a run's models/.") from error
