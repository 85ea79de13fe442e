"""A pipeline's TOML file -> a validated `Pipeline`. The file contains no paths, so that it can be shared."""

import difflib
import tomllib
import unicodedata
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from calmos_cache.common.arguments import StrPath, expand_user, parse_names
from calmos_cache.common.errors import CalmosError, require_choice
from calmos_cache.common.precision import AUTO, PrecisionPolicy
from calmos_cache.corpora.targets import parse_targets
from calmos_cache.models.methods import METHODS
from calmos_cache.store.labels import TableOptions
from calmos_cache.store.revisions import is_corpus_directory
from calmos_cache.studies.options import StudyOptions
from calmos_cache.studies.plan import assign_methods, get_handcrafted_backbones
from calmos_cache.studies.results import PublishedMetrics

_WHEEL_DIRECTORY = Path(__file__).parent / "shipped"
_SHIPPED_DIRECTORY = _WHEEL_DIRECTORY if _WHEEL_DIRECTORY.is_dir() else Path(__file__).parents[2] / "pipelines"
_MAX_FILE_BYTES = 1 << 18  # a hundred times the largest shipped pipeline
_MAX_DEPTH = 16

# Each key's annotation describes the expected value for error messages. None means that the key is absent.
_Number = int | float  # `float` would convert 1 to 1.0, and so change the digest of a cell's key
_String = Annotated[str | None, "a string in quotes"]
_Integer = Annotated[int | None, "an integer, without quotes"]
_Names = Annotated[str | list[str] | None, 'a list such as ["a", "b"]']
_Table = dict[str, object]  # converted separately, so that errors name the table


class _StudyTable(msgspec.Struct, kw_only=True, omit_defaults=True):
    methods: _Names = None
    hold_out: _Names = None
    protocol: _String = None
    recipe: _String = None
    select: _String = None
    epochs: _Integer = None
    batch_size: _Integer = None
    patience: _Integer = None
    layer: _Integer = None
    max_layer: _Integer = None
    seeds: _Integer = None
    seed: _Integer = None
    lr: Annotated[_Number | None, "a number, without quotes"] = None


class _RootTable(_StudyTable, kw_only=True):
    corpora: _Names
    backbones: _Names
    unseen: _Names = None
    where: _Names = None
    precision: _String = None
    folds: _Integer = None
    frames: Annotated[Literal["all"] | Annotated[int, msgspec.Meta(gt=0)], '"all" or a positive integer'] = "all"
    study: Annotated[list[_Table], "a [[study]] table for each study"] = []
    corpus: Annotated[dict[str, _Table], "a [corpus.NAME] table; list the names in corpora"] = {}
    published: Annotated[_Table | None, "a [published] table"] = None


class _CorpusTable(msgspec.Struct):
    scale: Annotated[tuple[_Number, _Number] | None, "the lowest and highest score, such as [0, 100]"] = None
    column: Annotated[dict[str, str] | None, 'a table such as { mos = "OVR" }'] = None
    split_by: _String = None
    target: _Names = None


class _PublishedTable(msgspec.Struct):
    source: Annotated[str, "a string in quotes"]
    means: Annotated[dict[str, dict[str, tuple[float, float, float, float]]], "four numbers per backbone and method"]


@dataclass(frozen=True)
class Pipeline:
    corpora: list[str]
    unseen: list[str]
    table_options: dict[str, TableOptions]  # for each of `corpora` and `unseen`
    methods_by_backbone: dict[str, list[str]]
    studies: list[tuple[list[str], StudyOptions]]  # with their methods
    precision: PrecisionPolicy  # of extraction
    sampled_frame_count: int | None  # per clip, for the methods that read every layer's frames
    published: PublishedMetrics | None


def read_pipeline(source: StrPath, overrides: Mapping[str, object]) -> Pipeline:
    """`source` is a file, or the name of a shipped pipeline. `overrides` are StudyOptions fields for every study."""
    path = expand_user(source)
    if not path.is_file():
        shipped = {file.stem: file for file in sorted(_SHIPPED_DIRECTORY.resolve().glob("*.toml"))}
        if str(source) not in shipped:
            raise CalmosError(
                f"{source} is not a file. Expected a TOML file, or one of the pipelines {', '.join(shipped)}, "
                f"which are in {_SHIPPED_DIRECTORY.resolve()}."
            )
        path = shipped[str(source)]
    document = _read_document(path)
    try:
        return _build_pipeline(_convert_table(document, _RootTable), overrides)
    except CalmosError as error:
        raise CalmosError(f"{path}: {error}") from error


def _read_document(path: Path) -> _Table:
    if (size := path.stat().st_size) > _MAX_FILE_BYTES:
        raise CalmosError(f"{path} has {size:,} bytes. Expected a TOML pipeline of at most {_MAX_FILE_BYTES:,}.")
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        _require_bounded(document, _MAX_DEPTH)
    except UnicodeDecodeError as error:
        raise CalmosError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise CalmosError(f'{path} is not TOML: {error}. Expected key = value, with "ASCII" quotes.') from error
    except RecursionError as error:
        raise CalmosError(f"{path} nests lists or tables too deeply. Use at most {_MAX_DEPTH} levels.") from error
    except ValueError as error:
        raise CalmosError(f"{path} has an integer of over 64 bits. Use a smaller number.") from error
    return document


def _require_bounded(value: object, max_depth: int) -> None:
    """Raise what tomllib raises at its own, much higher, limits."""
    if max_depth < 0:
        raise RecursionError
    if isinstance(value, int) and value.bit_length() > 63:
        raise ValueError
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            _require_bounded(child, max_depth - 1)


def _convert_table[Schema: msgspec.Struct](table: _Table, schema: type[Schema], location: str = "") -> Schema:
    """Validate key by key, since msgspec's errors do not include the value."""
    fields = {field.name: field for field in msgspec.structs.fields(schema)}
    for key, value in table.items():
        if key not in fields and key in _RootTable.__struct_fields__:
            raise CalmosError(f"The key {key} cannot be{location}. Move it above the first [table].")
        if key not in fields:
            (nearest,) = difflib.get_close_matches(key.lower(), fields, 1, cutoff=0)
            raise CalmosError(
                f"There is no key {key!r}{location}. The nearest is {nearest}, among: {', '.join(fields)}."
            )
        try:
            msgspec.convert(value, fields[key].type)
        except msgspec.ValidationError as error:
            expected = fields[key].type.__metadata__[0]
            raise CalmosError(f"{key}{location} cannot be {value!r}. Expected {expected}.") from error
    for key, field in fields.items():
        if field.required and not table.get(key):
            raise CalmosError(f"The key {key}{location} is missing or empty. Expected {field.type.__metadata__[0]}.")
    return msgspec.convert(table, schema)


def _build_pipeline(root: _RootTable, overrides: Mapping[str, object]) -> Pipeline:
    corpora, unseen, backbones = map(_normalize_names, (root.corpora, root.unseen, root.backbones))
    for name in corpora + unseen:
        if not is_corpus_directory(name):
            raise CalmosError(f"A corpus name cannot be {name!r}. Use a plain name, and pass its path with --corpus.")
    table_options = {name: TableOptions(name=name) for name in corpora + unseen}
    for key, table in root.corpus.items():
        name = unicodedata.normalize("NFC", key)
        require_choice("The name in [corpus.NAME]", name, table_options)
        corpus = _convert_table(table, _CorpusTable, f" in [corpus.{name}]")
        table_options[name] = TableOptions(
            corpus.scale, corpus.column, corpus.split_by, name, parse_targets(corpus.target)
        )

    studies = [_build_study(root, table, overrides) for table in root.study or [{}]]
    runs = [f"{method} under the protocol {options.protocol}" for methods, options in studies for method in methods]
    if duplicates := [run for run, count in Counter(runs).items() if count > 1]:
        raise CalmosError(f"Two studies run {duplicates[0]}, but --out stores one. Use a separate pipeline for each.")

    published = None
    if root.published is not None:
        published_table = _convert_table(root.published, _PublishedTable, " in [published]")
        for method in (method for means in published_table.means.values() for method in means):
            require_choice("A method in [published]", method, METHODS)
        published = PublishedMetrics(published_table.source, corpora, published_table.means)
    assignment = _assign_methods(backbones, parse_names(method for methods, _ in studies for method in methods))
    precision = PrecisionPolicy.parse(root.precision or AUTO)
    frame_count = None if root.frames == "all" else root.frames
    return Pipeline(corpora, unseen, table_options, assignment, studies, precision, frame_count, published)


def _build_study(root: _RootTable, table: _Table, overrides: Mapping[str, object]) -> tuple[list[str], StudyOptions]:
    study = _convert_table(table, _StudyTable, " in a [[study]]")
    settings = {**msgspec.to_builtins(root), **msgspec.to_builtins(study), **overrides}
    settings |= {key: _normalize_names(settings.get(key)) for key in ("methods", "hold_out", "unseen")}
    methods = settings["methods"]
    options = StudyOptions(**{key: settings[key] for key in settings.keys() & StudyOptions.__dataclass_fields__})
    if not methods:
        raise CalmosError(f"The key methods is missing or empty. Expected any of {', '.join(METHODS)}.")
    for method in methods:
        require_choice("A method", method, METHODS)
    options.validate_for_methods(methods)
    for name in options.held_out_corpora:
        require_choice("hold_out", name, _normalize_names(root.corpora))
    return methods, options


def _normalize_names(names: _Names) -> list[str]:
    return parse_names(unicodedata.normalize("NFC", name.strip()) for name in parse_names(names or []))


def _assign_methods(backbones: list[str], methods: list[str]) -> dict[str, list[str]]:
    assignment = assign_methods(backbones, methods)
    for name in get_handcrafted_backbones().intersection(assignment):
        assignment[name] = [method for method in assignment[name] if not METHODS[method].is_fine_tuning]
    for method in methods:
        if not any(method in assigned for assigned in assignment.values()):
            required = METHODS[method].backbone or "a pretrained network"
            raise CalmosError(f"None of the backbones supports the method {method}. Add {required} to backbones.")
    for name, assigned in assignment.items():
        if not assigned:
            raise CalmosError(f"None of the methods supports the backbone {name}. Remove it from backbones.")
    return assignment
