"""`Features` in the worker processes of a DataLoader."""

import multiprocessing

import numpy as np
import pytest
from torch.utils.data import DataLoader

from calmos_cache import open_cache
from tests.support import write_synthetic_features


class FrameDataset:
    def __init__(self, features):
        self.features = features

    def __len__(self):
        return len(self.features.ids)

    def __getitem__(self, index):
        return self.features.frames(self.features.ids[index]), self.features.mean[index]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("start_method", multiprocessing.get_all_start_methods())
def test_worker_reads_frames_and_means(cache_directory, start_method):
    expected = write_synthetic_features(cache_directory, clip_count=12)
    dataset = FrameDataset(open_cache().features("corpus", "synthetic"))
    loader = DataLoader(dataset, batch_size=None, num_workers=1, multiprocessing_context=start_method, timeout=120)
    for (frames, mean), states in zip(loader, expected, strict=True):
        np.testing.assert_array_equal(frames, states)
        np.testing.assert_allclose(mean, states.astype(np.float64).mean(1), atol=1e-6)
