"""One immutable HDF5 file of features. docs/formats.md specifies it."""

import errno
import json
import math
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from io import BytesIO, FileIO
from itertools import pairwise
from pathlib import Path
from typing import Annotated, BinaryIO

import h5py
import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from calmos_cache.common.digests import compute_digest
from calmos_cache.common.files import require_known_format
from calmos_cache.common.precision import Precision
from calmos_cache.store import files
from calmos_cache.store.files import BLOCK_BYTES, create_corruption_error, serialize_document, write_at_offset
from calmos_cache.store.layout import Dtype, FeatureSpec, Tier

SHARD_FORMAT = 1
_SEGMENT = np.dtype([("clip", "S32"), ("window", "<u4"), ("windows", "<u4"), ("rows", "<u4")])
_CHECKSUM, _SCALE = np.dtype("<u8"), np.dtype("<f4")
_PARSE_ERRORS = OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError  # raised by h5py and json
_VERIFY_BLOCK_BYTES = 1 << 20  # fits in the CPU cache
_Positive = Annotated[int, msgspec.Meta(ge=1)]


class _Header(msgspec.Struct):
    feature_set: str
    tier: Tier
    precision: Precision
    dtype: Dtype
    layers: Annotated[tuple[Annotated[int, msgspec.Meta(ge=0)], ...], msgspec.Meta(min_length=1)]
    width: _Positive
    sampled: _Positive | None


@dataclass(frozen=True)
class Segment:
    """One clip's mean, or the frames of one of its windows."""

    clip: str  # the audio's digest
    values: np.ndarray  # [layers, rows, width]
    window: int = 0
    windows: int = 1
    scales: np.ndarray | None = None  # [layers, width], for int8 values


class _IndexBuffer(BytesIO):
    """An HDF5 file in memory, without the space that it reserves for values."""

    file_size = 0

    def truncate(self, size: int | None = None) -> int:
        self.file_size = size or 0
        return super().truncate(size)


def write_shard(directory: Path, spec: FeatureSpec, segments: Sequence[Segment]) -> Path:
    """Write a shard of the feature set in `directory`, and return its path."""
    layer_count, _, width = segments[0].values.shape
    header = serialize_document({"format": SHARD_FORMAT, "feature_set": directory.name, "width": width, **asdict(spec)})
    table = np.array([(s.clip, s.window, s.windows, s.values.shape[1]) for s in segments], _SEGMENT)
    scales = np.stack([s.scales for s in segments if s.scales is not None], 1) if spec.dtype == Dtype.INT8 else None
    checksums = np.empty((layer_count, len(segments)), _CHECKSUM)
    # A mean's layers are so small that handling each in Python would stall a GPU.
    concatenated = np.concatenate([s.values for s in segments], 1) if (table["rows"] == 1).all() else None
    for slot in range(layer_count):
        blocks = [segment.values[slot] for segment in segments] if concatenated is None else concatenated[slot]
        checksums[slot] = _compute_checksums(blocks, None if scales is None else scales[slot])

    # HDF5 never writes to disk itself: after a failed write it crashes on closing, or raises SystemError.
    index = _IndexBuffer()
    with h5py.File(index, "w", alignment_threshold=BLOCK_BYTES, alignment_interval=BLOCK_BYTES) as file:
        file.attrs["header"] = np.bytes_(header)
        file["segments"], file["checksums"] = table, checksums
        if scales is not None:
            file["scales"] = scales
        properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        shape = layer_count, int(table["rows"].sum()), width
        dataset = file.create_dataset("values", shape, spec.dtype.value, dcpl=properties, fill_time="never")
        offset = dataset.id.get_offset()

    path = directory / spec.tier / _compute_name(header, table, checksums)
    with files.write_cache_file(path) as temporary_path:
        temporary_path.write_bytes(index.getbuffer())
        os.truncate(temporary_path, index.file_size)
        arrays = (segment.values[slot] for slot in range(layer_count) for segment in segments)
        write_at_offset(temporary_path, offset or 0, arrays if concatenated is None else [concatenated])
    return path


def _compute_name(header: bytes, segments: np.ndarray, checksums: np.ndarray) -> str:
    return f"{compute_digest(header, segments.tobytes(), checksums.tobytes())}.h5"


def _compute_checksums(blocks: Sequence[np.ndarray] | np.ndarray, scales: np.ndarray | None) -> list[int]:
    if scales is None:
        return list(map(xxh3_64_intdigest, blocks))
    return list(map(xxh3_64_intdigest, blocks, map(xxh3_64_intdigest, scales)))


class Shard:
    """Opening checks the file's index against its name; reading checks the values against the index.

    h5py only finds the datasets. Values are read by offset, so threads do not contend for its global lock,
    and no file stays open or mapped.
    """

    def __init__(self, path: Path, source_path: Path | None = None) -> None:
        """With `source_path`, read that file and validate it against the name `path`."""
        self.path, self._source_path, self._fingerprint = path, source_path or path, (0, 0, 0)
        self.may_quarantine = source_path is None  # whether a checksum mismatch renames the file
        self._open_file().close()

    @classmethod
    def from_index(cls, path: Path, file: BinaryIO, byte_count: int) -> "Shard":
        """Validate the index in `file`, such as a remote one, against the name `path`. The values cannot be read."""
        shard = cls.__new__(cls)
        shard.path, shard.byte_count = path, byte_count
        try:
            with h5py.File(file, "r") as content:
                shard._read_index(content)
        except _PARSE_ERRORS as error:
            raise create_corruption_error(path, error) from error
        return shard

    def copy_without_index(self) -> "Shard":
        """Return a copy that pickles small, and serves only the `read_` methods. Its first read loads the index."""
        shard = Shard.__new__(Shard)
        shard.path, shard._source_path, shard._fingerprint = self.path, self._source_path, (0, 0, 0)
        shard.spec, shard.may_quarantine = self.spec, self.may_quarantine
        return shard

    def _open_file(self) -> FileIO:
        """Reload the index if the file has changed: merging caches by copy rewrites it, which voids the checks."""
        with files.translate_missing_file():
            file = FileIO(self._source_path)
        status = os.fstat(file.fileno())
        fingerprint = status.st_ino, status.st_size, status.st_mtime_ns
        if fingerprint != self._fingerprint:
            try:
                with h5py.File(file, "r") as content:
                    self._read_index(content)
            except BaseException as error:
                file.close()
                if isinstance(error, _PARSE_ERRORS) and getattr(error, "errno", None) in (None, errno.EINVAL):
                    raise create_corruption_error(self.path, error) from error
                raise
            self._is_verified = np.zeros(self._checksums.shape, bool)
            self.byte_count, self._fingerprint = status.st_size, fingerprint
        return file

    def _read_index(self, file: h5py.File) -> None:
        self._header = header = _read_header(file)
        fields = json.loads(header)
        if fields["format"] != SHARD_FORMAT and not _has_corrupt_version(file, header, self.path.name):
            require_known_format(self.path, fields["format"], SHARD_FORMAT)
        record = msgspec.convert(fields, _Header)
        self.width, layers = record.width, record.layers
        self.spec = FeatureSpec(record.tier, record.precision, record.dtype, layers, record.sampled)
        if (record.feature_set, record.tier) != self.path.parts[-3:-1]:
            raise ValueError("it belongs in another directory")
        if len(set(layers)) < len(layers):
            raise ValueError("its header lists a layer twice")
        self.dtype = np.dtype(self.spec.dtype.value).newbyteorder("<")

        self.segments, self._checksums = _read_tables(file, len(layers))
        if _compute_name(header, self.segments, self._checksums) != self.path.name:
            raise ValueError("its index does not match its name")
        window, windows, rows = (self.segments[name] for name in ("window", "windows", "rows"))
        is_means = self.spec.dtype == Dtype.FLOAT32 and (rows == 1).all() and (windows == 1).all()
        is_ascii = self.segments["clip"].tobytes().isascii()
        if not is_ascii or (window >= windows).any() or (self.spec.tier == Tier.MEANS and not is_means):
            raise ValueError("its index does not follow the format")
        self._row_starts = [0, *np.cumsum(self.segments["rows"], dtype=np.int64).tolist()]
        shape = len(layers), self._row_starts[-1], self.width
        self._values_offset = _open_dataset(file, "values", self.dtype, shape).get_offset() or 0
        if self.spec.dtype == Dtype.INT8:
            shape = len(layers), len(self.segments), self.width
            self._scales_offset = _open_dataset(file, "scales", _SCALE, shape).get_offset()

    @property
    def clips(self) -> list[str]:
        """The audio digest of each segment."""
        return _decode_digests(self.segments)

    def read_segments(self, layers: Sequence[int], first: int, stop: int) -> np.ndarray:
        """Return the segments `first:stop` as [layers, rows, width], in the stored type; int8 becomes float32."""
        with self._open_file() as file:
            values, scales = self._read_verified(file, list(map(self.spec.layers.index, layers)), first, stop)
        if scales is not None and stop - first > 1:
            scales = np.repeat(scales, self.segments["rows"][first:stop], axis=1)
        return values if scales is None else values * scales

    def read_means_into(self, layers: Sequence[int], outputs: Iterable[tuple[int, np.ndarray]]) -> None:
        """Fill each (segment, float32 [layers, width]) of `outputs`, for segments too scattered to read as a range."""
        slots = list(map(self.spec.layers.index, layers))
        with self._open_file() as file:
            for segment, output in outputs:
                offsets = self._compute_row_offsets(slots, [segment])
                if len(slots) > 1:
                    files.prefetch_ranges(file, offsets, output[0].nbytes)
                vectors = [output[index] for index in range(len(slots))]
                self._read_into(file, offsets, vectors)
                expected = [self._checksums.item(slot, segment) for slot in slots]
                self._require_checksums(_compute_checksums(vectors, None), expected)

    def read_rows(self, layers: Sequence[int], segment: int, rows: np.ndarray) -> np.ndarray:
        """Return `rows` of one segment. The first call reads the entire segment, to verify its checksums."""
        slots = list(map(self.spec.layers.index, layers))
        with self._open_file() as file:
            start, stop = self._row_starts[segment : segment + 2]
            if not self._is_verified[slots, segment].all() or 4 * len(rows) >= stop - start:
                values, scales = self._read_verified(file, slots, segment, segment + 1)
                values = values[:, rows]
            else:
                values = np.empty((len(slots), len(rows), self.width), self.dtype)
                offsets = self._compute_row_offsets(slots, (start + rows).tolist())
                if values.size:
                    files.prefetch_ranges(file, offsets, self.width * self.dtype.itemsize)
                self._read_into(file, offsets, values.reshape(-1, self.width))
                scales = self._read_scales(file, slots, segment, segment + 1)
        return values if scales is None else values * scales

    def verify_checksums(self) -> None:
        """Read every value, in the file's order."""
        block_indices = np.array(self._row_starts[:-1]) * self.width * self.dtype.itemsize // _VERIFY_BLOCK_BYTES
        edges = [*np.unique(block_indices, return_index=True)[1].tolist(), len(self.segments)]
        slots = np.arange(len(self.spec.layers))
        with self._open_file() as file:
            for block_slots in np.array_split(slots, min(len(slots), self.byte_count // _VERIFY_BLOCK_BYTES + 1)):
                for first, stop in pairwise(edges):
                    self._read_verified(file, block_slots.tolist(), first, stop)

    def write_subset(self, directory: Path, mask: np.ndarray) -> Path:
        """Write the segments selected by `mask`, bit for bit, as a shard of the feature set in `directory`."""
        slots, segments = list(range(len(self.spec.layers))), []
        with self._open_file() as file:
            for index in np.flatnonzero(mask).tolist():
                digest, window, window_count, _ = self.segments[index].tolist()
                values, scales = self._read_verified(file, slots, index, index + 1)
                scales = None if scales is None else scales[:, 0]
                segments.append(Segment(digest.decode(), values, window, window_count, scales))
        return write_shard(directory, self.spec, segments)

    def get_subset_name(self, mask: np.ndarray) -> str:
        return _compute_name(self._header, self.segments[mask], self._checksums[:, mask])

    def _read_verified(
        self, file: FileIO, slots: list[int], first: int, stop: int
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the stored values and, for int8, their scales. `slots` index `spec.layers`."""
        values = np.empty((len(slots), self._row_starts[stop] - self._row_starts[first], self.width), self.dtype)
        offsets = self._compute_row_offsets(slots, [self._row_starts[first]])
        if len(slots) > 1 and values.size:
            files.prefetch_ranges(file, offsets, values[0].nbytes)
        self._read_into(file, offsets, values)
        scales = self._read_scales(file, slots, first, stop)
        if self._is_verified[slots, first:stop].all():
            return values, scales
        blocks: Sequence[np.ndarray] | np.ndarray  # one for each layer and segment
        if self.spec.tier == Tier.MEANS:
            blocks = values.reshape(-1, self.width)
        else:
            spans = list(pairwise(start - self._row_starts[first] for start in self._row_starts[first : stop + 1]))
            blocks = [layer[start:end] for layer in values for start, end in spans]
        checksums = _compute_checksums(blocks, None if scales is None else scales.reshape(-1, self.width))
        self._require_checksums(checksums, self._checksums[slots, first:stop].ravel().tolist())
        self._is_verified[slots, first:stop] = True
        return values, scales

    def _require_checksums(self, actual: list[int], expected: list[int]) -> None:
        if actual != expected:
            if self.may_quarantine:
                files.quarantine_shard(self.path)
            raise create_corruption_error(self.path, "its values do not match their checksums")

    def _compute_row_offsets(self, slots: list[int], rows: list[int]) -> list[int]:
        row_bytes, row_count = self.width * self.dtype.itemsize, self._row_starts[-1]
        return [self._values_offset + (slot * row_count + row) * row_bytes for slot in slots for row in rows]

    def _read_scales(self, file: FileIO, slots: list[int], first: int, stop: int) -> np.ndarray | None:
        if self.spec.dtype != Dtype.INT8:
            return None
        scales = np.empty((len(slots), stop - first, self.width), _SCALE)
        cells = np.array(slots) * len(self.segments) + first
        self._read_into(file, (self._scales_offset + cells * self.width * _SCALE.itemsize).tolist(), scales)
        return scales

    def _read_into(self, file: FileIO, offsets: list[int], buffers: Iterable[np.ndarray]) -> None:
        """Fill each of `buffers` from the corresponding offset."""
        for offset, buffer in zip(offsets, buffers, strict=True):
            file.seek(offset)
            if file.readinto(buffer) != buffer.nbytes:
                raise create_corruption_error(self.path, "it is truncated")


def _has_corrupt_version(file: h5py.File, header: bytes, name: str) -> bool:
    """Whether the name matches once `format` is reset, which indicates corruption and not a newer format."""
    with suppress(*_PARSE_ERRORS):
        fields = json.loads(header) | {"format": SHARD_FORMAT}
        return _compute_name(serialize_document(fields), *_read_tables(file, len(fields["layers"]))) == name
    return False


def has_corrupt_index(path: Path) -> bool:
    """False for a self-consistent shard, which must never be deleted, even if a description disagrees with it."""
    try:
        Shard(path)
    except (files.CorruptFileError, files.RemovedFileError, PermissionError) as error:
        return isinstance(error, files.CorruptFileError)
    return False


def read_clip_digests(file: BinaryIO) -> list[str] | None:
    """Return the digests in a shard's index, unverified; None if the index cannot be parsed."""
    with suppress(*_PARSE_ERRORS), h5py.File(file, "r") as content:
        return _decode_digests(_read_dataset(content, "segments", _SEGMENT, None))
    return None


def _decode_digests(segments: np.ndarray) -> list[str]:
    return list(map(bytes.decode, segments["clip"].tolist()))


def _read_header(file: h5py.File) -> bytes:
    """Accept only one fixed-length string. The file does not bound the size of a variable-length one."""
    attribute = file.attrs.get_id("header")
    if attribute.dtype.kind != "S" or attribute.shape != ():
        raise ValueError("its header is not a fixed-length string")
    header = np.empty((), attribute.dtype)
    attribute.read(header)
    return header.item()


def _read_tables(file: h5py.File, layer_count: int) -> tuple[np.ndarray, np.ndarray]:
    segments = _read_dataset(file, "segments", _SEGMENT, None)
    return segments, _read_dataset(file, "checksums", _CHECKSUM, (layer_count, len(segments)))


def _read_dataset(file: h5py.File, name: str, dtype: np.dtype, shape: tuple[int, ...] | None) -> np.ndarray:
    dataset = _open_dataset(file, name, dtype, shape)
    values = np.empty(dataset.shape, dtype)
    dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, values)
    return values


def _open_dataset(file: h5py.File, name: str, dtype: np.dtype, shape: tuple[int, ...] | None) -> h5py.h5d.DatasetID:
    """Accept only contiguous data in this file: HDF5 links and external storage can refer to other files.

    h5py's high-level wrapper would double the time that a shard takes to open.
    """
    if file.id.links.get_info(name.encode()).type != h5py.h5l.TYPE_HARD:
        raise ValueError(f"{name} is a link, not a dataset")
    dataset = h5py.h5d.open(file.id, name.encode())
    if dataset.dtype != dtype or (actual_shape := dataset.shape) != (shape or actual_shape[:1]):
        raise ValueError(f"{name} has the wrong type or shape")
    size, offset = math.prod(actual_shape) * dtype.itemsize, dataset.get_offset()
    if size and (offset is None or offset + size > file.id.get_filesize()):
        raise ValueError(f"{name} is not stored contiguously within the file")
    return dataset
