"""Each family's architecture, with random weights. Speed does not depend on the weights' values."""

from pathlib import Path

import torch
import transformers

_LARGE = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
_STABLE = {"feat_extract_norm": "layer", "do_stable_layer_norm": True}
_BILLION = {"hidden_size": 1280, "num_hidden_layers": 48, "num_attention_heads": 16, "intermediate_size": 5120}
_WHISPER = {
    "d_model": 1280,
    "encoder_layers": 32,
    "encoder_attention_heads": 20,
    "encoder_ffn_dim": 5120,
    "num_mel_bins": 128,
    # The decoder is never run.
    "decoder_layers": 1,
    "decoder_attention_heads": 20,
}

# MMS has XLS-R's architecture at both sizes.
FULL_SIZE_CONFIGS = {
    "w2v-bert-2.0": ("wav2vec2-bert", _LARGE),
    "wav2vec2-large": ("wav2vec2", _LARGE),
    "wav2vec2-xls-r-300m": ("wav2vec2", {**_LARGE, **_STABLE, "conv_bias": True}),
    "wav2vec2-xls-r-1b": ("wav2vec2", {**_BILLION, **_STABLE, "conv_bias": True}),
    "hubert-large-ll60k": ("hubert", {**_LARGE, **_STABLE, "conv_bias": True}),
    "wavlm-large": ("wavlm", {**_LARGE, **_STABLE}),
    "data2vec-audio-large": ("data2vec-audio", _LARGE),
    "whisper-large-v3": ("whisper", _WHISPER),
}

_NARROW = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}
TINY_CONFIG = "wav2vec2", {**_NARROW, **_STABLE, "conv_dim": [32] * 7, "num_conv_pos_embeddings": 16}


def save_random_model(directory: Path, model_type: str, settings: dict, seed: int = 0, device: str = "cpu") -> Path:
    """Every norm, bias and gate is random too: transformers initializes them to 0 or 1, which would hide bugs."""
    transformers.logging.disable_progress_bar()
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    with torch.device(device):
        model = transformers.AutoModel.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 or "gru_rel_pos" in name:
                parameter.add_(0.2 * torch.randn_like(parameter))
            elif "distance_embedding" in name or "rel_attn_embed" in name:
                parameter.normal_()
            elif parameter.ndim == 2 and "embed" not in name:
                parameter.normal_(std=parameter.shape[1] ** -0.5)
    model.save_pretrained(directory)
    if model_type == "whisper":
        extractor = transformers.WhisperFeatureExtractor(feature_size=config.num_mel_bins)
    elif model_type == "wav2vec2-bert":
        extractor = transformers.SeamlessM4TFeatureExtractor()
    else:
        extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)
    extractor.save_pretrained(directory)
    return directory
