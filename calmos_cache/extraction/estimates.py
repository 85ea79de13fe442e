"""The size and time of an extraction beside those with fewer frames, from rates measured just before it."""

import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

import numpy as np
from rich.filesize import decimal

from calmos_cache.audio.arrays import Waveform
from calmos_cache.common.constants import SAMPLE_RATE, WINDOW_SAMPLES
from calmos_cache.common.progress import log
from calmos_cache.extraction.plan import Job
from calmos_cache.store.writer import measure_write_rate

if TYPE_CHECKING:  # a run that finds everything cached imports no torch
    from calmos_cache.backbones.encoder import Encoder

LARGE_JOB_BYTES = 10**9  # of frames; a smaller job gets no estimate
_MAX_TRIAL_BYTES = 512 << 20
_TRIAL_FRACTION = 0.02  # of the job, for each measurement
_MIN_TRIAL_SECONDS = 0.1  # a shorter trial leaves a GPU partly idle
_MAX_REPEATED_CPU_SECONDS = 1


@dataclass(frozen=True)
class Rates:
    disk: float  # bytes per second
    encoder: float | None  # audio seconds per second; None if other processes encode

    def estimate_seconds(self, job: Job) -> float:
        """Encoding and writing overlap, so the slower of the two sets the time."""
        return max(job.byte_count / self.disk, job.audio_seconds / self.encoder if self.encoder else 0)


def measure_rates(job: Job, encoder: "Encoder | None") -> Rates:
    """Time the disk and the encoder concurrently, as the job will use them."""
    trial_bytes = min(int(job.byte_count * _TRIAL_FRACTION), _MAX_TRIAL_BYTES)
    with ThreadPoolExecutor(1) as thread:
        disk_rate = thread.submit(measure_write_rate, job.directory, trial_bytes)
        encoder_rate = _measure_encoder_rate(job, encoder) if encoder else None
    return Rates(disk_rate.result(), encoder_rate)


def _measure_encoder_rate(job: Job, encoder: "Encoder") -> float:
    """Encode ever more noise, in windows like the job's, until one trial is long enough to time."""
    from calmos_cache.extraction.encode import encode_recordings

    lengths = np.array([recording.sample_count for recording in job.recordings])
    window_count = (-(-lengths // WINDOW_SAMPLES)).sum()
    window_length = int(lengths.sum() // window_count)
    trial_length = min(window_length, max(int(lengths.sum() * _TRIAL_FRACTION), SAMPLE_RATE))
    noise = Waveform("", 0.1 * np.random.default_rng(0).standard_normal(trial_length, np.float32))

    def time_encoding(count: int) -> float:
        start_time = time.perf_counter()
        deque(encode_recordings(encoder, [noise] * count), maxlen=0)
        return time.perf_counter() - start_time

    count = 1
    while True:
        seconds = time_encoding(count)
        if encoder.device.type != "cpu" or seconds < _MAX_REPEATED_CPU_SECONDS:
            seconds = time_encoding(count)  # the first call also allocates memory and compiles kernels
        if seconds >= _MIN_TRIAL_SECONDS or count >= window_count * _TRIAL_FRACTION:
            break
        count *= 4
    frame_rate = count * encoder.shape.count_frames(trial_length) / seconds  # with Whisper's padding
    return frame_rate / encoder.shape.count_frames(window_length) * window_length / SAMPLE_RATE


def log_frame_options(job: Job, rates: Rates | None) -> None:
    """Log the size of `job` and of each smaller choice of --frames, with their times if `rates` is given."""
    if not job.frame_spec or not job.frame_bytes:
        return
    jobs = {f"--frames {job.frame_spec.sampled or 'all'}": job}
    for option in ("--frames 32", "--frames none"):
        if (smaller_job := job.apply_option(option)).byte_count < job.byte_count:
            jobs[option] = smaller_job
    descriptions = [f"{option} takes {_describe_job(entry, rates)}" for option, entry in jobs.items()]
    log.info("%s: %s.", job.checkpoint.name, "; ".join(descriptions))
    if rates:
        encoder_rate = f", and the encoder at {rates.encoder:,.1f} times real time" if rates.encoder else ""
        log.info("The disk was measured at %s/s%s.", decimal(int(rates.disk)), encoder_rate)


def _describe_job(job: Job, rates: Rates | None) -> str:
    size = decimal(job.byte_count)
    if not rates:
        return size
    duration = timedelta(seconds=round(rates.estimate_seconds(job)))
    return f"{size} and about {duration}" if rates.encoder else f"{size} and {duration} for writing alone"
