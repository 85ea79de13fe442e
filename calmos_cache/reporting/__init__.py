"""Saved results -> the report again, LaTeX tables and PDF figures."""
