import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorrt_llm_ext.scheduling.rows import RowBudget, graph_rows


def test_all_run_when_all_fit():
    assert RowBudget(12, 3).choose({7: 8, 5: 1, 6: 3}, prompt_rows=4) == [7, 5, 6]


def test_a_prompt_that_was_left_out_gets_room_in_the_next_pass():
    budget = RowBudget(12, 3)
    budget.owes_prompt = True
    assert budget.choose({7: 8, 5: 1, 6: 3}, prompt_rows=5) == [5, 6]
    assert budget.choose({5: 1, 6: 1, 8: 1}, prompt_rows=5) == [5, 6]


@settings(derandomize=True, database=None)
@given(st.lists(st.integers(1, 16), min_size=1, max_size=12), st.integers(1, 12), st.integers(0, 16))
def test_nobody_starves_and_no_pass_is_too_large(widths, seats, prompt_rows):
    budget, passes = RowBudget(16, seats), []
    for _ in range(6 * len(widths) + 6):  # prompts never stop coming
        chosen = budget.choose(dict(enumerate(widths)), prompt_rows)
        rows = sum(widths[request] for request in chosen)
        assert rows <= 16 and len(chosen) <= seats
        budget.owes_prompt = rows + prompt_rows > 16 or len(chosen) == seats
        passes.append(chosen + ["prompt"] * (not budget.owes_prompt))
    if prompt_rows:
        assert all("prompt" in first + second for first, second in itertools.pairwise(passes))
    span = 2 * len(widths) + 1
    for start in range(len(passes) - span):
        assert set(range(len(widths))) <= set(itertools.chain(*passes[start : start + span]))


@pytest.mark.parametrize(
    ("requests", "width", "most"), [(8, 8, 64), (16, 512, 8192), (2048, 3, 500), (4, 128, 100)]
)
def test_any_mix_of_widths_finds_a_graph_that_wastes_little(requests, width, most):
    sizes = graph_rows([1, 2, 16, 128], requests, width, most)
    assert {1, 2, min(width, most)} <= set(sizes)
    assert sizes[-1] == min(128 * width, most)
    assert all(size - smaller <= max(8, smaller / 4) for smaller, size in itertools.pairwise(sizes))
