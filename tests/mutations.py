"""Seeded mutations of valid files, for the property that a loader returns a result or raises CalmosError."""

import copy
import json
import random
from collections import Counter

from calmos_cache import CalmosError

INVALID_VALUES = [
    None, True, False, 0, -1, 1, 0.5, 2**31, 2**63, -(2**63), 10**30, 10**400, 1e308, -1e308, 1e-320,
    float("nan"), float("inf"), "", " ", "x", "0", "-1", "1e999", "../x", "/", "a\0b", "\ud800", "\x1b[2J\n",
    "é" * 5000, [], [None], [[]], [1, "x"], ["x", "x"], [{}], {}, {"": None}, {"x": {"x": 1}},
]  # fmt: skip
INVALID_FRAGMENTS = [
    b"\0", b"\xff", b"\xc3", b"\xef\xbb\xbf", b"\xff\xfe", b"\xed\xa0\x80", b"\r", b"\n", b"\t", b'"', b"'", b",",
    b"\\", b"-", b"nan", b"1e999", b"9" * 30, b"9" * 5000, b"[" * 200_000, b'{"a":' * 200_000,
    b"\xff" * 8, b"\0" * 8,
]  # fmt: skip


def mutate_bytes(data, generator):
    """Return `data` with one range flipped, replaced, deleted or repeated, or truncated, or encoded as UTF-16."""
    start = generator.randrange(len(data) + 1)
    stop = start + generator.choice([1, 2, 8, 64])
    head, middle, tail = data[:start], data[start:stop], data[stop:]
    fragment = generator.choice(INVALID_FRAGMENTS)
    return generator.choice(
        [
            head + bytes(byte ^ 1 << generator.randrange(8) for byte in middle) + tail,
            head + fragment + middle + tail,
            head + (fragment + middle)[: len(middle)] + tail,  # preserves the offsets of a binary format
            head + tail,
            head + middle * 3 + tail,
            head,
            data.decode("latin-1").encode("utf-16"),
        ]
    )


def mutate_document(document, generator):
    """Return a copy of nested dicts and lists, with one value replaced, deleted, wrapped or added."""
    root = [copy.deepcopy(document)]
    parent, key = root, 0
    while isinstance(child := parent[key], dict | list) and child and generator.random() < 0.95:
        parent, key = child, generator.choice(list(child) if isinstance(child, dict) else range(len(child)))
    value, operation = copy.deepcopy(generator.choice(INVALID_VALUES)), generator.random()
    if operation < 0.75 or parent is root:
        parent[key] = value
    elif operation < 0.85:
        del parent[key]
    elif operation < 0.9:
        parent[key] = [parent[key]] * 2
    elif isinstance(parent, dict):
        parent["unknown"] = value
    else:
        parent.append(parent[key])
    return root[0]


def mutate_json(data, generator):
    """Return the JSON text `data` with a mutated structure or, one time in four, with mutated bytes."""
    if generator.random() < 0.25:
        return mutate_bytes(data, generator)
    return json.dumps(mutate_document(json.loads(data), generator)).encode()


def run_mutation_trials(original, mutate, load, trial_count):
    """Call `load(mutate(original, generator))` once per seed. Any exception but CalmosError propagates.

    Returns how many inputs were "accepted" and "rejected", so that a test can assert that both occur.
    """
    outcomes = Counter()
    for seed in range(trial_count):
        mutated = mutate(original, random.Random(seed))
        try:
            load(mutated)
            outcomes["accepted"] += 1
        except CalmosError:
            outcomes["rejected"] += 1
        except Exception as error:
            error.add_note(f"seed {seed}: {mutated!r:.2000}")
            raise
    return outcomes
