"""The one loader of windows of mono 16 kHz samples, for extraction, scoring and fine-tuning."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice, pairwise

import numpy as np

from calmos_cache.audio.arrays import Waveform
from calmos_cache.audio.decoders import open_audio, read_frame_range, read_size_and_mtime
from calmos_cache.audio.recordings import Recording
from calmos_cache.audio.resampling import resample_file_blocks
from calmos_cache.audio.samples import mix_to_mono
from calmos_cache.audio.spool import read_spooled_range
from calmos_cache.audio.streams import UnusableAudioError
from calmos_cache.audio.subprocesses import (
    get_reader_count,
    read_in_subprocess,
    should_use_subprocesses,
    start_subprocesses,
)
from calmos_cache.common.constants import WINDOW_SAMPLES
from calmos_cache.common.errors import CalmosError

_MAX_SAMPLES_PER_TASK = 2 * WINDOW_SAMPLES
_PREFETCHED_TASKS = 24
_RANDOM_ACCESS_THREADS = 8


@dataclass(frozen=True)
class Window:
    digest: str  # of its clip
    index: int
    window_count: int  # of its clip
    samples: np.ndarray  # float32 [samples]


def compute_window_lengths(sample_count: int, segment_length: int = 1) -> list[int]:
    """The fewest equal windows of at most 30 s for `sample_count`, with edges at multiples of `segment_length`."""
    window_count, segment_count = -(-sample_count // WINDOW_SAMPLES), -(-sample_count // segment_length)
    edges = (min(segment_count * i // window_count * segment_length, sample_count) for i in range(window_count + 1))
    return [stop - start for start, stop in pairwise(edges)]


def decode_windows(
    clips: Sequence[Recording | Waveform], segment_length: int, allow_subprocesses: bool
) -> Generator[Window]:
    """Yield every window in order. Set `allow_subprocesses` if the encoder may be faster than a few threads."""
    recordings = [clip for clip in clips if isinstance(clip, Recording) and clip.samples is None]
    with closing(_prefetch_windows(recordings, segment_length, allow_subprocesses)) as decoded:
        for clip in clips:
            windows: Iterator[np.ndarray]
            if clip.samples is None:
                window_count, windows = -(-clip.sample_count // WINDOW_SAMPLES), decoded
            elif len(clip.samples) <= WINDOW_SAMPLES:
                window_count, windows = 1, iter([clip.samples])
            else:
                lengths = compute_window_lengths(len(clip.samples), segment_length)
                window_count, windows = len(lengths), iter(np.split(clip.samples, np.cumsum(lengths)[:-1]))
            for index in range(window_count):
                yield Window(clip.digest, index, window_count, next(windows))


def prepare_decoding(recordings: Sequence[Recording]) -> None:
    """Start the subprocesses that `decode_windows` would, so that their start-up overlaps the caller's other work."""
    if should_use_subprocesses(sum(recording.samples is None for recording in recordings)):
        start_subprocesses(__name__)


class RandomAccessLoader:
    """Loads windows in any order, for shuffled training batches."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_RANDOM_ACCESS_THREADS)
        self._read_cached = lru_cache(1)(_read_all_windows)  # a long clip is requested one window at a time

    def load_windows(self, requests: Sequence[tuple[Recording, int]]) -> list[np.ndarray]:
        """Return the samples for each pair of a recording and a window index."""
        recordings = list(dict.fromkeys(recording for recording, _ in requests))
        if len(recordings) == 1:
            return [self._read_cached(recording)[index] for recording, index in requests]
        decoded = dict(zip(recordings, self._threads.map(_read_all_windows, recordings), strict=True))
        return [decoded[recording][index] for recording, index in requests]


def read_windows(recording: Recording, segment_length: int = 1) -> Iterator[np.ndarray]:
    """Yield the samples of one recording's windows. Memory does not grow with its duration."""
    changed_error = CalmosError(f"{recording.path} was modified or deleted during the run. Run the command again.")
    try:
        with closing(_read_resampled_blocks(recording)) as blocks:
            buffer = np.empty(0, np.float32)
            for length in compute_window_lengths(recording.sample_count, segment_length):
                chunks, buffered_count = [buffer], len(buffer)
                while buffered_count < length:
                    chunks.append(next(blocks))
                    buffered_count += len(chunks[-1])
                buffer = np.concatenate(chunks)
                if read_size_and_mtime(recording.path) != recording.size_and_mtime:
                    raise changed_error
                yield buffer[:length]
                buffer = buffer[length:]
    except PermissionError as error:
        raise CalmosError(
            f"{recording.path} cannot be read (permission denied). Its owner can run chmod +r on it."
        ) from error
    except (UnusableAudioError, OSError, StopIteration) as error:
        raise changed_error from error


def _read_all_windows(*recordings: Recording) -> list[np.ndarray]:
    return [window for recording in recordings for window in read_windows(recording)]


def _prefetch_windows(
    recordings: Sequence[Recording], segment_length: int, allow_subprocesses: bool
) -> Generator[np.ndarray]:
    use_subprocesses = allow_subprocesses and should_use_subprocesses(len(recordings))

    def start_task(task: list[Recording]) -> Iterable[np.ndarray]:
        if task[0].sample_count > WINDOW_SAMPLES:  # its later windows are decoded on demand
            windows = read_windows(task[0], segment_length)
            return chain([next(windows)], windows)
        is_spooled = any(recording.spool_key for recording in task)  # each process would spool the file again
        if use_subprocesses and not is_spooled:
            return read_in_subprocess(_read_task, task)[1]
        return _read_all_windows(*task)

    threads = ThreadPoolExecutor(get_reader_count() if allow_subprocesses else max(1, get_reader_count() // 2))
    try:
        futures = (threads.submit(start_task, task) for task in _group_into_tasks(recordings))
        queue = deque(islice(futures, _PREFETCHED_TASKS))
        while queue:
            queue.extend(islice(futures, 1))
            yield from queue.popleft().result()
    finally:
        threads.shutdown(cancel_futures=True)


def _group_into_tasks(recordings: Sequence[Recording]) -> list[list[Recording]]:
    """Consecutive short clips share a task. A clip of several windows is alone in its task."""
    tasks: list[list[Recording]] = []
    capacity = 0
    for recording in recordings:
        sample_count = recording.sample_count if recording.sample_count <= WINDOW_SAMPLES else _MAX_SAMPLES_PER_TASK
        if sample_count > capacity:
            tasks.append([])
            capacity = _MAX_SAMPLES_PER_TASK
        tasks[-1].append(recording)
        capacity -= sample_count
    return tasks


def _read_task(task: list[Recording]) -> tuple[None, list[np.ndarray]]:
    return None, _read_all_windows(*task)


def _read_resampled_blocks(recording: Recording) -> Generator[np.ndarray]:
    path, frames = recording.path, recording.frame_range
    if frames is None:
        with open_audio(path) as decoder:
            yield from resample_file_blocks(map(mix_to_mono, decoder.blocks), decoder.rate)
    elif frames.is_seekable:
        blocks = read_frame_range(path, frames.start, frames.stop)
        yield from resample_file_blocks(map(mix_to_mono, blocks), frames.rate)
    else:
        yield from resample_file_blocks(read_spooled_range(recording, frames.start, frames.stop), frames.rate)
