"""`probe`: cached features -> result tables, a report and models."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from calmos_cache.common.arguments import StrPath, parse_names, parse_paths
from calmos_cache.common.errors import CalmosError, require_choice
from calmos_cache.common.progress import log
from calmos_cache.corpora.ratings import Scale
from calmos_cache.evaluation.reader import Predictions, parse_sources
from calmos_cache.models.custom_method import create_custom_methods
from calmos_cache.models.head import HeadFactories
from calmos_cache.models.methods import ENSEMBLE, METHODS, Method
from calmos_cache.runtime.workers import start_workers
from calmos_cache.store.cache import open_cache
from calmos_cache.store.labels import TableOptions, resolve_corpus, validate_common_scale
from calmos_cache.store.revisions import list_corpora
from calmos_cache.studies.baselines import update_baselines
from calmos_cache.studies.options import StudyOptions
from calmos_cache.studies.plan import Plan
from calmos_cache.studies.pools import collect_filter_notes, make_pools
from calmos_cache.studies.priors import SMALL_CORPUS_FOLDS, load_priors, needs_cross_validation
from calmos_cache.studies.results import Results
from calmos_cache.studies.study import Study


def probe(
    corpora: StrPath | Iterable[StrPath],
    backbone: StrPath | Iterable[StrPath] | None = None,
    *,
    out: StrPath,
    method: str | Iterable[str] | None = None,
    heads: HeadFactories | None = None,
    baseline: Mapping[str, Predictions] | None = None,
    linear_mapping: bool = False,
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
    max_layer: int | None = None,
    seeds: int = 1,
    seed: int = 0,
    device: str = "auto",
    scheduler: str | None = None,
) -> Results:
    """Train and evaluate MOS predictors on cached features. No audio is encoded.

    Args:
        corpora: Names in the cache, or label tables whose clips are cached.
        backbone: Names of feature sets. By default, all that cover the corpus.
        out: The directory for tables, report and models. Finished cells in it are reused.
        method: Names of methods. By default, those of ridge, kernel, ll, ws, bl and am that the cache supports;
            with `start` or `max_layer`, those that accept it; with `heads`, none.
        heads: Custom heads to run as further methods, by name. `factory(layer_count, width)` returns a new nn.Module
            from means [batch, layers, width] to scores [batch]. Its optional attributes are `input_layers`, a list;
            `input_tier = "frames"`, for `forward(frames, lengths)`; and `loss(predictions, targets)`.
        baseline: External predictors by name: files or data frames of clip ids and predictions. They are compared
            with the methods on the same test clips, and persist in `out`.
        linear_mapping: Map each of `baseline` to the true scores with a line fitted to the validation clips.
        start: A model for linear and kernel to adapt: a directory, a Hugging Face id, "default" or "fast". It
            determines the backbone. This is --from.
        cache: The cache directory. By default, $CALMOS_CACHE_DIR or ./cache.
        name, scale, column: For a label table: its corpus name, its (low, high) rating scale, and its column names.
        target: The targets to fit, which for a label table are its score columns. By default, all of the corpus's.
        skip_missing: Exclude clips with no usable audio instead of raising.
        protocol: "each" trains on each corpus, "pooled" on all, and "lodo" on all but one in turn.
        hold_out: The corpora that "lodo" holds out. By default, all.
        unseen: Test-only corpora.
        where: Conditions that every clip must meet, such as "language=en" or "duration<10".
        folds: Cross-validate with this many folds, then refit on all clips. With `start`, the default is 5 for
            corpora of 10 to 100 clips whose table holds out none.
        recipe: "default", or "paper" for the published training settings.
        epochs, lr, batch_size, patience: Override the recipe. `lr` is the peak learning rate; `patience=0` disables
            early stopping.
        select: The validation metric that selects epoch, layer and method, such as "srcc" or "system-mse".
        precision: Of training: "auto", "fp32" or "bf16". By default, the recipe's.
        layer: The layer that the transformer head reads. By default, the last.
        max_layer: The last layer that linear, kernel, ws and `heads` read. Scoring then skips the later blocks.
        seeds, seed: The number of seeds for each network, and the first seed.
        device, scheduler: The devices to train on, or the address of a Dask scheduler.

    Returns:
        The tables of all current results in `out`, including those of earlier runs.

    Raises:
        CalmosError: An option is invalid, the cache lacks requested labels or features, or `out` is unusable.
    """
    options = StudyOptions.from_arguments(locals())
    custom_methods = create_custom_methods({} if heads is None else heads)
    if custom_methods and start is not None:
        raise CalmosError("--from adapts a model with linear and kernel, not a custom head. Omit --head or --from.")
    method_table = {**METHODS, **custom_methods}
    names = parse_names(method or [])
    has_ensemble = ENSEMBLE in names
    names = (
        [] if names == [ENSEMBLE] else [name for name in dict.fromkeys([*names, *custom_methods]) if name != ENSEMBLE]
    )
    methods = _select_methods(names, method_table, start is not None, max_layer is not None)
    options.validate_for_methods(methods, method_table)
    baseline_sources = parse_sources({} if baseline is None else baseline)
    store = open_cache(cache)
    members = [resolve_corpus(corpus, store, options.table_options) for corpus in parse_paths(corpora)]
    if not members:
        raise CalmosError(f"Pass a CORPUS. The cache {store.root} has {', '.join(list_corpora(store.root)) or 'none'}.")
    if scale:
        tables = {str(member.table_path): member.revision.clips for member in members if member.table_path}
        validate_common_scale(tables)
    if options.target_names and not any(member.table_path or member.revision.targets for member in members):
        raise CalmosError(
            f"--target cannot be {','.join(options.target_names)!r}: {members[0].revision.name} has one score for "
            "each clip. Omit --target, or run extract with several names in --target."
        )
    test_only = [resolve_corpus(corpus, store, TableOptions()) for corpus in parse_paths(unseen)]
    resolved = members + test_only
    extract_arguments = {corpus.revision.name: corpus.table_arguments for corpus in resolved if corpus.table_path}
    pinned = {corpus.revision.name for corpus in resolved if corpus.is_pinned}
    pools = make_pools([entry.revision for entry in members], [entry.revision for entry in test_only], options, pinned)
    priors = {} if start is None else load_priors(start, store.root, pools)
    if priors and all(map(needs_cross_validation, pools)):
        options = replace(options, folds=SMALL_CORPUS_FOLDS)
        pools = [replace(pool, options=options) for pool in pools]
    for note in collect_filter_notes(pools):
        log.warning("%s", note)

    with start_workers(device, scheduler) as workers, Study(out) as study:
        for custom_method in () if workers.in_process else custom_methods.values():
            _ = custom_method.source.payload  # raises CalmosError here, not in the workers' queue
        resolved_recipe = options.resolve_recipe(workers)
        plan = Plan(
            store,
            study.out,
            options,
            resolved_recipe,
            pools,
            extract_arguments,
            priors=priors,
            method_table=method_table,
            has_ensemble=has_ensemble,
        )
        plan.add_cached(parse_names(backbone or []), methods)
        update_baselines(plan, baseline_sources, linear_mapping)
        study.run_plan(plan, workers)
    return study.results


def _select_methods(names: list[str], table: Mapping[str, Method], has_prior: bool, has_max_layer: bool) -> list[str]:
    """Validate `names`, or select those that accept the options. An empty result means the default methods."""
    adaptable = [name for name, method in METHODS.items() if method.accepts_prior]
    for name in names:
        if name in METHODS and METHODS[name].is_fine_tuning:
            raise CalmosError(f"--method cannot be {name!r}, which trains a backbone from audio. Run finetune.")
        require_choice("--method", name, [key for key in table if not table[key].is_fine_tuning] + [ENSEMBLE])
        if has_prior and name not in adaptable:
            raise CalmosError(f"--method cannot be {name!r} with --from. Choose from: {', '.join(adaptable)}.")
    if has_prior:
        return names or adaptable
    return names or [name for name, method in table.items() if has_max_layer and method.accepts_max_layer]
