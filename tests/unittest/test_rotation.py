import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorrt_llm_ext.scheduling.rotation import WidthRotation


def test_width_one_alternates_with_the_others_in_turn():
    rotation = WidthRotation()
    assert [rotation.choose({1, 2, 4, 8}) for _ in range(8)] == [1, 2, 1, 4, 1, 8, 1, 2]


@pytest.mark.parametrize(("plain", "turns"), [(1, [1, 8]), (3, [1, 8]), (4, [1, 1, 8]), (100, [1, 1, 1, 8])])
def test_plain_requests_get_turns_by_their_number_up_to_three_in_a_row(plain, turns):
    rotation = WidthRotation()
    assert [rotation.choose([1] * plain + [8, 8]) for _ in turns * 3] == turns * 3


@settings(derandomize=True, database=None)
@given(st.lists(st.sets(st.integers(1, 6)), min_size=12, max_size=40))
def test_no_width_waits_long_whatever_comes_and_goes(arrivals):
    rotation = WidthRotation()
    ready = [widths | {5} for widths in arrivals]
    chosen = [rotation.choose(widths) for widths in ready]
    assert all(width in widths for width, widths in zip(chosen, ready, strict=True))
    for pair, ready_pair in zip(itertools.pairwise(chosen), itertools.pairwise(ready), strict=True):
        if all(1 in widths for widths in ready_pair):
            assert 1 in pair
    # Five wide widths, with a plain pass between each two.
    assert all(5 in chosen[start : start + 10] for start in range(len(chosen) - 9))
