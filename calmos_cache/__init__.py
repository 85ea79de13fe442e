"""Encode speech once, then train MOS predictors on every layer from the cache."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from calmos_cache.common.errors import CalmosError

if TYPE_CHECKING:
    from calmos_cache.comparison import compare as compare
    from calmos_cache.evaluation.evaluate import evaluate as evaluate
    from calmos_cache.extraction.extract import extract as extract
    from calmos_cache.onnx_export.export import export as export
    from calmos_cache.pipelines.finetune import finetune as finetune
    from calmos_cache.pipelines.runner import run as run
    from calmos_cache.reporting.report import report as report
    from calmos_cache.scoring.model import load_model as load_model
    from calmos_cache.scoring.scorer import load_scorer as load_scorer
    from calmos_cache.store.cache import open_cache as open_cache
    from calmos_cache.store.inventory import list_cache as list_cache
    from calmos_cache.store.pull import pull as pull
    from calmos_cache.store.push import push as push
    from calmos_cache.store.relabel import relabel as relabel
    from calmos_cache.store.removal import plan_removal as plan_removal
    from calmos_cache.store.verification import verify as verify
    from calmos_cache.studies.feature_dataset import FeatureDataset as FeatureDataset
    from calmos_cache.studies.probe import probe as probe
    from calmos_cache.training.collation import collate_frames as collate_frames

__version__ = "0.1.0"

# Imported on first use, so that each command loads only the libraries that it needs.
_DEFINING_MODULES = {
    "FeatureDataset": "studies.feature_dataset",
    "collate_frames": "training.collation",
    "compare": "comparison",
    "evaluate": "evaluation.evaluate",
    "export": "onnx_export.export",
    "extract": "extraction.extract",
    "finetune": "pipelines.finetune",
    "list_cache": "store.inventory",
    "load_model": "scoring.model",
    "load_scorer": "scoring.scorer",
    "open_cache": "store.cache",
    "plan_removal": "store.removal",
    "probe": "studies.probe",
    "pull": "store.pull",
    "push": "store.push",
    "relabel": "store.relabel",
    "report": "reporting.report",
    "run": "pipelines.runner",
    "verify": "store.verification",
}
__all__ = ["CalmosError", *_DEFINING_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_DEFINING_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
