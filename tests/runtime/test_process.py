"""Only entry points change process-wide state."""

import ctypes
import os
import pickle
import platform
import random
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from calmos_cache import extract, load_model, probe
from calmos_cache.runtime.process import configure_process

CACHE_VARIABLES = ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY")


@pytest.fixture
def mallopt_calls(monkeypatch):
    """Record calls in place of making them, since glibc has no getter for its settings."""
    calls, get_function = [], ctypes.CDLL.__getattr__

    def get_recording_function(library, name):
        return (lambda *arguments: calls.append(arguments)) if name == "mallopt" else get_function(library, name)

    monkeypatch.setattr(ctypes.CDLL, "__getattr__", get_recording_function)
    for variable in CACHE_VARIABLES:
        monkeypatch.setenv(variable, "")  # so that monkeypatch also restores an unset variable
        monkeypatch.delenv(variable)
    return calls


def get_process_state():
    backends = torch.backends
    return SimpleNamespace(
        environment=dict(os.environ),
        torch_random_state=torch.get_rng_state().tolist(),
        numpy_random_state=pickle.dumps(np.random.get_state()),
        python_random_state=random.getstate(),
        thread_count=torch.get_num_threads(),
        tf32_flags=(backends.cudnn.allow_tf32, backends.cudnn.conv.fp32_precision, backends.cuda.matmul.allow_tf32),
    )


def test_library_calls_preserve_process_state(label_table, backbone, tmp_path, mallopt_calls, monkeypatch, request):
    thread_count = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(thread_count))
    torch.set_num_threads(3)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # a CPU quota, so that each call lowers the thread count
    expected = get_process_state()

    extract(label_table, backbone, precision="fp32")
    assert get_process_state() == expected
    probe("corpus", out=tmp_path / "out", method="ridge,ll,ws", epochs=1, precision="fp32")
    assert get_process_state() == expected
    model_directories = sorted((tmp_path / "out" / "models").iterdir())
    assert len(model_directories) >= 3
    for directory in model_directories:
        model = load_model(directory, backbone)
        assert get_process_state() == expected
        model.predict(sorted(label_table.parent.rglob("*.wav"))[:2])
        assert get_process_state() == expected
    assert not mallopt_calls


def test_configure_process_tunes_allocator_and_keeps_user_variables(mallopt_calls, monkeypatch):
    monkeypatch.setenv("LRU_CACHE_CAPACITY", "7")
    configure_process()
    assert [os.environ[variable] for variable in CACHE_VARIABLES] == ["7", "256"]
    assert bool(mallopt_calls) == (platform.libc_ver()[0] == "glibc")


def test_configure_process_imports_no_numerical_library():
    code = "import sys, calmos_cache.runtime.process; sys.exit('torch' in sys.modules or 'numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_explicit_collection_frees_cycle_that_was_alive_during_import():
    code = """
import gc, weakref
from calmos_cache.runtime.process import reduce_garbage_collection
reduce_garbage_collection()
class Node: ...
node = Node()
node.parent, reference = node, weakref.ref(node)
import fractions
gc.collect(0)
assert gc.get_freeze_count() > 1000
del node
gc.collect()
assert reference() is None
"""
    subprocess.run([sys.executable, "-c", code], check=True)
