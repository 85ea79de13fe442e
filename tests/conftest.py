from functools import cache

import pytest
import torch

from benchmarks.models import save_random_model
from tests.bfloat16 import emulate_bfloat16
from tests.support import PACKED_CONFIGS, UNPACKED_CONFIGS, write_corpus


def pytest_addoption(parser):
    parser.addoption("--weights", action="store_true", help="Also run the tests on pretrained and full-size models.")
    parser.addoption("--full", action="store_true", help="Run every seeded kill and corruption trial, not a subset.")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("weights") and not item.config.getoption("--weights"):
        pytest.skip("needs gigabytes of weights: run make test-weights")


@pytest.fixture
def get_trial_count(request):
    """Select the trial count of a seeded test: `full_count` under --full, else `quick_count`."""
    return lambda quick_count, full_count: full_count if request.config.getoption("--full") else quick_count


@pytest.fixture(autouse=True, scope="session")
def temporary_digest_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CALMOS_MEMO_DIR", str(tmp_path_factory.mktemp("digests")))
        yield


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    """A separate default cache for each test."""
    monkeypatch.setenv("CALMOS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def get_backbone_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("backbones")
    configs = PACKED_CONFIGS | UNPACKED_CONFIGS
    return cache(lambda variant: save_random_model(directory / variant, *configs[variant]))


@pytest.fixture
def bfloat16_cpu(monkeypatch):
    """Makes the CPU compute in bfloat16 when asked to, even without the instructions."""
    emulate_bfloat16(monkeypatch)


@pytest.fixture
def backbone(get_backbone_directory):
    return get_backbone_directory("wav2vec2-stable")


@pytest.fixture
def label_table(tmp_path):
    return write_corpus(tmp_path / "corpus")
