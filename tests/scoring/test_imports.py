"""Commands import no slow library that they do not use."""

import os
import shutil

from tests.support import run_command

SLOW_MODULES = {
    *("transformers", "huggingface_hub.file_download", "scipy.special", "scipy.linalg", "matplotlib", "jinja2"),
    *("av", "onnx", "sympy", "torch._dynamo", "torch.fx.experimental.symbolic_shapes"),
}


def list_imported_modules(*arguments, **variables):
    result = run_command(*arguments, "--device", "cpu", env=os.environ | variables | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == 0, result.stderr[-1000:]
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "calmos_cache.backbones.weights" in modules
    return modules


def find_slow_modules(modules):
    """A package that `importlib.import_module` loads is listed only through its submodules."""
    return {name for name in SLOW_MODULES if any(f"{module}.".startswith(f"{name}.") for module in modules)}


def test_predict_with_downloaded_weights_imports_no_slow_library(study_directory, backbone, tmp_path):
    repository, commit = tmp_path / "hub" / "models--owner--name", "a" * 40
    shutil.copytree(backbone, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    arguments = study_directory / "ridge", study_directory / "corpus" / "wav" / "0.wav", "--backbone", "owner/name"
    modules = list_imported_modules("predict", *arguments, HF_HUB_CACHE=str(repository.parent), HF_HUB_OFFLINE="1")
    assert not find_slow_modules(modules)


def test_extract_imports_no_slow_library(label_table, get_backbone_directory):
    modules = list_imported_modules("extract", label_table, "--backbone", get_backbone_directory("w2v-bert"))
    assert not find_slow_modules(modules)
