"""The finetune command: a study whose cells also train the backbone."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import product
from pathlib import Path

from calmos_cache.backbones.loading import require_tunable
from calmos_cache.common.arguments import StrPath, expand_user, parse_names, parse_paths, resolve_path
from calmos_cache.common.errors import CalmosError, format_count, require_choice
from calmos_cache.common.precision import AUTO, PrecisionPolicy
from calmos_cache.common.progress import log
from calmos_cache.corpora.ratings import Scale
from calmos_cache.extraction.backbone import find_backbone
from calmos_cache.extraction.corpus import AudioCorpus, collect_recordings, require_common_scale, scan_corpora
from calmos_cache.extraction.plan import plan_extraction
from calmos_cache.extraction.run import run_extraction
from calmos_cache.models.config import ModelConfig
from calmos_cache.models.finetuning import load_initial_head
from calmos_cache.models.methods import METHODS
from calmos_cache.models.serialization import read_model
from calmos_cache.runtime.workers import start_workers
from calmos_cache.store.cache import Cache, get_cache_root
from calmos_cache.store.labels import TableOptions
from calmos_cache.store.provenance import derive_model_clip_usage
from calmos_cache.studies.cells import InitialProbe
from calmos_cache.studies.options import StudyOptions
from calmos_cache.studies.plan import Plan, get_handcrafted_backbones
from calmos_cache.studies.pools import collect_filter_notes, make_pools
from calmos_cache.studies.priors import find_start_directory
from calmos_cache.studies.results import Results
from calmos_cache.studies.study import Study
from calmos_cache.studies.targets import DefaultTargets
from calmos_cache.training.task import TuningInputs

_METHODS_BY_HEAD = {"mean": "ft", "transformer": "ft-transformer"}


def finetune(
    corpora: StrPath | Iterable[StrPath],
    backbone: StrPath | Iterable[StrPath],
    *,
    out: StrPath,
    head: str = "mean",
    start: StrPath | None = None,
    cache: StrPath | None = None,
    name: str | None = None,
    scale: Scale | None = None,
    column: Mapping[str, str] | None = None,
    target: str | Iterable[str] | None = None,
    skip_missing: bool = False,
    protocol: str = "each",
    hold_out: str | Iterable[str] = (),
    unseen: StrPath | Iterable[StrPath] = (),
    where: str | Iterable[str] = (),
    folds: int | None = None,
    recipe: str = "default",
    epochs: int | None = None,
    lr: float | None = None,
    batch_size: int | None = None,
    patience: int | None = None,
    select: str | None = None,
    precision: str | None = None,
    layer: int | None = None,
    seeds: int = 1,
    seed: int = 0,
    device: str = "auto",
    scheduler: str | None = None,
) -> Results:
    """Train a backbone together with a head, from audio. Parameters that are not listed here are as in `probe`.

    Args:
        corpora, unseen: Label tables or directories with audio, for training and for testing only.
        backbone: Short names, Hugging Face ids or directories of pretrained weights.
        head: "mean" for the method ft, or "transformer" for ft-transformer.
        start: The directory or Hugging Face id of a trained probe that initializes the head. This is --from.
        target: The target to train on. By default, the corpus's primary one.
        layer: The layer that the head reads; later blocks are dropped. By default, that of `start`, or the last.

    Returns:
        The tables of all current results in `out`, including those of earlier runs.

    Raises:
        CalmosError: An option, corpus or backbone is invalid, or `start` was trained on clips that would be tested.
    """
    options = StudyOptions.from_arguments(locals())
    require_choice("--head", head, _METHODS_BY_HEAD)
    method, start_target = _METHODS_BY_HEAD[head], next(iter(options.target_names), None)
    probe_directory = resolve_path(find_start_directory(start, start_target)) if start else None
    if probe_directory:
        _, probe_config = read_model(probe_directory)
        options = replace(options, layer=probe_config.layer if layer is None else layer)
    options.validate_for_methods([method])
    backbone_names = parse_names(backbone)
    if not backbone_names:
        raise CalmosError("finetune needs at least one --backbone.")
    if handcrafted := get_handcrafted_backbones().intersection(backbone_names):
        raise CalmosError(f"{min(handcrafted)} has no weights to fine-tune. Use a pretrained --backbone, or run probe.")
    for path in parse_paths(corpora) + parse_paths(unseen):
        if not expand_user(path).exists():
            raise CalmosError(f"{path} is not a table or directory. Fine-tuning needs the audio, which is not cached.")
    store, study = Cache(get_cache_root(cache)), Study(out)
    members = [AudioCorpus(store, path, options.table_options) for path in parse_paths(corpora)]
    test_only = [AudioCorpus(store, path, TableOptions()) for path in parse_paths(unseen)]
    if scale:
        require_common_scale(members)

    with start_workers(device, scheduler) as workers, study:
        resolved_recipe = options.resolve_recipe(workers)
        backbones = list(map(find_backbone, backbone_names))
        for pretrained in backbones:
            require_tunable(pretrained.checkpoint)
            if probe_directory:  # raises if the probe is incompatible
                inputs = TuningInputs(pretrained.checkpoint, {}, probe_directory)
                load_initial_head(inputs, options.layer, METHODS[method].head_class)
        scan_corpora(members + test_only, backbones, skip_missing)
        recordings = collect_recordings(members + test_only)
        trained, tested = ([corpus.revision for corpus in group] for group in (members, test_only))
        pools = make_pools(trained, tested, options, default_targets=DefaultTargets.PRIMARY)

        def create_plan() -> Plan:
            plan = Plan(store, study.out, options, resolved_recipe, pools)
            for pretrained, pool in product(backbones, pools):
                tuning = TuningInputs(pretrained.checkpoint, recordings, probe_directory)
                plan.add(pool, [pretrained.load_feature_set(store.root)], [method], tuning)
            if probe_directory:
                _set_initial_probe(plan, probe_directory, probe_config)
            return plan

        for note in collect_filter_notes(create_plan().pools):  # planning first raises errors before any extraction
            log.warning("%s", note)
        policy = PrecisionPolicy(PrecisionPolicy.parse(AUTO).select_compute_precision(workers.has_bfloat16))
        for pretrained in backbones:
            run_extraction([plan_extraction(store.root, pretrained, recordings.values(), policy)], workers)
        study.run_plan(create_plan(), workers)
    for corpus in members + test_only:
        corpus.commit_labels()
    return study.results


def _set_initial_probe(plan: Plan, directory: Path, config: ModelConfig) -> None:
    """Reject a probe that was trained or validated on a cell's test clips, since its weights leak their labels."""
    revisions = [revision for pool in plan.pools for revision in pool.all_revisions]
    usage, missing_revisions = derive_model_clip_usage(directory, plan.cache.root, revisions)
    caveat = " The cache lacks its corpora, so it may have learned the test clips." if missing_revisions else ""
    for index, cells in enumerate(plan.cells):
        digests = cells.dataset.clips["digest"]
        test_digests = {digest for partition in cells.case.partitions for digest in digests.gather(partition.test)}
        if leaked := test_digests & (usage.trained | usage.validated):
            raise CalmosError(
                f"--from {directory} learned from {format_count(len(leaked), 'clip')} on which {cells.stem} would be "
                "tested. Pass a model that was trained without them."
            )
        initial_probe = InitialProbe(config.weights, f"{cells.method} started from {config.name}.{caveat}")
        plan.cells[index] = replace(cells, initial_probe=initial_probe)
