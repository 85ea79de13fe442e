"""Per-clip scores -> a comparison's tables, notes and gate result. The first system is the baseline."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import polars as pl

from calmos_cache.common.errors import format_count, format_truncated_list
from calmos_cache.comparison import statistics
from calmos_cache.comparison.gate import CandidateGate, GateLimits
from calmos_cache.comparison.statistics import Difference, RankedSystem, Scores
from calmos_cache.corpora.ratings import Scale


class _AudioChange(NamedTuple):
    expression: pl.Expr  # the baseline's columns end in `_baseline`
    note_threshold: float
    template: str


_WORST_CLIP_COUNT = 10
_AUDIO_CHANGES = {
    "loudness": _AudioChange(pl.col("loudness") - pl.col("loudness_baseline"), 1, "loudness {:+.1f} LU"),
    "duration": _AudioChange(pl.col("duration") / pl.col("duration_baseline") - 1, 0.05, "duration {:+.0%}"),
    "high_band": _AudioChange(pl.col("high_band") - pl.col("high_band_baseline"), 3, "energy above 8 kHz {:+.0f} dB"),
}
_CHANGE_COLUMNS = {f"{name}_change": change.expression for name, change in _AUDIO_CHANGES.items()}


@dataclass(frozen=True)
class Comparison:
    """`clips` is comparison.csv: each clip's `system`, `name`, score columns, `distance` and audio measurements."""

    model: str
    scale: Scale
    clips: pl.DataFrame
    limits: GateLimits

    @property
    def margin(self) -> float:
        return self.limits.margin

    @cached_property
    def names(self) -> list[str]:
        return self.clips["system"].unique(maintain_order=True).to_list()

    @cached_property
    def scores(self) -> dict[str, Scores]:
        """The scores in the ranking: if all systems are paired, only those of the shared names."""
        return dict(zip(self.names, statistics.restrict_to_shared_names(*self._all_scores.values()), strict=True))

    @cached_property
    def systems(self) -> pl.DataFrame:
        """A row for each system, best first: `rank`, `system`, `clips`, `mean`, `low`, `high` and `unfamiliar`."""
        rows = statistics.rank_systems(self.scores, self.scale)
        unfamiliar_counts = [self._scored_clips[row.system]["unfamiliar"].sum() for row in rows]
        return _create_table(rows).with_columns(unfamiliar=pl.Series(unfamiliar_counts))

    @cached_property
    def differences(self) -> pl.DataFrame:
        """A row for each pair of systems: `system`, `against`, `pairs`, `difference`, `low`, `high` and `verdict`."""
        return _create_table(statistics.compare_pairs(self._all_scores, list(combinations(self.names, 2)), self.scale))

    @cached_property
    def baseline_differences(self) -> dict[str, Difference]:
        """The gate's tests of the mean scores, by candidate system. They are simultaneous over these pairs only."""
        pairs = [(self.names[0], candidate) for candidate in self.names[1:]]
        return {row.system: row for row in statistics.compare_pairs(self._all_scores, pairs, self.scale)}

    @cached_property
    def worst(self) -> pl.DataFrame:
        """Each candidate's clips with the largest drops or, if it is unpaired, the lowest scores."""
        tables, change = [], pl.col("prediction") - pl.col("prediction_baseline")
        for system, difference in self.baseline_differences.items():
            clips = self._join_baseline(system).with_columns(change=change)
            clips = clips.filter(pl.col("change") < 0).sort("change") if difference.pairs else clips.sort("prediction")
            columns = "system", "name", "prediction", "change", "unfamiliar"
            tables.append(clips.head(_WORST_CLIP_COUNT).select(*columns, **_CHANGE_COLUMNS))
        return pl.concat(tables)

    @cached_property
    def audio(self) -> pl.DataFrame:
        """Each system's medians, and their changes: the median change if it is paired, else the medians' change."""
        medians, rows = pl.col(*_AUDIO_CHANGES).median(), []
        sample_rates = pl.col("sample_rate").unique().sort().implode()
        for system, clips in self._scored_clips.items():
            summary = clips.select(medians, sample_rates=sample_rates)
            if system in self.baseline_differences and self.baseline_differences[system].pairs:
                joined = self._join_baseline(system)
            else:
                joined = summary.join(self._baseline_clips.select(medians), how="cross", suffix="_baseline")
            changes = joined.select(**_CHANGE_COLUMNS).median()
            rows.append(pl.DataFrame({"system": [system]}).hstack(summary).hstack(changes))
        return pl.concat(rows)

    @cached_property
    def clip_errors(self) -> list[str]:
        """Messages about unusable, missing and newly unfamiliar clips."""
        messages = []
        for system in self.names:
            clips = self.clips.filter(system=system)
            missing = self._baseline_clips.join(clips, on="name", how="anti", maintain_order="left")["name"].to_list()
            names_by_status = {
                "unusable": clips.drop_nulls("problem")["name"].to_list(),
                "missing": missing if len(missing) < len(self._baseline_clips) else [],  # else other sentences
                "newly unfamiliar": self._gates[system].find_newly_unfamiliar_clips() if system in self._gates else [],
            }
            messages += [
                f"{system} has {format_count(len(names), f'{status} clip')}: {format_truncated_list(names)}."
                for status, names in names_by_status.items()
                if names
            ]
        return messages

    @cached_property
    def failures(self) -> list[str]:
        """The reasons why the gate fails; empty if it passes."""
        return [message for gate in self._gates.values() for message in gate.find_failures()] + self.clip_errors

    @property
    def notes(self) -> list[str]:
        """Messages about pairing, unfamiliar clips and changes in the audio."""
        messages = []
        if any(len(self.scores[system]) < len(self._scored_clips[system]) for system in self.names):
            name_count = format_count(self.systems["clips"][0], "name")
            messages.append(f"The ranking counts only the {name_count} that all have; a difference, those of its pair.")
        elif 0 < (self.differences["pairs"] > 0).sum() < len(self.differences):
            messages.append("Only some systems are paired: their differences use shared names; means use all clips.")
        if unfamiliar_count := int(self.systems["unfamiliar"].sum()):
            messages.append(f"Out of distribution, so scored unreliably: {format_count(unfamiliar_count, 'clip')}.")
        baseline, *candidates = self.audio.to_dicts()
        for row in candidates:
            changes = [
                change.template.format(row[f"{name}_change"])
                for name, change in _AUDIO_CHANGES.items()
                if abs(row[f"{name}_change"]) >= change.note_threshold
            ]
            if row["sample_rates"] != baseline["sample_rates"]:
                rates, baseline_rates = (format_truncated_list(system["sample_rates"]) for system in (row, baseline))
                changes.append(f"sample rate {rates} Hz, not {baseline_rates}")
            if changes:
                basis = "Per clip" if self.baseline_differences[row["system"]].pairs else "In its medians"
                summary = f"{basis}, {row['system']} differs from {baseline['system']} in ways that scores may miss"
                messages.append(f"{summary}: {'; '.join(changes)}.")
        return messages

    def to_json(self) -> str:
        """Return the text of comparison.json."""
        header = {"model": self.model, "scale": self.scale, "baseline": self.names[0], "margin": self.margin}
        tables = {name: getattr(self, name).to_dicts() for name in ("systems", "differences", "worst", "audio")}
        gate = {"notes": self.notes, "failures": self.failures, "passed": not self.failures}
        return json.dumps(header | tables | gate, indent=1, allow_nan=False)

    @cached_property
    def _gates(self) -> dict[str, CandidateGate]:
        return {
            system: CandidateGate(self._baseline_clips, self._scored_clips[system], difference, self.scale, self.limits)
            for system, difference in self.baseline_differences.items()
        }

    @cached_property
    def _scored_clips(self) -> dict[str, pl.DataFrame]:
        return {system: self.clips.filter(system=system).drop_nulls("prediction") for system in self.names}

    @property
    def _baseline_clips(self) -> pl.DataFrame:
        return self._scored_clips[self.names[0]]

    @cached_property
    def _all_scores(self) -> dict[str, Scores]:
        return {system: dict(clips["name", "prediction"].iter_rows()) for system, clips in self._scored_clips.items()}

    def _join_baseline(self, system: str) -> pl.DataFrame:
        clips = self._scored_clips[system]
        return clips.join(self._baseline_clips, on="name", how="left", suffix="_baseline", maintain_order="left")


def _create_table(rows: Sequence[RankedSystem | Difference]) -> pl.DataFrame:
    records = [row._asdict() for row in rows]
    return pl.DataFrame(records, schema_overrides={"low": pl.Float64, "high": pl.Float64}, infer_schema_length=None)
