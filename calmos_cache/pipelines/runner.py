"""The run command: extract the missing features, then probe and fine-tune, one backbone at a time."""

import os
import unicodedata
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace

from rich.filesize import decimal

from calmos_cache.audio.recordings import Recording
from calmos_cache.backbones.loading import require_tunable
from calmos_cache.common.arguments import StrPath, expand_user, parse_names
from calmos_cache.common.errors import CalmosError, require_choice
from calmos_cache.common.precision import PrecisionPolicy
from calmos_cache.common.progress import log
from calmos_cache.corpora.targets import find_target, parse_targets
from calmos_cache.extraction.backbone import find_backbone
from calmos_cache.extraction.corpus import AudioCorpus, collect_recordings, scan_corpora
from calmos_cache.extraction.plan import plan_extraction
from calmos_cache.extraction.run import run_extraction
from calmos_cache.models.methods import METHODS
from calmos_cache.pipelines.config import read_pipeline
from calmos_cache.pipelines.manifest import ShardManifest
from calmos_cache.pipelines.requirements import FeatureRequirements
from calmos_cache.runtime.workers import Workers, start_workers
from calmos_cache.store.cache import Cache, get_cache_root
from calmos_cache.store.files import get_free_bytes
from calmos_cache.store.layout import FeatureSpec
from calmos_cache.store.revisions import Revision
from calmos_cache.studies.cells import Cells
from calmos_cache.studies.plan import Plan
from calmos_cache.studies.pools import collect_filter_notes, make_pools
from calmos_cache.studies.results import Results
from calmos_cache.studies.study import Study
from calmos_cache.studies.targets import DefaultTargets
from calmos_cache.training.task import TuningInputs

_CORPUS_PATH_HINT = "Pass --corpus NAME=PATH, or put each under its name in the directory --data or $CALMOS_DATA_DIR."


@dataclass(frozen=True)
class Step:
    """The remaining work for one backbone."""

    backbone: str
    methods: list[str]
    cell_count: int
    unfinished_count: int
    clip_count: int = 0  # to encode
    mean_bytes: int = 0
    frame_bytes: int = 0


@dataclass(frozen=True)
class Preview:
    steps: list[Step]
    needed_bytes: int  # the peak growth of the cache
    free_bytes: int


def run(
    pipeline: StrPath,
    *,
    out: StrPath,
    data: StrPath | None = None,
    corpus: Mapping[str, StrPath] | None = None,
    backbone: Mapping[str, StrPath] | None = None,
    cache: StrPath | None = None,
    epochs: int | None = None,
    target: str | Iterable[str] | None = None,
    drop_frames: bool = False,
    skip_missing: bool = False,
    device: str = "auto",
    scheduler: str | None = None,
) -> Results:
    """Run or resume a pipeline.

    Args:
        pipeline: A TOML file, or the name of a shipped pipeline.
        out: The directory for the results and models.
        data: The directory that contains each corpus under its name; by default $CALMOS_DATA_DIR.
        corpus: A table or directory by corpus name. A corpus with no path is read from the cache.
        backbone: A directory of local weights by backbone name.
        epochs: Overrides the pipeline's epochs.
        target: The targets to fit in multi-target corpora. By default, each one's primary target.
        drop_frames: Remove the frames that the pipeline extracted, after each backbone.
        cache, skip_missing, device, scheduler: As in `extract` and `probe`.

    Returns:
        The results of all cells in `out`, as from `probe`.

    Raises:
        CalmosError: The pipeline, a corpus or a backbone is invalid, or the cache's disk is too small.
    """
    runner = _Runner(**locals())
    with start_workers(device, scheduler) as workers, runner.study:
        estimate = runner.prepare_run(workers)
        if estimate.needed_bytes > estimate.free_bytes:
            remedy = "" if drop_frames else " --drop-frames stores only one backbone's frames at a time."
            raise CalmosError(
                f"The pipeline needs {decimal(estimate.needed_bytes)}, and {runner.cache.root} has "
                f"{decimal(estimate.free_bytes)} free. Pass another --cache, or list the sizes with --dry-run.{remedy}"
            )
        runner.run_steps()
    return runner.study.results


def preview(
    pipeline: StrPath,
    *,
    out: StrPath,
    data: StrPath | None = None,
    corpus: Mapping[str, StrPath] | None = None,
    backbone: Mapping[str, StrPath] | None = None,
    cache: StrPath | None = None,
    epochs: int | None = None,
    target: str | Iterable[str] | None = None,
    drop_frames: bool = False,
    skip_missing: bool = False,
    device: str = "auto",
    scheduler: str | None = None,
) -> Preview:
    """Validate and plan what `run` would do with the same arguments, and write nothing. This is --dry-run.

    Returns each backbone's cell counts and bytes, with the required and free space. Raises CalmosError as `run` does,
    except for insufficient space.
    """
    runner = _Runner(**locals())
    with start_workers(device, scheduler) as workers:
        return runner.prepare_run(workers)


class _Runner:
    """The constructor reads the pipeline and the labels, `prepare_run` reads the audio, and only `run_steps` writes."""

    def __init__(
        self,
        pipeline: StrPath,
        out: StrPath,
        data: StrPath | None,
        corpus: Mapping[str, StrPath] | None,
        backbone: Mapping[str, StrPath] | None,
        cache: StrPath | None,
        drop_frames: bool,
        **overrides: object,
    ) -> None:
        self.pipeline = read_pipeline(pipeline, {key: value for key, value in overrides.items() if value is not None})
        self.cache, self.study = Cache(get_cache_root(cache)), Study(out, self.pipeline.published)
        self.drop_frames, self.skip_missing = drop_frames, bool(overrides["skip_missing"])
        self.backbone_paths = {name: os.fspath(path) for name, path in (backbone or {}).items()}
        for name in self.backbone_paths:
            require_choice("--backbone's name", name, self.pipeline.methods_by_backbone)
        self._load_corpora(corpus or {}, data or os.environ.get("CALMOS_DATA_DIR"))

    def prepare_run(self, workers: Workers) -> Preview:
        """Find the weights, scan the audio, and plan every cell."""
        self.workers, pipeline = workers, self.pipeline
        precision = pipeline.precision.requested or pipeline.precision.select_compute_precision(workers.has_bfloat16)
        self.policy = PrecisionPolicy(precision)
        self.requirements = FeatureRequirements(precision, pipeline.sampled_frame_count)
        self._load_backbones()
        scan_corpora(self.audio_corpora.values(), self.backbones.values(), self.skip_missing)
        self.recordings = collect_recordings(self.audio_corpora.values())
        revisions = self.cached_revisions | {name: corpus.revision for name, corpus in self.audio_corpora.items()}
        for name, revision in revisions.items():
            targets = parse_targets(pipeline.table_options[name].targets)
            if len(targets) == 1 and revision.targets:  # the cache may have more targets than the file names
                revisions[name] = revision.select_target(targets[0])
        members, unseen = [revisions[name] for name in pipeline.corpora], [revisions[name] for name in pipeline.unseen]
        if pipeline.studies[0][1].target_names and not any(revision.targets for revision in members):
            raise CalmosError("No corpus of the pipeline has several targets. Omit --target.")
        self.pools = [
            make_pools(members, unseen, options, default_targets=DefaultTargets.UNNAMED_PRIMARY)
            for _, options in pipeline.studies
        ]
        for note in collect_filter_notes(self.pools[0]):
            log.warning("%s", note)
        steps = [self._estimate_step(name) for name in self.backbones]
        summed_plans = self._plan_summed_kernels()
        if cell_count := _count_cells(summed_plans):
            unfinished = self.requirements.find_unfinished_cells(summed_plans, self.study.records)
            methods = parse_names(cells.method for plan in summed_plans for cells in plan.cells)
            steps.append(Step("summed", methods, cell_count, len(unfinished)))
        frame_bytes = (max if self.drop_frames else sum)([step.frame_bytes for step in steps])
        return Preview(steps, sum(step.mean_bytes for step in steps) + frame_bytes, get_free_bytes(self.cache.root))

    def run_steps(self) -> None:
        for name, backbone in self.backbones.items():
            manifest = ShardManifest(self.study.out, backbone.load_feature_set(self.cache.root))
            unfinished = self.requirements.find_unfinished_cells(self._plan_cells(name), self.study.records)
            for spec, recordings in self._find_missing_recordings(unfinished).items():
                with manifest.track_extraction(spec, recordings) if spec else nullcontext():
                    extraction = plan_extraction(self.cache.root, backbone, recordings.values(), self.policy, spec)
                    run_extraction([extraction], self.workers)
            manifest.feature_set.write_description()  # the cache may have these weights under another name only
            unfinished_stems = {cells.stem for cells in unfinished}
            for plan in self._plan_cells(name):
                # Otherwise a finished cell whose frames were dropped would rerun on another cell's sampled frames.
                plan.cells = [cells for cells in plan.cells if cells.stem in unfinished_stems]
                self.study.run_plan(plan, self.workers)
            if self.drop_frames:
                manifest.remove_shards()
        for plan in self._plan_summed_kernels():
            self.study.run_plan(plan, self.workers)
        for corpus in self.audio_corpora.values():
            corpus.commit_labels()

    def _load_corpora(self, explicit_paths: Mapping[str, StrPath], data: StrPath | None) -> None:
        """Set `audio_corpora` for the corpora that have a path, and `cached_revisions` for the others."""
        options, paths = self.pipeline.table_options, dict[str, StrPath]()
        if data:
            if not expand_user(data).is_dir():
                raise CalmosError(f"{data} is not a directory. Correct --data or $CALMOS_DATA_DIR.")
            paths = {name: expand_user(data) / name for name in options if (expand_user(data) / name).is_dir()}
        for key, path in explicit_paths.items():
            name = unicodedata.normalize("NFC", key)
            require_choice("--corpus's name", name, options)
            paths[name] = path
        cached = {name: self.cache.load_history(name).get_current() for name in options if name not in paths}
        if missing := [name for name, revision in cached.items() if not revision]:
            raise CalmosError(f"The pipeline needs {', '.join(missing)}. {_CORPUS_PATH_HINT}")
        self.cached_revisions: dict[str, Revision] = {name: revision for name, revision in cached.items() if revision}
        for name, revision in self.cached_revisions.items():
            if options[name].scale not in (None, revision.scale):
                raise CalmosError(f"{name} is cached on another scale than {options[name].scale}. {_CORPUS_PATH_HINT}")
            targets = parse_targets(options[name].targets)
            if len(targets) > 1 and not all(find_target(target, revision.targets) for target in targets):
                raise CalmosError(f"{name} is not cached with the targets {', '.join(targets)}. {_CORPUS_PATH_HINT}")
        self.audio_corpora = {name: AudioCorpus(self.cache, path, options[name]) for name, path in paths.items()}

    def _load_backbones(self) -> None:
        methods_by_backbone = self.pipeline.methods_by_backbone
        self.backbones = {name: find_backbone(self.backbone_paths.get(name, name)) for name in methods_by_backbone}
        names = [backbone.checkpoint.name for backbone in self.backbones.values()]
        if duplicates := [name for name in names if names.count(name) > 1]:
            raise CalmosError(f"Two backbones are named {duplicates[0]}. Rename the directory of one.")
        for name, methods in methods_by_backbone.items():
            if any(METHODS[method].is_fine_tuning for method in methods):
                require_tunable(self.backbones[name].checkpoint)

    def _create_empty_plans(self) -> list[tuple[Plan, list[str]]]:
        """Return a plan for each study, with the study's methods."""
        plans = []
        for pools, (methods, options) in zip(self.pools, self.pipeline.studies, strict=True):
            recipe = options.resolve_recipe(self.workers)
            plan = Plan(self.cache, self.study.out, options, recipe, pools, precision=self.requirements.precision)
            plans.append((plan, methods))
        return plans

    def _plan_cells(self, name: str) -> list[Plan]:
        backbone, plans = self.backbones[name], self._create_empty_plans()
        feature_set = backbone.load_feature_set(self.cache.root)
        for plan, methods in plans:
            assigned_methods = [method for method in methods if method in self.pipeline.methods_by_backbone[name]]
            for pool in plan.pools:
                plan.add(pool, [feature_set], assigned_methods, TuningInputs(backbone.checkpoint, self.recordings))
        return [plan for plan, _ in plans if plan.cells]

    def _plan_summed_kernels(self) -> list[Plan]:
        feature_sets = [backbone.load_feature_set(self.cache.root) for backbone in self.backbones.values()]
        plans = self._create_empty_plans()
        for plan, methods in plans:
            for pool in plan.pools:
                plan.add_summed_kernel(pool, feature_sets, methods)
        return [plan for plan, methods in plans if any(METHODS[name].combines_backbones for name in methods)]

    def _estimate_step(self, name: str) -> Step:
        backbone, plans = self.backbones[name], self._plan_cells(name)
        unfinished = self.requirements.find_unfinished_cells(plans, self.study.records)
        jobs = [
            plan_extraction(self.cache.root, backbone, recordings.values(), self.policy, spec, dry_run=True).job
            for spec, recordings in self._find_missing_recordings(unfinished).items()
        ]
        missing_means = frozenset(digest for job in jobs for digest in job.missing_means)  # two jobs may share clips
        return Step(
            backbone.checkpoint.name,
            self.pipeline.methods_by_backbone[name],
            cell_count=_count_cells(plans),
            unfinished_count=len(unfinished),
            clip_count=len({recording.digest for job in jobs for recording in job.recordings}),
            mean_bytes=replace(jobs[0], missing_means=missing_means).mean_bytes if jobs else 0,
            frame_bytes=sum(job.frame_bytes for job in jobs),
        )

    def _find_missing_recordings(self, unfinished: list[Cells]) -> dict[FeatureSpec | None, dict[str, Recording]]:
        """Return the recordings, by digest, of the corpora that lack each frame spec; None is for means only."""
        missing = self.requirements.find_missing_features(unfinished)
        tuning_corpora = {name for cells in unfinished if cells.tuning for name in cells.dataset.corpora}
        if names := sorted(tuning_corpora.union(*missing.values()).difference(self.audio_corpora)):
            backbone = unfinished[0].dataset.backbone
            raise CalmosError(
                f"The unfinished models on {backbone} need the audio of {', '.join(names)}. {_CORPUS_PATH_HINT}"
            )
        return {spec: collect_recordings(self.audio_corpora[name] for name in missing[spec]) for spec in missing}


def _count_cells(plans: list[Plan]) -> int:
    return sum(len(cells.seeds) for plan in plans for cells in plan.cells)
