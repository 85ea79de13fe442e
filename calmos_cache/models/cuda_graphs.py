"""CUDA graphs for the attention heads. Their batches are so small that a GPU would mostly wait for Python."""

from collections.abc import Callable
from typing import Any, override

import torch
from torch import Tensor, nn
from torch.func import functional_call

from calmos_cache.backbones.autograd import DropoutKeys, TrainingKernels
from calmos_cache.backbones.packing import Packing
from calmos_cache.common.precision import Precision

_MAX_GRAPHS = 48  # each stores a copy of the gradients
_MAX_UNITS = 8192  # per row, as attention keys or as hidden units


class _PaddedGrid(Packing):
    """Clips padded to one length, with a mask [clips, length] that exists only on the device."""

    is_ragged = True

    def __init__(self, mask: Tensor) -> None:
        super().__init__([mask.shape[1]] * len(mask), mask.device)
        self._mask = mask

    @override
    def build_grid(self, length: int) -> tuple[Tensor, Tensor, Tensor]:
        cell_indices = torch.arange(self._mask.numel(), device=self.device)
        return cell_indices.view(self._mask.shape), self._mask, cell_indices


class CudaGraphRunner:
    """Runs `stack(x, packing, kernels)` and its gradient from a graph for each grid size.

    A replay overwrites the previous one's results, so a step may have only one.
    """

    def __init__(self, stack: nn.Module) -> None:
        self.stack = stack
        self._graphs: dict[tuple[int, int], Callable[..., Tensor]] = {}
        self._pool: Any = None

    def __call__(self, x: Tensor, packing: Packing, kernels: TrainingKernels) -> Tensor:
        max_length = int(packing.lengths.max())
        step = max(32, 2 ** (max_length.bit_length() - 2))  # two sizes for each doubling
        size, keys = (len(packing.lengths), max_length + -max_length % step), kernels.keys
        if not keys or size[1] > _MAX_UNITS or (size not in self._graphs and len(self._graphs) >= _MAX_GRAPHS):
            return self.stack(x, packing, kernels)
        rows, mask, cell_indices = packing.build_grid(size[1])
        x, frames = (tensor.index_select(0, rows.flatten()) for tensor in (x, keys.get_frame_keys(packing)))
        inputs = x, mask, frames, keys.heads, keys.get_unit_keys(_MAX_UNITS)
        weights = dict(self.stack.named_parameters())
        if size not in self._graphs:
            self._graphs[size] = self._capture_graph(inputs, weights, kernels.precision)
        return self._graphs[size](*inputs, *weights.values()).index_select(0, cell_indices)

    def _capture_graph(self, inputs: tuple[Tensor, ...], weights: dict[str, nn.Parameter], precision: Precision) -> Any:
        def run_stack(x: Tensor, mask: Tensor, frames: Tensor, heads: Tensor, units: Tensor, *values: Tensor) -> Tensor:
            keys = DropoutKeys(heads, lambda _: frames, lambda count: units[:count])
            kernels = TrainingKernels(x.device, precision, keys)
            return functional_call(self.stack, dict(zip(weights, values, strict=True)), (x, _PaddedGrid(mask), kernels))

        # The detached weights alias the originals, so a replay reads each update without a copy.
        samples = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in inputs]
        samples += [weight.detach().requires_grad_() for weight in weights.values()]
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        return torch.cuda.make_graphed_callables(run_stack, tuple(samples), num_warmup_iters=1, pool=self._pool)
