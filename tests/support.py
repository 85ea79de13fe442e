"""Tiny backbones, generated corpora, and transformers as the reference implementation."""

import subprocess
import sys

import numpy as np
import polars as pl
import soundfile
import torch
import transformers

from calmos_cache.backbones.checkpoints import FeatureIdentity
from calmos_cache.common.precision import Precision
from calmos_cache.store.feature_sets import FeatureSet
from calmos_cache.store.layout import Dtype, FeatureSpec, Tier
from calmos_cache.store.revisions import CLIP_SCHEMA, GIVEN_SPLIT, History, Revision
from calmos_cache.store.shards import Segment, write_shard

_SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
_WAVEFORM = {**_SMALL, "conv_dim": [16] * 7, "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4}
_STABLE = {**_WAVEFORM, "feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}
_WHISPER = {"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 64}
_DECODER = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8, "max_target_positions": 8}

PACKED_CONFIGS = {
    "w2v-bert": ("wav2vec2-bert", _SMALL),
    "wav2vec2-group": ("wav2vec2", _WAVEFORM),
    "wav2vec2-group-bias": ("wav2vec2", {**_WAVEFORM, "conv_bias": True, "num_conv_pos_embeddings": 15}),
    "wav2vec2-stable": ("wav2vec2", _STABLE),
    "mms-adapters": ("wav2vec2", {**_STABLE, "adapter_attn_dim": 8}),
    "hubert-stable": ("hubert", _STABLE),
    "hubert-group": ("hubert", {**_WAVEFORM, "feat_proj_layer_norm": False, "hidden_act": "relu"}),
    "wavlm-stable": ("wavlm", _STABLE),
    "wavlm-group": ("wavlm", _WAVEFORM),
    "data2vec": ("data2vec-audio", {**_WAVEFORM, "num_conv_pos_embeddings": 5}),
    "whisper": ("whisper", {**_WHISPER, **_DECODER, "num_mel_bins": 128}),
}
UNPACKED_CONFIGS = {
    "unispeech": ("unispeech-sat", _WAVEFORM),
    "w2v-bert-rotary": ("wav2vec2-bert", {**_SMALL, "position_embeddings_type": "rotary"}),
}


class ReferenceEncoder:
    """transformers, on one clip at a time."""

    def __init__(self, directory, dtype=torch.float32):
        model = transformers.AutoModel.from_pretrained(directory, dtype=dtype).eval()
        self.family, self.dtype = model.config.model_type, dtype
        self.model = model.encoder if self.family == "whisper" else model
        self.extractor = transformers.AutoFeatureExtractor.from_pretrained(directory)

    @torch.no_grad()
    def compute_frames(self, wave):
        window_count = -(-len(wave) // 480_000)
        edges = [len(wave) * index // window_count for index in range(1, window_count)]
        return np.concatenate([self._encode_window(window) for window in np.split(wave, edges)], axis=1)

    def _encode_window(self, wave):
        inputs = self.extractor(wave, sampling_rate=16_000, return_tensors="pt")
        inputs = {name: x.to(self.dtype) if x.is_floating_point() else x for name, x in inputs.items()}
        output = self.model(**inputs, output_hidden_states=True)
        states = torch.cat([x.float() for x in (*output.hidden_states[:-1], output.last_hidden_state)]).numpy()
        if self.family == "whisper":
            return states[:, : -(-len(wave) // 320)]
        return states[:, : int(inputs["attention_mask"].sum())] if self.family == "wav2vec2-bert" else states


def compute_relative_error(actual, expected):
    """The L2 error of each vector along the last axis."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def make_waveform(sample_count, seed=0, noise_level=0.03):
    """A modulated tone in noise, with a DC offset."""
    random, time = np.random.default_rng(seed), np.arange(sample_count) / 16_000
    tone = np.sin(2 * np.pi * random.uniform(100, 300) * time) * (1.1 + np.sin(2 * np.pi * 3 * time))
    return (0.15 * tone + random.normal(0, noise_level, sample_count) + 0.01).astype(np.float32)


def write_audio(path, wave, sample_rate=16_000):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, wave, sample_rate, subtype="FLOAT" if path.suffix == ".wav" else None)
    return path


def write_corpus(directory, clip_count=12, system_count=4, seed=0, has_split=True):
    """Write a corpus in which noisier systems score lower, and return the path of its label table."""
    rows = []
    for clip in range(clip_count):
        severity = clip % system_count / (system_count - 1)
        wave = make_waveform(4000 + 317 * (clip % 17), seed * 1000 + clip, 0.003 * 60**severity)
        write_audio(directory / "wav" / f"{clip}.wav", wave)
        rows.append({"path": f"wav/{clip}.wav", "mos": 4.5 - 3 * severity, "system": f"s{clip % system_count}"})
        if has_split:
            rows[-1]["split"] = ("train", "val", "test", "train", "train")[clip // system_count % 5]
    pl.DataFrame(rows).write_csv(directory / "labels.csv")
    return directory / "labels.csv"


def write_synthetic_features(
    cache_directory,
    backbone="synthetic",
    clip_count=150,
    layer_count=4,
    width=16,
    best_layer=2,
    scale=(1, 5),
    has_frames=True,
    seed=0,
):
    """Write a cache without audio, in which only `best_layer` encodes the score. Return each clip's frames."""
    random = np.random.default_rng(0)
    systems = np.arange(clip_count) % 15
    quality = (systems / 14 * 0.8 + random.uniform(0, 0.2, clip_count)).round(2)
    columns = {
        "id": [f"wav/{clip}.wav" for clip in range(clip_count)],
        "digest": [f"{clip:032x}" for clip in range(clip_count)],
        "duration": [1.0] * clip_count,
        "mos": scale[0] + (scale[1] - scale[0]) * quality,
        "system": [f"s{system:02}" for system in systems],
        "split": [("train", "val", "train", "test", "train")[clip // 15 % 5] for clip in range(clip_count)],
    }
    table = pl.DataFrame({name: columns.get(name, [None] * clip_count) for name in CLIP_SCHEMA}, schema=CLIP_SCHEMA)
    history = History(cache_directory, "corpus")
    if not history.head_ids:
        history.save(Revision("corpus", table, tuple(map(float, scale)), GIVEN_SPLIT, False))

    random = np.random.default_rng(seed + 1)
    identity = FeatureIdentity(sample_rate=16_000, weights=str(seed))
    feature_set = FeatureSet(cache_directory, backbone, None, identity, layer_count, width, 400)
    feature_set.write_description()
    direction, states = random.normal(size=width), []
    for clip in range(clip_count):
        state = random.normal(size=(layer_count, int(random.integers(3, 40)), width))
        state[best_layer] += 3 * (quality[clip] - 0.5) * direction
        states.append(state.astype(np.float16))
    means = [state.astype(np.float64).mean(1, keepdims=True).astype(np.float32) for state in states]
    tiers = [(Tier.MEANS, Dtype.FLOAT32, means)]
    if has_frames:
        tiers.append((Tier.FRAMES, Dtype.FLOAT16, states))
    for tier, dtype, values in tiers:
        segments = [Segment(digest, value) for digest, value in zip(columns["digest"], values, strict=True)]
        spec = FeatureSpec(tier, Precision.FP32, dtype, tuple(range(layer_count)))
        for shard in range(3):
            write_shard(feature_set.directory, spec, segments[shard::3])
    return states


def run_command(*arguments, **options):
    command = [sys.executable, "-m", "calmos_cache", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def snapshot_directory(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}
