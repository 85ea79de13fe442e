"""Run extraction plans, in this process or on workers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.filesize import decimal

from calmos_cache.audio.loading import prepare_decoding
from calmos_cache.common.errors import CalmosError, format_count, format_error_list
from calmos_cache.common.progress import log, track_progress
from calmos_cache.extraction.estimates import LARGE_JOB_BYTES, log_frame_options, measure_rates
from calmos_cache.extraction.plan import ExtractionPlan, find_space_error
from calmos_cache.store.layout import Tier
from calmos_cache.store.maintenance import remove_corrupt_files

if TYPE_CHECKING:  # a run that finds everything cached imports neither torch nor transformers
    from calmos_cache.runtime.workers import Workers


def run_extraction(
    plans: Sequence[ExtractionPlan], workers: "Workers | None", audio_errors: Sequence[str] = (), dry_run: bool = False
) -> None:
    """Encode and store what `plans` lack. `workers` may be None if they lack nothing.

    If clips fail, or the audio scan gave `audio_errors`, the other clips are stored before CalmosError is raised.
    A dry run only selects the precision, logs the sizes and warns of insufficient space.
    """
    if workers:
        for plan in plans:
            plan.select_precision(workers.has_bfloat16)
    if space_error := find_space_error(plans):
        if not dry_run:
            raise CalmosError(space_error)
        log.warning("%s", space_error)
    if dry_run:
        for plan in plans:
            log_frame_options(plan.job, None)
        return
    for plan in plans:
        _log_plan(plan)
    errors = list(audio_errors)
    for plan in plans:
        try:
            errors += run_plan(plan, workers)
        except KeyboardInterrupt:
            log.warning("Interrupted. The finished clips are cached, and the same command resumes.")
            raise
        remove_corrupt_files(plan.feature_set, Tier if plan.job.frame_spec else [Tier.MEANS], plan.start_time)
    if errors:
        clips = format_count(len(errors), "clip")
        remedy = " Repair them, or pass --skip-missing to exclude them:" if audio_errors else ""
        heading = f"{clips} could not be encoded; the others are cached, and no labels were committed.{remedy}"
        raise CalmosError(format_error_list(heading, errors))


def run_plan(plan: ExtractionPlan, workers: "Workers | None") -> list[str]:
    """Return a message for each clip that failed."""
    job, title = plan.job, f"Encoding with {plan.feature_set.name}"
    if not job.recordings:
        plan.feature_set.write_description()  # the cache may have these weights under another name only
        return []
    assert workers
    from calmos_cache.extraction.worker import run_job, run_job_in_worker
    from calmos_cache.runtime.torch_modes import disable_autocast

    with disable_autocast():
        encoder = None
        if workers.in_process:
            if workers.devices[0].startswith("cuda"):
                prepare_decoding(job.recordings)
            encoder = plan.backbone.load_encoder(workers.devices[0], job.mean_spec.precision)
        plan.feature_set.write_description()
        if job.frame_bytes >= LARGE_JOB_BYTES:
            log_frame_options(job, measure_rates(job, encoder))
        with track_progress(title, job.audio_seconds) as report_progress:
            if encoder:
                return run_job(job, encoder, report_progress)
            errors = []
            for seconds, job_errors in workers.map(run_job_in_worker, job.split_for_workers(workers.worker_count)):
                errors += job_errors
                report_progress(seconds)
            return errors


def _log_plan(plan: ExtractionPlan) -> None:
    job = plan.job
    if job.recordings:
        work = f"{format_count(len(job.recordings), 'clip')} to encode in {job.mean_spec.precision}"
        size = f"{job.audio_seconds / 3600:.2f} h, {decimal(job.byte_count)}"
        log.info("%s: %s (%s); %s already cached.", job.checkpoint.name, work, size, f"{plan.cached_count:,}")
    if digests := job.missing_frames - job.missing_means:
        specs = {str(shard.spec) for shard in plan.feature_set.list_shards(Tier.FRAMES) if digests & set(shard.clips)}
        summary = f"{len(digests):,} of them will be encoded again for {job.frame_spec}"
        cached_frames = " or ".join(sorted(specs)) or "no frames"
        log.info("%s. The cache has their means and %s. Pass --frames to request fewer.", summary, cached_frames)
