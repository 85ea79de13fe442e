from collections import Counter

import numpy as np
import pytest

from calmos_cache.corpora.splits import complete_split


def test_split_fractions():
    assert Counter(complete_split(list(map(str, range(200))), [None] * 200)) == {"train": 140, "val": 30, "test": 30}


@pytest.mark.parametrize("seed", range(20))
def test_split_is_grouped_order_independent_and_stable(seed):
    random = np.random.default_rng(seed)
    groups = random.integers(0, 3 + 2 * seed, 300).astype(str).tolist()
    first = complete_split(groups, [None] * 300)
    assert set(first) == {"train", "val", "test"}
    assert complete_split(groups[::-1], [None] * 300) == first[::-1]
    groups += random.integers(0, 60, 100).astype(str).tolist()
    second = complete_split(groups, first + [None] * 100)
    assert second[:300] == first
    assert len(set(zip(groups, second, strict=True))) == len(set(groups))
