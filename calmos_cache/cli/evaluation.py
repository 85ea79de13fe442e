"""The command that scores and compares predictions from any source."""

from typing import Any

import click

from calmos_cache.cli import options as shared
from calmos_cache.cli.terminal import print_command, print_line
from calmos_cache.common.arguments import expand_user


@click.command()
@click.argument("predictions", metavar="[NAME=]PREDICTIONS...", nargs=-1, required=True)
@click.option(
    "--labels", metavar="CORPUS", help="The true scores: a label table, a corpus directory, or a corpus in the cache."
)
@click.option("--out", metavar="DIR", help="Write results.csv here; for named or several predictors, a report too.")
@click.option(
    "--target", metavar="NAMES", help="Targets to score.  [default: those with a column, else the primary one]"
)
@click.option(
    "--linear-mapping",
    is_flag=True,
    help="Map predictions to the true scale with a line fitted to the validation clips.",
)
@click.option("--allow-partial", is_flag=True, help="Evaluate a split even if some of its clips have no prediction.")
@shared.combine_options(shared.cache, shared.name, shared.scale, shared.column)
def evaluate(predictions: tuple[str, ...], **options: Any) -> None:
    """Evaluate predictions against listeners' ratings, and compare predictors on the same clips.

    PREDICTIONS is probe's predictions.csv, a table of the SHEET toolkit, a challenge's answer.txt, or any table of
    id,prediction. Without --labels it must also contain the true scores.
    """
    from calmos_cache.cli.evaluation_display import print_evaluation
    from calmos_cache.evaluation.evaluate import EvaluationOptions, is_comparison, run_evaluation
    from calmos_cache.evaluation.reader import parse_sources

    sources = parse_sources(predictions)
    print_evaluation(run_evaluation(sources, EvaluationOptions(**options)), is_comparison(sources))
    if options["out"]:
        output_directory = expand_user(options["out"])
        print_line()
        if is_comparison(sources):
            print_line(f"Report: {output_directory / 'report.html'}")
        else:
            print_line(f"Results: {output_directory / 'results.csv'}")
        print_command("write LaTeX tables and PDF figures", "report", output_directory)
