"""The files in `--out`/baselines, and which of their records belong to a group of entries."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import polars as pl

from calmos_cache.common.digests import compute_digest, encode_canonical_json
from calmos_cache.evaluation.entries import group_by_key
from calmos_cache.evaluation.external import ExternalEntry, ExternalRecord, read_document
from calmos_cache.studies.groups import Entry
from calmos_cache.studies.records import CellKey

_CASE_FIELDS = ("trained_on", "case", "target", "corpora", "where", "unseen", "folds", "fold_unit")


class Baseline(msgspec.Struct):
    name: str
    digest: str  # of its table's predictions and `has_mapping`
    has_mapping: bool
    targets: list[str | None]  # of the cells that it predicts
    scores: pl.DataFrame  # `corpus`, `target`, `id`, the audio's `digest`, and the unmapped `prediction`
    records: dict[str, ExternalRecord]  # by `compute_case_digest`


def compute_case_digest(key: CellKey, clips: pl.DataFrame) -> str:
    """Return a digest of a case's labels, settings and test clips. A record is shown beside cells that share it."""
    test_clips = clips.filter(split="test")["corpus", "id"].rows()
    return compute_digest(encode_canonical_json([*(getattr(key, name) for name in _CASE_FIELDS), test_clips]))


def get_baseline_path(output_directory: Path, name: str) -> Path:
    return output_directory / "baselines" / f"{compute_digest(encode_canonical_json(name))}.baseline.json"


def read_baselines(output_directory: Path) -> list[Baseline]:
    baselines = (read_document(path, Baseline) for path in output_directory.glob("baselines/[!.]*.baseline.json"))
    return sorted(baselines, key=lambda baseline: baseline.name)


def select_baseline_entries(baselines: Sequence[Baseline], entries: Sequence[Entry]) -> dict[str, list[ExternalEntry]]:
    """Return `Group.baselines_by_clips` for the `entries` of a group. Their backbones may have different test clips."""
    selected: dict[str, list[ExternalEntry]] = {}
    for first, *_ in group_by_key(entries, lambda entry: entry.records[0].test_clips_digest) if baselines else ():
        digest = compute_case_digest(first.key, first.records[0].predictions)
        suffix = f" on the clips of {first.title}" if selected else ""
        records = [baseline.records[digest] for baseline in baselines if digest in baseline.records]
        selected[first.records[0].test_clips_digest] = [
            ExternalEntry([msgspec.structs.replace(record, title=record.title + suffix)]) for record in records
        ]
    return selected
