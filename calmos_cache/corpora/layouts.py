"""Find a directory's label tables: those of a published layout, or custom ones."""

import json
import os
from collections import defaultdict
from pathlib import Path

import polars as pl

from calmos_cache.common.errors import CalmosError, format_count, format_truncated_list
from calmos_cache.common.progress import log
from calmos_cache.corpora.columns import Labels
from calmos_cache.corpora.names import is_visible
from calmos_cache.corpora.published import TableSchema
from calmos_cache.corpora.splits import SPLIT_NAMES, SPLITS, infer_file_split, parse_split_name, tokenize_stem
from calmos_cache.corpora.tables import TABLE_SUFFIXES

DATA_DIRECTORY = "DATA"
SINGMOS_PRO_LABELS = "info/score.json"

_MEAN_TABLES = [f"sets/{split}_mos_list.txt" for split in ("train", "val", "test", "eval")]
_BVCC_TABLES = ("sets/TRAINSET", "sets/DEVSET", "sets/TESTSET", *_MEAN_TABLES)
_SOMOS = "training_files/split1/clean"
# The first layout with a match wins. Each table's schema is then detected from its content.
_LAYOUTS = (
    *([f"{directory}{table}" for table in _BVCC_TABLES] for directory in ("", "DATA/", "*main/DATA/", "ood/DATA/")),
    [f"{_SOMOS}/*SET"],
    [f"{_SOMOS}/*_mos_list.txt"],
    [SINGMOS_PRO_LABELS],
    ["raw_data.csv"],
    ["NISQA_corpus_file.csv"],
    ["NISQA_corpus_mos.csv"],
    ["pstn_train.csv"],
    ["TCD*.xlsx"],
    ["tcd-voip_answer.csv"],
    ["blizzard20??_mos*.csv"],
    ["track[123]_answer.txt"],
    ["track3_answer.csv"],
    ["audiomos2025-track2-*_list.csv", "audiomos2025_track2_human_annotations.jsonl"],
    *([f"{directory}{split}/utt_*.csv" for split in SPLITS] for directory in ("", "post_eval_distro/")),
    ["subjective_results.csv"],
    ["MOS_results_listening_test.csv", "listening_test/MOS_results_listening_test.csv"],
)
_WEBMUSHRA = [f"{directory}{page}.csv" for directory in ("", "results/*/") for page in ("mushra", "lss", "lms")]
_SINGMOS_PRO_SCHEMA = {
    "source": pl.String,
    "line": pl.Int64,
    **dict.fromkeys(["path", "mos", "system", "split", "corpus", "kind", "listener"], pl.String),
}
_MAX_WRAPPER_DEPTH = 2  # directories that unpacking an archive may have put around a corpus


def find_tables(directory: Path) -> list[Path]:
    for _ in range(_MAX_WRAPPER_DEPTH + 1):
        entries = [entry for entry in os.scandir(directory) if is_visible(entry.name)]
        candidates = sorted(Path(entry) for entry in entries if _is_table(entry.name))
        tables = (
            _require_at_most_one([path for path in candidates if path.stem.lower() == "labels"])
            or _find_published_tables(directory)
            or _find_split_tables(candidates)
            or _require_at_most_one([path for path in candidates if path.stem.lower() == "metadata"])
            or _require_at_most_one([path for pattern in _WEBMUSHRA for path in sorted(directory.glob(pattern))])
        )
        if tables:
            return tables
        subdirectories = [Path(entry) for entry in entries if entry.is_dir()]
        if len(subdirectories) != 1:
            break
        directory = subdirectories[0]
    return []


def _is_table(name: str) -> bool:
    return name.lower().endswith(TABLE_SUFFIXES) and not name.lower().endswith(".txt") and not name.startswith("~$")


def _require_at_most_one(tables: list[Path]) -> list[Path]:
    if len(tables) > 1:
        directory = os.path.commonpath(tables)
        names = format_truncated_list(table.relative_to(directory) for table in tables)
        raise CalmosError(f"{directory} has conflicting label tables: {names}. Pass one, or move the others.")
    return tables


def _find_published_tables(directory: Path) -> list[Path]:
    for patterns in _LAYOUTS:
        paths = [path for pattern in patterns for path in sorted(directory.glob(pattern))]
        if matches := [path for path in paths if path.is_file() and is_visible(path.name)]:
            return matches
    return []


def _find_split_tables(tables: list[Path]) -> list[Path]:
    matches = [_require_at_most_one([path for path in tables if infer_file_split(path) == split]) for split in SPLITS]
    tables = [path for paths in matches for path in paths]
    # `listening_test.csv` beside `train.csv` is no test split.
    if len({tuple(word for word in tokenize_stem(path) if word not in SPLIT_NAMES) for path in tables}) > 1:
        names = format_truncated_list(table.name for table in tables)
        raise CalmosError(f"{tables[0].parent}: {names} differ in more than the split name. Rename them, or pass one.")
    return tables if len(tables) > 1 else []


def read_singmos_pro(path: Path) -> Labels:
    """Its labels are nested JSON, and its splits are in a second file."""
    split_path = path.with_name("split.json")
    try:
        clips = json.loads(path.read_bytes())["utterance"]
        assignments = defaultdict(list)
        for subset, lists in json.loads(split_path.read_bytes()).items():
            for key, ids in lists.items():
                if not (split := parse_split_name(key)):
                    raise CalmosError(f"{split_path}: rename the list {key!r} of {subset!r} to train, val or test.")
                for clip_id in ids:
                    assignments[clip_id].append((split, subset))
        # A clip in several lists belongs to the latest split, so that no test clip is trained on.
        splits = {key: max(pairs[::-1], key=lambda pair: SPLITS.index(pair[0])) for key, pairs in assignments.items()}
        rows = [
            (str(path), number, clip["wav"], str(score), clip["sys_id"], *splits[clip_id], "singing", "unknown")
            for number, (clip_id, clip) in enumerate(clips.items(), 1)
            if clip_id in splits
            for score in clip["score"].get("scores") or [clip["score"]["mos"]]
        ]
        ratings = pl.DataFrame(rows, _SINGMOS_PRO_SCHEMA, orient="row")
    except (
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        OverflowError,
        RecursionError,
        pl.exceptions.PolarsError,
    ) as error:
        raise CalmosError(f"{path} is not in SingMOS-Pro's format ({error!r}). Pass a path,mos table.") from error
    if unlisted := [clip_id for clip_id in clips if clip_id not in assignments]:
        examples = format_truncated_list(unlisted, 3)
        log.warning("Left out %s in no list of split.json: %s.", format_count(len(unlisted), "clip"), examples)
    return Labels(ratings, TableSchema("SingMOS-Pro", "", {}))
