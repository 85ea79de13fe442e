"""Commands that run both stages: run and finetune."""

from calmos_cache.pipelines.runner import preview, run

__all__ = ["preview", "run"]
