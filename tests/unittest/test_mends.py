"""The mends for 1.2 are set there, and nowhere later."""

import pytest

from tensorrt_llm_ext.overlay.plan import all_patches
from tensorrt_llm_ext.seams import mends
from tensorrt_llm_ext.seams.source import SourceTree
from tests.harness import hosts


@pytest.mark.parametrize("suffix", ["", "-1.2.0rc2", "-1.2.0rc1"])
def test_they_are_all_found_on_1_2_and_none_on_1_3(suffix):
    root = hosts.source_root().with_name(hosts.source_root().name + suffix)
    if not root.is_dir() or hosts.before_1_3():
        pytest.skip(f"needs the source of 1.3, and {root}")
    tree = SourceTree(root / "tensorrt_llm")
    found = [form for patch in all_patches() for form in mends.of(patch.name, tree)]
    assert {*found} == {form for *_, form in mends.MENDS if suffix}
