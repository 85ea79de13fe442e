"""webMUSHRA's result files. They name a trial and a stimulus, and the test's YAML configuration has the audio path."""

from collections.abc import Iterator
from pathlib import Path

import polars as pl

from calmos_cache.common.errors import CalmosError, format_count, format_error_list, format_truncated_list
from calmos_cache.common.progress import log
from calmos_cache.corpora.names import is_visible, normalize_path
from calmos_cache.corpora.published import AUDIO_PATH, STIMULUS_NAME
from calmos_cache.corpora.tables import LINE_COLUMN, Table

_GENERATED_ANCHORS = ("anchor35", "anchor70")  # filtered in the browser, so they have no file
_TRAINING_TRIAL = r"(?i)(^|[^a-z])(training|practice)"
_MAX_CONFIG_BYTES = 5_000_000

_Stimulus = tuple[str, str, str]  # trial id, stimulus name, audio path


def resolve_stimuli(table: Table, rows: pl.DataFrame, stimulus_column: str) -> pl.DataFrame:
    """Add AUDIO_PATH and STIMULUS_NAME, and drop the rows of training trials and generated anchors."""
    trial, stimulus = pl.col("trial_id"), pl.col(stimulus_column)
    is_training = trial.str.contains(_TRAINING_TRIAL).fill_null(False)
    rows = _drop_rows(table, rows, is_training & ~is_training.all(), "training trials")
    if "path" in table.header:
        return rows.with_columns(pl.col("path").alias(AUDIO_PATH), stimulus.alias(STIMULUS_NAME))
    test_ids = set(rows["session_test_id"].drop_nulls()) if "session_test_id" in table.header else set()
    stimuli = _find_stimuli(table.path.absolute().parent, test_ids)
    if not stimuli:
        message = "no webMUSHRA configuration beside it or in configs/ has its testId"
        log.warning("%s: %s. Each clip is assumed to be TRIAL_ID/STIMULUS.wav.", table.path, message)
        rows = _drop_rows(table, rows, stimulus.is_in(_GENERATED_ANCHORS), "generated anchors, which have no file")
        return rows.with_columns(pl.format("{}/{}", trial, stimulus).alias(AUDIO_PATH), stimulus.alias(STIMULUS_NAME))

    paths = pl.DataFrame(stimuli, ["trial_id", stimulus_column, AUDIO_PATH], orient="row").unique(maintain_order=True)
    paths = paths.join(rows, on=["trial_id", stimulus_column], how="semi", maintain_order="left")
    _require_distinct_trials(table, paths, stimulus_column)
    # A file under two names, such as the hidden reference and a natural condition, is one clip.
    paths = paths.with_columns(stimulus.first().over(AUDIO_PATH).alias(STIMULUS_NAME))
    rows = rows.join(paths, on=["trial_id", stimulus_column], how="left", maintain_order="left")
    is_unresolved = pl.col(AUDIO_PATH).is_null()
    is_anchor = is_unresolved & stimulus.is_in(_GENERATED_ANCHORS)
    rows = _drop_rows(table, rows, is_anchor, "generated anchors, which have no file")
    if unresolved := rows.filter(is_unresolved).select(LINE_COLUMN, trial, stimulus).rows():
        heading = f"{table.path} rates stimuli that are not in its webMUSHRA configuration:"
        lines = ("line {}: trial {}, stimulus {}".format(*row) for row in unresolved)
        raise CalmosError(format_error_list(heading, lines))
    return rows


def _drop_rows(table: Table, rows: pl.DataFrame, condition: pl.Expr, description: str) -> pl.DataFrame:
    remaining = rows.remove(condition)
    if dropped_count := len(rows) - len(remaining):
        log.warning("%s: left out %s of %s.", table.path.name, format_count(dropped_count, "rating"), description)
    return remaining


def _require_distinct_trials(table: Table, paths: pl.DataFrame, stimulus_column: str) -> None:
    for trial_id, name, _ in paths.filter(pl.struct("trial_id", stimulus_column).is_duplicated()).head(1).rows():
        raise CalmosError(
            f"{table.path}: the webMUSHRA configurations give trial {trial_id}, stimulus {name} several files. "
            "Keep only the configuration that was used, and give each page a unique id."
        )
    trials = paths.group_by("trial_id", maintain_order=True).agg(pl.col(AUDIO_PATH).unique().sort())
    for trial_ids in trials.group_by(AUDIO_PATH, maintain_order=True).agg("trial_id")["trial_id"]:
        if len(trial_ids) > 1:
            raise CalmosError(
                f"{table.path}: the trials {format_truncated_list(trial_ids)} rate the same files, perhaps on "
                "different dimensions. Keep the rows of one or, if they are repetitions, give them one trial_id."
            )


def _find_stimuli(directory: Path, test_ids: set[str]) -> list[_Stimulus]:
    """webMUSHRA writes ROOT/results/TEST_ID/mushra.csv, and reads ROOT/configs/*.yaml, whose paths start at ROOT."""
    roots = [directory, *directory.parents[:2]]
    for config_directory in [directory, *(root / "configs" for root in roots)]:
        stimuli: list[_Stimulus] = []
        for config_path in sorted(config_directory.glob("*.y*ml")):
            config = _read_config(config_path)
            if "testId" in config and (not test_ids or str(config["testId"]) in test_ids):
                stimuli += _iterate_stimuli(config.get("pages"))
        if stimuli:
            default_root = config_directory if config_directory == directory else config_directory.parent
            _, _, first_path = stimuli[0]
            root = next((root for root in [default_root, *roots] if (root / first_path).exists()), default_root)
            # A path from the table's directory can still be matched to audio that was moved.
            prefix = "" if root == directory else f"{root.as_posix()}/"
            return [(trial_id, name, prefix + path) for trial_id, name, path in stimuli]
    return []


def _read_config(path: Path) -> dict[str, object]:
    import yaml

    if not is_visible(path.name) or path.stat().st_size > _MAX_CONFIG_BYTES:
        return {}
    try:
        config = yaml.load(path.read_bytes(), yaml.BaseLoader)  # every scalar stays text: 007, no
    except (yaml.YAMLError, RecursionError) as error:
        log.warning("Skipped %s, which is not valid YAML: %s", path, " ".join(str(error).split())[:200])
        return {}
    return config if isinstance(config, dict) else {}


def _iterate_stimuli(pages: object) -> Iterator[_Stimulus]:
    """Pages nest in lists, for random order. YAML aliases can make these cyclic."""
    stack, visited = [pages], set()
    while stack:
        page = stack.pop()
        if id(page) in visited:
            continue
        visited.add(id(page))
        if isinstance(page, list):
            stack += reversed(page)
        elif isinstance(page, dict) and isinstance(page.get("stimuli"), dict):
            for name, path in ({"reference": page.get("reference")} | page["stimuli"]).items():
                if isinstance(path, str) and isinstance(page.get("id"), str):
                    yield page["id"].strip(), name.strip(), normalize_path(path).lstrip("/")
