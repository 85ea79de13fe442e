"""One pass over the clips, in which each backbone's features serve every member."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import torch

from calmos_cache.audio.arrays import Waveform
from calmos_cache.audio.retention import SampleBudget
from calmos_cache.common.errors import format_count
from calmos_cache.common.progress import log, track_progress
from calmos_cache.runtime.devices import use_device
from calmos_cache.runtime.torch_modes import disable_autocast, is_forked_child
from calmos_cache.scoring.features import FeatureProvider, is_cached
from calmos_cache.scoring.inputs import Clip, find_length_error, scan_clips
from calmos_cache.scoring.members import HEAD_BATCH_SIZE, Member, MemberOutputs, Target
from calmos_cache.scoring.table import ClipResult
from calmos_cache.scoring.timeline import Timeline, TimelineRecorder, create_timeline
from calmos_cache.training.task import TRAINING_SCALE, rescale_scores


class ScoringPass:
    """Scans `clips`, and sets the `error` of those that some member cannot score."""

    def __init__(self, targets: Sequence[Target], clips: list[Clip], device: str, same_precision: bool) -> None:
        self._targets, self._device = targets, device
        self._outputs = {member: MemberOutputs(member) for target in targets for member in target.members}
        clips = scan_clips(clips, SampleBudget.for_device(device.startswith("cuda")))
        uses_cache = not is_forked_child() and not all(isinstance(clip.source, Waveform) for clip in clips)
        providers = dict.fromkeys(provider for member in self._outputs for provider, _ in member.inputs)
        self._caches = {provider: provider.open_cached(same_precision) if uses_cache else {} for provider in providers}
        self.clips = [self._validate_clip(clip) for clip in clips]
        # Equal audio is scored once, and the batches do not depend on the input order.
        distinct_clips = {clip.digest: clip for clip in self.clips if not clip.error}.values()
        self._ordered = sorted(distinct_clips, key=lambda clip: (clip.spool_key, clip.sample_count, clip.digest))

    def _validate_clip(self, clip: Clip) -> Clip:
        error = clip.error or self._find_clip_error(clip)
        return replace(clip, error=error) if error else clip

    def _find_clip_error(self, clip: Clip) -> str | None:
        for member in self._outputs:
            if error := find_length_error(member.head, member.config, clip.sample_count):
                return error
        for provider, cache in self._caches.items():
            if clip.source is None and not is_cached(clip, cache):
                precision = provider.mean_spec.precision
                return f"the cache lacks its features in {precision} (pass its audio, or another --precision)"
        return None

    def compute_results(self, recorders: Mapping[FeatureProvider, TimelineRecorder]) -> dict[str, ClipResult]:
        """Return, by digest, the results of the clips for which every member's output is finite."""
        if hit_count := sum(all(is_cached(clip, cache) for cache in self._caches.values()) for clip in self._ordered):
            log.info("The cache has the features of %s.", format_count(hit_count, "clip"))
        self._compute_outputs(recorders)
        outputs = np.array([member_outputs.outputs for member_outputs in self._outputs.values()])  # [members, clips]
        # A clip that one member scores unreliably makes the sum unreliable.
        distances = np.max([member_outputs.distances for member_outputs in self._outputs.values()], 0)
        scores = np.stack([target.compute_scores(self._outputs) for target in self._targets], 1)
        results = map(ClipResult, scores.tolist(), distances.tolist())
        rows = zip(self._ordered, results, np.isfinite(outputs + distances).all(0), strict=True)
        return {clip.digest: result for clip, result, is_finite in rows if is_finite}

    @torch.inference_mode()
    @disable_autocast()
    def _compute_outputs(self, recorders: Mapping[FeatureProvider, TimelineRecorder]) -> None:
        clips = self._ordered
        with use_device(self._device, allow_tf32=True), ExitStack() as stack:  # each encoder disables TF32 in fp32
            report_progress = stack.enter_context(track_progress("Scoring", sum(clip.sample_count for clip in clips)))
            sources_by_provider = {
                provider: stack.enter_context(provider.open_sources(clips, cache, recorders.get(provider)))
                for provider, cache in self._caches.items()
            }
            for start in range(0, len(clips), HEAD_BATCH_SIZE):
                means: dict[FeatureProvider, list[np.ndarray]] = {provider: [] for provider in sources_by_provider}
                for index, clip in enumerate(clips[start : start + HEAD_BATCH_SIZE], start):
                    sources = {provider: by_clip[index] for provider, by_clip in sources_by_provider.items()}
                    for outputs in self._outputs.values():
                        outputs.add_frames(clip.digest, sources)
                    for provider, specs in sources.items():
                        means[provider].append(next(iter(specs.values())).read_means(clip.digest))
                    report_progress(clip.sample_count)
                batches = {provider: np.stack(values) for provider, values in means.items()}
                for outputs in self._outputs.values():
                    outputs.add_means(batches)

    @disable_autocast()
    def create_timelines(self, member: Member, recorder: TimelineRecorder, encode_cached: bool) -> dict[str, Timeline]:
        """Return them by digest. Cached clips are encoded in separate batches, so that they change no other score."""
        ((provider, _),) = member.inputs
        if encode_cached and (
            cached_clips := [clip for clip in self._ordered if clip.digest not in recorder.deviations]
        ):
            with track_progress("Encoding", sum(clip.sample_count for clip in cached_clips)) as report_progress:
                for batch in provider.encode_clips(cached_clips, recorder):
                    report_progress(sum(len(features.window.samples) for features in batch))
        (gain, offset), timelines = member.config.calibration, {}
        for clip, output in zip(self._ordered, self._outputs[member].outputs, strict=True):
            if clip.digest in recorder.deviations:
                calibrated = gain * (output + recorder.deviations[clip.digest]) + offset
                scores = rescale_scores(calibrated, TRAINING_SCALE, member.config.scale)
                timelines[clip.digest] = create_timeline(scores, clip.sample_count)
        return timelines
