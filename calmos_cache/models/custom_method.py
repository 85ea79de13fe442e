"""A user's factory as a `Method`: its name, its fingerprint on each backbone, its fits, and sending it to workers."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import cloudpickle
import numpy as np
import torch
from torch import nn

from calmos_cache.common.errors import CalmosError
from calmos_cache.common.precision import Precision
from calmos_cache.common.progress import ProgressCallback, log, scale_progress
from calmos_cache.models.custom_head import REFERENCE_CLIP_COUNT, CustomHead, ReferenceInput, create_fingerprinted_head
from calmos_cache.models.fingerprint import Fingerprinter
from calmos_cache.models.head import HeadFactories, HeadFactory, InputSpec
from calmos_cache.models.methods import ENSEMBLE, METHODS, Method
from calmos_cache.models.serialization import read_model
from calmos_cache.training.batches import BatchLoader, FrameLoader, MeanLoader
from calmos_cache.training.custom import ModuleTrainer, PaddedFrameLoader, fork_global_generators
from calmos_cache.training.loop import train_members
from calmos_cache.training.recipes import Recipe
from calmos_cache.training.task import FitResult, TrainingTask

_NAME_PATTERN = re.compile(r'[^\W_][^\s/\\:*?"<>|,=]{0,63}')  # it is part of file names and of --method's list


@dataclass(frozen=True)
class PortableFactory:
    """Unpickles as `factory`, with the user's modules by value: a worker may lack them, or have an earlier version."""

    name: str
    factory: HeadFactory

    def __call__(self, layer_count: int, width: int) -> nn.Module:
        return self.factory(layer_count, width)

    def __reduce__(self) -> tuple[object, ...]:
        return cloudpickle.loads, (self.payload,)

    @cached_property
    def payload(self) -> bytes:
        return _serialize_factory(self.name, self.factory)


@dataclass(frozen=True, kw_only=True)
class CustomMethod(Method):
    source: PortableFactory
    spec: InputSpec = field(default_factory=InputSpec)  # known, like `fingerprint`, only after `bind_backbone`
    _bound: dict[tuple[int, int], Method] = field(default_factory=dict, init=False, compare=False)

    @property
    def input_spec(self) -> InputSpec:
        return self.spec

    def adapt_recipe(self, recipe: Recipe, protocol: str = "each") -> Recipe:
        """Autocast rounds more than the built-in heads' bf16 does, and not every module supports it."""
        return super().adapt_recipe(recipe.apply_defaults({"precision": Precision.FP32.value}), protocol)

    def bind_backbone(self, layer_count: int, width: int) -> Method:
        if (layer_count, width) not in self._bound:
            name, factory, fingerprinter = self.source.name, self.source.factory, Fingerprinter()
            head, fingerprint = create_fingerprinted_head(name, factory, layer_count, width, fingerprinter)
            with fork_global_generators(0):
                _validate_head(head, CustomHead(name, factory, layer_count, width), width)
            if fingerprinter.unreadable:
                message = "Changes to the head %s cannot be detected (%s), so every run trains it again."
                log.warning(message, name, fingerprinter.unreadable[0])
            self._bound[layer_count, width] = replace(self, spec=head.input_spec, fingerprint=fingerprint)
        return self._bound[layer_count, width]

    def reproduces_model(self, directory: Path) -> bool:
        """Detects changes that the fingerprint cannot, such as those of a file that `forward` reads."""
        try:
            read_model(directory, {self.source.name: self.source.factory})
        except CalmosError as error:
            log.warning("A result of the head %s cannot be reused. %s", self.source.name, error)
            return False
        return True


def create_custom_methods(heads: HeadFactories) -> dict[str, CustomMethod]:
    """Raises CalmosError for an invalid name or factory."""
    if not isinstance(heads, Mapping):
        raise CalmosError(f'heads cannot be {heads!r}. Pass a dictionary, such as {{"mine": factory}}.')
    methods: dict[str, CustomMethod] = {}
    for name, factory in heads.items():
        if not (isinstance(name, str) and name.isprintable() and _NAME_PATTERN.fullmatch(name)):
            raise CalmosError(
                f"A head cannot be named {name!r}. Use at most 64 characters: a letter or digit first, and no space "
                'and none of /\\:*?"<>|,=.'
            )
        if name.casefold() in map(str.casefold, [*METHODS, ENSEMBLE, *methods]):
            raise CalmosError(f"A head cannot be named {name!r}, since another method is. Choose another name.")
        if isinstance(factory, nn.Module) or not callable(factory):
            raise CalmosError(
                f"The head {name} is an instance of {type(factory).__name__}. Pass a function or a class that creates "
                "a new nn.Module from (layer_count, width)."
            )
        source = PortableFactory(name, factory)
        fit = partial(fit_custom_head, name, source)
        methods[name] = CustomMethod(CustomHead, fit, accepts_max_layer=True, source=source)
    return methods


def _validate_head(head: CustomHead, duplicate: CustomHead, width: int) -> None:
    """`duplicate` is from a second call of the factory. This runs before any method is trained."""

    def collect_state_ids(module: nn.Module) -> set[int]:
        buffer_owners = [child for child in module.modules() if list(child.buffers(recurse=False))]
        return set(map(id, [*buffer_owners, *(x for x in module.parameters() if x.requires_grad)]))

    if not any(parameter.requires_grad for parameter in head.parameters()):
        raise CalmosError(f"The head {head.name} has no trainable parameter. Add an nn.Parameter or a layer.")
    if collect_state_ids(head) & collect_state_ids(duplicate):
        raise CalmosError(
            f"The factory of the head {head.name} returns the same layers on every call, so seeds and folds would "
            "share their weights. Create the layers inside the factory, or return a copy.deepcopy."
        )
    if head.input_spec.frames == "none":  # which frame counts a head must accept is known only from the cache
        shape = len(head.layers), 1, width
        head.compute_reference_outputs(ReferenceInput(torch.zeros(shape), torch.ones(shape), torch.empty(0)))


def fit_custom_head(
    name: str, factory: HeadFactory, task: TrainingTask, seeds: Sequence[int], report_progress: ProgressCallback
) -> Iterator[FitResult]:
    (features,) = task.features
    loader = None
    for seed in seeds:
        with fork_global_generators(seed, task.device):
            head = CustomHead(name, factory, features.layers, features.width)
            if loader is None:
                loader, reference = _create_loader(head, task)
            head.compute_reference_outputs(reference)  # fails early, and initializes lazy layers
            head.set_precision(task.recipe.compute_precision)
            advance_seed = scale_progress(report_progress, len(seeds))
            (fit,) = train_members(head, loader, task, [seed], advance_seed, ModuleTrainer)
            head.cpu().record_reference(reference)
        if isinstance(loader, PaddedFrameLoader):
            fit.details.sampled_frame_count = loader.frames.reader.sampled
        yield replace(fit, layer=head.layers[0] if len(head.layers) == 1 else None)


def _create_loader(head: CustomHead, task: TrainingTask) -> tuple[BatchLoader, ReferenceInput]:
    (features,) = task.features
    sample = np.random.default_rng(0).permutation(task.train)[:REFERENCE_CLIP_COUNT]
    if head.input_spec.frames == "none":
        means = MeanLoader(features, head.layers, task.device)
        return means, ReferenceInput.from_features(means.load_batch(sample[None]))
    rows = np.concatenate([task.val, task.train, task.test])
    frames = PaddedFrameLoader(FrameLoader(features.create_frame_reader(head.layers), None, task.device, rows))
    lengths = frames.lengths[task.train]
    return frames, ReferenceInput.from_features(frames.read_clips(sample[:4]), [lengths.min(), lengths.max()])


def _serialize_factory(name: str, factory: HeadFactory) -> bytes:
    fingerprinter = Fingerprinter()
    fingerprinter.compute_digest(factory)
    module_names = fingerprinter.user_modules & sys.modules.keys() - cloudpickle.list_registry_pickle_by_value()
    with ExitStack() as stack:
        for module in map(sys.modules.get, module_names):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return cloudpickle.dumps(factory)
        except Exception as error:  # a user's object can raise anything
            raise CalmosError(
                f"The head {name} cannot be sent to a worker ({error}). Pass a single --device."
            ) from error
