"""Import the user's code that --head names."""

import importlib
import importlib.util
import operator
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from calmos_cache.common.errors import CalmosError


def import_factory(reference: str) -> Any:
    """`reference` is MODULE:FACTORY."""
    module_name, _, attribute = reference.rpartition(":")
    if not module_name or not attribute:
        raise CalmosError(f"--head cannot import {reference}. Pass NAME=MODULE:FACTORY, such as mine=my_heads:MyHead.")
    try:
        return operator.attrgetter(attribute)(_import_module(module_name))
    except Exception as error:  # the user's module can raise anything
        raise CalmosError(f"--head cannot import {reference} ({type(error).__name__}: {error}).") from error


def _import_module(name: str) -> ModuleType:
    """As when Python runs it, a module can import from the working directory, and a file from its own."""
    path = Path(name).expanduser().resolve() if name.endswith(".py") else None
    sys.path.insert(0, str(path.parent if path else Path.cwd()))
    if not path:
        return importlib.import_module(name)
    spec = importlib.util.spec_from_file_location(f"_head_{len(sys.modules)}", path)  # files can have equal names
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
