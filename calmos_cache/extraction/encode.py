"""Audio -> means and frames, for extraction and scoring. Pooling, sampling and rounding run on the device."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from calmos_cache.audio.arrays import Waveform
from calmos_cache.audio.loading import Window, decode_windows
from calmos_cache.audio.recordings import Recording
from calmos_cache.backbones.encoder import Encoder
from calmos_cache.backbones.packing import Packing
from calmos_cache.common.errors import CalmosError
from calmos_cache.common.progress import log
from calmos_cache.runtime.devices import copy_to_device, use_device
from calmos_cache.store.layout import Dtype, FeatureSpec, count_sampled_frames, select_frame_indices

# A CPU's matrix products reach full speed at 512 rows, and many more would exceed its cache.
BATCH_FRAME_LIMITS = {"cpu": 768, "cuda": 32_768}
_MAX_OUTPUT_VALUES = 1 << 28  # in a batch's frames, which stay in pinned memory until their shard is written


@dataclass(frozen=True)
class WindowFeatures:
    """One window's features, on the host."""

    window: Window
    mean: np.ndarray  # float32 [layers, width], over this window and the clip's earlier ones
    frames: np.ndarray  # [selected layers, selected frames, width]
    scales: np.ndarray | None  # [selected layers, width], for int8 frames
    has_finite_frames: bool
    projections: np.ndarray = field(default_factory=lambda: np.empty(0))  # [frames]; empty without a `projection`

    @property
    def is_last(self) -> bool:
        return self.window.index == self.window.window_count - 1


def encode_recordings(
    encoder: Encoder,
    recordings: Sequence[Recording | Waveform],
    frame_spec: FeatureSpec | None = None,
    batch_invariant: bool = False,
    projection: Tensor | None = None,
) -> Generator[list[WindowFeatures], None, None]:
    """Yield every window's features in order, in batches that halve whenever the device runs out of memory.

    With `batch_invariant`, a window's features do not depend on the other windows, bit for bit.
    `projection` is [first layers, width], on the encoder's device. It yields each frame's dot product with it.
    """
    is_cuda = encoder.device.type == "cuda"
    frame_limit = BATCH_FRAME_LIMITS["cuda" if is_cuda else "cpu"]
    if frame_spec and not frame_spec.sampled:
        frame_limit = min(frame_limit, _MAX_OUTPUT_VALUES // (len(frame_spec.layers) * encoder.shape.width))
    running_mean = _RunningMean()
    deferred_windows: deque[Window] = deque()
    running_batches: deque[_Batch] = deque()
    windows = decode_windows(recordings, encoder.shape.segment_length, allow_subprocesses=is_cuda)
    with use_device(encoder.device, allow_tf32=encoder.kernels.dtype != torch.float32), closing(windows):
        while batch_windows := _take_windows(encoder, deferred_windows, windows, frame_limit):
            try:
                running_batches.append(_Batch(encoder, batch_windows, frame_spec, batch_invariant, projection))
            except torch.OutOfMemoryError:
                if len(batch_windows) == 1:
                    message = f"{encoder.device} lacks the memory for one clip. Free some, or pass another --device."
                    raise CalmosError(message) from None
                frame_limit = sum(encoder.shape.count_frames(len(window.samples)) for window in batch_windows) // 2
                log.info("%s ran out of memory; the batch limit is now %d frames.", encoder.device, frame_limit)
                deferred_windows.extendleft(reversed(batch_windows))
            if len(running_batches) > int(is_cuda):  # a GPU gets its next batch before the previous one is collected
                yield running_batches.popleft().collect_features(running_mean)
        yield from (batch.collect_features(running_mean) for batch in running_batches)


def _take_windows(encoder: Encoder, deferred: deque[Window], windows: Iterator[Window], limit: int) -> list[Window]:
    """Return the next windows that total at most `limit` frames, and at least one while any remain."""
    batch_windows: list[Window] = []
    frame_count = 0
    while window := deferred.popleft() if deferred else next(windows, None):
        frame_count += encoder.shape.count_frames(len(window.samples))
        if batch_windows and frame_count > limit:
            deferred.appendleft(window)
            break
        batch_windows.append(window)
    return batch_windows


class _RunningMean:
    """The mean of the current clip, whose windows arrive in order."""

    def add(self, window: Window, mean: np.ndarray, frame_count: int) -> np.ndarray:
        if window.window_count == 1:
            return mean
        if window.index == 0:
            self._sum, self._frame_count = np.zeros(mean.shape), 0
        self._sum += mean * np.float64(frame_count)
        self._frame_count += frame_count
        return (self._sum / self._frame_count).astype(np.float32)


class _Batch:
    """The constructor queues all the work on the device. Only `collect_features` waits, so batches can overlap."""

    @torch.inference_mode()
    def __init__(
        self,
        encoder: Encoder,
        windows: list[Window],
        spec: FeatureSpec | None,
        is_invariant: bool,
        projection: Tensor | None,
    ) -> None:
        device, width = encoder.device, encoder.shape.width
        packing, states = _encode_windows(encoder, windows, is_invariant)
        frame_packing, rows = _select_frames(packing, windows, spec)
        layers = spec.layers if spec else ()
        is_int8 = bool(spec and spec.dtype == Dtype.INT8)

        sums = torch.empty(len(windows), encoder.shape.layer_count, width, device=device)
        dtype = torch.int8 if is_int8 else torch.float16
        frames = torch.empty(len(layers), frame_packing.row_count, width, dtype=dtype, device=device)
        # For int8, the scales. For float16, sums that are finite only if every rounded value is.
        summaries = torch.empty(len(layers), len(windows), width, device=device)
        projections = torch.zeros(0 if projection is None else packing.row_count, device=device)
        for layer, state in enumerate(states):
            sums[:, layer] = encoder.kernels.sum(state, packing)
            if projection is not None and layer < len(projection):
                projections.addmv_(state, projection[layer])
            if layer not in layers:
                continue
            index = layers.index(layer)
            selected = state if rows is None else state.index_select(0, rows)
            if is_int8:
                summaries[index] = frame_packing.max(selected.abs()).clamp_min_(1e-30) / 127
                frames[index] = (selected / frame_packing.broadcast(summaries[index])).round_()
            else:
                frames[index] = selected
                summaries[index] = encoder.kernels.sum(frames[index].float(), frame_packing)
        is_finite = summaries.isfinite().all(2).all(0)
        means = sums.div_(packing.device_lengths[:, None, None])
        self._windows, self._packing, self._frame_packing = windows, packing, frame_packing
        outputs = [means, frames, is_finite, projections, *([summaries] if is_int8 else [])]
        self._outputs, self._copy_event = _copy_to_host(outputs)

    def collect_features(self, running_mean: _RunningMean) -> list[WindowFeatures]:
        if self._copy_event:
            self._copy_event.synchronize()
        means, frames, is_finite, projections, *scales = (output.numpy() for output in self._outputs)
        window_projections = np.split(projections, self._packing.starts[1:])
        features = []
        for index, (window, span) in enumerate(zip(self._windows, self._frame_packing.spans, strict=True)):
            mean = running_mean.add(window, means[index], int(self._packing.lengths[index]))
            window_scales = scales[0][:, index] if scales else None
            features.append(
                WindowFeatures(
                    window, mean, frames[:, span], window_scales, is_finite[index], window_projections[index]
                )
            )
        return features


def _encode_windows(encoder: Encoder, windows: list[Window], is_invariant: bool) -> tuple[Packing, Iterator[Tensor]]:
    if not is_invariant:
        return encoder.encode(encoder.pack_waveforms([window.samples for window in windows]))
    # A product's rounding depends on its shape. All windows still pass a block while its weights are in cache.
    batches = [encoder.pack_waveforms([window.samples]) for window in windows]
    packings, states = zip(*map(encoder.encode, batches), strict=True)
    frame_counts = [packing.row_count for packing in packings]
    return Packing(frame_counts, encoder.device), map(torch.cat, zip(*states, strict=True))


def _select_frames(packing: Packing, windows: list[Window], spec: FeatureSpec | None) -> tuple[Packing, Tensor | None]:
    """Return the packing of the frames that `spec` selects, and their row indices unless it selects all."""
    if spec is None or spec.sampled is None:
        return packing, None
    rows = []
    for window, start, length in zip(windows, packing.starts, packing.lengths, strict=True):
        count = count_sampled_frames(length, spec.sampled, window.index, window.window_count)
        rows.append(start + select_frame_indices(length, count))
    return Packing(list(map(len, rows)), packing.device), copy_to_device(np.concatenate(rows), packing.device)


def _copy_to_host(tensors: list[Tensor]) -> tuple[list[Tensor], torch.cuda.Event | None]:
    """Start copies into pinned memory on a separate stream, and return them with their completion event."""
    device = tensors[0].device
    if device.type != "cuda":
        return [tensor.cpu() for tensor in tensors], None
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    copies = [torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True) for tensor in tensors]
    with torch.cuda.stream(stream):
        for copy, tensor in zip(copies, tensors, strict=True):
            copy.copy_(tensor, non_blocking=True)
            tensor.record_stream(stream)
    return copies, stream.record_event()
