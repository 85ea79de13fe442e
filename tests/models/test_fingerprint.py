"""A fingerprint changes with whatever a head's code can read, and with nothing else."""

import random
import sys
from types import ModuleType

import pytest

from calmos_cache.models.custom_head import create_fingerprinted_head
from calmos_cache.models.fingerprint import Fingerprinter

HELPERS = """
import torch
GAIN = 11
def scale(x): return x * GAIN
def shift(x): return x + 12
class Base(torch.nn.Module):
    def finish(self, x): return x + 14
"""
LATE_MODULE = "def imported_late(x): return x + 13"
HEAD = """
import argparse, dataclasses, enum, functools, logging, os, re, types, typing
from random import gauss
import numpy as np
import torch
import fingerprint_helpers as helpers
from fingerprint_helpers import Base, shift

TABLE, ARRAY, TENSOR, NAMES = {"a": [15]}, np.array([16.0]), torch.tensor([17.0]), {"x", "y", "z18"}
PATTERN, LOGGER, LOSSES, UNUSED = re.compile("a19"), logging.getLogger("head"), [], 90
OPTIONS, SIZES = argparse.Namespace(gain=34, unused=92), {}

class Pair(typing.NamedTuple):
    first: int = 36

class Mode(enum.Enum):
    FAST = 20

@dataclasses.dataclass(frozen=True)
class Settings:
    gain: float = 21

@functools.cache
def get_cached(): return 22

@torch.no_grad()
def get_decorated(): return 23

def get_bound(self): return 33, torch.float32, np.mean, Pair(), gauss

class Head(Base):
    constant = 24
    def __init__(self, width, activation):
        super().__init__()
        self.linear, self.activation, self.settings = torch.nn.Linear(width, 1), activation, Settings()
        self.dropout, self.recurrent = torch.nn.Dropout(float(os.environ["HEAD_DROPOUT"])), torch.nn.GRU(2, 2)
        self.layers = torch.nn.Sequential(
            torch.nn.LazyLinear(2), torch.nn.TransformerEncoderLayer(2, 1, 2, activation=torch.relu),
            torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2)),
        )
        self.bound = types.MethodType(get_bound, self)
        self.linear.register_forward_hook(lambda module, inputs, output: output + 25)
    @property
    def offset(self): return 26
    @staticmethod
    def get_static(): return 27
    def forward(self, x, default=28, *, keyword=29):  # comment 91
        from fingerprint_late import imported_late
        values = TABLE, ARRAY, TENSOR, NAMES, PATTERN, LOGGER, Mode.FAST, get_cached(), get_decorated()
        return [helpers.scale(shift(row)) for row in x], values, imported_late(x)
    def loss(self, predictions, targets):
        "docstring 93"
        LOSSES.append(0)
        try: import fingerprint_missing.optional
        except ImportError: print(os.getenv("HEAD_MARGIN"), OPTIONS.gain)
        return (predictions - targets).abs().mean() * 30

def make_factory(captured):
    def create_head(layer_count, width, bound):
        class Local(Head):
            "docstring 94"
            offset = 35
        return Local(SIZES.setdefault(width, width), lambda x: x * captured * bound)
    return create_head

factory = functools.partial(make_factory(31), bound=32)
"""


@pytest.fixture
def fingerprint(monkeypatch):
    """Executes the sources without files, as a notebook does."""
    monkeypatch.setenv("HEAD_DROPOUT", "0.1")

    def compute_fingerprint(old="", new="", prefix=""):
        sources = {"fingerprint_helpers": HELPERS, "fingerprint_late": LATE_MODULE, "notebook": HEAD}
        for name, source in sources.items():
            monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
            exec(prefix + source.replace(old, new), vars(module))
        return create_fingerprinted_head("mine", module.factory, 3, 4, Fingerprinter())[1]

    return compute_fingerprint


def test_every_reachable_edit_changes_the_fingerprint(fingerprint, monkeypatch):
    original = fingerprint()
    random.random()
    assert fingerprint() == original
    assert [number for number in range(11, 37) if fingerprint(str(number), "99") == original] == []
    assert fingerprint(".abs()", ".square()") != original
    assert fingerprint("Local", "Other") != original
    for name in ["HEAD_DROPOUT", "HEAD_MARGIN"]:
        with monkeypatch.context() as patch:
            patch.setenv(name, "0.2")
            assert fingerprint() != original


def test_comments_line_numbers_logs_and_unused_globals_do_not_count(fingerprint):
    original = fingerprint()
    assert [number for number in range(90, 95) if fingerprint(str(number), "99") != original] == []
    assert fingerprint(prefix="\n" * 300) == fingerprint('"docstring 93"', "") == original
    assert fingerprint('"head"', '"renamed"') == fingerprint("), {}", "), {4: 4}") == original
    assert fingerprint('("head"), []', '("head"), [0.5]') == original


@pytest.mark.parametrize(
    "replacement",
    ['__import__("threading").Lock()', "(x for x in [])", "lambda x: globals()[x]", "lambda x: sys.modules[x]"],
)
def test_unreadable_value_never_repeats_a_fingerprint(fingerprint, replacement):
    assert fingerprint('re.compile("a19")', replacement) != fingerprint('re.compile("a19")', replacement)


def test_class_without_a_module_name_is_not_taken_for_a_builtin():
    def compute_digest(number):
        exec(f"class Head:\n    def forward(self): return {number}", namespace := {})
        return Fingerprinter().compute_digest(namespace["Head"])

    assert compute_digest(1) == compute_digest(1) != compute_digest(2)
