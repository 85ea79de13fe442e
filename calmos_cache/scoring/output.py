"""The outputs of predict: CSV or a VoiceMOS challenge's answer.txt, and the timeline. None replaces an input."""

import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import polars as pl

from calmos_cache.audio.recordings import Segment
from calmos_cache.common.arguments import resolve_path
from calmos_cache.common.errors import CalmosError, escape_control_characters, format_truncated_list
from calmos_cache.common.files import write_atomically
from calmos_cache.common.outputs import open_output_file
from calmos_cache.corpora.layouts import find_tables
from calmos_cache.corpora.tables import write_csv
from calmos_cache.models.composite import find_target_directories
from calmos_cache.models.serialization import BACKBONE_DIRECTORY, CONFIG_FILE, LANDMARKS_FILE, WEIGHTS_FILE
from calmos_cache.scoring.inputs import Clip, find_clips
from calmos_cache.scoring.model import Model
from calmos_cache.scoring.timeline import create_timeline_table

_DECIMALS = 6
_OUTPUT_HEADER = re.compile(rb"path,(prediction|time,score|([^,\n]+),\2_low,)")


def write_scores(
    model: Model,
    audio: Sequence[str],
    backbones: list[str],
    out: Path | Callable[[str], None],
    output_format: str,
    timeline_path: Path | None = None,
) -> pl.DataFrame:
    """Score `audio`, and return every clip's row. `out` is a file, or a function that prints to a terminal."""
    clips = find_clips(audio, None, model.cache)
    score_names = [columns.score for columns in model.target_configs]
    format_scores = partial(_format_answer, score_names) if output_format == "answer" else format_csv
    if output_format == "answer":
        _get_answer_names(clip.name for clip in clips)  # validate before scoring
    if timeline_path and not callable(out) and resolve_path(out).resolve() == resolve_path(timeline_path).resolve():
        raise CalmosError(f"--out and --timeline are the same file, {out}. Pass two files.")
    with ExitStack() as stack:

        def open_output(path: Path, option: str) -> Path:
            input_paths = _iterate_input_paths(model, audio, backbones, clips)
            return stack.enter_context(open_output_file(path, "predict", input_paths, option))

        output = out if callable(out) else open_output(out, "--out")
        if timeline_path:
            timeline_path = open_output(timeline_path, "--timeline")
            rows, _, timelines = model.score_timelines(clips)
            if any(timelines):
                _write_text(timeline_path, format_csv(create_timeline_table(clips, timelines)))
        else:
            rows = model.score_clips(clips).table
        scores = rows.filter(pl.col("problem").is_null()).drop("problem")
        if callable(output):
            escaped_paths = pl.Series(map(escape_control_characters, scores["path"]), dtype=pl.String)
            output(format_scores(scores.with_columns(path=escaped_paths)))
        elif len(scores):
            _write_text(output, format_scores(scores))
    return rows


def _write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")


def format_csv(table: pl.DataFrame) -> str:
    text = io.StringIO()
    write_csv(table.with_columns(pl.col(pl.Float64).round(_DECIMALS)), text)
    return text.getvalue()


def _format_answer(score_names: list[str], scores: pl.DataFrame) -> str:
    """Return a line of file name and scores for each clip. A scorer matches the names, so formulas are not escaped."""
    names = pl.Series("path", _get_answer_names(scores["path"]), dtype=pl.String)
    columns = [scores.get_column(name).round(_DECIMALS) for name in score_names]
    return pl.DataFrame([names, *columns]).write_csv(include_header=False)


def _get_answer_names(paths: Iterable[str]) -> list[str]:
    names = [Path(path).name for path in paths]
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise CalmosError(
            f"--format answer omits directories, and several files are called {format_truncated_list(duplicates, 3)}. "
            "Score one directory at a time, or pass --format csv."
        )
    if invalid_names := [name for name in names if escape_control_characters(name) != name]:
        raise CalmosError(
            f"--format answer cannot represent the control characters in {format_truncated_list(invalid_names, 3)}. "
            "Rename the files, or pass --format csv."
        )
    return names


def _iterate_input_paths(model: Model, audio: Sequence[str], backbones: list[str], clips: list[Clip]) -> Iterator[Path]:
    """Yield the audio, model, backbone and cache files, and the label tables that are not earlier outputs."""
    yield from map(Path, audio)
    for directory in filter(Path.is_dir, map(resolve_path, audio)):
        with suppress(CalmosError, OSError):
            yield from (path for path in find_tables(directory) if not _OUTPUT_HEADER.match(path.read_bytes()))
    yield from (clip.source for clip in clips if isinstance(clip.source, Path))
    yield from (clip.source.path for clip in clips if isinstance(clip.source, Segment))
    model_directories = [model.directory, *find_target_directories(model.directory).values()]
    member_directories = [member.directory for member in model.members]
    for directory in model_directories + member_directories:
        yield from (directory / name for name in (CONFIG_FILE, WEIGHTS_FILE, LANDMARKS_FILE))
    for directory in (*(path / BACKBONE_DIRECTORY for path in member_directories), *map(resolve_path, backbones)):
        yield from (path for path in directory.glob("*") if path.suffix in (".json", ".safetensors", ".bin"))
    if model.cache:
        yield from (path for name in ("corpora", "features") for path in (model.cache.root / name).rglob("*.*"))
