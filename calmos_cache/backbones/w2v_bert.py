"""w2v-BERT 2.0: stacked Kaldi filterbank frames, then Conformer blocks."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from calmos_cache.backbones.blocks import build_attention, build_feed_forward, build_residual
from calmos_cache.backbones.encoder import EncoderShape, PackedEncoder, WaveformBatch
from calmos_cache.backbones.kernels import ACTIVATIONS, Block, Kernels
from calmos_cache.backbones.packing import Packing
from calmos_cache.backbones.positions import RelativeKeyBias

# Fixed in SeamlessM4TFeatureExtractor. Lengths are in samples.
MEL_WINDOW, MEL_HOP, _FFT_SIZE = 400, 160, 512
_PREEMPHASIS = 0.97
_MEL_FLOOR = 2.0**-23
STACK_SIZE = 2  # mel frames in a frame of the model


class W2vBert(PackedEncoder):
    def __init__(self, model: Any, extractor: Any, kernels: Kernels) -> None:
        super().__init__(model, extractor, kernels)
        self.row_length, self.input_device = MEL_HOP, kernels.float64_device
        config, linear = model.config, model.feature_projection.projection
        self.transform = kernels.copy_weight(_build_spectrum_matrix(tuple(extractor.window)), torch.float64)
        self.mel_filters = kernels.copy_weight(torch.from_numpy(extractor.mel_filters).repeat(2, 1), torch.float64)
        self.norm = kernels.build_norm(model.feature_projection.layer_norm)
        self.project = kernels.build_linear(linear.weight, linear.bias, dtype=torch.float32)
        self.dropouts = kernels.build_dropout(config.feat_proj_dropout), kernels.build_dropout(config.hidden_dropout)
        self.blocks = [_build_conformer_block(kernels, layer, config) for layer in model.encoder.layers]

    @staticmethod
    def is_supported(config: Any, extractor: Any) -> bool:
        return (
            config.position_embeddings_type == "relative_key"
            and config.hidden_act in ACTIVATIONS
            and not config.use_intermediate_ffn_before_adapter
            and type(extractor).__name__ == "SeamlessM4TFeatureExtractor"
            and extractor.stride == STACK_SIZE
        )

    @staticmethod
    def get_shape(config: Any) -> EncoderShape:
        min_length = MEL_WINDOW + (STACK_SIZE - 1) * MEL_HOP
        return EncoderShape(config.num_hidden_layers + 1, config.hidden_size, STACK_SIZE * MEL_HOP, min_length)

    def embed_waveforms(self, batch: WaveformBatch) -> tuple[Tensor, Packing]:
        signal, hops = batch.samples, batch.packing
        mels = Packing((batch.sample_counts - MEL_WINDOW) // MEL_HOP + 1, signal.device)
        frames = signal.flatten().unfold(0, MEL_WINDOW, MEL_HOP)[mels.get_row_indices(hops.starts)]
        x = self.compute_mel_features(frames, mels)
        # An odd last mel frame counts in the statistics above, but is not stacked.
        packing = Packing(mels.lengths // STACK_SIZE, self.device)
        paired_rows = Packing(packing.lengths * STACK_SIZE, self.device).get_row_indices(mels.starts)
        return self.project_features(x[paired_rows].view(packing.row_count, -1), packing), packing

    def compute_mel_features(self, frames: Tensor, mels: Packing) -> Tensor:
        """[mel frames, MEL_WINDOW] -> log energies [mel frames, bands], standardized over each clip."""
        # In float64, as in transformers: the empty bands of narrowband speech lie below float32's noise.
        x = ((frames.double() @ self.transform).square_() @ self.mel_filters).clamp_min_(_MEL_FLOOR).log_()
        x = x - mels.broadcast(mels.mean(x))
        variance = mels.sum(x.square()) / (mels.device_lengths[:, None] - 1)
        return (x * mels.broadcast((variance + 1e-7).rsqrt())).float().to(self.device)

    def project_features(self, stacked: Tensor, packing: Packing) -> Tensor:
        """[frames, STACK_SIZE * bands] -> layer 0."""
        x = self.project(self.norm(stacked))
        for drop in self.dropouts:
            x = drop(x, packing)
        return x


@cache
def _build_spectrum_matrix(window: tuple[float, ...]) -> Tensor:
    """A frame's real and imaginary spectrum as one product: a GPU would build a new FFT plan for each batch."""
    frames = np.eye(MEL_WINDOW) - 1 / MEL_WINDOW  # subtracts each frame's mean
    frames -= _PREEMPHASIS * np.hstack([frames[:, :1], frames[:, :-1]])
    spectrum = np.fft.rfft(frames * window * 2**15, _FFT_SIZE)
    return torch.from_numpy(np.hstack([spectrum.real, spectrum.imag]))


def _build_conformer_block(kernels: Kernels, layer: Any, config: Any) -> Block:
    attention, head_count = layer.self_attn, config.num_attention_heads
    projections = attention.linear_q, attention.linear_k, attention.linear_v, attention.linear_out
    position = RelativeKeyBias(kernels, attention)
    attend = build_attention(kernels, projections, head_count, (config.attention_dropout,) * 2, position)

    def build_half_step(module: Any) -> Block:
        activation, dropouts = ACTIVATIONS[config.hidden_act], (config.activation_dropout, config.hidden_dropout)
        return build_feed_forward(kernels, module.intermediate_dense, module.output_dense, activation, dropouts, 0.5)

    branches = [
        (layer.ffn1_layer_norm, build_half_step(layer.ffn1)),
        (layer.self_attn_layer_norm, attend),
        (layer.conv_module.layer_norm, _build_convolution_branch(kernels, layer.conv_module, config)),
        (layer.ffn2_layer_norm, build_half_step(layer.ffn2)),
    ]
    return build_residual(kernels, branches, norm_first=True, last_norm=layer.final_layer_norm)


def _build_convolution_branch(kernels: Kernels, module: Any, config: Any) -> Block:
    expand = kernels.build_block_linear(module.pointwise_conv1.weight.squeeze(2), None)
    depthwise = kernels.build_grouped_conv(module.depthwise_conv, causal=True)
    norm = kernels.build_norm(module.depthwise_layer_norm, ACTIVATIONS[config.hidden_act], low_precision=True)
    contract = kernels.build_block_linear(module.pointwise_conv2.weight.squeeze(2), None)
    drop = kernels.build_dropout(config.conformer_conv_dropout)
    return lambda x, packing: drop(contract(norm(depthwise(functional.glu(expand(x)), packing))), packing)
