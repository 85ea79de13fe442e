"""The command line. It only parses, calls and prints."""

from calmos_cache.cli.group import main

__all__ = ["main"]
