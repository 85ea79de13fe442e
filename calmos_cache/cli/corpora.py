"""The commands that read a corpus's label table and train nothing."""

import sys
from pathlib import Path
from typing import Any

import click

import calmos_cache
from calmos_cache.cli import options as shared
from calmos_cache.cli.terminal import format_bytes, print_command, print_line
from calmos_cache.common.constants import FRAME_DTYPES
from calmos_cache.common.errors import format_count

_table_options = shared.combine_options(shared.cache, shared.name, shared.scale, shared.column)
_revision_options = shared.combine_options(
    click.option(
        "--target", metavar="NAMES", help="Score columns or rating dimensions to store, such as SIG,BAK,OVRL."
    ),
    click.option("--split-by", metavar="COLUMN", help="Group clips by this column when generating a split."),
    click.option(
        "--others", type=click.Choice(["keep", "drop"]), help="Keep or drop the cached clips that the table omits."
    ),
)


@click.command()
@shared.corpora
@shared.backbone
@_table_options
@shared.make_precision_option("bf16 if the hardware supports it, else fp32")
@click.option(
    "--frames",
    default="all",
    metavar="all|N|none",
    help="Frames to store per clip, besides their means. Of the built-in methods, only am, transformer and vivit "
    "read frames.",
)
@click.option(
    "--frame-layers", default="all", metavar="LAYERS", help="Layers whose frames are stored, such as last, 0-12 or 3,9."
)
@click.option("--frame-dtype", type=click.Choice(FRAME_DTYPES), default="float16", help="Data type of stored frames.")
@click.option("--relabel", is_flag=True, help="Also apply the table's changes to cached labels and audio.")
@_revision_options
@shared.skip_missing
@click.option("--dry-run", is_flag=True, help="Print clips, hours and bytes, and write nothing.")
@shared.device
@click.option("--part", default="1/1", metavar="I/N", help="Encode only part I of N equal parts, counted from 1.")
@shared.scheduler
def extract(**options: Any) -> None:
    """Encode audio into the cache.

    CORPUS is a table of path,mos[,system,split], a directory in a published layout, or a directory of audio.
    """
    verb = "would encode" if options["dry_run"] else "encoded"
    for summary in calmos_cache.extract(**options):
        details = f" in {summary.precision} ({summary.audio_seconds / 3600:.2f} h, {format_bytes(summary.bytes)})"
        print_line(
            f"{summary.backbone}@{summary.feature_set[:8]}: {verb} {format_count(summary.encoded, 'clip')}"
            f"{details if summary.encoded else ''}; {summary.cached:,} already cached."
        )
    if sys.stdout.isatty() and not options["dry_run"] and options["part"] == "1/1":  # a script gets only the summary
        _print_probe_command(options["corpora"], options["name"], options["cache"])


def _print_probe_command(corpora: tuple[str, ...], name: str | None, cache: str | None) -> None:
    from calmos_cache.corpora.reader import get_corpus_name

    revisions = [calmos_cache.open_cache(cache).load_revision(name or get_corpus_name(path)) for path in corpora]
    if names := [revision.name for revision in revisions if revision.clips["mos"].is_not_null().any()]:
        cache_arguments = ["--cache", cache] if cache else []
        print_command("train and test predictors", "probe", *names, *cache_arguments, "--out", Path("runs", names[0]))


@click.command()
@click.argument("table")
@_table_options
@_revision_options
def relabel(**options: Any) -> None:
    """Replace a cached corpus's labels with a table's. No audio is needed."""
    print_line(calmos_cache.relabel(**options))
