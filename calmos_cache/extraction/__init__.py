"""Stage one: corpora and backbones -> cached features."""
