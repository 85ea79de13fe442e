"""Whisper's encoder. It was trained on 30 s inputs and attends to their padding, so the padding is computed."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from calmos_cache.backbones.attention import TrimmedPacking
from calmos_cache.backbones.blocks import build_attention, build_feed_forward, build_residual
from calmos_cache.backbones.encoder import EncoderShape, PackedEncoder, WaveformBatch
from calmos_cache.backbones.kernels import ACTIVATIONS, Block, Kernels
from calmos_cache.backbones.packing import Packing
from calmos_cache.common.constants import WINDOW_SAMPLES

_HOP_LENGTH = 320  # samples: two mel frames
_FRAME_COUNT = WINDOW_SAMPLES // _HOP_LENGTH


class Whisper(PackedEncoder):
    def __init__(self, model: Any, extractor: Any, kernels: Kernels) -> None:
        super().__init__(model, extractor, kernels)
        self.window = kernels.copy_weight(torch.hann_window(extractor.n_fft))
        self.mel_filters = kernels.copy_weight(torch.from_numpy(extractor.mel_filters))
        self.convolutions = [
            kernels.build_strided_conv(model.conv1, ACTIVATIONS["gelu"], torch.float32),
            kernels.build_strided_conv(model.conv2, ACTIVATIONS["gelu"]),
        ]
        self.positions = kernels.copy_weight(model.embed_positions.weight)
        self.drop = kernels.build_dropout(model.config.dropout)
        self.blocks = [_build_block(kernels, layer, model.config) for layer in model.layers]
        self.last_norm = kernels.build_norm(model.layer_norm)
        # Of the entire model, even if fewer blocks were loaded, so that truncation changes no feature.
        self.final_index = model.config.encoder_layers - 1

    @staticmethod
    def is_supported(config: Any, extractor: Any) -> bool:
        return (
            config.activation_function in ACTIVATIONS
            and config.max_source_positions == _FRAME_COUNT
            and type(extractor).__name__ == "WhisperFeatureExtractor"
            and (extractor.n_samples, 2 * extractor.hop_length) == (WINDOW_SAMPLES, _HOP_LENGTH)
        )

    @staticmethod
    def get_shape(config: Any) -> EncoderShape:
        return EncoderShape(config.encoder_layers + 1, config.d_model, _HOP_LENGTH, 1, padding_multiple=WINDOW_SAMPLES)

    def embed_waveforms(self, batch: WaveformBatch) -> tuple[Tensor, Packing]:
        stft = torch.stft(batch.samples, len(self.window), _HOP_LENGTH // 2, window=self.window, return_complex=True).mT
        packing = Packing([_FRAME_COUNT] * len(batch), self.device)
        return self.drop(self.embed_spectra(stft.real.square() + stft.imag.square()), packing), packing

    def embed_spectra(self, power: Tensor) -> Tensor:
        """Power spectra [clips, mel frames + 1, bins] -> layer 0, before dropout."""
        x = (power[:, :-1] @ self.mel_filters).clamp_min(1e-10).log10()
        x = (torch.maximum(x, x.amax((1, 2), keepdim=True) - 8) + 4) / 4
        for convolve in self.convolutions:
            x = convolve(functional.pad(x, (0, 0, 1, 1)))
        return (x + self.positions).flatten(0, 1)

    def encode(self, batch: WaveformBatch) -> tuple[Packing, Iterator[Tensor]]:
        x, padded = self.embed_waveforms(batch)
        trimmed = TrimmedPacking(padded, Packing(-(-batch.sample_counts // _HOP_LENGTH), self.device))

        def iterate_valid_states(x: Tensor) -> Iterator[Tensor]:
            valid = x.index_select(0, trimmed.output_rows)
            for index, block in enumerate(self.blocks):
                yield valid
                if index == self.final_index:
                    valid = block(x, trimmed)
                else:
                    x = block(x, padded)
                    valid = x.index_select(0, trimmed.output_rows)
            yield self.last_norm(valid)

        return trimmed.output, iterate_valid_states(x)


def _build_block(kernels: Kernels, layer: Any, config: Any) -> Block:
    attention, activation = layer.self_attn, ACTIVATIONS[config.activation_function]
    projections = attention.q_proj, attention.k_proj, attention.v_proj, attention.out_proj
    head_count, dropout = config.encoder_attention_heads, config.dropout
    attend = build_attention(kernels, projections, head_count, (config.attention_dropout, dropout))
    transform = build_feed_forward(kernels, layer.fc1, layer.fc2, activation, (config.activation_dropout, dropout))
    return build_residual(kernels, [(layer.self_attn_layer_norm, attend), (layer.final_layer_norm, transform)], True)
