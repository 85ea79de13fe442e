"""The cells of a run, checked against the features in the cache."""

import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from pathlib import Path

from calmos_cache.common.errors import CalmosError, join_lines
from calmos_cache.common.precision import Precision
from calmos_cache.common.progress import log
from calmos_cache.models.adaptation import Prior
from calmos_cache.models.methods import METHODS, Method, get_method_sort_key
from calmos_cache.store.cache import Cache, get_cache_root
from calmos_cache.store.feature_sets import FeatureSet, find_feature_set, list_feature_sets
from calmos_cache.store.features import NotCachedError
from calmos_cache.store.layout import Dtype, FeatureSpec, Tier
from calmos_cache.studies.cases import TooFewLabelsError, TuningLeakError
from calmos_cache.studies.cells import Cells, merge_target_jobs
from calmos_cache.studies.datasets import Dataset
from calmos_cache.studies.options import StudyOptions
from calmos_cache.studies.pools import Pool
from calmos_cache.studies.records import CellKey, StemRegistry
from calmos_cache.training.recipes import Recipe
from calmos_cache.training.task import TuningInputs


def get_handcrafted_backbones() -> set[str]:
    """Return the backbones, such as MFCCs, that are not networks and exist for the methods tied to them."""
    return {method.backbone for method in METHODS.values() if method.backbone}


def assign_methods(
    backbones: Sequence[str], methods: Sequence[str], table: Mapping[str, Method] = METHODS
) -> dict[str, list[str]]:
    """Return each backbone's methods. Beside other backbones, one that a method is tied to gets only that method."""
    tied = {table[method].backbone for method in methods}
    assignments = {name: [method for method in methods if table[method].backbone == name] for name in backbones}
    for name, assigned in assignments.items():
        if name not in tied or tied.issuperset(backbones):
            assigned += [method for method in methods if not table[method].backbone]
    return assignments


def _bind_method(method: Method, feature_set: FeatureSet, max_layer: int | None) -> Method:
    """`max_layer` may exceed the backbone's last layer, or not apply to `method`."""
    layer_count = feature_set.layer_count
    if method.accepts_max_layer and max_layer is not None and 0 <= max_layer < layer_count:
        layer_count = max_layer + 1
    return method.bind_backbone(layer_count, feature_set.width)


@dataclass
class Plan:
    cache: Cache
    out: Path
    options: StudyOptions
    recipe: Recipe  # with its precision resolved
    pools: list[Pool]
    extract_arguments: Mapping[str, list[str]] = field(default_factory=dict)  # by corpus name, where known
    precision: Precision | None = None  # see `Dataset.precision`
    priors: Mapping[str | None, Prior] = field(default_factory=dict)  # by target, for `add_cached`
    method_table: Mapping[str, Method] = field(default_factory=lambda: METHODS)  # with this run's custom heads
    cells: list[Cells] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    has_ensemble: bool = False  # of the cells of each case and target
    uses_default_methods: bool = False  # if so, methods that the cache does not support are skipped

    def add(
        self, pool: Pool, feature_sets: Sequence[FeatureSet], methods: Iterable[str], tuning: TuningInputs | None = None
    ) -> None:
        """The cache need not hold the features yet."""
        backbone = "+".join(self.format_backbone_name(entry.name, entry.id) for entry in feature_sets)
        self._add_cells(self._link_sibling(Dataset(pool, feature_sets, backbone, self.precision)), methods, tuning)

    def add_cached(self, backbones: Sequence[str], methods: Sequence[str]) -> None:
        """Raise if a requested backbone is unusable. By default, skip unusable ones and log the reason."""
        self.uses_default_methods = not methods
        methods = methods or [name for name, method in self.method_table.items() if method.is_default]
        for pool in self.pools:
            cell_count = len(self.cells)
            try:
                self._add_cached_pool(pool, backbones, methods)
            except TooFewLabelsError as error:
                if pool.target is None:
                    raise
                del self.cells[cell_count:]
                last_pool = [other for other in self.pools if other.name == pool.name][-1]
                has_cells = any(cells.dataset.pool.name == pool.name for cells in self.cells)
                if self.options.target_names or (pool is last_pool and not has_cells):
                    raise CalmosError(f"Cannot fit the target {pool.target}. {error}") from error
                self.report_skip(f"the target {pool.target} of {pool.name}", error)

    def _add_cached_pool(self, pool: Pool, backbones: Sequence[str], methods: Sequence[str]) -> None:
        datasets = self._find_datasets(pool, backbones, methods)
        names = [dataset.feature_sets[0].name for dataset in datasets]
        assignments = assign_methods(names, methods, self.method_table)
        for dataset in datasets:
            for note in dataset.unverified_backbone_notes:
                log.warning("%s", note)
            assigned = assignments[dataset.feature_sets[0].name]
            if backbones and not assigned:
                self.report_skip(f"{dataset.backbone} on {pool.name}", "None of the methods works on it.")
            self._add_cells(dataset, assigned, None)
        self.add_summed_kernel(pool, [dataset.feature_sets[0] for dataset in datasets], methods)

    def add_summed_kernel(self, pool: Pool, feature_sets: Sequence[FeatureSet], methods: Sequence[str]) -> None:
        """Add cells on all network backbones together, for those of `methods` that can combine them."""
        methods = [name for name in methods if self.method_table[name].combines_backbones]
        if not methods:
            return
        summed = [entry for entry in feature_sets if entry.name not in get_handcrafted_backbones()]
        summed.sort(key=lambda entry: self.format_backbone_name(entry.name, entry.id))
        subject = f"kernel on {pool.name} with all backbones combined"
        if len({pool.clips.filter("is_selected", feature_set.is_too_short()).height for feature_set in summed}) > 1:
            self.report_skip(subject, "Some clips are too short for some of the backbones.")
        elif len(summed) > 1:
            try:
                self.add(pool, summed, methods)
            except TuningLeakError as error:  # each backbone alone may still have held-out clips
                self.report_skip(subject, error)

    def create_jobs(self, finished_names: Collection[str]) -> list[Cells]:
        """Return jobs for the unfinished cells, cheapest first. Only those need their frames to be cached."""
        jobs = []
        for cells in sorted(self.cells, key=lambda cells: get_method_sort_key(cells.method)):
            seeds = [seed for seed in cells.seeds if cells.format_name(seed) not in finished_names]
            if not seeds:
                continue
            try:
                self._require_features(cells)
                jobs += [replace(cells, seeds=[s]) for s in seeds] if cells.tuning else [replace(cells, seeds=seeds)]
            except NotCachedError as error:
                if not self.uses_default_methods:
                    raise
                self.report_skip(f"{cells.method} on {cells.dataset.pool.name} with {cells.dataset.backbone}", error)
        return merge_target_jobs(jobs)

    def list_start_directories(self) -> set[Path]:
        """Return the resolved directory of the --from model, if there is one."""
        heads = [cells.tuning.head_directory for cells in self.cells if cells.tuning]
        return {path.resolve() for path in [*heads, *(prior.directory for prior in self.priors.values())] if path}

    def has_same_partitions(self, key: CellKey) -> bool:
        """Whether a saved cell's `key` agrees with the planned cells of its case, whatever their methods."""
        for cells in self.cells:
            if (cells.key.trained_on, cells.key.case, cells.key.target) != (key.trained_on, key.case, key.target):
                continue
            if cells.case.fold_unit != key.fold_unit:
                return False
            has_same_exclusions = (cells.dataset.backbone, cells.key.prior) == (key.backbone, key.prior)
            if has_same_exclusions and cells.case.partition_digest != key.partition:
                return False
        return True

    def has_same_head(self, key: CellKey) -> bool:
        """Whether a saved cell has the code of this run's method of that name, if there is one."""
        method = self.method_table.get(key.method)
        if method is None or (key.head is None and key.method in METHODS):
            return True
        entry = next((entry for entry in self.feature_sets if entry.id in key.feature_sets), None)
        try:
            return entry is not None and _bind_method(method, entry, key.max_layer).fingerprint == key.head
        except CalmosError:  # the new code does not accept that backbone
            return False

    def _adapt_recipe(self, method: str) -> Recipe:
        return self.method_table[method].adapt_recipe(self.recipe, self.options.protocol)

    def format_backbone_name(self, name: str, set_id: str) -> str:
        """Return a feature set's name in results, whether or not it is cached."""
        is_ambiguous = any(other.name == name and other.id != set_id for other in self.feature_sets)
        return f"{name}@{set_id[:8]}" if is_ambiguous else name

    @cached_property
    def feature_sets(self) -> list[FeatureSet]:
        return list_feature_sets(self.cache.root)

    @cached_property
    def stems(self) -> StemRegistry:
        return StemRegistry(self.out)

    def _link_sibling(self, dataset: Dataset) -> Dataset:
        datasets = dict.fromkeys(cells.dataset for cells in self.cells)
        return replace(dataset, sibling=next(filter(dataset.has_same_features, datasets), None))

    def _add_cells(self, dataset: Dataset, methods: Iterable[str], tuning: TuningInputs | None) -> None:
        first_seed, last = self.options.seed, dataset.layer_count - 1
        for name in methods:
            method, recipe = self.method_table[name], self._adapt_recipe(name)
            if method.accepts_layer and recipe.layer is None:
                recipe = replace(recipe, layer=last)  # so that naming the last layer gives the same cell
            if not 0 <= (recipe.layer or 0) <= last:
                raise CalmosError(f"--layer cannot be {recipe.layer}. {dataset.backbone} has the layers 0 to {last}.")
            max_layer = self.options.max_layer if method.accepts_max_layer else None
            if not 0 <= (max_layer or 0) <= last:
                raise CalmosError(f"--max-layer cannot be {max_layer}. {dataset.backbone} has the layers 0 to {last}.")
            method = _bind_method(method, dataset.feature_sets[0], max_layer)
            seeds = [0] if method.is_closed_form else range(first_seed, first_seed + self.options.seeds)
            for case in dataset.cases:
                dataset.validate_selection_metric(case, recipe.select)
                for rows, split in product(case.partitions, method.max_seconds):
                    method.validate_durations(name, split, dataset.clips[getattr(rows, split)])
                inputs = tuning if method.is_fine_tuning else None
                cells = Cells(dataset, case, name, method, recipe, seeds, self.out, inputs, max_layer)
                self.cells.append(replace(cells, stem=self.stems.assign_stem(cells.key)))

    def _find_datasets(self, pool: Pool, backbones: Sequence[str], methods: Sequence[str]) -> list[Dataset]:
        tied = {name: method for method in methods if (name := self.method_table[method].backbone)}
        for name, method in tied.items():
            if all(entry.name != name for entry in self.feature_sets):
                command = self._format_commands(pool.digests, name, ["--frames", "all"])
                raise CalmosError(f"{method} works only on {name}, which the cache lacks. Run:" + command)
        requested = [find_feature_set(self.cache.root, backbone) for backbone in backbones]
        if prior := self.priors.get(pool.target):
            requested = [self._find_prior_feature_set(prior, pool, requested)]
        elif not backbones:
            networks = [entry for entry in self.feature_sets if entry.name not in get_handcrafted_backbones()]
            tied_sets = [entry for entry in self.feature_sets if entry.name in tied]
            requested = [entry for entry in self.feature_sets if entry in networks + tied_sets or not networks]
        for name, method in tied.items():
            if all(entry.name != name for entry in requested):
                raise CalmosError(f"{method} works only on {name}. Add that to --backbone.")

        datasets, reason = [], f"The cache {self.cache.root} has no features. Run extract first."
        for feature_set in {feature_set.id: feature_set for feature_set in reversed(requested)}.values():
            backbone = self.format_backbone_name(feature_set.name, feature_set.id)
            dataset = self._link_sibling(Dataset(pool, [feature_set], backbone, prior=prior))
            try:
                self._require_means(dataset, methods)
                _ = dataset.cases  # raises TuningLeakError
                datasets.append(dataset)
            except (NotCachedError, TuningLeakError) as error:
                if backbones or prior or feature_set.name in tied:
                    raise
                reason = str(error)
                self.report_skip(f"{dataset.backbone} on {pool.name}", reason)
        if not datasets:
            raise CalmosError(reason)
        return sorted(datasets, key=lambda dataset: dataset.backbone)

    def _find_prior_feature_set(self, prior: Prior, pool: Pool, requested: list[FeatureSet]) -> FeatureSet:
        backbone = prior.backbone
        subject = f"--from {prior.entry.name} reads {backbone.name}@{backbone.id[:8]}"
        if others := [entry.reference for entry in requested if entry.id != backbone.id]:
            raise CalmosError(f"{subject}, so --backbone cannot be {others[0]}. Omit --backbone.")
        for entry in requested or self.feature_sets:
            if entry.id == backbone.id:
                return entry
        weights = "MODEL/backbone" if backbone.tuned_from else backbone.hub_id or f"PATH/TO/{backbone.name}"
        command = self._format_commands(pool.digests, weights, ["--frames", "none"])
        raise CalmosError(f"{subject}, which the cache {self.cache.root} lacks. Run:" + command)

    def _require_means(self, dataset: Dataset, methods: Sequence[str]) -> None:
        try:
            dataset.get_feature_provenance(())
        except NotCachedError as error:
            layers: set[int] = set()
            for name in methods:
                method = _bind_method(self.method_table[name], dataset.feature_sets[0], self.options.max_layer)
                layers.update(method.get_frame_layers(dataset.layer_count, self._adapt_recipe(name)))
            raise NotCachedError(str(error) + self._format_remedy(dataset, tuple(sorted(layers)))) from None

    def _require_features(self, cells: Cells) -> None:
        try:
            sampled, backbone = cells.feature_provenance.sampled, cells.dataset.backbone
            if sampled and cells.implementation.input_spec.requires_every_frame:
                raise NotCachedError(f"{cells.method} needs every frame, but {backbone} has {sampled} cached per clip.")
        except NotCachedError as error:
            raise NotCachedError(str(error) + self._format_remedy(cells.dataset, cells.frame_layers)) from None

    def _format_remedy(self, dataset: Dataset, layers: tuple[int, ...]) -> str:
        """Return the commands that would add the means, and the frames of `layers`."""
        corpora = dataset.find_uncached_corpora(FeatureSpec(Tier.MEANS, Precision.INT8, Dtype.INT8, (0,)))
        options = ["--frames", "all" if layers else "none"]
        if layers:
            corpora += dataset.find_uncached_corpora(FeatureSpec(Tier.FRAMES, Precision.INT8, Dtype.INT8, layers))
            options += ["--frame-layers", ",".join(map(str, layers))] if len(layers) < dataset.layer_count else []
        entry = dataset.feature_sets[0]
        backbone = entry.hub_id or ("" if entry.name in get_handcrafted_backbones() else "PATH/TO/") + entry.name
        return " To add them, run:" + self._format_commands(sorted(set(corpora)), backbone, options)

    def _format_commands(self, corpora: Iterable[str], backbone: str, options: list[str]) -> str:
        """One line for each corpus. The cache stores no paths, so an unknown one is shown as PATH/TO/NAME."""
        options = [*options, *(["--cache", str(self.cache.root)] if self.cache.root != get_cache_root() else [])]
        partial = {revision.name for pool in self.pools for revision in pool.revisions if revision.skip_missing}
        commands = [
            ["calmos-cache", "extract", *self.extract_arguments.get(name, [f"PATH/TO/{name}"]), "--name", name]
            + ["--backbone", backbone, *options]
            + ["--skip-missing"] * (name in partial or self.options.skip_missing)
            for name in corpora
        ]
        return join_lines(["", *map(shlex.join, commands)], "  ")

    def report_skip(self, subject: str, reason: object) -> None:
        if (line := f"Skipped {subject}. " + str(reason)) not in self.skipped:
            self.skipped.append(line)
            log.warning(line)
