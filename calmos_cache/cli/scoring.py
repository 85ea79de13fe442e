"""The commands that score audio with a saved model."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import calmos_cache
from calmos_cache.cli import options as shared
from calmos_cache.cli.terminal import print_line, print_paragraph
from calmos_cache.common.arguments import parse_names
from calmos_cache.common.errors import CalmosError, format_count

if TYPE_CHECKING:
    import polars as pl

    from calmos_cache.comparison.results import Comparison
    from calmos_cache.scoring.model import Model

_GATE_FAILURE_STATUS = 3  # click's errors use 1 and 2
_WORST_CLIP_COUNT = 3
_OUTPUT_FILE = click.Path(dir_okay=False, path_type=Path)
_OUTPUT_FORMATS = click.Choice(["csv", "answer"])
# Help for the fields of GateLimits, which is too slow to import here.
_LIMIT_HELP = {
    "margin": "Maximum drop in the mean score, in points.  [default: 0]",
    "max_clip_drop": "Maximum drop in one clip's score, in points.  [default: a quarter of the scale]",
    "max_loudness_change": "Maximum change in mean loudness, in loudness units (LU).  [default: 6]",
    "max_high_band_change": "Maximum change in mean energy above 8 kHz, in dB.  [default: 10]",
    "max_duration_change": "Maximum change in mean duration, as a fraction.  [default: 0.15]",
    "max_truncated_increase": "Maximum increase in the fraction of clips cut off during speech.  [default: 0.2]",
    "max_unfamiliar_increase": "Maximum increase in the fraction of unfamiliar clips.  [default: 0]",
    "max_distance_ratio": "Maximum distance of an unfamiliar clip from the training audio, as a multiple of the "
    "baseline's largest.  [default: 1.4]",
    "max_count_drop": "Maximum fractional drop in the clip count, if no file name is shared.  [default: 0]",
}
_LIMIT_FLAGS = {name: f"--{name.replace('_', '-')}" for name in _LIMIT_HELP}

_limit_options = shared.combine_options(
    *(click.option(flag, type=float, help=_LIMIT_HELP[name]) for name, flag in _LIMIT_FLAGS.items())
)
_model_options = shared.combine_options(
    click.option("--backbone", metavar="NAMES", help=shared.WEIGHTS_HELP),
    shared.heads,
    shared.cache,
    shared.make_precision_option("that of the model's training features"),
    click.option("--device", default="auto", help="cpu, mps or cuda:N. auto is the first usable GPU, else the CPU."),
)


@click.command()
@click.argument("model")
@click.argument("audio", nargs=-1, required=True)
@click.option("--out", type=_OUTPUT_FILE, help="Output file.  [default: stdout]")
@click.option(
    "--format",
    "output_format",
    type=_OUTPUT_FORMATS,
    default="csv",
    help="answer is the VoiceMOS Challenge's answer.txt: name,score without a header.",
)
@click.option("--timeline", type=_OUTPUT_FILE, help="Also write the score over time to this file: path,time,score.")
@click.option("--target", metavar="NAME", help="Score only this target of a multi-target model.  [default: all]")
@_model_options
def predict(
    audio: tuple[str, ...], out: Path | None, output_format: str, timeline: Path | None, **options: Any
) -> None:
    """Score audio with a saved model.

    It prints CSV: path,prediction,low,high,unfamiliar, or a score and its interval for each of several targets.
    MODEL is default or fast, a directory from a run's models/, or a Hugging Face id. AUDIO is files, directories,
    label tables or names of corpora in the cache.
    """
    from calmos_cache.scoring.output import write_scores

    model, backbones = calmos_cache.load_model(**options), parse_names(options["backbone"] or [])
    rows = write_scores(model, audio, backbones, out or partial(click.echo, nl=False), output_format, timeline)
    scores = rows.filter(rows["problem"].is_null())
    if out:
        print_line(f"Wrote the scores of {format_count(len(scores), 'clip')} to {out}.", err=True)
    _print_summary(model, scores)
    if error_count := _print_scoring_errors(rows):
        raise CalmosError(f"No score for {error_count:,} of {format_count(len(rows), 'clip')}.")


@click.command()
@click.argument("model")
@click.argument("directories", metavar="BASELINE DIRECTORY...", nargs=-1, required=True)
@click.option("--out", default="runs/compare", metavar="DIR", help="Directory for comparison.html, .json and .csv.")
@click.option("--no-audio", is_flag=True, help="Omit the worst clips' audio from the page.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
@click.option(
    "--fail-if-worse",
    is_flag=True,
    help="Apply the gate: exit with 3 if a system exceeds a limit below, or lacks clips.",
)
@click.option("--target", metavar="NAME", help="Target of a multi-target model.  [default: its primary target]")
@_limit_options
@_model_options
def compare(directories: tuple[str, ...], fail_if_worse: bool, as_json: bool, no_audio: bool, **options: Any) -> None:
    """Rank systems, one directory of audio each. The first is the baseline.

    Clips are paired by file name. The exit status is 0, or 3 for a failed gate, or 1 or 2 for an error.
    """
    options = {name: value for name, value in options.items() if value is not None}
    for name, flag in _LIMIT_FLAGS.items():
        if name in options and not fail_if_worse:
            raise click.UsageError(f"{flag} is a limit of the gate, and requires --fail-if-worse.")
    from calmos_cache.comparison.report import PAGE_NAME

    comparison = calmos_cache.compare(folders=directories, embed_audio=not no_audio, **options)
    if as_json:
        click.echo(comparison.to_json())
    else:
        _print_comparison(comparison)
        print_line(f"Page: {Path(options['out']) / PAGE_NAME}")
        if len(comparison.worst) and not no_audio:
            print_line("The page contains the worst clips' audio; --no-audio omits it.", err=True)
    error_count = _print_scoring_errors(comparison.clips)
    if fail_if_worse:
        _print_gate_result(comparison)
        if comparison.failures:
            click.get_current_context().exit(_GATE_FAILURE_STATUS)
    if error_count:
        raise CalmosError(f"The comparison excludes {format_count(error_count, 'clip')}.")


def _print_summary(model: "Model", scores: "pl.DataFrame") -> None:
    for columns, config in model.target_configs.items():
        label = f" of {columns.score}" if model.targets else ""
        if len(scores) > 1:
            mean = scores.get_column(columns.score).to_numpy().mean()
            print_line(f"Mean of {len(scores):,} scores{label}: {mean:.3f}.", err=True)
        if len(scores) and config.interval.radius is None:
            reason = config.interval.reason or "it had too few validation clips"
            print_line(f"This model gives no intervals{label}: {reason.rstrip('.')}.", err=True)
    if unfamiliar_count := int(scores["unfamiliar"].sum()):
        clips = format_count(unfamiliar_count, "clip")
        print_line(f"Out of distribution (the column unfamiliar), so scored unreliably: {clips}.", err=True)


def _print_scoring_errors(clips: "pl.DataFrame") -> int:
    """Print why each unscored clip failed, and return their count."""
    from calmos_cache.scoring.table import format_scoring_errors

    messages = format_scoring_errors(clips)
    for message in messages:
        print_line(message, err=True)
    return len(messages)


def _print_gate_result(comparison: "Comparison") -> None:
    print_line("The gate fails:" if comparison.failures else "The gate passes.", err=True)
    for failure in comparison.failures:
        print_line(f"  {failure}", err=True)
    possible_drop = max(-(row.low or 0) for row in comparison.baseline_differences.values())
    if not comparison.failures and possible_drop > comparison.margin:
        print_line(f"These clips cannot rule out a drop of up to {possible_drop:.3f}.", err=True)


def _print_comparison(comparison: "Comparison") -> None:
    from calmos_cache.cli.tables import format_estimate, print_columns
    from calmos_cache.comparison.statistics import NO_DIFFERENCE, TOO_FEW

    phrases = {NO_DIFFERENCE: "is not detectably different from", TOO_FEW: "has too few clips to be tested against"}
    for row in comparison.differences.filter(against=comparison.names[0]).to_dicts():
        verdict = phrases.get(row["verdict"], f"is {row['verdict']} than")
        difference = format_estimate(row, "difference", "", "+")
        print_paragraph(f"{row['system']} {verdict} the baseline, {row['against']}: {difference} points.")
    for message in comparison.clip_errors + comparison.notes:
        print_paragraph(message)
    print_line()
    headings = {"mean": "Mean score", "low": "95% interval", "clips": "Clips"}
    print_columns(comparison.systems, ".3f", rank="Rank", system="System", **headings)
    headings = {"difference": "Difference", "low": "95% interval", "pairs": "Paired", "verdict": "Verdict"}
    print_columns(comparison.differences, "+.3f", system="System", against="Against", **headings)
    if len(worst_clips := comparison.worst.group_by("system", maintain_order=True).head(_WORST_CLIP_COUNT)):
        print_columns(worst_clips, ".2f", system="System", name="Worst clips", prediction="Score", change="Change")
    headings = {
        "loudness": "Loudness, LUFS",
        "duration": "Seconds",
        "high_band": "Above 8 kHz, dB",
        "sample_rates": "Sample rate",
    }
    print_columns(comparison.audio, ".1f", system="Medians", **headings)
