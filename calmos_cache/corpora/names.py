"""From the names in a table to audio files, or to the ids of another table."""

import os
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import polars as pl

from calmos_cache.common.arguments import expand_user
from calmos_cache.common.errors import CalmosError, format_truncated_list
from calmos_cache.corpora.segments import split_segment_id

AUDIO_SUFFIXES = (
    ".wav", ".wave", ".bwf", ".w64", ".rf64", ".flac", ".mp3", ".mp2", ".mpga", ".ogg", ".oga", ".opus", ".aif",
    ".aiff", ".aifc", ".au", ".snd", ".caf", ".sph", ".nist", ".aac", ".m4a", ".m4b", ".mp4", ".mov", ".3gp", ".webm",
    ".weba", ".mka", ".mkv", ".wma", ".wv", ".amr",
)  # fmt: skip
_LOCATION_SCHEMA = {"path": pl.String, "id": pl.String, "file": pl.String, "ambiguous_matches": pl.String}


def normalize_path(name: str) -> str:
    """macOS uses another Unicode form for accents, and Windows another separator."""
    return unicodedata.normalize("NFC", posixpath.normpath(name.replace("\\", "/")))


def is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))


def list_audio(root: Path) -> dict[str, str]:
    """Every audio file below `root`, by id."""

    def raise_listing_error(error: OSError) -> None:
        if Path(error.filename).name != "lost+found":
            raise CalmosError(f"Cannot list {error.filename} ({error.strerror}). Make it readable, or move it.")

    files, visited = {}, set()
    for directory, subdirectories, names in os.walk(root, onerror=raise_listing_error, followlinks=True):
        resolved = Path(directory).resolve()
        visited.add(resolved)
        visible = filter(is_visible, subdirectories)
        subdirectories[:] = sorted(name for name in visible if (resolved / name).resolve() not in visited)
        prefix = Path(directory).relative_to(root).as_posix()
        for name in names:
            if is_visible(name) and _strip_extension(name) != name:
                files[unicodedata.normalize("NFC", f"{prefix}/{name}".removeprefix("./"))] = f"{directory}/{name}"
    if invalid_names := [ascii(file) for file in files.values() if re.search("[\ud800-\udfff]", file)]:
        raise CalmosError(f"These file names are not UTF-8: {format_truncated_list(invalid_names)}. Rename them.")
    return dict(sorted(files.items()))


def match_names(names: Iterable[str], ids: Iterable[str]) -> dict[str, list[str]]:
    """The ids that each normalized name may mean.

    One of the two may lack the other's leading directories or audio extension; nothing else may differ.
    """
    names, ids = list(names), set(ids)
    if ids.issuperset(names):
        return {name: [name] for name in names}
    file_ids = {split_segment_id(clip_id)[0] for clip_id in ids}
    pairs = {name: split_segment_id(name) for name in names}
    files = _match_files([file for file, _ in pairs.values()], file_ids)
    return {name: [key + tail for key in files[file] if key + tail in ids] for name, (file, tail) in pairs.items()}


def _match_files(names: list[str], ids: set[str]) -> dict[str, list[str]]:
    ids_by_stem, ids_by_suffix = defaultdict(list), defaultdict(list)
    for file_id in sorted(ids):
        ids_by_stem[_strip_extension(file_id)].append(file_id)
        for suffix in _iterate_suffixes(_strip_extension(file_id)):
            ids_by_suffix[suffix].append(file_id)

    def find_candidates(name: str) -> list[str]:
        stem = _strip_extension(name)
        extension = name[len(stem) :]
        longest_first = [ids_by_stem.get(stem), ids_by_suffix.get(stem), *map(ids_by_stem.get, _iterate_suffixes(stem))]
        for group in filter(None, longest_first):
            if compatible := [key for key in group if key.endswith(extension) or _strip_extension(key) == key]:
                return compatible
        return []

    matches = {name: [name] if name in ids else find_candidates(name) for name in names}
    # Leading directories may be dropped only if most names drop the same ones. Any other match is a name collision.
    stems = {name: (_strip_extension(name), _strip_extension(group[0])) for name, group in matches.items() if group}
    prefixes = {name: stem.removesuffix(match) for name, (stem, match) in stems.items() if stem.endswith(match)}
    (common_prefix, count), (_, next_count), *_ = [*Counter(prefixes.values()).most_common(2), ("", 0), ("", 0)]
    accepted = {"", common_prefix} if count > next_count else {""}
    return matches | {name: [] for name, prefix in prefixes.items() if prefix not in accepted}


def locate_audio(paths: Iterable[str], root: Path, search: bool = True) -> pl.DataFrame:
    """For each path as written: its `id`, its `file` or null, and `ambiguous_matches` if several files match."""
    prefix = normalize_path(root.as_posix()).rstrip("/") + "/"
    home = f"{expand_user('~').as_posix()}/"
    names = {path: normalize_path(path) for path in paths}
    names = {path: home + name[2:] if name.startswith("~/") else name for path, name in names.items()}
    names = {path: name.removeprefix(prefix) for path, name in names.items()}
    matches = _find_exact_files(set(names.values()), root)
    # Search only if no path exists as written. Otherwise a missing file could match one in another directory.
    if search and not any(matches.values()) and (files := list_audio(root)):
        matches = {name: [(key, files[key]) for key in ids] for name, ids in match_names(matches, files).items()}
    ids = _assign_ids(matches)
    rows = []
    for path, name in names.items():
        ambiguity = " and ".join(clip_id for clip_id, _ in matches[name][:3]) if len(matches[name]) > 1 else None
        rows.append((path, ids[name], matches[name][0][1] if matches[name] else None, ambiguity))
    return pl.DataFrame(rows, schema=_LOCATION_SCHEMA, orient="row")


def _find_exact_files(names: set[str], root: Path) -> dict[str, list[tuple[str, str]]]:
    """(id, file) of each file that a name may mean. Each directory is listed once."""

    @cache
    def list_directory(directory: str) -> dict[str, list[tuple[str, str]]] | None:
        """None if permission is denied."""
        by_name = defaultdict(list)
        for form in ("NFC", "NFD"):
            try:
                entries = sorted(os.scandir(root / unicodedata.normalize(form, directory)), key=lambda item: item.name)
                files = [entry for entry in entries if entry.is_file()]
            except PermissionError:
                return None
            except (OSError, ValueError):
                continue
            for entry in files:
                name = unicodedata.normalize("NFC", entry.name)
                for key in {name, _strip_extension(name)}:
                    by_name[key].append((posixpath.join(directory, name), entry.path))
            break
        return by_name

    matches = {}
    for name in names:
        directory, base_name = posixpath.split(name)
        by_name = list_directory(directory)
        # The file may exist, so it is not reported as missing: opening it names the permission error.
        matches[name] = [(name, str(root / name))] if by_name is None else by_name.get(base_name, [])
    return matches


def _assign_ids(matches: dict[str, list[tuple[str, str]]]) -> dict[str, str]:
    """A path from the corpus's root, and never an absolute one."""
    ids = {name: files[0][0] if files else name for name, files in matches.items()}
    # If every existing file adds the same directory and extension to its name, the missing files get them too.
    affixes = set()
    for name, clip_id in ids.items():
        if matches[name]:
            id_stem, name_stem = _strip_extension(clip_id), _strip_extension(name)
            affixes.add((id_stem.removesuffix(name_stem), clip_id[len(id_stem) :] if name_stem == name else ""))
    prefix, extension = affixes.pop() if len(affixes) == 1 else ("", "")
    if not prefix or prefix.endswith("/"):
        ids = {name: clip_id if matches[name] else prefix + name + extension for name, clip_id in ids.items()}
    # Audio outside the corpus is named from its deepest common directory, for each top directory or drive.
    names_by_root = defaultdict(list)
    for name, clip_id in ids.items():
        if clip_id.startswith("/") or clip_id[1:3] == ":/":
            names_by_root[clip_id.lstrip("/").partition("/")[0]].append(name)
    short_ids, qualified_ids = dict(ids), dict(ids)
    for root, names in names_by_root.items():
        common_directory = posixpath.commonpath(list({posixpath.dirname(ids[name]) for name in names})).lstrip("/")
        short_ids |= {name: ids[name].lstrip("/").removeprefix(common_directory).lstrip("/") for name in names}
        qualified_ids |= {name: f"[{root}]/{short_ids[name]}" for name in names}
    return short_ids if len(set(short_ids.values())) == len(set(ids.values())) else qualified_ids


def _strip_extension(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(AUDIO_SUFFIXES) else name


def _iterate_suffixes(name: str) -> Iterator[str]:
    """Without one leading directory, then two, and so on."""
    while name := name.partition("/")[2]:
        yield name
