"""A digest of a Python object and of all the code and data that it can reach.

It reads bytecode and live values, not source files. So it describes what would run, also in a notebook, and comments,
docstrings, line numbers and file paths do not change it.
"""

import copyreg
import dis
import inspect
import logging
import os
import sys
import uuid
import weakref
from argparse import Namespace
from collections.abc import Iterator
from functools import cached_property
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from types import (
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from calmos_cache.common.digests import compute_digest, compute_files_digest

_LITERAL_TYPES = type(None), type(...), bool, int, float, complex, str
_VERSIONED_PACKAGES = "torch", "numpy", "calmos_cache"  # their versions stand for their code
_DYNAMIC_LOOKUPS = {"globals", "eval", "exec", "__import__", "import_module", "importlib.import_module", "sys.modules"}
_PACKAGE_DIRECTORY_NAMES = "site-packages", "dist-packages"
_IMMUTABLE_TYPE_FLAG = 1 << 8  # of a type that is written in C
_SIGNATURE_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_HOOK_TABLES = {name for name in vars(nn.Module()) if "_hooks" in name}
_CODE_FIELDS = (
    "co_names", "co_varnames", "co_cellvars", "co_freevars", "co_exceptiontable", "co_argcount", "co_posonlyargcount",
    "co_kwonlyargcount",
)  # fmt: skip
# Locations, documentation, and what Python computes on demand.
_IGNORED_NAMES = {
    "__name__", "__module__", "__package__", "__file__", "__path__", "__cached__", "__loader__", "__spec__",
    "__builtins__", "__firstlineno__", "__doc__", "__annotations__", "__annotate__", "__annotate_func__",
    "__annotations_cache__", "__slotnames__", "__warningregistry__", "_abc_impl", "__classdictcell__",
}  # fmt: skip


class Fingerprinter:
    """Follows users' code and data. An installed package counts as a whole."""

    def __init__(self) -> None:
        self.user_modules: set[str] = set()  # the names of those that were reached
        self.unreadable: list[str] = []  # what could not be followed; each makes the digest random
        self._visited: dict[int, tuple[int, object]] = {}  # by id; the reference prevents reuse of the id
        self._package_versions: dict[str, str] = {}

    def compute_digest(self, value: Any) -> str:
        kind = type(value)
        if kind in _LITERAL_TYPES:
            return compute_digest(repr(value).encode())
        if kind is bytes:
            return compute_digest(b"bytes", value)
        if kind not in (tuple, frozenset, slice, CodeType):  # whether equal constants are one object varies
            if id(value) in self._visited:
                return f"reference {self._visited[id(value)][0]}"
            self._visited[id(value)] = len(self._visited), value
        try:
            return compute_digest(" ".join(map(self.compute_digest, self._list_parts(value))).encode())
        except Exception as error:  # a user's object can raise anything
            self.unreadable.append(str(error))
            return uuid.uuid4().hex

    def _list_parts(self, value: Any) -> list[object]:
        kind = type(value)
        if kind in (tuple, list):
            return [kind.__name__, *value]
        if kind in (dict, MappingProxyType):
            return ["dict", *value.items()]
        if kind in (set, frozenset):
            return ["set", *sorted(map(self._compute_member_digest, value))]
        match value:
            case CodeType():
                fields = [getattr(value, name) for name in _CODE_FIELDS]
                return [*fields, value.co_flags & _SIGNATURE_FLAGS, *_iterate_operations(value)]
            case ModuleType():
                version = self._get_library_version(value.__name__)
                return [value.__name__, version] if version else _list_attributes(value)
            case FunctionType():
                return self._list_function_parts(value)
            case type():
                version = self._get_library_version(value.__module__)
                if version and (_is_importable(value) or value.__flags__ & _IMMUTABLE_TYPE_FLAG):
                    return [value.__module__, value.__qualname__, version]
                return [kind, value.__name__, value.__bases__, *_list_attributes(value)]
            case MethodType():
                return [value.__func__, value.__self__]
            case weakref.ref():
                return [value()]
            case nn.Module():  # a hook's key, like its handle, is a process-wide counter
                hooks = {name: tuple(table.values()) for name, table in vars(value).items() if name in _HOOK_TABLES}
                return [kind, vars(value) | hooks]
            case RemovableHandle() | logging.Logger():  # a logger's name depends on how its module was imported
                return [kind]
            case staticmethod() | classmethod():
                return [kind, value.__func__]
            case property():
                return [kind, value.fget, value.fset]
            case cached_property():
                return [kind, value.func]
            case GetSetDescriptorType():
                return [value.__name__]
            case Tensor() if nn.parameter.is_lazy(value):
                return [kind]
            case Tensor():
                content = value.detach().cpu().to_dense().flatten().contiguous().view(torch.uint8).numpy().tobytes()
                return [kind, str(value.dtype), tuple(value.shape), value.requires_grad, content]
        return self._list_state(value)

    def _compute_member_digest(self, member: object) -> str:
        """Independent of the other members, since a set's order differs between processes."""
        visited = dict(self._visited)
        digest = self.compute_digest(member)
        self._visited = visited
        return digest

    def _list_state(self, value: Any) -> list[object]:
        """Return what pickle would store."""
        reducer = copyreg.dispatch_table.get(type(value))
        reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):  # a global's name; `functools.cache` wraps a function in such an object
            return [type(value), getattr(value, "__wrapped__", None) or getattr(value, "__module__", None), reduced]
        return [type(value), *(tuple(part) if isinstance(part, Iterator) else part for part in reduced)]

    def _list_function_parts(self, function: FunctionType) -> list[object]:
        module_name = function.__globals__.get("__name__")  # a decorator's wrapper has another `__module__`
        version = self._get_library_version(module_name)
        if version and module_name == function.__module__ and _is_importable(function):
            return [module_name, function.__qualname__, version]
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        parts = [code, function.__defaults__, function.__kwdefaults__, vars(function), version]
        closure = {name: cell.cell_contents for name, cell in cells.items()}
        return [*parts, *self._iterate_references(code, {} if version else function.__globals__, closure)]

    def _iterate_references(
        self, code: CodeType, global_values: dict[str, Any], closure: dict[str, Any]
    ) -> Iterator[object]:
        """Yield the globals, the closure's values and the modules that `code` and its nested functions read."""
        instructions = [entry for entry in dis.get_instructions(code) if entry.opname != "EXTENDED_ARG"]
        if global_values and {"environ", "getenv"}.intersection(code.co_names):
            yield [os.environ.get(name) for name in code.co_consts if isinstance(name, str) and name in os.environ]
        scopes = dict.fromkeys(["LOAD_GLOBAL", "LOAD_NAME"], global_values)
        scopes |= dict.fromkeys(["LOAD_DEREF", "LOAD_FROM_DICT_OR_DEREF"], closure)
        for index, instruction in enumerate(instructions):
            name, scope = instruction.argval, scopes.get(instruction.opname)
            if instruction.opname == "IMPORT_NAME" and global_values:
                level, members = (entry.argval for entry in instructions[index - 2 : index])
                if level or name in sys.modules or find_spec(name.partition(".")[0]):  # it may be optional
                    yield __import__(name, global_values, None, members, level)
            elif scope is not None and name != "__name__":
                attributes = list(_iterate_attribute_names(instructions[index + 1 :]))
                lookups = _DYNAMIC_LOOKUPS.intersection([name, ".".join([name, *attributes[:1]])])
                if global_values and lookups:
                    raise ValueError(f"{code.co_qualname} looks up code at run time, with {min(lookups)}")
                if name in scope:
                    yield self._resolve_attributes(scope[name], attributes)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from self._iterate_references(constant, global_values, closure)

    def _resolve_attributes(self, value: object, attributes: list[str]) -> object:
        """Return the part of `value` that `value.a.b` depends on."""
        for attribute in attributes:
            if type(value) is list and attribute == "append":  # a log; any other use of the list reads its items
                return "appended list"
            is_option = type(value) in (Namespace, SimpleNamespace) and attribute in vars(value)
            if not is_option and (not isinstance(value, ModuleType) or self._get_library_version(value.__name__)):
                break
            value = getattr(value, attribute)
        return value

    def _get_library_version(self, module_name: str | None) -> str | None:
        """Return None for a user's module."""
        name = str(module_name)
        package = name.partition(".")[0]
        if package in _VERSIONED_PACKAGES:
            return str(sys.modules[package].__version__)
        path = Path(getattr(sys.modules.get(name), "__file__", None) or "")
        for top in path, *path.parents:
            if package != "__main__" and top.parent.name in _PACKAGE_DIRECTORY_NAMES:
                if package not in self._package_versions:
                    files = sorted(top.rglob("*.py")) if top.is_dir() else [top]
                    self._package_versions[package] = compute_files_digest(files)
                return self._package_versions[package]
        if package in sys.stdlib_module_names and (not path.name or path.is_relative_to(sys.base_prefix)):
            return "standard library"
        self.user_modules.add(name)
        return None


def _list_attributes(namespace: object) -> list[object]:
    return [(name, value) for name, value in vars(namespace).items() if name not in _IGNORED_NAMES]


def _iterate_operations(code: CodeType) -> Iterator[tuple[str, object]]:
    """Unlike `co_code` and `co_consts`, these omit docstrings, and the line number that a class body stores."""
    instructions = list(dis.get_instructions(code))
    for instruction, following in pairwise([*instructions, instructions[-1]]):
        if following.opname != "STORE_NAME" or following.argval not in ("__doc__", "__firstlineno__"):
            yield instruction.opname, instruction.argval if instruction.opcode in dis.hasconst else instruction.arg


def _iterate_attribute_names(instructions: list[dis.Instruction]) -> Iterator[str]:
    for instruction in instructions:
        if instruction.opname != "LOAD_ATTR":
            return
        yield instruction.argval


def _is_importable(definition: Any) -> bool:
    return getattr(sys.modules.get(definition.__module__), definition.__qualname__, None) is definition
