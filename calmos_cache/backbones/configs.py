"""The packed families' config.json and preprocessor_config.json, parsed without transformers and with its names.

A file that does not validate is left to transformers: a field has a default only if published checkpoints omit it,
and a field of type None is a setting that only transformers implements.
"""

from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
from msgspec import Struct, field

from calmos_cache.backbones.mel import build_kaldi_filters, build_slaney_filters
from calmos_cache.common.constants import SAMPLE_RATE

_TRANSFORMERS_ONLY_FILES = "processor_config.json", "adapter_config.json"  # each overrides another file
_KALDI_WINDOW_LENGTH, _KALDI_FFT_SIZE = 400, 512


class _Config(Struct, kw_only=True, tag_field="model_type"):
    calmos_truncated: bool = False
    attention_dropout: float = 0  # inference applies no dropout, so no rate's default matters
    activation_dropout: float = 0
    auto_map: None = None
    configuration_files: None = None
    feature_extractor_type: None = None
    per_layer_config: None = None
    quantization_config: None = None
    transformers_weights: None = None

    @property
    def model_type(self) -> str:
        return str(self.__struct_config__.tag)


class _EncoderConfig(_Config, kw_only=True):
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    intermediate_size: int
    hidden_act: str
    layer_norm_eps: float
    hidden_dropout: float = 0
    feat_proj_dropout: float = 0

    def __post_init__(self) -> None:
        if self.num_attention_heads < 1 or self.hidden_size % self.num_attention_heads:
            raise ValueError(
                f"hidden_size {self.hidden_size} is not a multiple of num_attention_heads {self.num_attention_heads}"
            )


class W2vBertConfig(_EncoderConfig, kw_only=True, tag="wav2vec2-bert"):
    feature_projection_input_dim: int
    position_embeddings_type: str
    left_max_position_embeddings: int
    right_max_position_embeddings: int
    conv_depthwise_kernel_size: int
    use_intermediate_ffn_before_adapter: bool
    conformer_conv_dropout: float = 0


class WaveformConfig(_EncoderConfig, kw_only=True):
    conv_dim: list[int]
    conv_kernel: list[int]
    conv_stride: list[int]
    conv_bias: bool
    feat_extract_activation: str
    num_conv_pos_embeddings: int
    num_conv_pos_embedding_groups: int
    conv_pos_batch_norm: bool = False


class Data2VecConfig(WaveformConfig, kw_only=True, tag="data2vec-audio"):
    conv_pos_kernel_size: int


class _NormPlacementConfig(WaveformConfig, kw_only=True):
    feat_extract_norm: Literal["group", "layer"]
    do_stable_layer_norm: bool


class Wav2Vec2Config(_NormPlacementConfig, kw_only=True, tag="wav2vec2"):
    adapter_attn_dim: int | None = None


class HubertConfig(_NormPlacementConfig, kw_only=True, tag="hubert"):
    adapter_attn_dim: None = None
    feat_proj_layer_norm: bool = True


class WavLmConfig(_NormPlacementConfig, kw_only=True, tag="wavlm"):
    num_buckets: int
    max_bucket_distance: int


class WhisperConfig(_Config, kw_only=True, tag="whisper"):
    d_model: int
    encoder_layers: int
    encoder_attention_heads: int
    encoder_ffn_dim: int
    activation_function: str
    num_mel_bins: int
    max_source_positions: int
    dropout: float = 0
    # In transformers these are aliases of the first three fields.
    hidden_size: None = None
    num_hidden_layers: int = -1
    num_attention_heads: None = None
    num_key_value_heads: None = None

    def __post_init__(self) -> None:
        if self.num_hidden_layers not in (-1, self.encoder_layers):
            raise ValueError(
                f"num_hidden_layers {self.num_hidden_layers} differs from encoder_layers {self.encoder_layers}"
            )
        if self.encoder_attention_heads < 1 or self.d_model % self.encoder_attention_heads:
            raise ValueError(
                f"d_model {self.d_model} is not a multiple of encoder_attention_heads {self.encoder_attention_heads}"
            )
        self.num_hidden_layers = self.encoder_layers


class _Extractor(Struct, kw_only=True, tag=True, tag_field="feature_extractor_type"):
    sampling_rate: Literal[16_000]
    auto_map: None = None


class Wav2Vec2FeatureExtractor(_Extractor, kw_only=True):
    do_normalize: bool


class SeamlessM4TFeatureExtractor(_Extractor, kw_only=True):
    num_mel_bins: int
    stride: int
    stored_filters: None = field(default=None, name="mel_filters")
    stored_window: None = field(default=None, name="window")

    @property
    def mel_filters(self) -> np.ndarray:
        return build_kaldi_filters(_KALDI_FFT_SIZE, self.num_mel_bins)

    @property
    def window(self) -> np.ndarray:
        return np.hanning(_KALDI_WINDOW_LENGTH) ** 0.85  # Povey's


class WhisperFeatureExtractor(_Extractor, kw_only=True):
    feature_size: int
    n_fft: int
    hop_length: int
    chunk_length: int  # seconds

    @property
    def n_samples(self) -> int:
        return self.chunk_length * SAMPLE_RATE

    @property
    def mel_filters(self) -> np.ndarray:
        return build_slaney_filters(self.n_fft, self.feature_size)


Config = W2vBertConfig | Data2VecConfig | Wav2Vec2Config | HubertConfig | WavLmConfig | WhisperConfig
Extractor = Wav2Vec2FeatureExtractor | SeamlessM4TFeatureExtractor | WhisperFeatureExtractor


def parse_settings(directory: Path) -> tuple[Config, Extractor] | None:
    """Return None if the checkpoint in `directory` needs transformers."""
    if any((directory / name).exists() for name in _TRANSFORMERS_ONLY_FILES):
        return None
    try:
        config = msgspec.json.decode((directory / "config.json").read_bytes(), type=Config)
        preprocessor = msgspec.json.decode((directory / "preprocessor_config.json").read_bytes())
        return config, msgspec.convert({"feature_extractor_type": "Wav2Vec2FeatureExtractor"} | preprocessor, Extractor)
    except msgspec.DecodeError:  # includes ValidationError
        return None
