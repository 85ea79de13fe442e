"""Attention within each clip of a packed batch: [frames, 3, heads, head size] -> [frames, heads, head size]."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from calmos_cache.backbones.packing import Packing

AttentionFunction = Callable[[Tensor, Tensor | None, Packing], Tensor]  # (qkv, position terms, packing)

_CPU_SCORE_COUNT = 1 << 21  # attention scores computed at a time, so that they stay in the CPU's cache
_CPU_MAX_LENGTH = 2048  # rows; ViViT's clips can be longer, and a fused kernel never materializes all their scores


class PositionBias(Protocol):
    """A term added to attention scores, in two steps: one over all frames, one within clips."""

    def compute_terms(self, x: Tensor, queries: Tensor) -> Tensor:
        """[frames, width] and [frames, heads, head size] -> terms [frames, heads, any]."""

    def add_bias(self, scores: Tensor, terms: Tensor, heads: slice) -> None:
        """Add the bias to scores [..., heads, time, time], from those heads' terms [..., heads, time, any]."""

    def compute_bias(self, terms: Tensor, heads: slice) -> Tensor:
        """Return what `add_bias` adds."""


class TrimmedPacking(Packing):
    """Padded clips in a pre-norm block whose output is read only at the `output` rows that begin each clip.

    The padding serves as keys and values. The block drops it after its attention, and returns the other rows.
    """

    def __init__(self, padded: Packing, output: Packing) -> None:
        super().__init__(padded.lengths, padded.device)
        self.output, self.output_rows = output, output.get_row_indices(padded.starts)


class Dropout:
    """The identity, for inference. The training subclass derives each row's mask from that row's key."""

    def __call__(self, x: Tensor, packing: Packing) -> Tensor:
        keys = self.get_keys(packing, 1)
        return x if keys is None else self.apply_mask(x, keys)

    def get_keys(self, packing: Packing, count: int) -> Tensor | None:
        """[frames, count]."""
        return None

    def apply_mask(self, x: Tensor, keys: Tensor) -> Tensor:
        """[..., units], by keys [..., 1]."""
        return x


def compute_clip_attention(
    position: PositionBias | None, dropout: Dropout, qkv: Tensor, terms: Tensor | None, packing: Packing
) -> Tensor:
    """Attend clip by clip with oneDNN products; with AVX-512, torch's fused attention takes 2.5 times as long."""
    lengths, head_count = packing.lengths.tolist(), qkv.shape[2]
    if max(lengths) > _CPU_MAX_LENGTH:
        return compute_padded_attention(position, dropout, qkv, terms, packing)
    clip_terms = terms.split(lengths) if terms is not None else ()
    dropout_keys, clip_outputs = dropout.get_keys(packing, head_count), []
    for clip_index, (span, rows) in enumerate(zip(packing.spans, qkv.split(lengths), strict=True)):
        step, output = _count_cached_heads(len(rows)), []
        for first_head, head_qkv in zip(range(0, head_count, step), rows.split(step, 2), strict=True):
            heads = slice(first_head, first_head + step)
            queries, keys, values = head_qkv.permute(1, 2, 0, 3).contiguous()
            scores = torch.bmm(queries, keys.mT)
            if position:
                position.add_bias(scores, clip_terms[clip_index][:, heads].transpose(0, 1), heads)
            scores = torch.softmax(scores, -1, out=None if scores.requires_grad else scores)
            if dropout_keys is not None:
                scores = dropout.apply_mask(scores, dropout_keys[span, heads].T[..., None])
            output.append(torch.bmm(scores, values))
        clip_outputs.append((output[0] if len(output) == 1 else torch.cat(output)).transpose(0, 1))
    return torch.cat(clip_outputs)


def compute_fused_clip_attention(
    position: PositionBias | None, qkv: Tensor, terms: Tensor | None, packing: Packing
) -> Tensor:
    """Attend clip by clip with torch's fused kernel, which is the faster with AVX2. For inference only."""
    output, head_count = torch.zeros_like(qkv[:, 0]), qkv.shape[2]
    query_counts = (packing.output if isinstance(packing, TrimmedPacking) else packing).lengths
    for span, query_count in zip(packing.spans, query_counts, strict=True):
        rows = qkv[None, span].permute(2, 0, 3, 1, 4)  # [3, 1, heads, time, head size]
        step = _count_cached_heads(rows.shape[3]) if position else head_count
        for first_head in range(0, head_count, step):
            heads, bias = slice(first_head, first_head + step), None
            if position and terms is not None:
                bias = position.compute_bias(terms[None, span, heads].transpose(1, 2), heads)[:, :, :query_count]
            queries, keys, values = rows[:, :, heads]
            attended = functional.scaled_dot_product_attention(queries[:, :, :query_count], keys, values, bias, scale=1)
            output[span][:query_count, heads] = attended[0].transpose(0, 1)
    return output


def _count_cached_heads(length: int) -> int:
    """Return the even number of heads whose scores fit in the CPU's cache."""
    return max(2, _CPU_SCORE_COUNT // length**2 // 2 * 2)


def compute_padded_attention(
    position: PositionBias | None, dropout: Dropout, qkv: Tensor, terms: Tensor | None, packing: Packing
) -> Tensor:
    """Attend on a grid padded to the longest clip, since a loop over clips would leave a GPU idle."""
    rows, is_valid, cells = packing.padded_grid

    def pad_to_grid(x: Tensor) -> Tensor:
        return x.index_select(0, rows.flatten()).unflatten(0, rows.shape)

    queries, keys, values = pad_to_grid(qkv).permute(2, 0, 3, 1, 4)
    bias = is_valid[:, None, None].to(qkv.dtype).log()
    if position and terms is not None:
        bias = bias.repeat(1, qkv.shape[2], is_valid.shape[1], 1)
        position.add_bias(bias, pad_to_grid(terms).transpose(1, 2), slice(None))
    if (dropout_keys := dropout.get_keys(packing, qkv.shape[2])) is not None:
        weights = (queries @ keys.mT + bias).softmax(-1)
        output = dropout.apply_mask(weights, pad_to_grid(dropout_keys).mT[..., None]) @ values
    else:
        mask = bias if position or packing.is_ragged else None
        # Not cuDNN's kernel, which builds a new plan for each shape.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            output = functional.scaled_dot_product_attention(queries, keys, values, mask, scale=1.0)
    return output.transpose(1, 2).flatten(0, 1).index_select(0, cells)
