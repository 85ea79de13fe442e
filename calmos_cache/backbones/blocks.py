"""The building blocks that all families share. Each works on packed frames: [frames of every clip, width]."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from calmos_cache.backbones.attention import PositionBias, TrimmedPacking
from calmos_cache.backbones.kernels import Activation, Block, Kernels
from calmos_cache.backbones.packing import Packing

DropoutRates = tuple[float, float]


def build_attention(
    kernels: Kernels, linears: Sequence[Any], head_count: int, rates: DropoutRates, position: PositionBias | None = None
) -> Block:
    """`linears` are the query, key, value and output layers; dropout `rates` apply to the scores and the output."""
    query, key, value, output = linears
    scale = (query.out_features // head_count) ** -0.5
    # The keys' bias adds one number to an entire row of scores, which softmax ignores.
    bias = torch.cat([query.bias * scale, torch.zeros_like(query.bias), value.bias])
    project = kernels.build_block_linear(torch.cat([query.weight * scale, key.weight, value.weight]), bias)
    attend, dtype = kernels.build_attention(position, rates[0]), kernels.dtype
    combine, drop = kernels.build_block_linear(output.weight, output.bias), kernels.build_dropout(rates[1])

    def apply_attention(x: Tensor, packing: Packing) -> Tensor:
        qkv = project(x).to(dtype).unflatten(1, (3, head_count, -1))
        terms = position.compute_terms(x, qkv[:, 0]) if position else None
        return drop(combine(attend(qkv, terms, packing).flatten(1)), packing)

    return apply_attention


def build_feed_forward(
    kernels: Kernels, up: Any, down: Any, activation: Activation, rates: DropoutRates, gain: float = 1
) -> Block:
    """Dropout `rates` apply to the hidden units and the output."""
    expand = kernels.build_block_linear(up.weight, up.bias, activation)
    contract = kernels.build_block_linear(*(x if gain == 1 else x * gain for x in (down.weight, down.bias)))
    drop_hidden, drop = map(kernels.build_dropout, rates)
    return lambda x, packing: drop(contract(drop_hidden(expand(x), packing)), packing)


def build_residual(
    kernels: Kernels, branches: Sequence[tuple[Any, Block]], norm_first: bool, last_norm: Any = None
) -> Block:
    """Branches that are added to their input in turn, each with a norm before it or after the sum."""
    steps = [(kernels.build_norm(norm, low_precision=norm_first), branch) for norm, branch in branches]
    final_step = kernels.build_norm(last_norm) if last_norm else torch.add

    def apply_post_norm(x: Tensor, packing: Packing) -> Tensor:
        for norm, branch in steps:
            x = norm(x, branch(x, packing))
        return x

    def apply_pre_norm(x: Tensor, packing: Packing) -> Tensor:
        (norm, branch), *later_steps = steps
        update = branch(norm(x), packing)  # added by the next norm, so that a GPU passes over x only once
        if isinstance(packing, TrimmedPacking):
            x, update, packing = x[packing.output_rows], update[packing.output_rows], packing.output
        for norm, branch in later_steps:
            x, normalized = norm.add_and_normalize(x, update)
            update = branch(normalized, packing)
        return final_step(x, update)

    return kernels.wrap_checkpoint(apply_pre_norm if norm_first else apply_post_norm)
