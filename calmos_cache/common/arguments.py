"""Parsing of argument values that several commands accept."""

import os
from collections.abc import Iterable
from pathlib import Path

from calmos_cache.common.errors import CalmosError

StrPath = str | os.PathLike[str]


def expand_user(path: StrPath) -> Path:
    """Expand a leading `~`. Unlike Path.expanduser, this accepts a file name such as ~take1.wav."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def resolve_path(path: StrPath) -> Path:
    """Expand a leading `~` and make `path` absolute, without following symbolic links."""
    return expand_user(path).absolute()


def parse_names(value: StrPath | Iterable[StrPath]) -> list[str]:
    """Parse a list or a comma-separated string, and drop duplicates."""
    if isinstance(value, str):
        value = [name.strip() for name in value.split(",") if name.strip()]
    return parse_paths(value)


def parse_paths(value: StrPath | Iterable[StrPath]) -> list[str]:
    """Parse a list or a single path, which may contain commas, and drop duplicates."""
    paths = [value] if isinstance(value, str | os.PathLike) else value
    return list(dict.fromkeys(os.fspath(path) for path in paths))


def parse_layers(option: str, value: str | int | Iterable[int], layer_count: int) -> tuple[int, ...]:
    """Parse `all`, `last`, `8`, `0-12` or a comma-separated mix into ascending layer indices."""
    text = str(value) if isinstance(value, str | int) else ",".join(map(str, value))
    last_layer = layer_count - 1
    layers: set[int] = set()
    for layer_range in text.replace("all", "0-last").replace("last", str(last_layer)).split(","):
        bounds = [bound.strip() for bound in layer_range.split("-")]
        is_numeric = len(bounds) <= 2 and all(map(str.isdecimal, bounds))
        if not is_numeric or not int(bounds[0]) <= int(bounds[-1]) <= last_layer:
            raise CalmosError(f"{option} cannot be {text!r}. Use all, last, or indices and ranges in 0-{last_layer}.")
        layers.update(range(int(bounds[0]), int(bounds[-1]) + 1))
    return tuple(sorted(layers))
