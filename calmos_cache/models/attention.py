"""The second paper's heads, which attend over a clip's frames. They run packed, on the backbones' blocks."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from calmos_cache.backbones.autograd import TrainingKernels, wrap_checkpoint
from calmos_cache.backbones.blocks import build_attention, build_feed_forward, build_residual
from calmos_cache.backbones.kernels import ACTIVATIONS, Kernels
from calmos_cache.backbones.packing import Packing
from calmos_cache.common.constants import SEGMENT_FRAMES
from calmos_cache.common.errors import CalmosError
from calmos_cache.common.progress import ProgressCallback
from calmos_cache.models.cuda_graphs import CudaGraphRunner
from calmos_cache.models.head import Head, InputSpec, train_heads
from calmos_cache.models.pooling import sum_segments
from calmos_cache.runtime.capabilities import has_cuda_extensions
from calmos_cache.runtime.devices import copy_to_device
from calmos_cache.training.batches import CachedWindowLoader, WindowBatch, WindowChunk
from calmos_cache.training.loop import DROPOUT_RATE
from calmos_cache.training.task import FitResult, TrainingTask

HEAD_COUNT, FEED_FORWARD_WIDTH = 8, 2048
TRANSFORMER_LAYERS = 2
VIVIT_LAYERS, VIVIT_WIDTH = 6, 768
TUBELET_SHAPE = 10, 31  # coefficients, frames
_TOKENS_PER_SEGMENT = 40


class PooledModel(Head):
    """Scores a clip from the mean of hidden states over all its windows. Windows are encoded independently."""

    def compute_states(self, chunk: WindowChunk, kernels: TrainingKernels) -> tuple[Tensor, Packing]:
        raise NotImplementedError

    def forward(self, batch: WindowBatch, dropout: Tensor | None = None) -> Tensor:
        return self.score_means(self.compute_means(batch), dropout)

    def compute_means(self, batch: WindowBatch) -> Tensor:
        sum_states = wrap_checkpoint(self._sum_states) if len(batch.chunks) > 1 else self._sum_states
        totals = sum_segments(torch.cat([sum_states(chunk) for chunk in batch.chunks]), batch.window_counts)
        return totals[:, :-1] / totals[:, -1:]

    def score_clip(self, windows: Iterable[Tensor]) -> Tensor:
        sums = [self._sum_states(WindowChunk(frames.unbind)) for frames in windows if frames.shape[1]]
        total = torch.cat(sums).sum(0, keepdim=True)
        return self.score_means(total[:, :-1] / total[:, -1:], None)[0, 0]

    def _sum_states(self, chunk: WindowChunk) -> Tensor:
        """Return [windows, width + 1]: each window's sum, then its frame count."""
        device = next(self.parameters()).device
        keys = chunk.dropout_seed.get_keys(device) if chunk.dropout_seed else None
        states, packing = self.compute_states(chunk, TrainingKernels(device, self.precision, keys, chunk.recompute))
        return torch.cat([packing.sum(states), packing.device_lengths[:, None]], 1)


class _EncoderStack(nn.ModuleList):
    """torch's encoder layers provide the weights and their initialization: post-norm, with ReLU."""

    def forward(self, x: Tensor, packing: Packing, kernels: Kernels) -> Tensor:
        layer: Any
        for layer in self:
            attention, dropouts = layer.self_attn, (DROPOUT_RATE, DROPOUT_RATE)
            projections = zip(attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3), strict=True)
            inputs = [SimpleNamespace(weight=weight, bias=bias, out_features=len(bias)) for weight, bias in projections]
            branches = [
                (layer.norm1, build_attention(kernels, [*inputs, attention.out_proj], HEAD_COUNT, dropouts)),
                (layer.norm2, build_feed_forward(kernels, layer.linear1, layer.linear2, ACTIVATIONS["relu"], dropouts)),
            ]
            x = build_residual(kernels, branches, norm_first=False)(x, packing)
        return x


class AttentionHead(PooledModel):
    loader_class: ClassVar[type[CachedWindowLoader]] = CachedWindowLoader

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        if width % HEAD_COUNT:
            raise CalmosError(
                f"A Transformer head needs a backbone width that {HEAD_COUNT} divides, not {width}. "
                "Pass another --backbone or --method."
            )
        self.width = width
        layers = [nn.TransformerEncoderLayer(width, HEAD_COUNT, FEED_FORWARD_WIDTH) for _ in range(depth)]
        self.layers = _EncoderStack(layers)
        self.output = nn.Linear(width, 1)
        self._graph_runner = CudaGraphRunner(self.layers)

    @classmethod
    def fit(cls, task: TrainingTask, seeds: Sequence[int], report_progress: ProgressCallback) -> Iterator[FitResult]:
        (features,) = task.features
        (layer,) = cls.input_spec.get_frame_layers(task.recipe.layer, features.layers)
        reader = features.create_frame_reader([layer])
        for fit in train_heads(cls, cls.loader_class(reader, task.device), task, seeds, report_progress):
            fit.layer, fit.details.sampled_frame_count = layer, reader.sampled
            yield fit

    def apply_layers(self, x: Tensor, packing: Packing, kernels: TrainingKernels, is_full_step: bool) -> Tensor:
        stack = self._graph_runner if is_full_step and has_cuda_extensions(kernels.device) else self.layers
        return stack(x, packing, kernels)

    def apply_paper_initialization(self) -> None:
        """Make every layer a copy of the first, as `nn.TransformerEncoder` does."""
        for layer in self.layers:
            layer.load_state_dict(self.layers[0].state_dict())

    def score_means(self, means: Tensor, dropout: Tensor | None) -> Tensor:
        return self.output(means).T


class TransformerHead(AttentionHead):
    """Two encoder layers with no position encoding, the mean over time, and a linear layer."""

    input_spec = InputSpec("one")
    supports_fine_tuning = True

    def __init__(self, layer_count: int, width: int, generator: torch.Generator) -> None:
        with _use_generator(generator):
            super().__init__(width, TRANSFORMER_LAYERS)

    def transform_frames(self, frames: Tensor, packing: Packing, kernels: TrainingKernels) -> Tensor:
        if not kernels.keys:  # scoring uses the head's precision, not the backbone's
            kernels = TrainingKernels(kernels.device, self.precision)
        return self.layers(frames, packing, kernels)

    def compute_states(self, chunk: WindowChunk, kernels: TrainingKernels) -> tuple[Tensor, Packing]:
        windows = list(chunk.load())
        packing = Packing([len(frames) for frames in windows], kernels.device)
        return self.apply_layers(torch.cat(windows).float(), packing, kernels, chunk.is_full_step), packing


class CachedClipLoader(CachedWindowLoader):
    """Each clip's MFCCs as one window, whose length is an upper bound on its token count."""

    def get_window_lengths(self, row: int) -> list[int]:
        return [_TOKENS_PER_SEGMENT * -(-int(self.frames.reader.clip_frame_counts[row]) // SEGMENT_FRAMES)]

    def load_windows(self, windows: list[tuple[int, int]]) -> Sequence[Tensor]:
        return [self.frames.read_windows(self.frames.get_window_indices(row))[0] for row, _ in windows]


class Vivit(AttentionHead):
    """A CLS token and the tubelets of all a clip's MFCC segments, through six encoder layers.

    It attends over the entire clip, so training memory and scoring time are quadratic in the duration. Tokens that
    begin in the padding are dropped, which is equivalent to masking them.
    """

    input_spec = InputSpec("one", requires_every_frame=True, max_training_seconds=300, max_scoring_seconds=900)
    loader_class = CachedClipLoader

    def __init__(self, layer_count: int, width: int, generator: torch.Generator) -> None:
        with _use_generator(generator):
            super().__init__(VIVIT_WIDTH, VIVIT_LAYERS)
            self.embedding = nn.Conv2d(1, VIVIT_WIDTH, TUBELET_SHAPE, TUBELET_SHAPE)
            self.cls = nn.Parameter(torch.randn(1, VIVIT_WIDTH))

    def apply_paper_initialization(self) -> None:
        super().apply_paper_initialization()
        nn.init.zeros_(self.cls)

    def compute_states(self, chunk: WindowChunk, kernels: TrainingKernels) -> tuple[Tensor, Packing]:
        tubelets, token_counts = _extract_tubelets(chunk.load())
        embed = kernels.build_linear(self.embedding.weight.flatten(1), self.embedding.bias, dtype=torch.float32)
        tokens = torch.cat([rows for clip in embed(tubelets).split(token_counts) for rows in (self.cls, clip)])
        packing = Packing([1 + count for count in token_counts], kernels.device)
        x = self.apply_layers(tokens, packing, kernels, chunk.is_full_step)
        return x.index_select(0, packing.device_starts), Packing([1] * len(token_counts), kernels.device)

    def score_clip(self, windows: Iterable[Tensor]) -> Tensor:
        return super().score_clip([torch.cat(list(windows), 1)])


def _extract_tubelets(clips: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
    """Each clip's MFCCs [time, coefficients] -> [tokens that begin within the audio, values], and counts per clip."""
    (bands, steps), device = TUBELET_SHAPE, clips[0].device
    lengths = np.array([len(frames) for frames in clips])
    stored, padded = Packing(lengths, device), Packing(lengths + -lengths % SEGMENT_FRAMES, device)
    # A clip's last stored frame is its first silent one, and all the padding's frames equal it.
    spans = zip(stored.starts, lengths, padded.lengths, strict=True)
    rows = np.concatenate([start + np.arange(total).clip(max=length - 1) for start, length, total in spans])
    segments = torch.cat(list(clips))[copy_to_device(rows, device)].float().unflatten(0, (-1, SEGMENT_FRAMES))
    segments = functional.layer_norm(segments, segments.shape[1:])
    grid = segments.unfold(2, bands, bands).unfold(1, steps, steps)  # [segments, columns, rows, bands, steps]
    # In the last segment, remainder - 1 frames begin within the audio.
    full_segments, remainder = np.divmod(lengths - 1, SEGMENT_FRAMES)
    columns = Packing(full_segments * grid.shape[1] + np.minimum(-((1 - remainder) // steps), grid.shape[1]), device)
    tubelets = grid.flatten(0, 1)[columns.get_row_indices(padded.starts // SEGMENT_FRAMES * grid.shape[1])]
    return tubelets.reshape(-1, bands * steps), (columns.lengths * grid.shape[2]).tolist()


@contextmanager
def _use_generator(generator: torch.Generator) -> Iterator[None]:
    """torch's layers initialize from its global generator, which is restored on exit."""
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(generator.get_state())
        yield
