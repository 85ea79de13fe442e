"""The commands that train models."""

from pathlib import Path
from typing import Any

import click

import calmos_cache
from calmos_cache.cli import options as shared
from calmos_cache.cli.terminal import print_command, print_line, print_paragraph
from calmos_cache.common.arguments import expand_user
from calmos_cache.common.constants import RECIPES, SELECTION_METRICS
from calmos_cache.common.method_titles import METHOD_TITLES
from calmos_cache.common.precision import AUTO, Precision

_TRAINING_PRECISIONS = AUTO, Precision.FP32.value, Precision.BF16.value

_PROBE_METHODS = ", ".join(f"{name} = {title}" for name, title in METHOD_TITLES.items() if not name.startswith("ft"))
_PAPER_METHODS = "for ll, bl, ws, am and ft"

_out_option = click.option(
    "--out", required=True, metavar="DIR", help="Output directory. Its finished results are reused."
)
_target_option = click.option(
    "--target",
    metavar="NAMES",
    help="Targets of a multi-target corpus, such as SIG,BAK.  [default: all in probe, otherwise the primary one]",
)
_study_options = shared.combine_options(
    shared.cache,
    shared.name,
    click.option(
        "--protocol",
        type=click.Choice(["each", "pooled", "lodo"]),
        default="each",
        help="Train on each corpus alone, on all corpora pooled, or on all but one in turn (lodo: leave one dataset "
        "out).",
    ),
    click.option("--hold-out", multiple=True, metavar="NAMES", help="Corpora that lodo holds out.  [default: all]"),
    click.option("--unseen", multiple=True, metavar="CORPUS", help="Also test on all of this corpus. Repeatable."),
    click.option(
        "--where", multiple=True, metavar="CONDITION", help="Use only matching clips, such as language=en. Repeatable."
    ),
    click.option(
        "--recipe",
        type=click.Choice(RECIPES),
        default="default",
        help="Training settings. paper selects the published ones.",
    ),
    click.option(
        "--epochs",
        type=int,
        help="Maximum epoch count.  [default: 100; 500 for transformer, ft-transformer and vivit with --recipe paper]",
    ),
    click.option(
        "--lr", type=float, help=f"Peak learning rate.  [default: per method; 5e-5 {_PAPER_METHODS}, more on few clips]"
    ),
    click.option("--batch-size", type=int, help=f"Clips per step.  [default: per method; 64 {_PAPER_METHODS}]"),
    click.option(
        "--patience",
        type=int,
        help="Epochs without improvement before early stopping; 0 disables it.  "
        f"[default: per method; 20 {_PAPER_METHODS}]",
    ),
    click.option(
        "--select",
        type=click.Choice(SELECTION_METRICS),
        metavar="METRIC",
        help="Validation metric that selects the epoch, layer and method: mse (mean squared error), lcc (Pearson), "
        "srcc (Spearman) or ktau (Kendall), with the prefix system- for the system level.  "
        f"[default: per method; srcc {_PAPER_METHODS}]",
    ),
    click.option(
        "--precision",
        type=click.Choice(_TRAINING_PRECISIONS),
        help="Numeric precision of training.  [default: per recipe]",
    ),
    click.option("--seeds", default=1, help="Number of random seeds for each neural method."),
    click.option("--seed", default=0, help="First random seed."),
    click.option("--folds", type=int, metavar="K", help="Cross-validate with K folds, then refit on all clips."),
    shared.scale,
    shared.column,
    _target_option,
    shared.skip_missing,
    shared.device,
    shared.scheduler,
)


@click.command()
@click.argument("corpora", metavar="CORPUS...", nargs=-1)  # with none, the error lists the cached corpora
@click.option(
    "--backbone", metavar="NAMES", help="Backbones in the cache, comma-separated.  [default: all that cover the corpus]"
)
@_out_option
@click.option(
    "--method",
    metavar="NAMES",
    help=f"Comma-separated, from: {_PROBE_METHODS}.  "
    "[default: ridge, kernel, ll, bl, ws and am, if the cache has their features; with --from or --max-layer, those "
    "that accept it; with --head, none]",
)
@shared.heads
@shared.make_mapping_option("--baseline", "NAME=FILE", "Compare with another predictor's scores on the same clips.")
@click.option(
    "--linear-mapping", is_flag=True, help="Map baselines to the true scale with a line fitted to the validation clips."
)
@click.option("--from", "start", metavar="MODEL", help="Adapt this model, such as default, with linear and kernel.")
@click.option(
    "--max-layer", type=int, metavar="N", help="The last layer for linear, kernel, ws and --head.  [default: the last]"
)
@click.option("--layer", type=int, metavar="N", help="The layer that transformer reads.  [default: the last]")
@_study_options
def probe(**options: Any) -> None:
    """Train and evaluate MOS predictors from the cache alone.

    CORPUS is a name in the cache, or an edited table whose clips are cached.
    """
    from calmos_cache.cli.display import print_results

    print_results(
        calmos_cache.probe(**options), expand_user(options["out"]), click.get_current_context().meta["--head"]
    )


@click.command()
@shared.corpora
@shared.backbone
@_out_option
@click.option(
    "--head",
    type=click.Choice(["mean", "transformer"]),
    default="mean",
    help="mean is a small network on the time mean (method ft); transformer is two Transformer blocks (method "
    "ft-transformer).",
)
@click.option("--layer", type=int, metavar="N", help="Read this layer, and drop the blocks above.  [default: the last]")
@click.option("--from", "start", metavar="MODEL", help="Initialize the head from this model, which probe saved.")
@_study_options
def finetune(**options: Any) -> None:
    """Train a backbone together with a head.

    CORPUS is a table or directory, as for extract, since fine-tuning reads the audio.
    """
    from calmos_cache.cli.display import print_results

    print_results(calmos_cache.finetune(**options), expand_user(options["out"]))


@click.command()
@click.argument("pipeline")
@_out_option
@click.option("--data", metavar="DIR", help="Parent directory of the corpora.  [default: $CALMOS_DATA_DIR]")
@shared.make_mapping_option("--corpus", "NAME=PATH", "Path of one corpus.")
@shared.make_mapping_option("--backbone", "NAME=DIR", "Local weights for one backbone.")
@shared.cache
@click.option("--dry-run", is_flag=True, help="Print the plan and its disk usage, and write nothing.")
@click.option("--drop-frames", is_flag=True, help="Delete newly extracted frames after each backbone.")
@click.option("--epochs", type=int, help="Maximum epoch count, overriding the pipeline's.")
@_target_option
@shared.skip_missing
@shared.device
@shared.scheduler
def run(dry_run: bool, **options: Any) -> None:
    """Run or resume a pipeline: extract, probe and fine-tune.

    PIPELINE is a TOML file, or the name of a built-in pipeline, such as small or cal-mos-main.
    """
    from calmos_cache import pipelines
    from calmos_cache.cli.display import print_preview, print_results

    if dry_run:
        print_preview(pipelines.preview(**options))
    else:
        print_results(pipelines.run(**options), expand_user(options["out"]))


@click.command()
@click.option("--out", default="runs/demo", type=Path, metavar="DIR", help="Directory for the corpus and results.")
@click.option("--cache", metavar="DIR", help="Cache directory.  [default: a separate cache in --out]")
@click.option(
    "--backbone", metavar="NAMES", help="Pretrained speech models.  [default: wav2vec2-base-960h, a 380 MB download]"
)
@shared.device
def demo(out: Path, cache: str | None, backbone: str | None, device: str) -> None:
    """Extract and probe a small built-in corpus with synthetic scores."""
    from calmos_cache import extract, probe
    from calmos_cache.cli.display import print_results
    from calmos_cache.demo.corpus import BACKBONE, CORPUS_NAME, write_corpus

    out = expand_user(out)
    cache_directory = cache or out / "cache"
    table = write_corpus(out / CORPUS_NAME)
    # The generated audio can differ between library versions, and the default cache contains only the demo's labels.
    summaries = extract(table, backbone or BACKBONE, cache=cache_directory, frames=32, device=device, relabel=not cache)
    backbones = [f"{summary.backbone}@{summary.feature_set}" for summary in summaries]
    # Ten sentences give few steps per epoch, so the batches are smaller than the paper's.
    results = probe(CORPUS_NAME, backbones, cache=cache_directory, out=out, batch_size=16, epochs=30, device=device)
    print_results(results, out)
    print_line()
    directories = [out / CORPUS_NAME / system for system in ("clean", "echo-mild")]
    compare_arguments = [out / results.groups[0].best_record.model_path, *directories]
    print_command("compare two systems", "compare", *compare_arguments, *(["--backbone", backbone] if backbone else []))
    probe_arguments = ["--cache", cache_directory, "--method", "ridge,kernel", "--folds", 5, "--out", out / "folds"]
    print_command("cross-validate two methods", "probe", CORPUS_NAME, *probe_arguments)
    print_line()
    print_paragraph("These scores are synthetic: they are computed from the degradation, not rated by listeners.")
