"""The command that redraws saved results."""

import click

import calmos_cache
from calmos_cache.cli.terminal import print_line
from calmos_cache.common.arguments import expand_user
from calmos_cache.common.errors import format_count


@click.command()
@click.argument("directory", metavar="DIR")
def report(directory: str) -> None:
    """Write LaTeX tables and PDF figures, and redraw report.html.

    DIR is the --out of probe, finetune, run or evaluate. Only its saved results are read, and none changes.
    """
    files = calmos_cache.report(directory)
    output_directory = expand_user(directory)
    print_line(f"Report: {output_directory / files.page.name}")
    print_line(f"{format_count(len(files.tables), 'LaTeX table')} in {output_directory / 'tables'}")
    print_line(f"{format_count(len(files.figures), 'PDF figure')} in {output_directory / 'figures'}")
    example = files.tables[0].relative_to(files.page.parent).as_posix()
    print_line(rf"In a paper: \usepackage{{booktabs,graphicx}}, then \input{{{example}}}")
