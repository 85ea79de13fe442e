"""Near-duplicate detection from cached means: copies of a clip at another gain or sample rate."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from calmos_cache.common.clip_usage import ClipUsage
from calmos_cache.common.constants import MFCC
from calmos_cache.common.precision import Precision
from calmos_cache.store.features import Features
from calmos_cache.store.layout import FeatureSpec
from calmos_cache.store.revisions import History, list_corpora

_DURATION_TOLERANCE = 1e-3  # seconds; resampling changes the length by a few samples
# Bounds on the RMS difference between two copies' descriptors. docs/studies.md has the measured recall.
_SPREAD_TOLERANCE = 0.1  # times the standard deviation over clips
_NORM_TOLERANCE = 0.1  # times the RMS of a network's means
_MFCC_TOLERANCE = 0.25  # dB per coefficient
_PRIOR_TOLERANCE_RATIO = 0.5  # a match with a prior's clip changes the test set, so it must be closer

_MEL_BAND_COUNT = 128
_EDGE_BANDS = [0, 1, -4, -3, -2, -1]  # which DC offsets and the roll-off of resamplers change
_EDGE_TOLERANCE_RATIO = 30  # admits a roll-off, but not a 7 kHz low-pass anchor
_DESCRIPTOR_SIZE = 256
_CHUNK_SIZE = 8192  # clips or pairs, to bound memory
_INDEX_DIMENSIONS = 8
_NEIGHBOR_COUNT = 8  # for each clip, which keeps the cost linear; larger clusters connect transitively


def find_near_duplicates(features_by_backbone: Sequence[Features], tolerance_ratio: float = 1) -> dict[str, str]:
    """Map the digest of each clip that has a near duplicate to the smallest digest in its cluster.

    All of `features_by_backbone` have the same clips. A match on any backbone counts.
    """
    clips = features_by_backbone[0].clips.with_row_index("row").unique("digest", keep="first").sort("digest")
    rows, durations = clips["row"].to_numpy(), clips["duration"].to_numpy()
    descriptors = (_read_descriptors(features, rows) / tolerance_ratio for features in features_by_backbone)
    pairs = np.hstack([_find_pairs(values, durations) for values in descriptors])
    graph = coo_array((np.ones(pairs.shape[1]), tuple(pairs)), shape=(len(clips), len(clips)))
    _, clusters = connected_components(graph, directed=False)
    clips = clips.select("digest", cluster=clusters).filter(pl.col("cluster").is_duplicated())
    return dict(clips.select("digest", representative=pl.col("digest").min().over("cluster")).iter_rows())


def add_near_duplicates(usage: ClipUsage, features: Features) -> ClipUsage:
    """Extend `usage` by the clips of `features` that match one of its clips in any corpus of the same cache."""
    feature_set, columns = features.feature_set, ("digest", "duration")
    request = FeatureSpec.for_means(Precision.INT8, feature_set.layer_count)
    digests = (usage.trained | usage.validated).intersection(feature_set.index_windows(request).list_digests())
    if not (outside_digests := digests.difference(features.clips["digest"])):
        return usage
    histories = (History(feature_set.root, name) for name in list_corpora(feature_set.root))
    revisions = (revision for history in histories for revision in history.get_head_revisions())
    tables = (revision.clips.select(columns).filter(pl.col("digest").is_in(outside_digests)) for revision in revisions)
    clips = pl.concat([features.clips.select(columns), *tables]).with_columns(id="digest", skipped=None)
    combined = Features(replace(features.revision, clips=clips), feature_set)
    representatives = find_near_duplicates([combined], _PRIOR_TOLERANCE_RATIO)

    def add_copies(originals: frozenset[str]) -> frozenset[str]:
        clusters = {representatives[digest] for digest in originals.intersection(representatives)}
        return originals.union(digest for digest, cluster in representatives.items() if cluster in clusters)

    return ClipUsage(add_copies(usage.trained), add_copies(usage.validated))


def _read_descriptors(features: Features, rows: np.ndarray) -> np.ndarray:
    """[rows, dimensions], centered, and scaled so that copies are at a Euclidean distance below 1."""
    # Of the layers of wav2vec 2.0, this separates copies best from the same sentence at another noise level.
    layer = min(3, features.layers - 1)
    dimension_count = min(features.width, _DESCRIPTOR_SIZE)
    descriptors = np.empty((len(rows), dimension_count), np.float32)
    storage_order = features.argsort_by_location(rows)
    for start in range(0, len(rows), _CHUNK_SIZE):
        chunk = storage_order[start : start + _CHUNK_SIZE]
        descriptors[chunk] = features.read_means([layer], rows[chunk])[:, 0, :dimension_count]
    # The spread is the tighter bound where distinct clips are all alike.
    if features.feature_set.name == MFCC:
        descriptors = _compute_spectral_shape(descriptors)
        tolerance = np.minimum(_SPREAD_TOLERANCE * np.sqrt(descriptors.var(0).mean()), _MFCC_TOLERANCE)
    else:
        norm = np.sqrt(np.square(descriptors).mean())
        tolerance = np.minimum(_SPREAD_TOLERANCE * descriptors.std(0), _NORM_TOLERANCE * norm)
    descriptors -= descriptors.mean(0)
    descriptors /= np.maximum(tolerance, 1e-6) * np.sqrt(descriptors.shape[1])
    return descriptors


def _compute_spectral_shape(mfccs: np.ndarray) -> np.ndarray:
    """Drop coefficient 0, which holds the gain, and whiten the others against changes in the edge bands."""
    angles = np.pi * np.outer(np.arange(_MEL_BAND_COUNT) + 0.5, np.arange(1, mfccs.shape[1])) / _MEL_BAND_COUNT
    basis = np.sqrt(2 / _MEL_BAND_COUNT) * np.cos(angles)  # of the DCT: [bands, coefficients]
    basis[_EDGE_BANDS] *= _EDGE_TOLERANCE_RATIO
    variances, directions = np.linalg.eigh(basis.T @ basis)
    return mfccs[:, 1:] @ (directions / np.sqrt(variances)).astype(np.float32)


def _find_pairs(descriptors: np.ndarray, durations: np.ndarray) -> np.ndarray:
    """[2, pairs]: indices of clips that match in duration and descriptor."""
    # Projection only shortens distances, so the index proposes every match that is among a clip's nearest neighbors.
    _, components = np.linalg.eigh(descriptors.T @ descriptors)
    points = np.column_stack([descriptors @ components[:, -_INDEX_DIMENSIONS:], durations / _DURATION_TOLERANCE])
    _, neighbors = KDTree(points).query(points, k=_NEIGHBOR_COUNT + 1, distance_upper_bound=np.sqrt(2))
    first, column = np.nonzero(neighbors < len(points))
    second = neighbors[first, column]
    is_candidate = (first != second) & (abs(durations[first] - durations[second]) <= _DURATION_TOLERANCE)
    candidates = np.stack([first, second])[:, is_candidate]
    chunks = np.array_split(candidates, candidates.shape[1] // _CHUNK_SIZE + 1, axis=1)
    distances = [np.linalg.norm(descriptors[chunk[0]] - descriptors[chunk[1]], axis=1) for chunk in chunks]
    return candidates[:, np.concatenate(distances) < 1]
