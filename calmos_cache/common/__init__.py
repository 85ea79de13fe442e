"""Utilities that every package uses. They import no torch."""
