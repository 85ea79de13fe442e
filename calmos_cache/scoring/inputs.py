"""Files, directories, corpora and arrays -> clips. An unusable clip carries its error."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch

from calmos_cache.audio.arrays import Waveform, convert_array
from calmos_cache.audio.recordings import Recording, Source, create_source, format_too_short
from calmos_cache.audio.retention import SampleBudget
from calmos_cache.audio.scanning import scan_files
from calmos_cache.audio.streams import UnusableAudioError
from calmos_cache.common.arguments import StrPath, expand_user
from calmos_cache.common.constants import SAMPLE_RATE
from calmos_cache.common.digests import compute_digest
from calmos_cache.common.errors import CalmosError, format_count
from calmos_cache.common.progress import log
from calmos_cache.corpora.clip_lists import read_clip_list
from calmos_cache.corpora.names import list_audio
from calmos_cache.corpora.segments import split_segment_id
from calmos_cache.corpora.tables import TABLE_SUFFIXES
from calmos_cache.models.config import ModelConfig
from calmos_cache.models.head import Head
from calmos_cache.runtime.torch_modes import is_forked_child
from calmos_cache.store.cache import Cache
from calmos_cache.store.labels import is_cached_name

Array = np.ndarray | torch.Tensor
Audio = StrPath | Array | tuple[Array, int] | tuple[int, Array]


@dataclass(frozen=True)
class Clip:
    name: str
    source: Source | Recording | Waveform | None = None  # a Source is not scanned yet; None is only in the cache
    digest: str = ""
    sample_count: int = 0  # at 16 kHz
    error: str | None = None

    @property
    def spool_key(self) -> str:
        return self.source.spool_key if isinstance(self.source, Recording) else ""


def find_clips(inputs: Audio | Iterable[Audio], sample_rate: int | None, cache: Cache | None) -> list[Clip]:
    """Return the clips in input order, with a directory's files sorted by name. Only tables are opened."""
    if isinstance(inputs, np.ndarray) and inputs.dtype.kind in "OU":  # a column of paths
        inputs = inputs.tolist()
    is_single = isinstance(inputs, str | PathLike | Array) or _is_array_with_rate(inputs)
    items: Iterable[Any] = [inputs] if is_single else inputs  # type: ignore[assignment]
    clips: list[Clip] = []
    for item in items:
        if isinstance(item, str | PathLike):
            clips += _iterate_path_clips(expand_user(item), cache)
        else:
            clips.append(_create_array_clip(f"Clip {len(clips)}", item, sample_rate))
    return clips


def scan_clips(clips: list[Clip], budget: SampleBudget) -> list[Clip]:
    """Decode each file once, for its digest or its error. Samples within `budget` are retained for encoding."""
    sources = {index: clip.source for index, clip in enumerate(clips) if isinstance(clip.source, Source)}
    clips = clips.copy()
    for index, result in zip(sources, scan_files("Checking", list(sources.values()), budget), strict=True):
        if isinstance(result, Recording):
            clips[index] = Clip(clips[index].name, result, result.digest, result.sample_count)
        else:
            clips[index] = Clip(clips[index].name, error=result)
    return clips


def find_length_error(head: Head, config: ModelConfig, sample_count: int) -> str | None:
    """Return why the model cannot score `sample_count` samples at 16 kHz, or None."""
    if sample_count < config.min_sample_count:
        return format_too_short(sample_count, config.min_sample_count)
    return head.input_spec.find_length_error(config.method, sample_count)


def _iterate_path_clips(path: Path, cache: Cache | None) -> Iterator[Clip]:
    if (printable_name := str(path).encode(errors="replace").decode()) != str(path):
        yield Clip(printable_name, error="its name is not UTF-8")
    elif path.is_dir():
        clips = [Clip(str(file), file) for file in map(Path, list_audio(path).values())]
        yield from clips or [Clip(str(path), error="it contains no audio files")]
    elif path.suffix.lower() in TABLE_SUFFIXES:
        _require_polars(path)
        rows = read_clip_list(path).select("id", "file", pl.col("^start$"), pl.col("^end$"))
        if rows.is_empty():
            yield Clip(str(path), error="it lists no audio files")
        for clip_id, file, *bounds in rows.iter_rows():
            is_segment = any(bound is not None for bound in bounds)
            file_id, suffix = split_segment_id(clip_id) if is_segment else (clip_id, "")
            name = path.parent / file_id
            if file:
                yield Clip(f"{name if name.exists() else file}{suffix}", create_source(file, *bounds))
            else:
                yield Clip(f"{name}{suffix}", error="it is missing")
    elif cache and not path.exists() and is_cached_name(path, cache):
        _require_polars(path)
        revision = cache.load_revision(str(path))
        if revision.skip_missing and (count := revision.clips["skipped"].count()):
            log.info("%s excludes %s, as it was extracted with --skip-missing.", path, format_count(count, "clip"))
        for clip_id, digest, duration, reason in revision.clips["id", "digest", "duration", "skipped"].iter_rows():
            if not reason:
                yield Clip(clip_id, None, digest, round(duration * SAMPLE_RATE))
            elif not revision.skip_missing:
                yield Clip(clip_id, error=reason)
    else:
        yield Clip(str(path), path)


def _require_polars(path: Path) -> None:
    if is_forked_child():
        raise CalmosError(
            f"Cannot read the corpus {path} in a forked process, where polars deadlocks. "
            'Pass its audio files, or use the "spawn" or "forkserver" start method.'
        )


def _is_array_with_rate(item: object) -> bool:
    """Whether `item` is the pair that soundfile, librosa, torchaudio or scipy returns."""
    return isinstance(item, tuple) and len(item) == 2 and sum(isinstance(element, Real) for element in item) == 1


def _create_array_clip(name: str, samples: Any, sample_rate: int | None) -> Clip:
    if _is_array_with_rate(samples):
        samples, pair_rate = sorted(samples, key=lambda element: isinstance(element, Real))
        if sample_rate not in (None, pair_rate):
            return Clip(name, error=f"its sample rate is {pair_rate}, but sample_rate={sample_rate}")
        sample_rate = pair_rate
    if isinstance(samples, torch.Tensor):
        samples = (samples.float() if samples.is_floating_point() else samples).numpy(force=True)
    try:
        samples = convert_array(samples, sample_rate)
    except UnusableAudioError as error:
        return Clip(name, error=str(error))
    digest = compute_digest(samples.tobytes())
    return Clip(name, Waveform(digest, samples), digest, len(samples))
