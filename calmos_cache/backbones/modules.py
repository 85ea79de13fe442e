"""Each packed family's tree of modules, with transformers' names and shapes, but no weights and no forward pass."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from calmos_cache.backbones.configs import (
    Config,
    Data2VecConfig,
    W2vBertConfig,
    Wav2Vec2Config,
    WaveformConfig,
    WavLmConfig,
    WhisperConfig,
)

_WAVLM_GATE_WIDTH = 8


class _Uninitialized:
    def reset_parameters(self) -> None:
        """torch's initializers import its compiler's modules when they run on the meta device."""


class _Linear(_Uninitialized, nn.Linear): ...


class _Conv1d(_Uninitialized, nn.Conv1d): ...


class _LayerNorm(_Uninitialized, nn.LayerNorm): ...


class _GroupNorm(_Uninitialized, nn.GroupNorm): ...


class _Node(nn.Module):
    """A module with the given attributes. Those that are None are omitted."""

    def __init__(self, **attributes: object) -> None:
        super().__init__()
        for name, value in attributes.items():
            if value is not None:
                setattr(self, name, value)


def build_modules(config: Config, block_count: int) -> nn.Module:
    """Return the front end and the first `block_count` blocks, on the meta device."""
    with torch.device("meta"):
        if isinstance(config, WhisperConfig):
            return _build_whisper(config, block_count)
        if isinstance(config, W2vBertConfig):
            return _build_w2v_bert(config, block_count)
        return _build_waveform_model(config, block_count)


def _build_w2v_bert(config: W2vBertConfig, block_count: int) -> nn.Module:
    encoder = _Node(layers=nn.ModuleList(_build_conformer_block(config) for _ in range(block_count)))
    projection = _build_projection(config, config.feature_projection_input_dim)
    return _Node(config=config, feature_projection=projection, encoder=encoder)


def _build_conformer_block(config: W2vBertConfig) -> nn.Module:
    width, left, right = config.hidden_size, config.left_max_position_embeddings, config.right_max_position_embeddings
    attention = _Node(
        **{f"linear_{name}": _Linear(width, width) for name in ("q", "k", "v", "out")},
        distance_embedding=_build_embedding(left + right + 1, width // config.num_attention_heads),
        left_max_position_embeddings=left,
        right_max_position_embeddings=right,
    )
    convolution = _Node(
        layer_norm=_build_norm(config),
        pointwise_conv1=_Conv1d(width, 2 * width, 1, bias=False),
        depthwise_conv=_Conv1d(width, width, config.conv_depthwise_kernel_size, groups=width, bias=False),
        depthwise_layer_norm=_build_norm(config),
        pointwise_conv2=_Conv1d(width, width, 1, bias=False),
    )
    return _Node(
        **{f"{name}_layer_norm": _build_norm(config) for name in ("ffn1", "self_attn", "ffn2", "final")},
        ffn1=_build_feed_forward(config),
        self_attn=attention,
        conv_module=convolution,
        ffn2=_build_feed_forward(config),
    )


def _build_waveform_model(config: WaveformConfig, block_count: int) -> nn.Module:
    encoder = _Node(
        pos_conv_embed=_build_position_convolutions(config),
        layer_norm=_build_norm(config),
        layers=nn.ModuleList(_build_waveform_block(config, index) for index in range(block_count)),
    )
    return _Node(
        config=config,
        feature_extractor=_Node(conv_layers=_build_front_end(config)),
        feature_projection=_build_projection(config, config.conv_dim[-1]),
        encoder=encoder,
    )


def _build_front_end(config: WaveformConfig) -> nn.ModuleList:
    layers, has_layer_norms = nn.ModuleList(), getattr(config, "feat_extract_norm", "layer") == "layer"
    sizes = zip([1, *config.conv_dim[:-1]], config.conv_dim, config.conv_kernel, config.conv_stride, strict=True)
    for input_width, width, size, stride in sizes:
        norm = _LayerNorm(width) if has_layer_norms else None if layers else _GroupNorm(width, width)
        layers.append(_Node(conv=_Conv1d(input_width, width, size, stride, bias=config.conv_bias), layer_norm=norm))
    return layers


def _build_position_convolutions(config: WaveformConfig) -> nn.Module:
    width, groups = config.hidden_size, config.num_conv_pos_embedding_groups

    def build_layer(size: int, norm: nn.Module | None = None) -> nn.Module:
        return _Node(conv=_Conv1d(width, width, size, padding=size // 2, groups=groups), layer_norm=norm)

    if not isinstance(config, Data2VecConfig):
        return build_layer(config.num_conv_pos_embeddings)
    norms = [_LayerNorm(width, elementwise_affine=False) for _ in range(config.num_conv_pos_embeddings)]
    return _Node(layers=nn.ModuleList(build_layer(config.conv_pos_kernel_size, norm) for norm in norms))


def _build_waveform_block(config: WaveformConfig, index: int) -> nn.Module:
    width, adapter = config.hidden_size, None
    if isinstance(config, Wav2Vec2Config) and config.do_stable_layer_norm and (size := config.adapter_attn_dim):
        adapter = _Node(norm=_LayerNorm(width), linear_1=_Linear(width, size), linear_2=_Linear(size, width))
    is_gated = isinstance(config, WavLmConfig)
    return _Node(
        attention=_GatedAttention(config, index == 0) if is_gated else _Node(**_build_attention_projections(width)),
        layer_norm=_build_norm(config),
        feed_forward=_build_feed_forward(config),
        final_layer_norm=_build_norm(config),
        adapter_layer=adapter,
    )


class _GatedAttention(_Node):
    """WavLM's. Only the first block has the offsets' embedding."""

    rel_attn_embed: Any

    def __init__(self, config: Any, has_embedding: bool) -> None:
        head_count = config.num_attention_heads
        super().__init__(
            **_build_attention_projections(config.hidden_size),
            gru_rel_pos_const=nn.Parameter(torch.empty(1, head_count, 1, 1)),
            gru_rel_pos_linear=_Linear(config.hidden_size // head_count, _WAVLM_GATE_WIDTH),
            rel_attn_embed=_build_embedding(config.num_buckets, head_count) if has_embedding else None,
        )
        self.side_bucket_count, self.max_distance = config.num_buckets // 2, config.max_bucket_distance

    def compute_bias(self, query_count: int, key_count: int) -> Tensor:
        """[heads, queries, keys]. On each side, half of the buckets hold one offset and the rest are logarithmic."""
        offsets = torch.arange(key_count) - torch.arange(query_count)[:, None]
        distances, side_count, exact_count = offsets.abs(), self.side_bucket_count, self.side_bucket_count // 2
        # In float32 and in this order, since rounding decides the bucket of a distance on a boundary.
        log_distances = (distances.clamp_min(exact_count).float() / exact_count).log()
        fractions = log_distances / math.log(self.max_distance / exact_count)
        far_buckets = (exact_count + fractions * (side_count - exact_count)).long().clamp_max(side_count - 1)
        buckets = distances.where(distances < exact_count, far_buckets) + side_count * (offsets > 0)
        return self.rel_attn_embed.weight.T[:, buckets]


def _build_whisper(config: WhisperConfig, block_count: int) -> nn.Module:
    width = config.d_model

    def build_block() -> nn.Module:
        return _Node(
            self_attn=_Node(**_build_attention_projections(width) | {"k_proj": _Linear(width, width, bias=False)}),
            self_attn_layer_norm=_LayerNorm(width),
            fc1=_Linear(width, config.encoder_ffn_dim),
            fc2=_Linear(config.encoder_ffn_dim, width),
            final_layer_norm=_LayerNorm(width),
        )

    return _Node(
        config=config,
        conv1=_Conv1d(config.num_mel_bins, width, 3, padding=1),
        conv2=_Conv1d(width, width, 3, stride=2, padding=1),
        embed_positions=_build_embedding(config.max_source_positions, width),
        layers=nn.ModuleList(build_block() for _ in range(block_count)),
        layer_norm=_LayerNorm(width),
    )


def _build_projection(config: W2vBertConfig | WaveformConfig, input_width: int) -> nn.Module:
    norm = _LayerNorm(input_width, config.layer_norm_eps) if getattr(config, "feat_proj_layer_norm", True) else None
    return _Node(layer_norm=norm, projection=_Linear(input_width, config.hidden_size))


def _build_attention_projections(width: int) -> dict[str, nn.Module]:
    return {f"{name}_proj": _Linear(width, width) for name in ("q", "k", "v", "out")}


def _build_feed_forward(config: W2vBertConfig | WaveformConfig) -> nn.Module:
    width, inner_width = config.hidden_size, config.intermediate_size
    return _Node(intermediate_dense=_Linear(width, inner_width), output_dense=_Linear(inner_width, width))


def _build_norm(config: W2vBertConfig | WaveformConfig) -> nn.Module:
    return _LayerNorm(config.hidden_size, config.layer_norm_eps)


def _build_embedding(row_count: int, width: int) -> nn.Module:
    return nn.Embedding.from_pretrained(torch.empty(row_count, width))
