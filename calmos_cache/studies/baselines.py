"""Baselines: external predictors' scores on the held-out clips of a study's cases, stored in `--out`/baselines."""

from collections.abc import Iterator, Sequence

import msgspec
import polars as pl

from calmos_cache.common.digests import compute_digest, encode_canonical_json
from calmos_cache.common.errors import CalmosError, format_count, format_truncated_list
from calmos_cache.common.method_titles import METHOD_TITLES
from calmos_cache.common.outputs import validate_output_directory
from calmos_cache.common.progress import log
from calmos_cache.corpora.targets import find_target
from calmos_cache.evaluation.external import LINEAR_MAPPING, ExternalRecord, apply_linear_mapping, write_document
from calmos_cache.evaluation.reader import Source, match_ids, read_predictions, reject_repeated_predictions
from calmos_cache.evaluation.results import SCALE_COLUMNS
from calmos_cache.store.revisions import Revision
from calmos_cache.studies.cells import Cells
from calmos_cache.studies.plan import Plan
from calmos_cache.studies.pools import Pool
from calmos_cache.studies.stored_baselines import Baseline, compute_case_digest, get_baseline_path, read_baselines

_SCORE_KEY = ["corpus", "target", "id", "digest"]


def update_baselines(plan: Plan, sources: Sequence[Source], has_mapping: bool) -> None:
    """Store `sources`, and give them and the stored baselines a record for each planned case.

    Raises CalmosError if a source lacks a test clip. A stored baseline that lacks one is skipped in that case.
    """
    if has_mapping and not sources:
        raise CalmosError("--linear-mapping applies to the baselines of this command. Pass --baseline NAME=FILE.")
    validate_output_directory(plan.out, "probe", filter(None, (source.path for source in sources)))
    stored = {baseline.name: baseline for baseline in read_baselines(plan.out)}
    passed = {source.name: _read_baseline(source, plan, has_mapping, stored.get(source.name)) for source in sources}
    baselines = (stored | passed).values()
    cases = {(cells.dataset, cells.case.name): cells for cells in plan.cells}
    for cells in cases.values() if baselines else ():
        clips = _select_clips(cells)
        digest = compute_case_digest(cells.key, clips)
        for baseline in baselines:
            try:
                if cells.key.target not in baseline.targets:
                    _report_skip(plan, baseline, cells, "It was not passed with predictions for that target.")
                elif digest not in baseline.records:
                    baseline.records[digest] = _create_record(baseline, cells, clips)
            except CalmosError as error:
                if baseline.name in passed:
                    raise
                _report_skip(plan, baseline, cells, str(error))
    for baseline in baselines:
        write_document(get_baseline_path(plan.out, baseline.name), baseline)
        for cause in dict.fromkeys(cause for r in baseline.records.values() for cause in r.scale_mismatches.values()):
            log.warning("The baseline %s has %s.", baseline.name, cause)


def _report_skip(plan: Plan, baseline: Baseline, cells: Cells, reason: str) -> None:
    subject = ", ".join(filter(None, (cells.key.case_name, cells.key.target)))
    plan.report_skip(f"the baseline {baseline.name} on {subject}", reason)


def _read_baseline(source: Source, plan: Plan, has_mapping: bool, stored: Baseline | None) -> Baseline:
    if source.name in {*METHOD_TITLES, *plan.method_table}:
        raise CalmosError(f"--baseline cannot be called {source.name!r}, which is a method. Pass another NAME.")
    pools = list(dict.fromkeys(cells.dataset.pool for cells in plan.cells))
    targets = [target for pool in pools for revision in pool.all_revisions for target in revision.targets]
    rows = read_predictions(source, {}, list(dict.fromkeys(targets)), None, with_scores=False)
    parts = [part for pool in pools for part in _select_rows(rows, pool, pools)]
    if not parts:
        fitted = ", ".join(dict.fromkeys(pool.target or pool.name for pool in pools))
        raise CalmosError(f"{source.location} has no predictions for {fitted}. Name a column after each target.")
    corpora = {revision.name for pool in pools for revision in pool.revisions}
    scores = pl.concat(_match_clips(*part, corpora) for part in parts)
    predicted_targets = list(dict.fromkeys(target for _, _, target in parts))
    scores = scores.unique(_SCORE_KEY, maintain_order=True)
    # One row may serve two corpora only if they share the audio.
    for ambiguous in scores.filter(pl.col("digest").n_unique().over("line") > 1).partition_by("line")[:1]:
        raise CalmosError(
            f"{source.location}, line {ambiguous['line'][0]}: {ambiguous['id'][0]} is a clip of "
            f"{' and of '.join(ambiguous['corpus'].unique().sort())}. Add a column `corpus` with each clip's corpus."
        )
    scores = scores.drop("line")
    digest = compute_digest(encode_canonical_json([rows["corpus", "target", "id", "prediction"].rows(), has_mapping]))
    if stored and stored.digest == digest:
        merged = pl.concat([scores, stored.scores]).unique(_SCORE_KEY, maintain_order=True)
        return msgspec.structs.replace(
            stored, scores=merged, targets=list(dict.fromkeys(stored.targets + predicted_targets))
        )
    if stored:
        log.warning("The baseline %s changed, so its earlier results are replaced in every case.", source.name)
    return Baseline(source.name, digest, has_mapping, predicted_targets, scores, {})


def _select_rows(
    rows: pl.DataFrame, pool: Pool, pools: Sequence[Pool]
) -> Iterator[tuple[pl.DataFrame, Revision, str | None]]:
    """Yield the rows that predict each corpus's score. Those with no target are for the primary or only one."""
    is_primary = pool.members[0].primary_target in (None, pool.target)
    is_only_target = all(other.target == pool.target for other in pools if other.name == pool.name)
    for revision in pool.revisions:
        if name := find_target(revision.target or pool.target or "", rows["target"].drop_nulls().unique()):
            yield rows.filter(target=name), revision, pool.target
        elif rows["target"].has_nulls() and (is_primary or is_only_target):
            yield rows, revision, pool.target


def _match_clips(rows: pl.DataFrame, revision: Revision, target: str | None, corpora: set[str]) -> pl.DataFrame:
    """Corpora may share ids, so a `corpus` column or else a directory with the corpus's name selects its rows."""
    directories = pl.col("id").str.replace_all("\\", "/", literal=True).str.split("/")
    is_in_directory = directories.list.contains(revision.name)
    if rows["corpus"].is_in(corpora).any():
        rows = rows.filter(corpus=revision.name)
    elif len(corpora) > 1 and rows.select(is_in_directory.any()).item():
        rows = rows.filter(is_in_directory)
    rows = match_ids(rows, revision.clips["id"]).drop_nulls("id")
    reject_repeated_predictions(rows, [])
    scores = rows.select("id", "prediction", "line").join(revision.clips["id", "digest"].drop_nulls(), on="id")
    return scores.with_columns(corpus=pl.lit(revision.name), target=pl.lit(target, pl.String))


def _select_clips(cells: Cells) -> pl.DataFrame:
    """Return the held-out clips in the order of the cell's record, so that their resamples are paired."""
    clips = cells.held_out_clips.select(
        "id", "digest", "system", "unit", "split", "mos", "constant_prediction", *SCALE_COLUMNS, "fold", "row",
        corpus="source", seen=pl.col("source").is_in(cells.case.seen_corpora),
    )  # fmt: skip
    return clips.sort("corpus", pl.col("split") == "test", "row")


def _create_record(baseline: Baseline, cells: Cells, clips: pl.DataFrame) -> ExternalRecord:
    key = cells.key
    scores = baseline.scores.filter(pl.col("target").eq_missing(pl.lit(key.target, pl.String))).drop("target")
    clips = clips.with_row_index().join(scores, on=["corpus", "id", "digest"], how="left", maintain_order="left")
    final_split = "test" if "test" in clips["split"] else "val"
    for missing in clips.filter(pl.col("prediction").is_null(), split=final_split).partition_by("corpus")[:1]:
        corpus = missing["corpus"][0]
        total = format_count(len(clips.filter(corpus=corpus, split=final_split)), f"{final_split} clip")
        raise CalmosError(
            f"The baseline {baseline.name} has no prediction for {len(missing):,} of the {total} of {corpus} "
            f"({format_truncated_list(missing['id'], 3)}). Add them to its file, and pass it with --baseline."
        )
    has_all_clips = not clips["prediction"].has_nulls()
    clips = clips.drop_nulls("prediction")
    if baseline.has_mapping:
        clips = pl.concat(apply_linear_mapping(fold, baseline.name) for fold in clips.partition_by("fold"))
    if not has_all_clips:  # validation metrics on a subset would not be comparable
        clips = clips.filter(split="test")
    columns: dict[str, str | int | None] = {"method": baseline.name, "trained_on": key.trained_on, "case": key.case}
    columns |= {"target": key.target, "mapping": LINEAR_MAPPING if baseline.has_mapping else None}
    return ExternalRecord(baseline.name, columns, clips.sort("index").drop("index", "digest", "fold", "row"))
