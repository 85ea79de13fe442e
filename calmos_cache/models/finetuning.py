"""Fine-tuning: the backbone's weights train with the head's, on the packed path, so padding affects no clip."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from calmos_cache.audio.loading import RandomAccessLoader, compute_window_lengths
from calmos_cache.audio.recordings import Recording
from calmos_cache.backbones.autograd import TrainingKernels
from calmos_cache.backbones.loading import Backbone, load_backbone
from calmos_cache.backbones.packing import Packing
from calmos_cache.common.clip_usage import ClipUsage
from calmos_cache.common.errors import CalmosError
from calmos_cache.common.precision import Precision
from calmos_cache.common.progress import ProgressCallback, scale_progress
from calmos_cache.models.attention import PooledModel
from calmos_cache.models.head import Head, create_head
from calmos_cache.models.methods import METHODS
from calmos_cache.models.serialization import read_model
from calmos_cache.training.batches import WindowChunk, WindowLoader
from calmos_cache.training.loop import train_members
from calmos_cache.training.task import FitResult, TrainingTask, TuningInputs, collect_clip_usage

CPU_ACTIVATION_BYTES = 2 << 30  # per micro-batch
_MAX_BATCH_FRAMES = 32_768  # per micro-batch, as in extract
_MIN_GPU_FRAMES = 6000  # with fewer a GPU waits for Python, and a larger checkpointed micro-batch is faster
_BYTES_PER_WEIGHT = 26  # with its gradient, two moments, the best epoch's copy and a pass's rounded copies


class FineTuningModel(PooledModel):
    def __init__(self, backbone: Backbone, head: Head, precision: Precision, backbone_dropout: bool = True) -> None:
        super().__init__()
        self.backbone, self.weights, self.head = backbone, backbone.model, head
        self.width, self.precision, self.backbone_dropout = backbone.shape.width, precision, backbone_dropout

    def set_precision(self, precision: Precision) -> None:
        """The backbone stays in its training precision, in which a saved model also runs it."""
        self.head.set_precision(precision)

    def compute_states(self, chunk: WindowChunk, kernels: TrainingKernels) -> tuple[Tensor, Packing]:
        backbone_kernels = kernels
        if not self.backbone_dropout:
            backbone_kernels = TrainingKernels(kernels.device, kernels.precision, recompute=kernels.recompute)
        encoder = self.backbone.build_encoder(backbone_kernels)
        packing, layers = encoder.encode(encoder.pack_waveforms(chunk.load()))
        (last_layer,) = deque(layers, maxlen=1)
        return self.head.transform_frames(last_layer, packing, kernels), packing

    def score_means(self, means: Tensor, dropout: Tensor | None) -> Tensor:
        return self.head.score_means(means, dropout)


class AudioWindowLoader(WindowLoader):
    def __init__(self, recordings: dict[int, Recording], backbone: Backbone, budget: int, recompute: bool) -> None:
        """`recordings` are by row."""
        self.recordings, self.count_frames = recordings, backbone.shape.count_frames
        self.frame_budget, self.recompute = budget, recompute
        self._audio = RandomAccessLoader()

    def get_window_lengths(self, row: int) -> list[int]:
        return list(map(self.count_frames, compute_window_lengths(self.recordings[row].sample_count)))

    def load_windows(self, windows: list[tuple[int, int]]) -> Sequence[np.ndarray]:
        return self._audio.load_windows([(self.recordings[row], index) for row, index in windows])


@dataclass(frozen=True)
class _TunedBackbone:
    model: FineTuningModel
    loader: AudioWindowLoader
    clip_usage: ClipUsage

    @torch.no_grad()
    def compute_means(self, rows: np.ndarray) -> np.ndarray:
        model = FineTuningModel(self.model.backbone, Head(), self.model.precision)  # the base head only pools
        means = np.empty((len(rows), 1, model.width), np.float32)
        for indices, batch in self.loader.iterate_batches(rows[None]):
            means[indices, 0] = model.compute_means(batch).cpu().numpy()
        return means

    def save(self, directory: Path) -> None:
        self.model.backbone.save(directory, self.clip_usage)


def fine_tune(
    head_class: type[Head], task: TrainingTask, seeds: Sequence[int], report_progress: ProgressCallback
) -> Iterator[FitResult]:
    clip_usage = collect_clip_usage([task])
    for seed in seeds:
        model, loader = prepare_fine_tuning(task, seed, head_class)
        try:
            (fit,) = train_members(model, loader, task, [seed], scale_progress(report_progress, len(seeds)))
        except torch.OutOfMemoryError:
            raise CalmosError(
                f"{task.device} ran out of memory. Free it, pass --layer to drop blocks, or pass another --device. "
                "The same command resumes."
            ) from None
        layer = model.backbone.shape.layer_count - 1
        yield replace(fit, model=model.head, layer=layer, tuned_backbone=_TunedBackbone(model, loader, clip_usage))


def prepare_fine_tuning(
    task: TrainingTask, seed: int, head_class: type[Head]
) -> tuple[FineTuningModel, AudioWindowLoader]:
    tuning, recipe, layer = task.tuning, task.recipe, task.recipe.layer
    assert tuning
    if tuning.head_directory:
        head, layer = load_initial_head(tuning, layer, head_class)
    else:
        head = create_head(head_class, task, seed)
    backbone = load_backbone(tuning.checkpoint, layer)
    model = FineTuningModel(backbone, head, recipe.compute_precision, recipe.backbone_dropout)
    digests = enumerate(task.features[0].clips["digest"])
    recordings = {row: tuning.recordings[digest] for row, digest in digests if digest in tuning.recordings}
    return model, AudioWindowLoader(recordings, backbone, *compute_frame_budget(model, torch.device(task.device)))


def compute_frame_budget(model: FineTuningModel, device: torch.device) -> tuple[int, bool]:
    """Return how many frames' activations fit beside the weights and optimizer, and whether with checkpointing."""
    shape, weight_count = model.backbone.shape, sum(parameter.numel() for parameter in model.parameters())
    # Bytes per frame in bfloat16: about 1 MB in the convolutions, and 5.5 for each row of weights.
    scale = 1 if model.precision == Precision.BF16 else 2
    convolution_bytes, block_bytes = 1e6 * scale, 5.5 * scale * weight_count / shape.width
    if device.type != "cuda":
        return int(CPU_ACTIVATION_BYTES / (convolution_bytes + block_bytes)), False
    torch.cuda.empty_cache()
    free_bytes = 0.85 * get_free_memory(device) - _BYTES_PER_WEIGHT * weight_count
    frame_count = free_bytes / (convolution_bytes + block_bytes)
    if frame_count >= _MIN_GPU_FRAMES:
        return min(int(frame_count), _MAX_BATCH_FRAMES), False
    # Each block's input, one block's activations with their gradients, and the position convolutions'.
    checkpointed_bytes = 4 * shape.width * (shape.layer_count + 20) + 2 * block_bytes / max(shape.layer_count - 1, 1)
    return int(np.clip((free_bytes - 1024 * convolution_bytes) / checkpointed_bytes, 1, _MAX_BATCH_FRAMES)), True


def get_free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0]


def load_initial_head(tuning: TuningInputs, layer: int | None, head_class: type[Head]) -> tuple[Head, int | None]:
    """Return the --from head and its layer. Raises CalmosError unless it matches the checkpoint and the arguments."""
    assert tuning.head_directory
    head, config = read_model(tuning.head_directory)
    option = f"--from {tuning.head_directory}"
    if [backbone.id for backbone in config.backbones] != [tuning.checkpoint.feature_set_id]:
        raise CalmosError(
            f"{option} was trained on other weights than {tuning.checkpoint.name}'s. "
            "Pass a model that probe trained on that backbone, or omit --from."
        )
    if METHODS[config.method].head_class is not head_class:
        names = [name for name, entry in METHODS.items() if entry.head_class is head_class and not entry.is_fine_tuning]
        hint = " Omit --from." if config.layer is None else f" To use only its layer, pass --layer {config.layer}."
        raise CalmosError(f"{option} needs method {' or '.join(names)}, but its method is {config.method}.{hint}")
    if layer not in (None, config.layer):
        raise CalmosError(f"{option} reads layer {config.layer}, not {layer}. Omit --layer.")
    return head, config.layer
