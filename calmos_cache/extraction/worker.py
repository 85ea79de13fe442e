"""Run one job on one device. Threads decode ahead of the encoder and write behind it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext

import numpy as np

from calmos_cache.backbones.encoder import Encoder
from calmos_cache.backbones.loading import load_encoder
from calmos_cache.common.constants import SAMPLE_RATE
from calmos_cache.common.errors import CalmosError
from calmos_cache.common.progress import ProgressCallback
from calmos_cache.extraction.encode import WindowFeatures, encode_recordings
from calmos_cache.extraction.plan import Job
from calmos_cache.store.shards import Segment
from calmos_cache.store.writer import ShardWriter

_MAX_COPY_BYTES = 1 << 19
_encoder_lock = threading.Lock()  # a Dask worker may have several threads, but has one device
_encoder_cache: dict[tuple[str, ...], Encoder] = {}  # at most one entry, for the worker's next job


def run_job_in_worker(job: Job, device: str) -> tuple[float, list[str]]:
    """Return the job's seconds of audio, and its errors."""
    if not job.directory.is_dir():
        raise CalmosError(f"A worker cannot access {job.directory}. Put --cache on storage that all workers share.")
    key = job.directory.name, device, job.mean_spec.precision
    with _encoder_lock:
        if key not in _encoder_cache:
            _encoder_cache.clear()
            _encoder_cache[key] = load_encoder(job.checkpoint, device, job.mean_spec.precision)
        return job.audio_seconds, run_job(job, _encoder_cache[key], lambda seconds: None)


def run_job(job: Job, encoder: Encoder, report_progress: ProgressCallback) -> list[str]:
    """Write the job's shards, and return a message for each clip that failed."""
    recordings = sorted(job.recordings, key=lambda recording: recording.spool_key)
    errors: dict[str, str] = {}  # by digest

    def write_batch(batch: list[WindowFeatures]) -> None:
        mean_segments, frame_segments = [], []
        # A copy: means are buffered until their shard is full, and pinned memory is slow to allocate.
        means = np.stack([features.mean[:, None] for features in batch])
        for features, mean, is_finite in zip(batch, means, np.isfinite(means).all((1, 2, 3)), strict=True):
            window, digest, frames = features.window, features.window.digest, features.frames
            if not is_finite:
                errors[digest] = "the backbone's output is not finite (repair the file, or remove it from the corpus)"
                continue
            if features.is_last and digest in job.missing_means:
                mean_segments.append(Segment(digest, mean))
            if digest in job.missing_frames and features.has_finite_frames:
                if frames.nbytes < _MAX_COPY_BYTES:  # buffering it would fragment the encoding thread's heap
                    frames = frames.copy()
                frame_segments.append(Segment(digest, frames, window.index, window.window_count, features.scales))
            elif digest in job.missing_frames:
                errors[digest] = "its frames overflow float16 (pass --frame-dtype int8 or --frames none)"
        mean_writer.add(mean_segments)
        if frame_writer:
            frame_writer.add(frame_segments)
        report_progress(sum(len(features.window.samples) for features in batch) / SAMPLE_RATE)

    frame_spec = job.frame_spec
    with (
        ShardWriter(job.directory, job.mean_spec, job.mean_bytes) as mean_writer,
        ShardWriter(job.directory, frame_spec, job.frame_bytes) if frame_spec else nullcontext() as frame_writer,
        closing(encode_recordings(encoder, recordings, frame_spec)) as batches,
        ThreadPoolExecutor(1) as write_thread,
    ):
        last_write = write_thread.submit(lambda: None)
        for batch in batches:
            previous_write, last_write = last_write, write_thread.submit(write_batch, batch)
            previous_write.result()
        last_write.result()
    return [f"{clip.path}: {errors[clip.digest]}" for clip in recordings if clip.digest in errors]
