"""Stage two: the heads, the table of methods, and model directories."""
