"""CAL-MOS's heads: LL, BL, WS and A+M. Each parameter's first axis indexes members."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import batched, chain, product
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from calmos_cache.backbones.autograd import wrap_checkpoint
from calmos_cache.backbones.products import apply_linear
from calmos_cache.common.precision import Precision
from calmos_cache.common.progress import ProgressCallback, scale_progress
from calmos_cache.models.head import Head, InputSpec, create_head, train_heads
from calmos_cache.models.ridge import map_layers
from calmos_cache.runtime.capabilities import has_onednn
from calmos_cache.training.batches import FrameBatch, FrameChunk, FrameLoader, MeanLoader, get_memory_budget
from calmos_cache.training.loop import train_members
from calmos_cache.training.task import FitResult, TrainingTask

_DTYPES = {Precision.FP32: torch.float32, Precision.BF16: torch.bfloat16}
_MAX_UNCHECKPOINTED_CHUNKS = 2


def _sample_uniform(generators: Sequence[torch.Generator], bound: float, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.stack([torch.empty(shape).uniform_(-bound, bound, generator=g) for g in generators]))


class MlpHead(Head):
    """Linear, ReLU, dropout, linear, with Kaiming-uniform weights and zero biases. LL and BL use it alone."""

    supports_fine_tuning = True

    def __init__(self, layer_count: int, width: int, *generators: torch.Generator) -> None:
        super().__init__()
        self.width, self.member_count = width, len(generators)
        self.hidden_weight = _sample_uniform(generators, (6 / width) ** 0.5, width, width)
        self.hidden_bias = nn.Parameter(torch.zeros(len(generators), 1, width))
        self.output_weight = _sample_uniform(generators, (6 / width) ** 0.5, 1, width)
        self.output_bias = nn.Parameter(torch.zeros(len(generators), 1))

    def extract_member(self, index: int) -> Self:
        memo = {id(parameter): nn.Parameter(parameter.detach()[index, None].clone()) for parameter in self.parameters()}
        member = deepcopy(self, memo)
        member.member_count = 1
        return member

    def forward(self, means: Tensor, dropout: Tensor | None = None) -> Tensor:
        """[members, clips, width] -> [members, clips]. `dropout` multiplies the hidden units."""
        hidden = (apply_linear(means, self.hidden_weight, _DTYPES[self.precision]) + self.hidden_bias).relu_()
        if dropout is not None:
            hidden = hidden * dropout
        return (hidden * self.output_weight).sum(2) + self.output_bias

    @torch.no_grad()
    def backpropagate(self, inputs: Tensor, dropout: Tensor, compute_loss_gradient: Callable[[Tensor], Tensor]) -> None:
        """In closed form and in place, without autograd's overhead. A batch of means has only one micro-batch."""
        dtype = _DTYPES[self.precision]
        hidden = apply_linear(inputs, self.hidden_weight, dtype).add_(self.hidden_bias).relu_().mul_(dropout)
        outputs = torch.bmm(self.output_weight, hidden.mT).squeeze(1).add_(self.output_bias)
        gradient = compute_loss_gradient(outputs).unsqueeze(1)  # [members, 1, clips]
        self.output_weight.grad, self.output_bias.grad = torch.bmm(gradient, hidden), gradient.sum(2)
        hidden_gradient = hidden.sign_().mul_(dropout).mul_(gradient.mT).mul_(self.output_weight)
        self.hidden_bias.grad = hidden_gradient.sum(1, keepdim=True)
        self.hidden_weight.grad = apply_linear(hidden_gradient.mT, inputs.mT, dtype)


def fit_last_layer(task: TrainingTask, seeds: Sequence[int], report_progress: ProgressCallback) -> Iterator[FitResult]:
    return _train_mlp_heads(task, [task.features[0].layers - 1], seeds, report_progress)


def fit_best_layer(task: TrainingTask, seeds: Sequence[int], report_progress: ProgressCallback) -> Iterator[FitResult]:
    def fit_layer(seed: int, layer: int, advance_layer: ProgressCallback) -> FitResult:
        return next(_train_mlp_heads(task, [layer], [seed], advance_layer))

    if task.device == "cpu" and not has_onednn(task.device):  # AVX2 products are slow enough to share the memory bus
        advance_seed = scale_progress(report_progress, len(seeds))
        return (task.select_best_fit(map_layers(task, partial(fit_layer, seed), advance_seed)) for seed in seeds)
    fits = _train_mlp_heads(task, task.sweep_layers, seeds, report_progress)
    return map(task.select_best_fit, batched(fits, len(task.sweep_layers)))


def get_max_member_count(task: TrainingTask) -> int:
    """A GPU needs many members per product to be saturated. On a CPU, a single one fits the cache and is faster."""
    device, features = torch.device(task.device), task.features[0]
    member_bytes = 4 * features.width * (len(features.ids) + 8 * features.width)  # its layer, weights and optimizer
    return 1 if device.type == "cpu" else max(1, get_memory_budget(device) // member_bytes)


def _train_mlp_heads(
    task: TrainingTask, layers: list[int], seeds: Sequence[int], report_progress: ProgressCallback
) -> Iterator[FitResult]:
    """Yield a fit for each layer of each seed."""
    (features,) = task.features
    task = replace(task, state_directory=None)  # a state file is per seed, and these fits are short
    # Sequentially, each on all cores: with AVX-512, one layer per core is a tenth slower.
    for members in batched(product(seeds, layers), get_max_member_count(task)):
        member_seeds, member_layers = zip(*members, strict=True)
        head = MlpHead(1, features.width, *(torch.Generator().manual_seed(seed) for seed in member_seeds))
        head.set_precision(task.recipe.compute_precision)
        loader = MeanLoader(features, member_layers, task.device)
        advance_members = scale_progress(report_progress, len(seeds) * len(layers) / len(members))
        for index, fit in enumerate(train_members(head, loader, task, member_seeds, advance_members)):
            yield replace(fit, model=head.extract_member(index), layer=member_layers[index])


class WeightedSum(Head):
    """WS. The sum over layers and the mean over time commute, so the cached means give it exactly."""

    def __init__(self, layer_count: int, width: int, generator: torch.Generator) -> None:
        super().__init__()
        self.width = width
        self.logits = nn.Parameter(torch.zeros(1, layer_count))
        self.head = MlpHead(1, width, generator)

    def forward(self, means: Tensor, dropout: Tensor | None = None) -> Tensor:
        """[layers, clips, width] -> [1, clips]."""
        weighted_sum = self.logits[0].softmax(0) @ means.flatten(1)
        return self.head(weighted_sum.view(1, -1, self.width), dropout)


def fit_weighted_sum(
    task: TrainingTask, seeds: Sequence[int], report_progress: ProgressCallback
) -> Iterator[FitResult]:
    (features,) = task.features
    loader = MeanLoader(features, range(features.layers), task.device)
    for fit in train_heads(WeightedSum, loader, task, seeds, report_progress):
        fit.details.layer_weights = fit.model.get_parameter("logits")[0].softmax(0).tolist()
        yield fit


class _AdapterStack(nn.Module):
    """The adapters of consecutive layers, along each parameter's first axis: Linear, LayerNorm, ReLU, linear."""

    def __init__(self, *tensors: Tensor) -> None:
        super().__init__()
        parameters = [nn.Parameter(tensor.detach().clone()) for tensor in tensors]
        self.first_weight, self.first_bias, self.norm_weight, self.norm_bias = parameters[:4]
        self.second_weight, self.second_bias = parameters[4:]

    @classmethod
    def create_random(cls, width: int, generator: torch.Generator) -> Self:
        """Return one adapter, initialized as torch's layers are."""
        shapes = [(width, width), (width,)] * 2
        linear_tensors = [_sample_uniform([generator], width**-0.5, *shape) for shape in shapes]
        return cls(*linear_tensors[:2], torch.ones(1, width), torch.zeros(1, width), *linear_tensors[2:])

    def compute_hidden(self, frames: Tensor, dtype: torch.dtype) -> Tensor:
        """[layers, frames, width] -> the same shape."""
        x = apply_linear(frames.contiguous(), self.first_weight, dtype) + self.first_bias[:, None]
        if len(x) == 1:  # the fused kernel takes one weight and bias
            return functional.layer_norm(x, x.shape[2:], self.norm_weight.squeeze(0), self.norm_bias.squeeze(0)).relu_()
        normalized = functional.layer_norm(x, x.shape[2:])
        return torch.addcmul(self.norm_bias[:, None], normalized, self.norm_weight[:, None]).relu_()

    def compute_output(self, hidden_means: Tensor, dtype: torch.dtype) -> Tensor:
        return apply_linear(hidden_means, self.second_weight, dtype) + self.second_bias[:, None]


class AdaptersAndMean(Head):
    """A+M. An adapter's second linear layer commutes with the mean, so it runs once per clip, not per frame."""

    input_spec = InputSpec("all")

    def __init__(self, layer_count: int, width: int, generator: torch.Generator) -> None:
        super().__init__()
        self.width = width
        self._set_adapters([_AdapterStack.create_random(width, generator) for _ in range(layer_count)])
        self.head = MlpHead(1, width, generator)

    def stack_adapters(self, stack_size: int) -> None:
        """Regroup the parameters, so that each product serves `stack_size` layers. Models are stored with 1."""
        columns = zip(*(stack.parameters() for stack in self._stacks), strict=True)
        parts = [torch.cat(column).split(stack_size) for column in columns]
        self._set_adapters([_AdapterStack(*tensors) for tensors in zip(*parts, strict=True)])

    def unstack_tensors(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        count = len(list(self.adapters.parameters()))
        stacks = batched(tensors[:count], count // len(self._stacks))
        adapters = (adapter for stack in stacks for adapter in zip(*(x.split(1) for x in stack), strict=True))
        return [*chain.from_iterable(adapters), *tensors[count:]]

    def forward(self, batch: FrameBatch, dropout: Tensor | None = None) -> Tensor:
        def sum_chunk(chunk: FrameChunk) -> Tensor:
            return self._sum_hidden(chunk.load(), chunk.run_lengths)

        # A large batch stores no activations: each chunk is read and computed again for its gradient.
        recompute = torch.is_grad_enabled() and len(batch.chunks) > _MAX_UNCHECKPOINTED_CHUNKS
        run_sums = list(map(wrap_checkpoint(sum_chunk) if recompute else sum_chunk, batch.chunks))
        sums = sum_segments(torch.cat(run_sums, 1), batch.run_counts)
        return self._score_hidden_means(sums / batch.frame_counts[:, None], dropout)

    def score_clip(self, windows: Iterable[Tensor]) -> Tensor:
        sums, frame_count = torch.zeros(()), 0
        for frames in windows:
            if length := frames.shape[1]:
                sums = sums + self._sum_hidden(frames, [length])
                frame_count += length
        return self._score_hidden_means(sums / frame_count)[0, 0]

    def _set_adapters(self, stacks: list[_AdapterStack]) -> None:
        self._stacks, self.adapters = stacks, nn.ModuleList(stacks)

    def _pair_with_stacks(self, layers: Tensor) -> Iterator[tuple[_AdapterStack, Tensor]]:
        return zip(self._stacks, layers.split(len(self._stacks[0].first_weight)), strict=True)

    def _score_hidden_means(self, means: Tensor, dropout: Tensor | None = None) -> Tensor:
        """[layers, clips, width] -> [1, clips]."""
        outputs = [stack.compute_output(x, _DTYPES[self.precision]) for stack, x in self._pair_with_stacks(means)]
        # All layers have the same frame count, so concatenating them along time and pooling equals this mean.
        return self.head(torch.cat(outputs).mean(0, keepdim=True), dropout)

    def _sum_hidden(self, frames: Tensor, run_lengths: list[int]) -> Tensor:
        """[layers, frames, width] -> [layers, runs, width]."""
        stacks, dtype = self._pair_with_stacks(frames), _DTYPES[self.precision]
        return torch.cat([sum_segments(stack.compute_hidden(x, dtype), run_lengths) for stack, x in stacks])


def get_adapter_stack_size(task: TrainingTask) -> int:
    """A GPU would wait for Python between layers. On a CPU, one layer's activations fit the cache."""
    return 1 if torch.device(task.device).type == "cpu" else task.features[0].layers


def fit_adapters_and_mean(
    task: TrainingTask, seeds: Sequence[int], report_progress: ProgressCallback
) -> Iterator[FitResult]:
    (features,) = task.features
    reader = features.create_frame_reader(range(features.layers))
    # An epoch reads every frame of a validation clip, a few of a training clip, and none of a test clip.
    rows = np.concatenate([task.val, task.train, task.test])
    loader = FrameLoader(reader, task.recipe.sampled_frames, task.device, rows)
    for seed in seeds:
        head = create_head(AdaptersAndMean, task, seed).to(task.device)
        head.set_precision(task.recipe.compute_precision)
        head.stack_adapters(get_adapter_stack_size(task))
        (fit,) = train_members(head, loader, task, [seed], scale_progress(report_progress, len(seeds)))
        head.stack_adapters(1)
        fit.details.sampled_frame_count = reader.sampled
        yield fit


def sum_segments(rows: Tensor, lengths: list[int]) -> Tensor:
    """[..., rows, width] -> [..., segments, width]."""
    if min(lengths) == max(lengths):
        return rows.unflatten(-2, (len(lengths), lengths[0])).sum(-2)
    return torch.stack([segment.sum(-2) for segment in rows.split(lengths, -2)], -2)
