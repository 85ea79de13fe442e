"""The waveform models: wav2vec 2.0 (with XLS-R and MMS), HuBERT, WavLM and data2vec."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from calmos_cache.backbones.blocks import build_attention, build_feed_forward, build_residual
from calmos_cache.backbones.encoder import EncoderShape, PackedEncoder, WaveformBatch
from calmos_cache.backbones.kernels import ACTIVATIONS, IDENTITY, Activation, Block, Kernels, Layer
from calmos_cache.backbones.packing import Packing
from calmos_cache.backbones.positions import GatedOffsetBias, OffsetEmbedding
from calmos_cache.common.constants import WINDOW_SAMPLES
from calmos_cache.runtime.devices import copy_to_device


class Wav2Vec2(PackedEncoder):
    def __init__(self, model: Any, extractor: Any, kernels: Kernels) -> None:
        super().__init__(model, extractor, kernels)
        self.row_length, self.input_device = self.shape.hop_length, kernels.float64_device
        config, encoder, linear = model.config, model.encoder, model.feature_projection.projection
        self.front_end = _FrontEnd(kernels, model, self.shape, extractor.do_normalize)
        self.norm = _build_optional_norm(kernels, model.feature_projection, IDENTITY)
        self.project = kernels.build_linear(linear.weight, linear.bias, dtype=torch.float32)
        self.drop_projected, self.drop = map(kernels.build_dropout, (config.feat_proj_dropout, config.hidden_dropout))
        # data2vec stacks several position convolutions, each with a norm; the others have one, without.
        activation = ACTIVATIONS[config.feat_extract_activation]
        self.positions = [
            (kernels.build_grouped_conv(layer.conv), _build_optional_norm(kernels, layer, activation))
            for layer in getattr(encoder.pos_conv_embed, "layers", [encoder.pos_conv_embed])
        ]
        norm_first = config.model_type != "data2vec-audio" and config.do_stable_layer_norm
        outer_norms: list[Layer] = [kernels.build_norm(encoder.layer_norm), IDENTITY.function]
        self.first_norm, self.last_norm = reversed(outer_norms) if norm_first else outer_norms
        max_length = WINDOW_SAMPLES // self.shape.hop_length
        has_offsets = config.model_type == "wavlm" and len(encoder.layers) > 0
        offsets = OffsetEmbedding(kernels, encoder.layers[0].attention, max_length) if has_offsets else None
        build_block = partial(_build_block, kernels, config, norm_first, offsets)
        self.blocks = [build_block(layer, is_last=layer is encoder.layers[-1]) for layer in encoder.layers]

    @staticmethod
    def is_supported(config: Any, extractor: Any) -> bool:
        return (
            {config.hidden_act, config.feat_extract_activation} <= ACTIVATIONS.keys()
            and not getattr(config, "conv_pos_batch_norm", False)
            and type(extractor).__name__ == "Wav2Vec2FeatureExtractor"
        )

    @staticmethod
    def get_shape(config: Any) -> EncoderShape:
        receptive_field = 1
        for size, stride in reversed(list(zip(config.conv_kernel, config.conv_stride, strict=True))):
            receptive_field = (receptive_field - 1) * stride + size
        hop_length = math.prod(config.conv_stride)
        return EncoderShape(config.num_hidden_layers + 1, config.hidden_size, hop_length, receptive_field)

    def embed_waveforms(self, batch: WaveformBatch) -> tuple[Tensor, Packing]:
        features, packing = self.front_end(batch)
        return self.embed_features(features, packing), packing

    def embed_features(self, features: Tensor, packing: Packing) -> Tensor:
        """The front end's output -> layer 0."""
        x = position = self.drop_projected(self.project(self.norm(features)), packing)
        for convolve, normalize in self.positions:
            position = normalize(convolve(position, packing))
        return self.drop(self.first_norm(x + position), packing)


class _FrontEnd:
    """The strided convolutions, run on the concatenated waveforms.

    Each waveform starts on a frame boundary and no convolution pads, so a valid frame depends on one clip only.
    """

    def __init__(self, kernels: Kernels, model: Any, shape: EncoderShape, normalize: bool) -> None:
        self.kernels, self.shape, self.normalize = kernels, shape, normalize
        activation = ACTIVATIONS[model.config.feat_extract_activation]
        first, *others = model.feature_extractor.conv_layers
        # The waveform stays in float32: bfloat16 would add noise about 50 dB below the speech.
        self.first_conv = kernels.build_strided_conv(first.conv, dtype=torch.float32)
        has_group_norm = isinstance(first.layer_norm, nn.GroupNorm)
        self.time_norm = _TimeNorm(kernels, first, activation, shape.hop_length) if has_group_norm else None
        self.layers: list[Layer] = [] if has_group_norm else [kernels.build_norm(first.layer_norm, activation, True)]
        for layer in others:
            has_norm = hasattr(layer, "layer_norm")
            self.layers.append(kernels.build_strided_conv(layer.conv, IDENTITY if has_norm else activation))
            if has_norm:
                low_precision = layer is not others[-1]
                self.layers.append(kernels.build_norm(layer.layer_norm, activation, low_precision))

    def __call__(self, batch: WaveformBatch) -> tuple[Tensor, Packing]:
        hop, receptive_field, device = self.shape.hop_length, self.shape.min_sample_count, self.kernels.device
        steps, lengths, chunk_size = batch.packing, batch.sample_counts, self.kernels.front_end_frames
        signal, affines = self.normalize_signal(batch.samples, steps, copy_to_device(lengths, batch.samples.device))
        signal, steps = signal.to(device), Packing(steps.lengths, device)
        convolve, chunks = self.kernels.wrap_checkpoint(self.convolve_chunk), []
        for start in range(0, (len(signal) - receptive_field) // hop + 1, chunk_size):
            chunk = signal[start * hop : (start + chunk_size - 1) * hop + receptive_field, None]
            rows = slice(start, start - (-len(chunk) // hop))
            chunk_affines = None if affines is None else affines.index_select(0, steps.clip_indices[rows])
            chunks.append(convolve(chunk, chunk_affines))
        packing = Packing((lengths - receptive_field) // hop + 1, device)
        return torch.cat(chunks).index_select(0, packing.get_row_indices(steps.starts)), packing

    def normalize_signal(self, signal: Tensor, steps: Packing, sample_counts: Tensor) -> tuple[Tensor, Tensor | None]:
        """[frames, hop] -> the flat input of the convolutions, and each clip's affines if there is a group norm."""
        if self.normalize:
            signal64 = signal.to(torch.float64, copy=True)
            row_sums = torch.stack([signal64.sum(1), signal64.square_().sum(1)], 1)
            mean, square = (steps.sum(row_sums) / sample_counts[:, None]).T
            gain = ((square - mean.square()).clamp_min(0) + 1e-7).rsqrt()
            signal = signal.sub(steps.broadcast(mean.float())[:, None]).mul_(steps.broadcast(gain.float())[:, None])
        signal = signal.flatten()
        if not self.time_norm:
            return signal, None
        return signal, self.time_norm.compute_affines(signal, steps, sample_counts).to(self.kernels.device)

    def convolve_chunk(self, signal: Tensor, affines: Tensor | None) -> Tensor:
        x = self.first_conv(signal)
        if self.time_norm and affines is not None:
            x = self.time_norm(x, affines)
        for layer in self.layers:
            x = layer(x)
        return x


class _TimeNorm:
    """The group norm of the first convolution, which standardizes each channel over an entire clip.

    The convolution is linear, so its statistics follow from those of its ten inputs, without the clip's full output.
    """

    def __init__(self, kernels: Kernels, layer: Any, activation: Activation, hop: int) -> None:
        conv, norm = layer.conv, layer.layer_norm
        self.size, self.stride, self.eps = conv.kernel_size[0], conv.stride[0], norm.eps
        self.outputs_per_frame = hop // self.stride
        self.weight = kernels.copy_weight(conv.weight[:, 0], torch.float64)
        self.bias = 0 if conv.bias is None else kernels.copy_weight(conv.bias, torch.float64)
        self.gain, self.shift = (kernels.copy_weight(tensor, torch.float64) for tensor in (norm.weight, norm.bias))
        self.apply_affine = kernels.build_affine(activation)

    def compute_affines(self, signal: Tensor, steps: Packing, sample_counts: Tensor) -> Tensor:
        """[clips, (gain, shift), channels]."""
        counts = (sample_counts - self.size) // self.stride + 1
        patches = functional.pad(signal.double(), (0, self.size - self.stride)).unfold(0, self.size, self.stride)
        remaining = steps.broadcast(counts) - steps.positions * self.outputs_per_frame
        is_valid = torch.arange(self.outputs_per_frame, device=signal.device) < remaining[:, None]
        patches = patches.unflatten(0, (-1, self.outputs_per_frame)).where(is_valid[..., None], 0)
        mean = steps.sum(patches.sum(1)) / counts[:, None]
        squares = steps.sum((patches.mT @ patches).flatten(1)) / counts[:, None]
        covariance = squares.view(-1, self.size, self.size) - mean[:, None] * mean[..., None]
        gain = self.gain * (((self.weight @ covariance) * self.weight).sum(2).clamp_min(0) + self.eps).rsqrt()
        return torch.stack([gain, self.shift - gain * (mean @ self.weight.T + self.bias)], 1).float()

    def __call__(self, x: Tensor, affines: Tensor) -> Tensor:
        """`affines` has a row for each frame."""
        return self.apply_affine(x, affines[:, 0], affines[:, 1], self.outputs_per_frame)


def _build_optional_norm(kernels: Kernels, module: Any, activation: Activation) -> Layer:
    has_norm = hasattr(module, "layer_norm")
    return kernels.build_norm(module.layer_norm, activation) if has_norm else kernels.build_activation(activation)


def _build_block(
    kernels: Kernels, config: Any, norm_first: bool, offsets: OffsetEmbedding | None, layer: Any, is_last: bool
) -> Block:
    attention, dense = layer.attention, layer.feed_forward
    projections = attention.q_proj, attention.k_proj, attention.v_proj, attention.out_proj
    # In wav2vec2-base-960h the last block's scores reach 450, where bfloat16 has steps of 2.
    attention_kernels = kernels.to_high_precision() if is_last and not norm_first else kernels
    position = GatedOffsetBias(attention_kernels, attention, offsets) if offsets else None
    dropouts = config.attention_dropout, config.hidden_dropout
    attend = build_attention(attention_kernels, projections, config.num_attention_heads, dropouts, position)
    activation, dropouts = ACTIVATIONS[config.hidden_act], (config.activation_dropout, config.hidden_dropout)
    transform = build_feed_forward(kernels, dense.intermediate_dense, dense.output_dense, activation, dropouts)
    branches = [(layer.layer_norm, attend), (layer.final_layer_norm, transform)]
    if adapter := getattr(layer, "adapter_layer", None):  # in MMS's speech recognisers
        adapt = build_feed_forward(kernels, adapter.linear_1, adapter.linear_2, ACTIVATIONS["relu"], (0, 0))
        branches.append((adapter.norm, adapt))
    return build_residual(kernels, branches, norm_first)
