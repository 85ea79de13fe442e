"""The cache on disk. This package is the only importer of h5py, and imports no torch."""
