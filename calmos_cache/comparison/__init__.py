"""Rank systems, one directory of audio each, by a saved model's scores."""

from calmos_cache.comparison.run import compare

__all__ = ["compare"]
