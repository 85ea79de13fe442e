"""Which cells of a pipeline are unfinished, and which features they need that the cache lacks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from calmos_cache.common.precision import Precision
from calmos_cache.store.layout import Dtype, FeatureSpec, Tier
from calmos_cache.studies.cells import Cells
from calmos_cache.studies.datasets import Dataset
from calmos_cache.studies.plan import Plan
from calmos_cache.studies.records import Record
from calmos_cache.studies.study import select_reusable_results


@dataclass(frozen=True)
class FeatureRequirements:
    precision: Precision  # the lowest that is accepted
    sampled_frame_count: int | None  # None for all frames

    def find_unfinished_cells(self, plans: Sequence[Plan], records: Sequence[Record]) -> list[Cells]:
        """Return a `Cells` once for each of its unfinished seeds."""
        unfinished = []
        for plan in plans:
            reusable = {record.name: record for record in select_reusable_results(records, plan)}
            for cells in plan.cells:
                seed_records = (reusable.get(cells.format_name(seed)) for seed in cells.seeds)
                unfinished += [cells for record in seed_records if not (record and self._is_satisfied(cells, record))]
        return unfinished

    def find_missing_features(self, unfinished: Sequence[Cells]) -> dict[FeatureSpec | None, list[str]]:
        """Return the corpora to extract, by the frames to store; None is for means only."""
        find_uncached_corpora = cache(Dataset.find_uncached_corpora)
        without_means: set[str] = set()
        missing_layers: dict[tuple[str, int | None], set[int]] = defaultdict(set)  # by corpus and sampled frame count
        for cells in unfinished:
            mean_spec = FeatureSpec.for_means(self.precision, cells.dataset.layer_count)
            without_means.update(find_uncached_corpora(cells.dataset, mean_spec))
            if cells.frame_layers:
                frame_spec = self._create_frame_spec(cells.frame_layers, self._get_sampled_count(cells))
                for corpus in find_uncached_corpora(cells.dataset, frame_spec):
                    missing_layers[corpus, frame_spec.sampled].update(frame_spec.layers)
        missing: dict[FeatureSpec | None, list[str]] = defaultdict(list)
        for (corpus, sampled_count), layers in missing_layers.items():
            missing[self._create_frame_spec(tuple(sorted(layers)), sampled_count)].append(corpus)
            without_means.discard(corpus)  # extracting frames also stores the means
        return missing | ({None: sorted(without_means)} if without_means else {})

    def _is_satisfied(self, cells: Cells, record: Record) -> bool:
        """Only the record is consulted, since its features may have been removed."""
        provenance = record.details.features_from
        return (
            all(precision.is_at_least(self.precision) for precision in provenance.get_precisions())
            and (not provenance.sampled or provenance.sampled >= (self._get_sampled_count(cells) or float("inf")))
            and provenance.dtype in (None, Dtype.FLOAT16)
        )

    def _get_sampled_count(self, cells: Cells) -> int | None:
        return self.sampled_frame_count if cells.implementation.input_spec.frames == "all" else None

    def _create_frame_spec(self, layers: tuple[int, ...], sampled_count: int | None) -> FeatureSpec:
        return FeatureSpec(Tier.FRAMES, self.precision, Dtype.FLOAT16, layers, sampled_count)
