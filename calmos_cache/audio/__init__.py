"""Audio files and arrays -> digests, and windows of mono 16 kHz samples."""
