"""A corpus whose audio is available: read its labels, scan its audio, and commit its revision."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

import polars as pl

from calmos_cache.audio.recordings import Recording, Source, create_source, format_too_short, get_path
from calmos_cache.audio.retention import SampleBudget
from calmos_cache.audio.scanning import scan_files
from calmos_cache.common.arguments import StrPath, expand_user
from calmos_cache.common.errors import CalmosError, format_count, format_error_list, format_truncated_list
from calmos_cache.common.progress import log
from calmos_cache.corpora.reader import Corpus, TableOptions, get_corpus_name
from calmos_cache.extraction.backbone import Backbone
from calmos_cache.store.cache import Cache
from calmos_cache.store.labels import (
    UpdatePolicy,
    commit_revision,
    plan_revision,
    read_label_table,
    select_table_target,
    validate_common_scale,
)

_MISSING = "missing"  # stored in a revision's `skipped` column
_AUDIO_SCHEMA = {"id": pl.String, "digest": pl.String, "duration": pl.Float64, "skipped": pl.String}


class AudioCorpus:
    """The constructor reads the labels. Call the public methods in their order. Only `commit_labels` writes."""

    def __init__(
        self, cache: Cache, path: StrPath, table_options: TableOptions, policy: UpdatePolicy | None = None
    ) -> None:
        path = expand_user(path)
        self._table_options = table_options
        self._policy = policy or UpdatePolicy()
        self._history = cache.load_history(table_options.name or get_corpus_name(path), allow_corrupt=True)
        self.name = self._history.name
        self.corpus = read_label_table(self._history, path, table_options, needs_audio=True)

    def find_audio(self, skip_missing: bool) -> None:
        """Unless `skip_missing`, raise CalmosError if a clip's file does not exist."""
        self._sources = _list_sources(self.corpus, skip_missing)

    def scan_audio(
        self,
        budget: SampleBudget | None = None,
        report_recordings: Callable[[list[Recording]], None] = lambda recordings: None,
    ) -> None:
        """Set `recordings`. The last two arguments are those of `scan_files`."""
        corpus, sources = self.corpus, self._sources
        scanned = scan_files(f"Checking {corpus.name}", list(sources.values()), budget, report_recordings)
        results = dict(zip(sources, scanned, strict=True))
        self._recordings = {clip_id: result for clip_id, result in results.items() if isinstance(result, Recording)}
        self._skip_reasons = {clip_id: _MISSING for clip_id in corpus.clips["id"] if clip_id not in sources}
        self._skip_reasons |= {clip_id: result for clip_id, result in results.items() if isinstance(result, str)}
        self.recordings = list(self._recordings.values())
        if not self.recordings:
            path = get_path(next(iter(sources.values())))
            raise CalmosError(f"No audio file of {corpus.source} can be used. For {path}, {scanned[0]}.")

    def plan_labels(self, backbones: Collection[Backbone], skip_missing: bool) -> list[str]:
        """Set `revision`. Raise CalmosError if the labels conflict with the cache.

        Returns a message for each file that exists but is undecodable, or too short for one of the backbones.
        """
        min_sample_count = max(entry.load_feature_set(self._history.root).min_sample_count for entry in backbones)
        recordings, skip_reasons = self._recordings, self._skip_reasons
        errors = {clip_id: reason for clip_id, reason in skip_reasons.items() if reason != _MISSING}
        for clip_id, recording in recordings.items():
            if recording.sample_count < min_sample_count:
                errors[clip_id] = format_too_short(recording.sample_count, min_sample_count)

        usable_rows = [(clip_id, audio.digest, audio.duration, None) for clip_id, audio in recordings.items()]
        skipped_rows = [(clip_id, None, None, reason) for clip_id, reason in skip_reasons.items()]
        audio_columns = pl.DataFrame([*usable_rows, *skipped_rows], _AUDIO_SCHEMA, orient="row")
        if not skip_missing:
            audio_columns = self._restore_cached_audio(audio_columns)
        clips = self.corpus.clips.join(audio_columns, on="id", how="left", maintain_order="left")
        self._plan = plan_revision(
            self._history,
            replace(self.corpus, clips=clips),
            self._table_options,
            self._policy,
            skip_missing=skip_missing and bool(skip_reasons or errors),
            backbones=[backbone.checkpoint.hub_id or str(backbone.checkpoint.directory) for backbone in backbones],
        )
        self.revision = select_table_target(self._plan.revision, self.corpus, self._table_options)
        return [f"{self.corpus.name}/{clip_id}: {reason}" for clip_id, reason in errors.items()]

    def commit_labels(self) -> None:
        commit_revision(self._plan)
        if self._plan.diffs:
            is_extension = all(diff.is_extension for diff in self._plan.diffs)
            (log.info if is_extension else log.warning)("%s", self._plan.format_summary())

    def _restore_cached_audio(self, audio_columns: pl.DataFrame) -> pl.DataFrame:
        """Give undecodable files their cached digests, so that the command reports them and not a label conflict."""
        cached_revision = self._history.get_current()
        if not cached_revision:
            return audio_columns
        undecodable_clips = audio_columns.filter(pl.col("digest").is_null())
        cached_clips = cached_revision.clips.join(undecodable_clips, on="id", how="semi")
        return audio_columns.update(cached_clips.select("id", "digest", "duration"), on="id")


def _list_sources(corpus: Corpus, skip_missing: bool) -> dict[str, Source]:
    """Return the source of each clip whose file exists, by clip id."""
    rows = corpus.clips.select("id", "file", pl.col("^start$"), pl.col("^end$")).iter_rows()
    sources = {clip_id: create_source(file, *bounds) for clip_id, file, *bounds in rows if file}
    if missing_ids := [clip_id for clip_id in corpus.clips["id"] if clip_id not in sources]:
        counts = f"{len(missing_ids):,} of {format_count(len(corpus.clips), 'clip')}"
        summary = f"{corpus.source}: no audio for {counts}: {format_truncated_list(missing_ids)}."
        if not sources:
            raise CalmosError(f"{summary} Paths are relative to the table's directory.")
        if not skip_missing:
            raise CalmosError(f"{summary} Add the files, or pass --skip-missing to exclude them.")
        log.warning("%s They are excluded.", summary)
    return sources


def scan_corpora(corpora: Iterable[AudioCorpus], backbones: Collection[Backbone], skip_missing: bool) -> None:
    """Scan the audio of `corpora`. Unless `skip_missing`, raise CalmosError if any clip is unusable."""
    errors = []
    for corpus in corpora:
        corpus.find_audio(skip_missing)
        corpus.scan_audio()
        errors += corpus.plan_labels(backbones, skip_missing)
    if errors and not skip_missing:
        heading = f"{format_count(len(errors), 'clip')} cannot be used. Repair them, or pass --skip-missing:"
        raise CalmosError(format_error_list(heading, errors))
    log_excluded_clips(errors)


def log_excluded_clips(errors: Sequence[str]) -> None:
    if errors:
        log.warning(format_error_list(f"Excluding {format_count(len(errors), 'unusable clip')}:", errors))


def require_common_scale(corpora: Iterable[AudioCorpus]) -> None:
    validate_common_scale({str(source.corpus.source): source.corpus.clips for source in corpora})


def collect_recordings(corpora: Iterable[AudioCorpus]) -> dict[str, Recording]:
    """By digest, longest first: a batch then has similar clips, and an out-of-memory error comes early."""
    recordings = {recording.digest: recording for corpus in corpora for recording in corpus.recordings}
    return dict(sorted(recordings.items(), key=lambda item: (-item[1].sample_count, item[0])))
