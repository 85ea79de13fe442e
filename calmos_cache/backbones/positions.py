"""The two position biases: w2v-BERT's and WavLM's."""

from typing import Any

import torch
from torch import Tensor

from calmos_cache.backbones.kernels import Kernels


class RelativeKeyBias:
    """Each query's product with an embedding of the key's offset, which is clamped to a short range."""

    def __init__(self, kernels: Kernels, attention: Any) -> None:
        self.left, self.right = attention.left_max_position_embeddings, attention.right_max_position_embeddings
        embeddings = attention.distance_embedding.weight
        # A product is faster with a multiple of 8 outputs, and the last offset also applies to all larger ones.
        padding = -len(embeddings) % 8
        self.project = kernels.build_linear(torch.cat([embeddings, embeddings[-1:].expand(padding, -1)]), None)

    def compute_terms(self, x: Tensor, queries: Tensor) -> Tensor:
        return self.project(queries.flatten(0, 1)).unflatten(0, queries.shape[:2]).to(queries.dtype)

    def add_bias(self, scores: Tensor, terms: Tensor, heads: slice) -> None:
        scores += self.compute_bias(terms, heads)

    def compute_bias(self, terms: Tensor, heads: slice) -> Tensor:
        # Repeat the two ends until every offset has a column. Row i of the bias is then row i of that
        # table moved i columns along: a view, several times as fast as a gather.
        *batch, length, _ = terms.shape
        terms = terms.contiguous()
        before, after = max(length - self.left, 0), max(length - self.right, 0)
        left, right = terms[..., :1].expand(*batch, length, before), terms[..., -1:].expand(*batch, length, after)
        table = torch.cat([left, terms, right], -1).contiguous()
        strides = (*table.stride()[:-2], table.shape[-1] - 1, 1)
        return table.as_strided((*batch, length, length), strides, before + self.left)


class OffsetEmbedding:
    """WavLM's learned value for each head and offset. All its blocks share them."""

    def __init__(self, kernels: Kernels, attention: Any, max_length: int) -> None:
        self.max_length = max_length + -max_length % 128
        past = attention.compute_bias(self.max_length, 1)[:, 1:, 0]
        future = attention.compute_bias(1, self.max_length)[:, 0]
        self.values, self.dtype = kernels.copy_weight(torch.cat([past.flip(1), future], 1)), kernels.dtype
        self._table = self.values.new_empty(0, 0, 0)

    def get_table(self, length: int) -> Tensor:
        """[heads, size, size], for a size of at least `length` that is a multiple of the GPU kernel's tile."""
        if self._table.shape[1] < length:
            size = length + -length % 128
            values = self.values[:, self.max_length - size : self.max_length + size - 1]
            self._table = values.unfold(1, size, 1).flip(1).to(self.dtype).contiguous()
        return self._table


class GatedOffsetBias:
    """WavLM's position bias: the offsets' values, times a gate for each frame and head."""

    def __init__(self, kernels: Kernels, attention: Any, offsets: OffsetEmbedding) -> None:
        # The model sums eight projections in two groups of four, which is two projections.
        linear = attention.gru_rel_pos_linear
        weight, bias = (tensor.unflatten(0, (2, 4)).sum(1) for tensor in (linear.weight, linear.bias))
        head_count = attention.gru_rel_pos_const.numel()
        dtype = torch.float32 if kernels.is_cpu else kernels.dtype
        weight, bias = torch.block_diag(*[weight] * head_count), bias.repeat(head_count)
        self.project = kernels.build_linear(weight, bias, dtype=dtype)
        self.constant = kernels.copy_weight(attention.gru_rel_pos_const.view(-1, 1))
        self.offsets = offsets

    def compute_terms(self, x: Tensor, queries: Tensor) -> Tensor:
        gates = self.project(x).float().sigmoid().unflatten(1, (-1, 2))
        return (gates[..., :1] * (gates[..., 1:] * self.constant - 1) + 2).to(queries.dtype)

    def add_bias(self, scores: Tensor, terms: Tensor, heads: slice) -> None:
        scores.addcmul_(self._get_offsets(terms.shape[-2], heads), terms.contiguous())

    def compute_bias(self, terms: Tensor, heads: slice) -> Tensor:
        return self._get_offsets(terms.shape[-2], heads) * terms.contiguous()

    def _get_offsets(self, length: int, heads: slice) -> Tensor:
        return self.offsets.get_table(length)[heads, :length, :length]
