"""Devices, worker processes, and isolation from the state of the calling process."""
