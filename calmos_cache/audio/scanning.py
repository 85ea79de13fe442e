"""Audio files -> checked recordings with their digests. An unusable clip gives the reason instead of a recording."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from itertools import batched, takewhile
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from calmos_cache.audio.decoders import get_decoder_versions, open_audio, read_size_and_mtime
from calmos_cache.audio.recordings import MAX_SECONDS, FrameRange, Recording, Segment, Source, get_path
from calmos_cache.audio.retention import SampleBudget, SampleCollector
from calmos_cache.audio.samples import MAX_CHANNELS, VALID_SAMPLE_RATES, SampleChecker
from calmos_cache.audio.streams import UnusableAudioError
from calmos_cache.audio.subprocesses import get_reader_count, read_in_subprocess, should_use_subprocesses
from calmos_cache.common.digest_cache import DigestCache, format_fingerprint
from calmos_cache.common.progress import map_in_threads

_MAX_OVERRUN_SECONDS = 0.02  # of a segment past its file's end; tables round times to 0.01 s
_MAX_FILES_PER_TASK = 32
_MAX_SHORT_WAV_BYTES = 1 << 19
_MAX_RETAINED_BYTES_PER_TASK = 64 << 20  # in a subprocess; 32 clips of 30 s fit

_CacheEntry = tuple[str, float, tuple[int, int], tuple[int, int, int, bool] | None]  # a Recording without its path


def scan_files(
    title: str,
    sources: Sequence[Source],
    budget: SampleBudget | None = None,
    report_recordings: Callable[[list[Recording]], None] = lambda recordings: None,
) -> list[Recording | str]:
    """Run `scan_sources` in parallel, except on the sources in the digest cache. `title` labels the progress bar.

    `report_recordings` is called in a thread after each task. An exception from it cancels the scan.
    """
    if not sources:
        return []
    sources = list(map(_make_absolute, sources))  # a process keeps the working directory that it started in
    indices_by_path = _group_by_file(sources)
    paths = list(indices_by_path)
    digest_cache = DigestCache("audio", get_decoder_versions(), *_find_common_prefix(paths[0], paths[-1]))
    entries: dict[str, _CacheEntry] = {}
    file_sizes: dict[Path, int] = {}
    results: list[Recording | str] = [""] * len(sources)
    use_subprocesses, short_file_lock = should_use_subprocesses(len(paths)), threading.Lock()

    def scan_task(task_paths: Sequence[Path]) -> None:
        cached = digest_cache.entries
        keys: dict[int, str | None] = {}
        has_only_short_wavs = not use_subprocesses
        for path in task_paths:
            file_sources = {index: sources[index] for index in indices_by_path[path]}
            file_keys, is_short_wav = _inspect_file(path, file_sources, cached, prefetch=has_only_short_wavs)
            keys |= file_keys
            has_only_short_wavs &= is_short_wav
        uncached = [sources[index] for index, key in keys.items() if key not in cached]
        if uncached and use_subprocesses:
            scanned = iter(_scan_in_subprocess(uncached, budget or SampleBudget(0)))
        else:
            # Short WAV files are mostly Python's work, so threads that scan them at once only contend for the GIL.
            with short_file_lock if has_only_short_wavs else nullcontext():
                scanned = iter(scan_sources(uncached, budget))
        recordings = []
        for index, key in keys.items():
            result = _restore_recording(sources[index], cached[key]) if key in cached else next(scanned)
            results[index] = result
            if isinstance(result, Recording):
                recordings.append(result)
                if key:
                    entries[key] = result.digest, result.duration, result.size_and_mtime, result.frame_range
                    file_sizes[result.path] = result.size_and_mtime[0]
        report_recordings(recordings)

    task_size = max(1, min(_MAX_FILES_PER_TASK, len(paths) // (4 * get_reader_count())))
    tasks = list(batched(paths, task_size))
    map_in_threads(title, scan_task, tasks, get_reader_count(), list(map(len, tasks)))
    digest_cache.save_entries(entries, sum(file_sizes.values()))
    return results


def scan_sources(sources: Sequence[Source], budget: SampleBudget | None = None) -> list[Recording | str]:
    """Return a result for each source, in order. A file is decoded once for all its segments.

    The recordings that fit in `budget` retain their samples.
    """
    results: dict[int, Recording | str] = {}
    for path, indices in _group_by_file(sources).items():
        try:
            results.update(zip(indices, _scan_file(path, [sources[index] for index in indices], budget), strict=True))
        except UnusableAudioError as error:
            results |= dict.fromkeys(indices, str(error))
        except OSError as error:
            cause = "permission denied" if isinstance(error, PermissionError) else error.strerror or error
            results |= dict.fromkeys(indices, f"it cannot be read ({cause})")
    return [results[index] for index in range(len(sources))]


def _scan_in_subprocess(sources: list[Source], budget: SampleBudget) -> list[Recording | str]:
    reserved_bytes = budget.reserve_bytes(_MAX_RETAINED_BYTES_PER_TASK, allow_fewer=True)
    (results, indices), arrays = read_in_subprocess(_scan_and_detach_samples, sources, reserved_bytes)
    budget.release_bytes(reserved_bytes - sum(array.nbytes for array in arrays))
    for index, samples in zip(indices, arrays, strict=True):
        results[index] = replace(results[index], samples=samples)
    return results


def _scan_and_detach_samples(
    sources: list[Source], byte_count: int
) -> tuple[tuple[list[Any], list[int]], list[np.ndarray]]:
    """Return the results without samples and the indices of those that had any, and then those samples."""
    results = scan_sources(sources, SampleBudget(byte_count))
    arrays = {}
    for index, result in enumerate(results):
        if isinstance(result, Recording) and result.samples is not None:
            arrays[index], results[index] = result.samples, replace(result, samples=None)
    return (results, list(arrays)), list(arrays.values())


def _inspect_file(
    path: Path, sources: dict[int, Source], cached_keys: Container[str | None], prefetch: bool
) -> tuple[dict[int, str | None], bool]:
    """Return the digest cache's key for each source, and whether the file is cached or a short WAV file.

    With `prefetch`, the system reads an uncached short WAV file while its thread waits for the lock.
    """
    keys: dict[int, str | None] = dict.fromkeys(sources)
    # Opened, since on NFS stat alone may return cached attributes. AttributeError: no posix_fadvise.
    with suppress(OSError, AttributeError), ExitStack() as stack:
        descriptor = os.open(path, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        status = os.fstat(descriptor)
        fingerprint = format_fingerprint(path, status)
        keys = {index: _create_cache_key(fingerprint, source) for index, source in sources.items()}
        if all(key in cached_keys for key in keys.values()):
            return keys, True
        if prefetch and status.st_size <= _MAX_SHORT_WAV_BYTES and path.suffix.lower() == ".wav":
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_WILLNEED)
            return keys, True
    return keys, False


def _scan_file(path: Path, sources: Sequence[Source], budget: SampleBudget | None) -> list[Recording | str]:
    size_and_mtime = read_size_and_mtime(path)
    with open_audio(path) as decoder:
        rate, frame_count = decoder.rate, 0
        _require_within_limits(rate, decoder.channels, decoder.declared_duration)
        bounds = [_convert_to_frames(source, rate) for source in sources]
        checkers = [SampleChecker(rate) for _ in sources]
        collectors = [SampleCollector(rate, budget) for _ in sources]
        pending = sorted(range(len(sources)), key=bounds.__getitem__, reverse=True)
        active: list[int] = []
        for block in decoder.blocks:
            block_start, frame_count = frame_count, frame_count + len(block)
            _require_within_limits(rate, decoder.channels, frame_count / rate)
            while pending and bounds[pending[-1]][0] < frame_count:
                active.append(pending.pop())
            for index in active:
                start, stop = bounds[index]
                clip_block = block[max(start - block_start, 0) : stop - block_start]
                collectors[index].add_block(checkers[index].add_block(clip_block, decoder.is_integer))
                if stop <= frame_count:
                    collectors[index].finish()
            active = [index for index in active if bounds[index][1] > frame_count]
    for index in active:
        collectors[index].finish()

    results: list[Recording | str] = []
    for source, (start, _), checker, collector in zip(sources, bounds, checkers, collectors, strict=True):
        error, frame_range = checker.find_error(), None
        if isinstance(source, Segment):
            error = _find_overrun(source, frame_count / rate) or error
            frame_range = FrameRange(start, start + checker.frame_count, rate, decoder.is_seekable)
        digest, duration = checker.digest.hexdigest(), checker.frame_count / rate
        results.append(error or Recording(path, digest, duration, size_and_mtime, frame_range, collector.samples))
    return results


def _group_by_file(sources: Iterable[Source]) -> dict[Path, list[int]]:
    indices_by_path = defaultdict(list)
    for index, source in enumerate(sources):
        indices_by_path[get_path(source)].append(index)
    return indices_by_path


def _convert_to_frames(source: Source, rate: int) -> tuple[int, int]:
    limit = MAX_SECONDS + 1
    if not isinstance(source, Segment):
        return 0, limit * rate
    end = limit if source.end is None else min(source.end, limit)
    return round(min(source.start, limit) * rate), round(end * rate)


def _find_overrun(segment: Segment, duration: float) -> str | None:
    if segment.start >= duration:
        bound = f"start={segment.start:g}"
    elif segment.end is not None and segment.end > duration + _MAX_OVERRUN_SECONDS:
        bound = f"end={segment.end:g}"
    else:
        return None
    remedy = "if the files are already cut, pass --column start=none"
    return f"its {bound} s is past the end of the file, at {duration:.3f} s ({remedy})"


def _require_within_limits(rate: int, channel_count: int, seconds: float) -> None:
    if rate not in VALID_SAMPLE_RATES:
        raise UnusableAudioError(f"its sample rate, {rate} Hz, is not within 4 to 768 kHz (resample it to 16 kHz)")
    if channel_count > MAX_CHANNELS:
        raise UnusableAudioError(
            f"it has {channel_count} channels, and the limit is {MAX_CHANNELS} (mix it down to mono)"
        )
    if seconds > MAX_SECONDS:
        raise UnusableAudioError(
            f"it lasts over {MAX_SECONDS / 3600:g} hours, which is the limit (cut it into shorter files)"
        )


def _find_common_prefix(first: PurePath, last: PurePath) -> list[str]:
    """Empty for paths on different drives, where `commonpath` raises."""
    pairs = zip(first.parts, last.parts, strict=False)
    return [component for component, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]


def _make_absolute(source: Source) -> Source:
    return replace(source, path=source.path.absolute()) if isinstance(source, Segment) else source.absolute()


def _create_cache_key(fingerprint: str | None, source: Source) -> str | None:
    return f"{fingerprint} {source.start} {source.end}" if fingerprint and isinstance(source, Segment) else fingerprint


def _restore_recording(source: Source, entry: _CacheEntry) -> Recording:
    digest, duration, (size, mtime_ns), frame_range = entry
    return Recording(get_path(source), digest, duration, (size, mtime_ns), frame_range and FrameRange(*frame_range))
