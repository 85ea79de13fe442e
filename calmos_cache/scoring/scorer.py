"""A saved model as a frozen, differentiable torch module."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from numbers import Real
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from calmos_cache.audio.arrays import MAX_FLOAT_PEAK
from calmos_cache.audio.samples import VALID_SAMPLE_RATES
from calmos_cache.backbones.checkpoints import Checkpoint, find_checkpoint
from calmos_cache.common.arguments import StrPath, parse_names
from calmos_cache.common.constants import SAMPLE_RATE
from calmos_cache.common.errors import CalmosError
from calmos_cache.models.head import HeadFactories
from calmos_cache.models.location import find_head_directory
from calmos_cache.models.serialization import read_model
from calmos_cache.runtime.devices import use_device
from calmos_cache.runtime.torch_modes import disable_autocast, limit_threads_after_fork
from calmos_cache.scoring.checkpoints import find_backbone_checkpoint, validate_checkpoints
from calmos_cache.scoring.inputs import find_length_error
from calmos_cache.scoring.scorer_float64 import Float64Mode
from calmos_cache.scoring.scorer_pipeline import ScorePipeline
from calmos_cache.scoring.scorer_resampling import resample_waveform


class _FrozenModel:
    """Holds the weights outside the module tree, where no optimizer, cast or `train()` reaches them."""

    def __init__(self, directory: Path, checkpoints: list[Checkpoint], heads: HeadFactories | None) -> None:
        self.head, self.config = read_model(directory, heads)
        validate_checkpoints(directory, self.config.backbones, checkpoints)
        self.directory, self.checkpoints = directory.absolute(), checkpoints
        self.pipelines: dict[torch.device, ScorePipeline] = {}  # DataParallel's replicas share this

    def __getstate__(self) -> dict[str, object]:
        """Omit the encoders, which are closures. They are loaded again on first use."""
        return vars(self) | {"pipelines": {}}

    def __deepcopy__(self, memo: dict[int, object]) -> "_FrozenModel":
        """Share the weights, since they never change."""
        duplicate = object.__new__(_FrozenModel)
        vars(duplicate).update(vars(self), pipelines=dict(self.pipelines))
        return duplicate

    def load_pipeline(self, device: torch.device) -> ScorePipeline:
        """The result is memoized."""
        if device not in self.pipelines:
            backbones = self.config.backbones
            checkpoints = [find_backbone_checkpoint(self.directory, entry, self.checkpoints) for entry in backbones]
            with torch.device("cpu"):
                self.pipelines[device] = ScorePipeline(self.head, self.config, checkpoints, device)
        return self.pipelines[device]


class Scorer(nn.Module):
    """Maps waveforms to scores; see `load_scorer`. It has no parameters, and its `state_dict` is empty."""

    def __init__(self, directory: Path, checkpoints: list[Checkpoint], heads: HeadFactories | None) -> None:
        super().__init__()
        with _reset_torch_modes(), torch.device("cpu"):
            self._model = _FrozenModel(directory, checkpoints, heads)
            self._placeholder = nn.Buffer(torch.zeros(1), persistent=False)  # records the device and dtype of `to`
            self._model.load_pipeline(self.device)
        self.config = self._model.config

    @property
    def device(self) -> torch.device:
        return self._placeholder.device

    def extra_repr(self) -> str:
        return self.config.name

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every `to`, also a parent's, calls this. Release the weights on the previous device."""
        super()._apply(fn, recurse)
        pipelines = self._model.pipelines
        self._model.pipelines = {device: pipelines[device] for device in pipelines if device == self.device}
        return self

    def forward(
        self, waveforms: Tensor, lengths: Tensor | Sequence[int] | None = None, sample_rate: int = SAMPLE_RATE
    ) -> Tensor:
        """Return scores [batch] on the model's scale, in float32, or in float64 if `waveforms` is.

        Args:
            waveforms: Mono audio [batch, samples] on this module's device, with a full scale of 1. A clip with a NaN
                or infinite sample gets the score NaN.
            lengths: Each clip's number of samples. Later samples are never read. By default, all are.
            sample_rate: Of `waveforms`, in Hz.

        Raises:
            CalmosError: If an argument is invalid, or a clip is too short or too long for the model.
        """
        _validate_waveforms(waveforms, self.device)
        sample_counts, sample_rate = _parse_lengths(lengths, *waveforms.shape), _parse_sample_rate(sample_rate)
        needs_gradient = torch.is_grad_enabled() and waveforms.requires_grad
        with _reset_torch_modes(), torch.set_grad_enabled(needs_gradient), use_device(self.device):
            rows = waveforms if needs_gradient else waveforms.detach()
            dtype = torch.promote_types(self._placeholder.dtype, torch.float32)
            clips = [row[:count].to(dtype) for row, count in zip(rows, sample_counts, strict=True)]
            scores = self._score_clips(clips, sample_rate) if clips else rows.sum(1)
            return scores.double() if waveforms.dtype == torch.float64 else scores.float()

    def _score_clips(self, clips: list[Tensor], sample_rate: int) -> Tensor:
        peaks = torch.stack([clip.detach().abs().max() for clip in clips])
        clips = [resample_waveform(clip, sample_rate) for clip in clips]
        for index, (clip, peak) in enumerate(zip(clips, peaks.tolist(), strict=True)):
            if error := self._find_clip_error(len(clip), peak):
                raise CalmosError(f"waveforms[{index}] cannot be scored: {error}.")
        pipeline = self._model.load_pipeline(self.device)
        with Float64Mode() if peaks.dtype == torch.float64 else nullcontext():
            scores = pipeline.score_clips(clips).to(self.device)
        return scores.where(peaks.isfinite(), torch.nan)  # also if no frame contains the invalid sample

    def _find_clip_error(self, sample_count: int, peak: float) -> str | None:
        if MAX_FLOAT_PEAK < peak < torch.inf:
            return f"it has a peak of {peak:g}, but full scale is 1 (scale it to [-1, 1])"
        return find_length_error(self._model.head, self.config, sample_count)


def load_scorer(
    model: StrPath,
    backbone: StrPath | Iterable[StrPath] | None = None,
    target: str | None = None,
    heads: HeadFactories | None = None,
) -> Scorer:
    """Return a saved model as a frozen torch module on the CPU, differentiable with respect to the waveform.

    `scorer(waveforms, lengths=None, sample_rate=16000)` maps [batch, samples] to [batch], with the scores of
    `predict --precision fp32`.

    Args:
        model: "default" or "fast", a model directory, or a Hugging Face id with an optional `@revision`.
        backbone: The directories or ids of its backbones' weights, if the Hub does not have them under the saved ids.
        target: The target to score, of a model that has several. By default, its primary target.
        heads: The factories of the model's custom heads, by name, as passed to `probe`.

    Raises:
        CalmosError: If the model is missing, corrupt or an ensemble, or the weights are not the model's or have no
            packed encoder.
    """
    directory = find_head_directory(model, target, "load_scorer")
    return Scorer(directory, list(map(find_checkpoint, parse_names(backbone or []))), heads)


@contextmanager
def _reset_torch_modes() -> Iterator[None]:
    """Suspend the caller's autocast, default dtype and inference mode, whose tensors no later gradient could use."""
    limit_threads_after_fork()
    default_dtype = torch.get_default_dtype()  # Lightning's true half precision changes it
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), disable_autocast():
            yield
    finally:
        torch.set_default_dtype(default_dtype)


def _validate_waveforms(waveforms: Any, device: torch.device) -> None:
    if not isinstance(waveforms, Tensor):
        raise CalmosError(f"waveforms must be a tensor [batch, samples], not {type(waveforms).__name__}.")
    if waveforms.ndim != 2 or not waveforms.shape[1]:
        raise CalmosError(
            f"waveforms has the shape {list(waveforms.shape)}, not [batch, samples]. "
            "Pass one clip as waveform[None], and average any channel axis."
        )
    if not waveforms.is_floating_point():
        raise CalmosError(f"waveforms is {waveforms.dtype}. Convert it to floating point, with a full scale of 1.")
    if waveforms.device != device:
        raise CalmosError(f"waveforms is on {waveforms.device}, but the scorer is on {device}. Move one with to().")


def _parse_lengths(lengths: Any, clip_count: int, max_length: int) -> list[int]:
    if lengths is None:
        return [max_length] * clip_count
    try:
        tensor = torch.as_tensor(lengths)
    except (TypeError, ValueError, RuntimeError):
        raise CalmosError(f"lengths must be a tensor or a list of integers, not {lengths!r}.") from None
    if tensor.shape != (clip_count,):
        raise CalmosError(f"lengths has the shape {list(tensor.shape)}, not [{clip_count}]. Pass one for each clip.")
    counts = tensor.tolist()
    for index, count in enumerate(counts):
        if type(count) is not int or not 0 < count <= max_length:  # fractions of the maximum are a common convention
            raise CalmosError(f"lengths[{index}] is {count}. Pass an integer sample count from 1 to {max_length}.")
    return counts


def _parse_sample_rate(sample_rate: Any) -> int:
    rate = sample_rate.item() if isinstance(sample_rate, Tensor) and sample_rate.numel() == 1 else sample_rate
    if not isinstance(rate, Real) or rate not in VALID_SAMPLE_RATES:
        raise CalmosError(f"sample_rate cannot be {sample_rate!r}. Pass one integer from 4,000 to 768,000 Hz.")
    return int(float(rate))
