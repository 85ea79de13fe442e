"""Label tables, published layouts and plain directories, each read into one validated table of clips."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from calmos_cache.common.arguments import StrPath, expand_user
from calmos_cache.common.errors import CalmosError, format_truncated_list
from calmos_cache.common.progress import log
from calmos_cache.corpora.columns import Labels, read_labels
from calmos_cache.corpora.layouts import DATA_DIRECTORY, SINGMOS_PRO_LABELS, find_tables, read_singmos_pro
from calmos_cache.corpora.names import list_audio, normalize_path
from calmos_cache.corpora.ratings import Scale, aggregate_ratings
from calmos_cache.corpora.splits import create_validation_split, infer_file_split
from calmos_cache.corpora.target_columns import TargetRequest
from calmos_cache.corpora.targets import (
    ALL_SCORES,
    find_target,
    get_score_columns,
    parse_targets,
    select_primary_target,
)

DEFAULT_SCALE = (1.0, 5.0)


@dataclass(frozen=True)
class TableOptions:
    """How to read a label table: --scale, --column, --split-by, --name and --target."""

    scale: Scale | None = None
    columns: Mapping[str, str] | None = None
    split_by: str | None = None
    name: str | None = None
    targets: str | Iterable[str] | None = None  # a list, or comma-separated names
    # Those of the cached corpus, which replace a published layout's. None if it has no labels.
    cached_targets: tuple[str, ...] | None = None

    def format_arguments(self) -> list[str]:
        """Return the command-line options, except --name."""
        arguments = [f"--column={column}={header}" for column, header in (self.columns or {}).items()]
        if self.scale:
            arguments += ["--scale", *(f"{limit:g}" for limit in self.scale)]
        if self.split_by:
            arguments += ["--split-by", self.split_by]
        if targets := parse_targets(self.targets):
            arguments += ["--target", ",".join(targets)]
        return arguments

    def create_target_request(self) -> TargetRequest | None:
        """Return the targets to read, in their cached spellings, or None for those of a published layout."""
        if names := parse_targets(self.targets):
            return TargetRequest(tuple(find_target(name, self.cached_targets or ()) or name for name in names), True)
        return None if self.cached_targets is None else TargetRequest(self.cached_targets)


@dataclass(frozen=True)
class Corpus:
    """`clips` has `id`, `file` (null if the audio is missing), and what the source gives of `mos`, `variance`,
    `ratings`, `system`, `split`, `language`, `kind`, `corpus` and `group` (the column that --split-by names).

    A table of segments adds `start` and `end` in seconds: a null `end` is the file's end, and both are null for an
    entire file. Each of `targets` but the primary one adds the columns of `get_score_columns`.
    """

    source: Path  # the table or directory, for messages
    clips: pl.DataFrame
    scale: Scale
    targets: tuple[str, ...] = ()  # empty if the table has one unnamed score
    primary_target: str | None = None

    @property
    def name(self) -> str:
        return get_corpus_name(self.source)


def get_corpus_name(source: StrPath) -> str:
    return normalize_path(_get_root(expand_user(source)).name).replace("@", "-")


def read_corpus(source: StrPath, options: TableOptions | None = None, needs_audio: bool = True) -> Corpus:
    """Read the labels and find the audio, but open none of it.

    Without `needs_audio`, the directories below a single table are not searched: it may be in a home directory.
    """
    source, options = expand_user(source), options or TableOptions()
    scale = options.scale
    if scale and not -math.inf < scale[0] < scale[1] < math.inf:
        raise CalmosError(f"--scale cannot be {scale[0]:g} {scale[1]:g}. Give the lowest score, then the highest.")
    if not source.exists():
        raise CalmosError(f"{source} does not exist. Give a label table or a directory of audio.")
    root = _get_root(source)
    paths = find_tables(root) if source.is_dir() else [source]
    request = options.create_target_request()
    tables = [_read_layout_table(path, options, request, has_siblings=len(paths) > 1) for path in paths]
    targets = tuple(dict.fromkeys(target for table in tables for target in table.targets))
    primary_target = select_primary_target(targets) if targets else None
    if request and request.is_required and not targets:
        raise CalmosError(
            f"{source} has no table with the targets {format_truncated_list(request.names)}. Omit --target."
        )
    if source.is_dir():
        log.info("%s: labels from %s.", source, format_truncated_list((path.name for path in paths), 6) or "no table")
    schema = tables[0].schema if tables else None
    if schema:
        log.info("%s: read %s as %s.", root.name, paths[0].name, schema.title)
    low, high = scale or (schema and schema.scale) or DEFAULT_SCALE
    if tables:
        search = needs_audio or source.is_dir() or bool(schema and schema.split_by_directory)
        clips = _aggregate_tables(
            tables, root, (low, high), search, sorted(targets, key=lambda name: name != primary_target)
        )
    else:
        clips = pl.DataFrame(list(list_audio(root).items()), {"id": pl.String, "file": pl.String}, orient="row")
    if clips.is_empty():
        raise CalmosError(f"{source} contains no clips. Give a label table or a directory of audio.")
    for target in targets:
        if not clips[get_score_columns(target, primary_target)["mos"]].count() and options.targets:
            raise CalmosError(f"{source}: every score of the target {target} is missing. Remove it from --target.")
    if len(targets) > 1:
        log.info("%s: the targets are %s.", root.name, ", ".join(targets))
    if schema and schema.split_by_directory and "split" not in clips.columns and clips["file"].is_not_null().any():
        by_directory = pl.col("id").str.extract("(train|test)/[^/]+$")
        clips = clips.with_columns(split=by_directory, name=pl.col("id").str.extract("([^/]+)$"))
        clips = create_validation_split(clips, "name").drop("name")
    return Corpus(source, clips, (float(low), float(high)), targets, primary_target)


def _get_root(source: Path) -> Path:
    directory = Path(os.path.abspath(source))  # noqa: PTH100 (a symbolic link keeps its name)
    if not directory.is_dir():
        return directory.parent
    return directory.parent if directory.name == DATA_DIRECTORY and (directory / "sets").is_dir() else directory


def _read_layout_table(path: Path, options: TableOptions, request: TargetRequest | None, has_siblings: bool) -> Labels:
    if path.as_posix().endswith(SINGMOS_PRO_LABELS):
        return read_singmos_pro(path)
    labels = read_labels(path, options.columns or {}, options.split_by and options.split_by.lower(), request)
    has_split = "split" in labels.rows.columns and not (labels.schema and labels.schema.split)
    if has_siblings and not has_split and (split := infer_file_split(path)):
        return labels._replace(rows=labels.rows.with_columns(split=pl.lit(split)))
    return labels


def _aggregate_tables(tables: list[Labels], root: Path, scale: Scale, search: bool, targets: list[str]) -> pl.DataFrame:
    """Where a split comes both as single ratings and as means, the ratings are used and the means must agree.

    `targets` begin with the primary one, whose scores are also those of a table without targets.
    """

    def aggregate_frames(frames: list[pl.DataFrame]) -> pl.DataFrame:
        rows = pl.concat(frames, how="diagonal_relaxed")
        return aggregate_ratings(rows, root, scale, tables[0].schema is not None, search, targets)

    def infer_split(rows: pl.DataFrame) -> str | None:
        return infer_file_split(Path(rows["source"][0])) if len(rows) else None

    rated_splits = {infer_split(table.rows) for table in tables if "listener" in table.rows.columns} - {None}
    primary_frames, mean_frames = list[pl.DataFrame](), list[pl.DataFrame]()
    for table in tables:
        rows = table.rows.with_columns(target=pl.lit(targets[0])) if targets and not table.targets else table.rows
        is_redundant = "listener" not in rows.columns and infer_split(rows) in rated_splits
        (mean_frames if is_redundant else primary_frames).append(rows)
    clips = aggregate_frames(primary_frames)
    for rows in mean_frames:
        means = aggregate_frames([rows])
        joined = clips.filter(split=infer_split(rows)).join(means, on="id", how="full", coalesce=True, suffix="#mean")
        columns = [name for name in means.select(ALL_SCORES).columns if means[name].count()]
        pairs = [(pl.col(name), pl.col(f"{name}#mean")) for name in columns]
        differs = [((rated - mean).abs() > 0.006).fill_null(rated.ne_missing(mean)) for rated, mean in pairs]
        differing = joined.filter(pl.any_horizontal(pl.lit(False), *differs))
        if ids := format_truncated_list(differing["id"].sort(), 3):
            source = rows["source"][0]
            raise CalmosError(f"{source} and the single ratings beside it disagree on {ids}. Remove the outdated file.")
    return clips
