"""The commands that inspect, verify, prune and transfer a cache."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

import calmos_cache
from calmos_cache.cli import options as shared
from calmos_cache.cli.terminal import format_bytes, print_line
from calmos_cache.common.errors import CalmosError, format_count

if TYPE_CHECKING:
    from calmos_cache.store.inventory import CorpusEntry, FeatureSetEntry, Inventory
    from calmos_cache.store.transfer import Transfer

_backbone_option = click.option("--backbone", metavar="NAMES", help="Only these backbones' features.")
_transfer_options = shared.combine_options(
    click.argument("url"),
    shared.cache,
    click.option("--corpus", metavar="NAMES", help="Only these corpora."),
    _backbone_option,
    click.option("--frames", is_flag=True, help="Also copy frames, which am, transformer and vivit read."),
    click.option("--dry-run", is_flag=True, help="Print the files and bytes to transfer, and write nothing."),
)


@click.command()
@click.argument("url", required=False)
@shared.cache
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def ls(url: str | None, cache: str | None, as_json: bool) -> None:
    """List the cache's corpora and features, with their sizes.

    With URL, list that remote cache instead, as push and pull name it. Only its indexes are downloaded.
    """
    from calmos_cache.cli.tables import print_table
    from calmos_cache.store.cache import get_cache_root

    if url is not None and (cache is not None or not url):
        raise click.UsageError("Pass either a non-empty URL or --cache: ls lists one cache.")
    inventory = calmos_cache.list_cache(url or get_cache_root(cache))
    if as_json:
        click.echo(json.dumps(inventory, indent=2))
        return
    corpora = inventory["corpora"]
    print_line(f"Total: {format_bytes(inventory['bytes'])} in {inventory['location']}")
    print_line()
    headings = ["Corpus", "Revision", "Clips", "Labelled", "Hours", "Scale", "Train/val/test", "Split", "Size"]
    headings += ["Targets"] * any(corpus["targets"] for corpus in corpora)
    print_table(headings, map(_format_corpus_row, corpora))
    print_line()
    sizes = {
        (corpus["name"], entry["id"], kind): byte_count
        for corpus in corpora
        for entry in corpus["feature_sets"]
        for kind, byte_count in entry["tiers"].items()
    }
    headings = ["Features", "Layers × width", "Tier", "Size", "Corpus", "Clips covered", "Hours", "Corpus size"]
    print_table(headings, (row for entry in inventory["feature_sets"] for row in _format_tier_rows(entry, sizes)))
    for note in [*_describe_total(inventory), *inventory["notes"]]:
        print_line(f"Note: {note}")


def _describe_total(inventory: "Inventory") -> Iterator[str]:
    """Explain why the corpora's sizes do not sum to the total."""
    if inventory["shared_bytes"]:
        yield (
            f"{format_bytes(inventory['shared_bytes'])} of features is of audio that several corpora share. "
            "It counts in full for each of them, and once in the total."
        )
    if inventory["other_bytes"] > inventory["bytes"] / 100:
        yield (
            f"{format_bytes(inventory['other_bytes'])} of the total is in no corpus: dropped or unlisted clips, "
            "or corrupt, temporary or unrelated files."
        )


def _format_corpus_row(corpus: "CorpusEntry") -> list[str]:
    cells = [text.format(**corpus) for text in ("{name}", "{revision:.8}", "{clips:,}", "{labelled:,}", "{hours:.2f}")]
    if split_by := corpus["split_by"]:
        cells += ["{:g} to {:g}".format(*corpus["scale"]), "{train:,}/{val:,}/{test:,}".format(**corpus["splits"])]
        cells.append(split_by if split_by == "given" else f"by {split_by}")
    else:
        cells += [""] * 3
    cells.append(format_bytes(corpus["bytes"]))
    return [*cells, ", ".join(corpus["targets"])] if corpus["targets"] else cells


def _format_tier_rows(feature_set: "FeatureSetEntry", sizes: dict[tuple[str, str, str], int]) -> Iterator[list[str]]:
    """Yield a row for each tier and corpus. `sizes` is keyed by corpus, feature set id and tier kind."""
    label, shape = "{name}@{id:.8}".format(**feature_set), "{layers} × {width}".format(**feature_set)
    for tier in feature_set["tiers"]:
        tier_cells = [label, shape, tier["kind"], format_bytes(tier["bytes"])]
        if not tier["corpora"]:
            yield tier_cells
        for corpus in tier["corpora"]:
            cells = [text.format(**corpus) for text in ("{name}", "{covered:,} of {clips:,}", "{hours:.2f}")]
            size = sizes.get((corpus["name"], feature_set["id"], tier["kind"]), 0)
            yield [*tier_cells, *cells, format_bytes(size)]
            tier_cells = [""] * len(tier_cells)  # only a tier's first row describes the tier


@click.command()
@shared.cache
def verify(cache: str | None) -> None:
    """Check every file against its digests, and list the invalid ones.

    Corrupt shards are quarantined, so that the next extract or pull replaces them.
    """
    report = calmos_cache.verify(cache)
    if report.faults:
        print_line(f"Found {format_count(len(report.faults), 'invalid file')}:", err=True)  # stdout lists them
        for path, reason in report.faults.items():
            print_line(f"{path}: {reason}")
        raise CalmosError(
            "Verification failed. Restore each corrupt file from a copy, or with extract or pull (add --frames for "
            "frames). The owner of an unreadable file can run chmod g+rX on it."
        )
    size = format_bytes(report.byte_count)
    print_line(f"Found no corruption in the indexes and {format_count(report.shard_count, 'shard')} ({size}).")


@click.command()
@shared.cache
@click.option("--corpus", metavar="NAMES", help="Only these corpora. NAME@ID is one superseded revision.")
@click.option("--old-revisions", is_flag=True, help="Only their superseded revisions, with the dropped clips.")
@_backbone_option
@click.option("--frames", is_flag=True, help="Only frames. Means are retained.")
@click.option("--yes", "-y", is_flag=True, help="Skip the confirmation prompt.")
def rm(yes: bool, **options: Any) -> None:
    """Remove corpora, backbones' features, or frames.

    Each option narrows the selection. Clips that another corpus uses are retained, as are a corpus's labels if
    --backbone or --frames is given.
    """
    removal = calmos_cache.plan_removal(**options)
    heading = f"This frees about {format_bytes(removal.byte_count)} in {removal.root}."
    print_line("There is nothing to remove." if removal.is_empty else heading)
    for line in removal.summary_lines:
        print_line(line)
    if not removal.is_empty and (yes or click.confirm("Continue?", abort=True, err=True)):
        print_line(f"Freed {format_bytes(removal.carry_out())}.")


@click.command()
@_transfer_options
@click.option("--history", is_flag=True, help="Also send dropped clips, and the revisions that list them.")
@click.option("--repair", is_flag=True, help="Verify the remote's copies, and replace those that are corrupt.")
def push(**options: Any) -> None:
    """Upload the cache files that are missing at URL.

    URL is a directory, s3://bucket/prefix, sftp://user@host/path, or any other fsspec URL.
    """
    _print_transfer("push", "to", calmos_cache.push(**options), options["dry_run"])


@click.command()
@_transfer_options
def pull(**options: Any) -> None:
    """Download the files that are missing or corrupt in the cache.

    URL is a directory, s3://bucket/prefix, sftp://user@host/path, or any other fsspec URL.
    """
    _print_transfer("pull", "from", calmos_cache.pull(**options), options["dry_run"])


def _print_transfer(command: str, preposition: str, transfer: "Transfer", dry_run: bool) -> None:
    verb = f"Would {command}" if dry_run else f"{command.capitalize()}ed"
    hint = " Means only: pass --frames to include the frames." if transfer.has_omitted_frames else ""
    amount = _format_amount(list(transfer.file_sizes.values()))
    print_line(f"{verb} {amount} {preposition} {transfer.remote}; {transfer.present_count:,} already present.{hint}")
    if dry_run:
        sizes_by_directory = defaultdict(list)
        for path, size in transfer.file_sizes.items():
            sizes_by_directory[path.rpartition("/")[0]].append(size)
        for directory, sizes in sizes_by_directory.items():
            print_line(f"  {directory}/: {_format_amount(sizes)}")


def _format_amount(file_sizes: list[int]) -> str:
    return f"{format_count(len(file_sizes), 'file')} ({format_bytes(sum(file_sizes))})"
