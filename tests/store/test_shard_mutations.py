"""Any shard or description gives a result or a CalmosError, through each command that loads it."""

import json
import shutil
from contextlib import suppress
from io import BytesIO

import h5py
import numpy as np
import pytest

from calmos_cache import CalmosError, list_cache, open_cache, pull, verify
from calmos_cache.common.digests import compute_digest
from calmos_cache.common.precision import Precision
from calmos_cache.store.layout import Dtype, FeatureSpec, Tier
from calmos_cache.store.shards import Segment, Shard, write_shard
from tests.mutations import mutate_bytes, mutate_json, run_mutation_trials
from tests.store.caches import list_shard_paths, read_cache_contents, write_document
from tests.support import snapshot_directory, write_synthetic_features

INT8_SPEC = FeatureSpec(Tier.FRAMES, Precision.FP32, Dtype.INT8, (0, 1, 2, 3))
DTYPES = ["f2", ">f2", "f4", "f8", "i1", "u8", "S32", "V44", "c8", "?", h5py.string_dtype(), h5py.ref_dtype]
SHAPES = [None, (), (0,), (1,), (4, 0), (4, 1, 0), (1, 1, 1, 1), (10**12,), (4, 2**31, 2**20)]


@pytest.fixture
def cache_files(cache_directory):
    """The bytes of each file of a cache with means, and float16 and int8 frames."""
    write_synthetic_features(cache_directory, clip_count=6, width=2)
    replaced_path = list_shard_paths(cache_directory, "frames")[0]
    values, scales = np.ones((4, 3, 2), np.int8), np.ones((4, 2), np.float32)
    segments = [Segment(clip, values, window, 2, scales) for clip in Shard(replaced_path).clips for window in (0, 1)]
    write_shard(replaced_path.parents[1], INT8_SPEC, segments)
    replaced_path.unlink()
    return snapshot_directory(cache_directory)


def mutate_shard_bytes(path, data, generator):
    if generator.random() < 0.5:
        return path, mutate_bytes(data, generator)
    mutated = bytearray(data)
    positions = np.flatnonzero(mutated)  # most of HDF5's metadata is unused space
    for _ in range(generator.choice([1, 1, 4])):
        mutated[min(generator.choice(positions) + generator.randrange(8), len(data) - 1)] = generator.randrange(256)
    return path, bytes(mutated)


def mutate_shard_structure(path, data, generator):
    """Return valid HDF5 with a name that matches its index, so that the checks after the digest's are reached."""
    with h5py.File(BytesIO(data)) as file:
        header, arrays = bytes(file.attrs["header"]), {name: file[name][:] for name in file}
    segments, name = arrays["segments"], generator.choice(sorted(arrays))
    operation = generator.choice(["header", "header", "field", "field", "clip", "empty", "attribute", "dataset"])
    if operation == "header":
        header = mutate_json(header, generator)
    elif operation == "field":
        field = generator.choice(["window", "windows", "rows"])
        segments[field][generator.randrange(len(segments))] = generator.choice([0, 1, 2, 3, 2**31, 2**32 - 1])
    elif operation == "clip":
        segments["clip"][0] = generator.choice([b"", b"\xff" * 32, b"a\0b", "é".encode(), segments["clip"][-1]])
    elif operation == "empty":
        arrays = {name: array[:0] if name == "segments" else array[:, :0] for name, array in arrays.items()}
    with h5py.File(output := BytesIO(), "w") as file:
        attributes = (
            [header.decode(), [np.bytes_(header)] * 2, 1, h5py.Empty("S8"), np.void(header)]
            if operation == "attribute"
            else []
        )
        file.attrs["header"] = generator.choice(attributes or [np.bytes_(header)])
        file.update(arrays)
        if operation == "dataset":
            del file[name]
            array = arrays[name]
            generator.choice(
                [
                    lambda: file.create_group(name),
                    lambda: file.create_dataset(name, generator.choice(SHAPES), array.dtype),
                    lambda: file.create_dataset(name, array.shape, generator.choice(DTYPES)),
                    lambda: file.create_dataset(name, data=array, compression="gzip"),
                    lambda: file.create_dataset(name, data=array.T),
                    lambda: file.update({name: generator.choice([array.dtype, h5py.SoftLink(f"/{name}")])}),
                ]
            )()
    return path.with_stem(
        compute_digest(header, arrays["segments"].tobytes(), arrays["checksums"].tobytes())
    ), output.getvalue()


def mutate_description(path, data, generator):
    mutated = mutate_json(data, generator)
    return path.with_stem(compute_digest(mutated)), mutated


def load_cache(cache_files, directory):
    """Raise CalmosError only if reading does."""
    shutil.rmtree(directory, ignore_errors=True)
    for path, data in cache_files.items():
        (directory / "cache" / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / "cache" / path).write_bytes(data)
    cache = directory / "cache"
    with suppress(CalmosError):
        json.dumps(list_cache(cache))
    for options in {"corpus": "corpus", "dry_run": True}, {}:
        with suppress(CalmosError):
            pull(cache, cache=directory / "copy", frames=True, **options)
    try:
        read_cache_contents(cache)
        open_cache(cache).features("corpus", "synthetic").create_mean_reader().read_clips(range(6))
    finally:
        with suppress(CalmosError):
            verify(cache)


@pytest.mark.parametrize(
    ("pattern", "mutate_file"),
    [("*.h5", mutate_shard_bytes), ("*.h5", mutate_shard_structure), ("features/*/*.json", mutate_description)],
)
def test_mutated_file_gives_result_or_calmos_error(cache_files, tmp_path, get_trial_count, pattern, mutate_file):
    def mutate_cache(original, generator):
        mutated = dict(original)
        path = generator.choice(sorted(path for path in original if path.match(pattern)))
        mutated.update([mutate_file(path, mutated.pop(path), generator)])
        return mutated

    trial_count = get_trial_count(12, 300)
    outcomes = run_mutation_trials(
        cache_files, mutate_cache, lambda files: load_cache(files, tmp_path / "trial"), trial_count
    )
    assert outcomes["rejected"] >= trial_count / 4


@pytest.mark.parametrize("change", [{"layers": 2**31}, {"layers": 0}, {"width": 2**40}, {"shortest": 10**400}])
def test_description_with_size_out_of_range_is_rejected(cache_files, cache_directory, change):
    (path,) = cache_directory.glob("features/*/*.json")
    write_document(path.parent, json.loads(path.read_bytes()) | change)
    assert list(verify().faults.values()) == ["it does not follow the format"]


@pytest.mark.parametrize(
    ("clip", "layers", "sampled"), [(b"\xff" * 32, (0,), None), ("a", (0,), "x"), ("a", (0,), 0), ("a", (0, 0), None)]
)
def test_shard_with_invalid_index_is_rejected(tmp_path, clip, layers, sampled):
    spec = FeatureSpec(Tier.FRAMES, Precision.FP32, Dtype.FLOAT16, layers, sampled)
    path = write_shard(tmp_path, spec, [Segment(clip, np.ones((len(layers), 2, 2), np.float16))])
    with pytest.raises(CalmosError, match=path.name):
        Shard(path)


def test_clip_whose_window_counts_disagree_is_not_cached(cache_directory):
    write_synthetic_features(cache_directory, clip_count=3, has_frames=False)
    features = open_cache().features("corpus", "synthetic")
    first, second, third = features.clips["digest"]
    values, scales = np.ones((4, 3, 16), np.int8), np.ones((4, 16), np.float32)
    windows = [(first, 0, 1), (second, 1, 2), (second, 2, 3), (third, 0, 1)]
    write_shard(
        features.feature_set.directory, INT8_SPEC, [Segment(clip, values, *window, scales) for clip, *window in windows]
    )
    with pytest.raises(CalmosError, match="lacks frames"):
        features.frames(features.ids[1])
