"""Stage two: cached features -> result tables, a report and models."""
