"""The package follows the structure that docs/architecture.md describes."""

import ast
import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest

import calmos_cache

REPOSITORY = Path(__file__).parent.parent
SOURCE_DIRECTORY = REPOSITORY / "calmos_cache"
SOLE_IMPORTERS = {"h5py": "store", "transformers": "backbones", "click": "cli"}
STAGE_TWO_PACKAGES = ["training", "models", "studies"]

PACKAGE_TABLE = re.search(r"\| (Module|Package) \|.*?\n\n", (REPOSITORY / "docs/architecture.md").read_text(), re.S)[0]
PACKAGES = re.findall(r"^\| `(\w+)/` \|", PACKAGE_TABLE, re.MULTILINE)


def iterate_imports(package):
    """Yield (path, dotted name) for each import in `package`, including those inside functions."""
    for path in SOURCE_DIRECTORY.glob(f"{package}/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)


def is_export(statement):
    match statement:
        case ast.ImportFrom() | ast.Expr(value=ast.Constant()):
            return True
        case ast.If(test=ast.Name(id="TYPE_CHECKING"), body=body, orelse=[]):
            return all(map(is_export, body))
        case ast.Assign(targets=[ast.Name(id=name)]):
            return name in ("__all__", "__version__", "_DEFINING_MODULES")
        case ast.FunctionDef(name=name):  # lazy exports
            return name in ("__getattr__", "__dir__")
    return False


def test_architecture_page_lists_every_package():
    names = {path.relative_to(SOURCE_DIRECTORY).parts[0] for path in SOURCE_DIRECTORY.rglob("*.py")}
    assert sorted(PACKAGES) == sorted(names - {"__init__.py", "__main__.py"})


@pytest.mark.parametrize("package", PACKAGES)
def test_imports_follow_package_order(package):
    allowed_names = {*PACKAGES[: PACKAGES.index(package) + 1], "__version__"}
    for path, name in iterate_imports(package):
        library, submodule, *_ = f"{name}.".split(".")
        assert SOLE_IMPORTERS.get(library, package) == package, f"{path} imports {name}"
        assert library != "calmos_cache" or package == "cli" or submodule in allowed_names, f"{path} imports {name}"


@pytest.mark.parametrize("package", STAGE_TWO_PACKAGES)
def test_stage_two_does_not_import_extraction(package):
    for path, name in iterate_imports(package):
        assert not name.startswith("calmos_cache.extraction"), f"{path} imports {name}"


def test_init_files_only_export():
    for path in SOURCE_DIRECTORY.rglob("__init__.py"):
        for statement in ast.parse(path.read_text()).body:
            assert is_export(statement), f"{path}:{statement.lineno} is not an export"


def test_static_and_lazy_exports_agree():
    nodes = ast.walk(ast.parse((SOURCE_DIRECTORY / "__init__.py").read_text()))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("calmos_cache")]
    exports = {alias.name: getattr(import_module(node.module), alias.name) for node in imports for alias in node.names}
    assert exports == {name: getattr(calmos_cache, name) for name in calmos_cache.__all__}


@pytest.mark.parametrize("name", [name for name in calmos_cache.__all__ if name.islower()])
def test_public_function_has_explicit_parameters_and_docstring(name):
    function = getattr(calmos_cache, name)
    assert inspect.getdoc(function)
    for parameter in inspect.signature(function).parameters.values():
        assert parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD), f"{name} takes {parameter}"


def test_test_directories_mirror_packages():
    test_directory = REPOSITORY / "tests"
    for path in test_directory.glob("*/**/test_*.py"):
        package_directory = SOURCE_DIRECTORY / path.parent.relative_to(test_directory)
        assert (package_directory / "__init__.py").is_file(), f"{path.parent} mirrors no package"
