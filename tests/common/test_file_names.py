import re

from calmos_cache.common.file_names import assign_file_stems


def test_stems_are_safe_and_distinct_without_case():
    names = [["a-b", "c"], ["a", "b-c"], ["x"], ["X"], ["../a b"], ["../a%b"], ["-"], ["语" * 300], ["a" * 300]]
    *stems, plain = assign_file_stems([*names, ["bvcc", None, "SIG"]])
    assert plain == "bvcc-SIG"
    assert len({stem.lower() for stem in stems}) == len(names)
    assert all(re.fullmatch(r"\w[\w-]{0,130}", stem, re.ASCII) for stem in stems)
