"""Resolve a backbone's name to its files and to the identity of its features."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec

from calmos_cache.common.arguments import expand_user
from calmos_cache.common.clip_usage import ClipUsage
from calmos_cache.common.constants import MFCC, SAMPLE_RATE, SEGMENT_SAMPLES, WINDOW_SAMPLES
from calmos_cache.common.digest_cache import DigestCache, compute_fingerprint
from calmos_cache.common.digests import compute_digest, compute_files_digest, encode_canonical_json
from calmos_cache.common.errors import CalmosError
from calmos_cache.common.hub import fetch_first_file

_HUB_MODELS = {
    "facebook": "wav2vec2-large wav2vec2-xls-r-300m wav2vec2-xls-r-1b mms-300m mms-1b w2v-bert-2.0 "
    "hubert-large-ll60k data2vec-audio-large wav2vec2-base-960h",
    "microsoft": "wavlm-large",
    "openai": "whisper-large-v3 whisper-tiny whisper-base whisper-small",
}
SHORT_NAMES = {name: f"{owner}/{name}" for owner, names in _HUB_MODELS.items() for name in names.split()}

# In transformers' order of preference. A sharded checkpoint has an index instead of the file.
_WEIGHT_FILES = [name + suffix for name in ("model.safetensors", "pytorch_model.bin") for suffix in ("", ".index.json")]
# In config.json, so that it survives a copy, a Hub upload and transformers' save_pretrained.
CLIP_USAGE_KEY = "calmos_clip_usage"
_PREPROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_IGNORED_KEYS = {"_name_or_path", "transformers_version"}
_AUDIO = "mean of channels, soxr HQ"
_FileFinder = Callable[[Sequence[str]], Path | None]


class FeatureIdentity(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """Everything that determines the features' values. Its JSON form is stored, and hashed into the feature set id."""

    weights: str | None = None  # this and the next two are digests of a model's files
    config: str | None = None
    preprocessor: str | None = None
    mfcc: str | None = None  # this and the next are for MFCCs only
    segment_samples: int | None = None
    audio: str | None = None  # the downmix and the resampler
    sample_rate: int
    window_samples: int | None = None
    layers: str | None = None  # which hidden states are a model's layers

    @property
    def feature_set_id(self) -> str:
        return compute_digest(encode_canonical_json(msgspec.to_builtins(self)))


_build_identity = partial(FeatureIdentity, audio=_AUDIO, sample_rate=SAMPLE_RATE, window_samples=WINDOW_SAMPLES)


@dataclass(frozen=True)
class Checkpoint:
    name: str  # in the cache
    hub_id: str | None  # None for a local directory, whose path is never stored
    directory: Path
    feature_identity: FeatureIdentity
    clip_usage: ClipUsage = field(default_factory=ClipUsage)  # empty unless fine-tuned
    weight_paths: tuple[Path, ...] = ()  # the files that were hashed

    @property
    def feature_set_id(self) -> str:
        return self.feature_identity.feature_set_id

    def require_unchanged(self) -> None:
        """Call after loading, since a training run may have overwritten the directory after it was hashed."""
        if not self.hub_id and find_checkpoint(str(self.directory)).feature_identity != self.feature_identity:
            raise CalmosError("its files changed during the run. Run the command again")


def find_checkpoint(backbone: str) -> Checkpoint:
    """Find or download a local directory, a short name or a Hugging Face id. The last two accept `@revision`."""
    if backbone == MFCC:
        analysis = "librosa's, 40 of 128 bands, FFT 512, hop 256; of the last segment's padding, one frame"
        return Checkpoint(MFCC, MFCC, Path(), _build_identity(mfcc=analysis, segment_samples=SEGMENT_SAMPLES))
    path = expand_user(backbone)
    if (path / "config.json").is_file():
        directory = path.absolute() if path.name not in ("", "..") else path.resolve()
        return _identify_checkpoint(backbone, directory.name, None, partial(_find_first_file, directory))
    name, _, revision = backbone.partition("@")
    hub_id = SHORT_NAMES.get(name, name)
    if hub_id.count("/") != 1 or hub_id.startswith((".", "/", "~")) or Path(hub_id).is_dir():
        raise CalmosError(
            f"No backbone is called {backbone!r}. Pass a directory that contains a config.json, a Hugging Face id "
            f"(owner/name), or one of {', '.join([*SHORT_NAMES, MFCC])}."
        )
    # The other files come from the commit of config.json, and therefore into the same directory.
    config_path = fetch_first_file(hub_id, revision, ["config.json"])
    commit = config_path.parent.name if config_path else revision
    return _identify_checkpoint(backbone, hub_id.split("/")[1], hub_id, partial(fetch_first_file, hub_id, commit))


def _find_first_file(directory: Path, file_names: Sequence[str]) -> Path | None:
    return next((directory / name for name in file_names if (directory / name).is_file()), None)


def _identify_checkpoint(backbone: str, name: str, hub_id: str | None, find_file: _FileFinder) -> Checkpoint:
    def require_file(*file_names: str) -> Path:
        if path := find_file(file_names):
            return path
        remedy = "Check its name." if hub_id else "Save the model and its feature extractor there."
        raise CalmosError(f"Cannot find {' or '.join(file_names)} for the backbone {backbone}. {remedy}")

    config_path, preprocessor_path = require_file("config.json"), require_file(*_PREPROCESSOR_FILES)
    weight_paths = [require_file(*_WEIGHT_FILES)]
    if weight_paths[0].suffix == ".json":
        shard_names = set(_read_json(weight_paths[0])["weight_map"].values())
        weight_paths = [require_file(shard_name) for shard_name in sorted(shard_names)]
    # Files are hashed, not the loaded model, so that the identity is independent of the version of transformers.
    identity = _build_identity(
        weights=_compute_weights_digest(weight_paths),
        config=_compute_settings_digest(config_path),
        preprocessor=_compute_settings_digest(preprocessor_path),
        layers="first block's input to last_hidden_state, valid frames",
    )
    try:
        clip_usage = ClipUsage.from_json(_read_json(config_path).get(CLIP_USAGE_KEY))
    except (KeyError, TypeError) as error:
        raise CalmosError(f'{CLIP_USAGE_KEY} in {config_path} needs the lists "trained" and "validated".') from error
    return Checkpoint(name, hub_id, config_path.parent, identity, clip_usage, tuple(weight_paths))


def _compute_weights_digest(paths: list[Path]) -> str:
    fingerprints = list(map(compute_fingerprint, paths))
    return _get_memoized_digest(str(fingerprints), *paths) if all(fingerprints) else compute_files_digest(paths)


@cache  # so that a read-only home directory does not make `require_unchanged` hash again
def _get_memoized_digest(key: str, *paths: Path) -> str:
    digest_cache = DigestCache("weights", str(paths[0]))
    digest: str = digest_cache.entries.get(key) or compute_files_digest(paths)
    digest_cache.save_entries({key: digest}, sum(path.stat().st_size for path in paths))
    return digest


def _compute_settings_digest(path: Path) -> str:
    settings = {key: value for key, value in _read_json(path).items() if key not in _IGNORED_KEYS}
    return compute_digest(json.dumps(settings, sort_keys=True).encode())


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise CalmosError(f"{path} is not a JSON object ({error}). Save or download it again.") from error
