"""Extraction with transformers alone: from audio files to safetensors files, one per clip or one with all means."""

import math
import os
import shutil
from functools import cache, partial

import numpy as np
import soundfile
import torch
import transformers
from safetensors.torch import save_file
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.harness import measure_seconds
from calmos_cache.runtime.capabilities import has_bfloat16
from calmos_cache.runtime.process import configure_process


class TransformersBaseline:
    def __init__(self, model_directory, dtype, device, means_only=False):
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        model = transformers.AutoModel.from_pretrained(model_directory, dtype=dtype).eval()
        self.family = model.config.model_type
        self.model = (model.encoder if self.family == "whisper" else model).to(device)
        self.extractor = transformers.AutoFeatureExtractor.from_pretrained(model_directory)
        self.dtype, self.device, self.means_only = dtype, device, means_only
        self.batches, self.loader = [], None

    def preprocess(self, waves):
        if self.family == "whisper":
            inputs = self.extractor(waves, sampling_rate=16_000, return_tensors="pt")
            return inputs, [-(-len(wave) // 320) for wave in waves]
        inputs = self.extractor(
            waves, sampling_rate=16_000, return_tensors="pt", padding=True, return_attention_mask=True
        )
        lengths = inputs["attention_mask"].sum(1)
        if self.family != "wav2vec2-bert":
            lengths = self.model._get_feat_extract_output_lengths(lengths)
        if inputs["attention_mask"].all():
            del inputs["attention_mask"]  # attention is faster without one
        return inputs, lengths.tolist()

    def __getitem__(self, paths):
        """A batch, as a DataLoader's worker prepares it."""
        inputs, lengths = self.preprocess([soundfile.read(path, dtype="float32")[0] for path in paths])
        return dict(inputs), lengths

    @torch.inference_mode()
    def compute_layers(self, inputs):
        """Each [clips, frames, width]."""
        inputs = {name: x.to(self.device, non_blocking=True) for name, x in inputs.items()}
        inputs = {name: x.to(self.dtype) if x.is_floating_point() else x for name, x in inputs.items()}
        output = self.model(**inputs, output_hidden_states=True)
        return [*output.hidden_states[:-1], output.last_hidden_state]

    def compute_states(self, waves):
        """[layers, frames, width] for each wave."""
        inputs, lengths = self.preprocess(waves)
        return list(_remove_padding(self.compute_layers(inputs), lengths))

    def start_loader_workers(self):
        """Decode and prepare batches in other processes, which persist, so that their start-up is not timed."""
        self.loader = DataLoader(
            self, None, sampler=self.batches, num_workers=min(max(os.cpu_count() - 2, 1), 12), collate_fn=tuple,
            pin_memory=True, persistent_workers=True, multiprocessing_context="fork",
        )  # fmt: skip

    def compile_blocks(self):
        encoder = self.model if self.family == "whisper" else self.model.encoder
        for block in encoder.layers:
            block.compile(dynamic=True)
        if hasattr(self.model, "feature_extractor"):
            self.model.feature_extractor.compile(dynamic=True)

    def extract(self, paths, batch_size, output_directory):
        output_directory.mkdir(exist_ok=True)
        if batch_size > 1:
            paths = sorted(paths, key=lambda path: path.stat().st_size)
        self.batches[:] = [paths[start : start + batch_size] for start in range(0, len(paths), batch_size)]
        means = []
        loader = self.loader or map(self.__getitem__, self.batches)
        for batch, (inputs, lengths) in zip(self.batches, loader, strict=True):
            layers = self.compute_layers(inputs)
            if self.means_only:
                frame_mask = torch.arange(layers[0].shape[1]) < torch.tensor(lengths)[:, None]
                weights = (frame_mask / frame_mask.sum(1, keepdim=True))[:, None].to(
                    self.device, self.dtype, non_blocking=True
                )
                means.append(torch.cat([weights @ layer for layer in layers], 1))
                continue
            for path, states in zip(batch, _remove_padding(layers, lengths), strict=True):
                save_file({"states": states.cpu()}, output_directory / f"{path.stem}.safetensors")
        if means:
            save_file({"means": torch.cat(means).float().cpu()}, output_directory / "means.safetensors")

    def time_extraction(self, paths, batch_size, output_directory):
        """Return seconds per second of audio."""
        seconds = measure_seconds(partial(self.extract, paths, batch_size, output_directory), self.device)
        shutil.rmtree(output_directory)
        return seconds / sum_durations(paths)


def _remove_padding(layers, lengths):
    return (torch.stack([layer[clip, :length] for layer in layers]) for clip, length in enumerate(lengths))


def sum_durations(paths):
    return sum(map(_read_duration, paths))


@cache
def _read_duration(path):
    return soundfile.info(path).duration


def sample_by_duration(paths, count):
    """At most `count` clips, at evenly spaced quantiles of duration."""
    ranks = (np.arange(count) + 0.5) / count * len(paths)
    ordered = sorted(paths, key=_read_duration)
    return [ordered[rank] for rank in np.unique(ranks.astype(int))]


def time_reference_baseline(model_directory, clip_sets, device, output_directory, means_only):
    """float32 with batch size 1, timed on a sample. Returns seconds per second of audio for each clip set."""
    baseline = TransformersBaseline(model_directory, torch.float32, device, means_only)
    baseline.time_extraction([min(next(iter(clip_sets.values())), key=_read_duration)], 1, output_directory)
    return {
        name: baseline.time_extraction(sample_by_duration(paths, 24 if device != "cpu" else 100), 1, output_directory)
        for name, paths in clip_sets.items()
    }


def time_tuned_baseline(model_directory, clip_sets, device, output_directory, means_only):
    """Length-sorted batches, in bfloat16 if `device` has it. Returns each clip set's best (rate, description).

    A rate is seconds per second of audio. This baseline also gets our process settings, and skips fsync.
    """
    configure_process()
    dtype = torch.bfloat16 if has_bfloat16(device) else torch.float32
    baseline = TransformersBaseline(model_directory, dtype, device, means_only)
    return (
        _tune_on_cpu(baseline, clip_sets, output_directory)
        if device == "cpu"
        else _tune_on_gpu(baseline, clip_sets, output_directory)
    )


def _tune_on_cpu(baseline, clip_sets, output_directory):
    """Double the batch size until two consecutive sizes are no faster, or one batch contains every clip."""
    baseline.time_extraction(next(iter(clip_sets.values()))[:1], 1, output_directory)
    best = {}
    for name, paths in clip_sets.items():
        batch_size, slower_count = 1, 0
        while slower_count < 2 and batch_size < 2 * len(paths):
            seconds = baseline.time_extraction(paths, batch_size, output_directory)
            slower_count = slower_count + 1 if name in best and seconds >= best[name][0] else 0
            if not slower_count:
                best[name] = seconds, f"batch {batch_size}"
            batch_size *= 2
    return best


def _tune_on_gpu(baseline, clip_sets, output_directory):
    """Search batches of about 320 to 1,280 s of audio, with loader processes, in eager mode and then compiled."""
    baseline.start_loader_workers()
    times = {name: [] for name in clip_sets}
    for is_compiled in (False, True):
        if is_compiled:
            baseline.compile_blocks()
        for name, paths in clip_sets.items():
            mean_duration = 30 if baseline.family == "whisper" else sum_durations(paths) / len(paths)
            batch_sizes = [2 ** round(math.log2(seconds / mean_duration)) for seconds in (320, 640, 1280)]
            batch_sizes = [min(times[name])[1]] if is_compiled else batch_sizes
            # Warms up, and compiles for the last batch's size too.
            baseline.time_extraction(
                sample_by_duration(paths, 2 * batch_sizes[0] + len(paths) % batch_sizes[0]),
                batch_sizes[0],
                output_directory,
            )
            for batch_size in batch_sizes:
                try:
                    times[name].append(
                        (baseline.time_extraction(paths, batch_size, output_directory), batch_size, is_compiled)
                    )
                except torch.OutOfMemoryError:
                    break
                if times[name][-1][0] > 1.03 * min(times[name])[0]:
                    break
    best = {name: min(trials) for name, trials in times.items()}
    return {
        name: (time, f"batch {batch_size}" + ", compiled" * is_compiled)
        for name, (time, batch_size, is_compiled) in best.items()
    }


def count_operations(model_directory, clip_sets):
    """Floating-point operations in the matrix products and convolutions of each set, without padding."""
    config = transformers.AutoConfig.from_pretrained(model_directory)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(model_directory)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    model = model.encoder if config.model_type == "whisper" else model

    def count_clip_operations(path):
        inputs = extractor(soundfile.read(path, dtype="float32")[0], sampling_rate=16_000, return_tensors="pt")
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            model(inputs[extractor.model_input_names[0]].to("meta"))
        return counter.get_total_flops()

    # The count is quadratic in duration, so three clips determine the polynomial.
    totals = {}
    for name, paths in clip_sets.items():
        paths_by_duration = {_read_duration(path): path for path in paths}
        sampled_durations = np.unique(np.quantile(list(paths_by_duration), [0, 0.5, 1], method="nearest"))
        coefficients = np.polyfit(
            sampled_durations,
            [float(count_clip_operations(paths_by_duration[duration])) for duration in sampled_durations],
            len(sampled_durations) - 1,
        )
        totals[name] = np.polyval(coefficients, list(map(_read_duration, paths))).sum()
    return totals
