"""A built-in corpus of synthesized speech."""
