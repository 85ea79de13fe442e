"""Composite models, assembled from saved single-target models."""

import shutil

from calmos_cache.models.composite import get_target_directory, save_ensemble, save_multi_target
from calmos_cache.models.config import ModelDescription, PredictionInterval
from calmos_cache.models.serialization import read_config

RADIUS = 0.25


def write_ensemble(directory, member_directories, weights, offset=0.0):
    config = read_config(member_directories[0])
    fields = {name: getattr(config, name) for name in ModelDescription.__struct_fields__}
    description = ModelDescription(**fields | {"name": "stack", "method": "ensemble", "layer": None})
    interval = PredictionInterval(0.9, RADIUS, 12)
    save_ensemble(directory, member_directories, weights, offset, description, config.metrics, interval)
    return directory


def write_multi_target(directory, directories_by_target, primary_target):
    for target, source in directories_by_target.items():
        shutil.copytree(source, get_target_directory(directory, target))
    save_multi_target(directory, list(directories_by_target), primary_target)
    return directory
