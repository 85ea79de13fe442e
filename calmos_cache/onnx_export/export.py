"""`export`: validate the arguments, then trace, verify and commit a model's graph."""

import gc
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from calmos_cache.backbones.checkpoints import find_checkpoint
from calmos_cache.common.arguments import StrPath, parse_names, resolve_path
from calmos_cache.common.errors import CalmosError
from calmos_cache.common.files import write_atomically
from calmos_cache.common.outputs import open_output_file
from calmos_cache.common.progress import log
from calmos_cache.models.head import HeadFactories
from calmos_cache.models.location import find_head_directory
from calmos_cache.models.serialization import read_model
from calmos_cache.scoring.checkpoints import find_backbone_checkpoint, validate_checkpoints

_EXTRA_MODULES = "onnx", "onnx_ir", "onnxruntime", "onnxscript"


def export(
    model: StrPath,
    out: StrPath,
    backbone: StrPath | Iterable[StrPath] | None = None,
    target: str | None = None,
    heads: HeadFactories | None = None,
) -> list[Path]:
    """Write a saved model as an ONNX graph, from `waveform` [1, samples] at 16 kHz to `score` [1].

    Args:
        model: "default" or "fast", a model directory, or a Hugging Face id with an optional `@revision`.
        out: The graph's path, which ends in ".onnx". Weights of over 2 GB go to this path with ".data" appended.
        backbone: The directories or ids of its backbones' weights, if the Hub does not have them under the saved ids.
        target: The target to score, of a model that has several. By default, its primary target.
        heads: The factories of the model's custom heads, by name, as passed to `probe`.

    Returns:
        The paths of the graph and, if it has one, of its data file.

    Raises:
        CalmosError: If the `onnx` extra is missing, the model is an ensemble, reads frames or has a backbone without a
            packed encoder, or the graph's scores differ from those of `predict`. `out` is then unchanged.
    """
    _require_extra()
    from calmos_cache.onnx_export.graph import save_graph
    from calmos_cache.onnx_export.verification import verify_graph

    _validate_output(resolve_path(out))
    directory, backbone_names = find_head_directory(model, target, "export"), parse_names(backbone or [])
    head, config = read_model(directory, heads)
    if head.input_spec.frames != "none":
        raise CalmosError(
            f"{model} has the method {config.method}, which reads frames, and export supports only methods on time "
            "means. Pass another model, or use load_scorer."
        )
    supplied = list(map(find_checkpoint, backbone_names))
    validate_checkpoints(directory, config.backbones, supplied)
    checkpoints = [find_backbone_checkpoint(directory, entry, supplied) for entry in config.backbones]

    with open_output_file(out, "export") as path, TemporaryDirectory(".tmp", ".", path.parent) as staging_directory:
        log.info("Tracing the graph.")
        staged_paths = save_graph(Path(staging_directory, path.name), directory, head, config, checkpoints)
        gc.collect()  # the traced program holds the weights in reference cycles
        log.info("Checking its scores against predict.")
        verify_graph(staged_paths[0], directory, backbone_names, heads)
        if len(staged_paths) > 1:
            path.unlink(missing_ok=True)  # after a crash, the old graph must not read the new weights
        for staged_path in reversed(staged_paths):
            with write_atomically(path.with_name(staged_path.name)) as temporary_path:
                staged_path.replace(temporary_path)
    return [path.with_name(staged_path.name) for staged_path in staged_paths]


def _require_extra() -> None:
    for name in _EXTRA_MODULES:
        try:
            import_module(name)
        except ImportError as error:
            raise CalmosError(f"export needs {name}. Install calmos-cache with its [onnx] extra.") from error


def _validate_output(path: Path) -> None:
    """No file of a model, a backbone or a cache has this suffix, so the output cannot replace an input."""
    if path.resolve().suffix.lower() != ".onnx" or (path.exists() and not path.is_file()):
        raise CalmosError(f"--out cannot be {path}. Pass the path of a regular file that ends in .onnx.")
