import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorrt_llm_ext.scheduling.admission import Capacity, Pool

POOL = Pool(blocks=16, block_size=32, window=256, reach=256, reuses_blocks=False)
CAPACITY = Capacity(8, max_num_tokens=200, max_seq_len=256, max_length=256, max_sequences=4, pools=(POOL,))


def changed(**changes):
    return dataclasses.replace(CAPACITY, **changes)


@pytest.mark.parametrize(
    ("prompt_len", "new_tokens", "width", "reuse", "blocks"),
    [
        (64, 1, 1, False, 3),
        (64, 1, 4, False, 6),
        (64, 1, 4, True, 9),
        (63, 1, 4, True, 5),
        (65, 32, 8, True, 18),
    ],
)
def test_blocks_are_counted_by_the_requests_own_width(prompt_len, new_tokens, width, reuse, blocks):
    pool = dataclasses.replace(POOL, reuses_blocks=reuse)
    assert pool.blocks_needed(prompt_len, new_tokens, width) == blocks


@pytest.mark.parametrize(
    ("capacity", "request_", "words"),
    [
        (CAPACITY, (300, 1, 1), "300 tokens.*raise max_seq_len"),
        (changed(max_length=128), (150, 1, 1), "150 tokens.*holds 128.*kv_cache_config.max_tokens"),
        (CAPACITY, (201, 1, 1), "201 tokens.*max_num_tokens 200.*enable_chunked_prefill"),
        (changed(max_num_tokens=16, chunk_unit=32), (17, 1, 1), "17 tokens.*max_num_tokens to 32"),
        (CAPACITY, (5, 1, 9), "width 9.*max_beam_width 8"),
        (changed(max_num_tokens=6), (5, 1, 7), "width 7.*max_num_tokens 6"),
        (CAPACITY, (5, 1, 1, 5), "5 sequences.*max_batch_size"),
        (CAPACITY, (5, 60, 8), "768 tokens.*holds 512.*kv_cache_config.max_tokens"),
        (changed(sliding_window=40), (30, 11, 2), "sliding attention window of 40"),
        (changed(bars_beams="a feature"), (5, 1, 2), "width 2.*a feature"),
    ],
)
def test_a_refusal_gives_the_size_and_the_setting(capacity, request_, words):
    with pytest.raises(ValueError, match=words):
        capacity.max_new_tokens(*request_)


def test_width_one_is_free_of_the_limits_on_beams():
    assert changed(sliding_window=40, bars_beams="a feature").max_new_tokens(100, 1000, 1) == 156


@given(st.integers(1, 200), st.integers(1, 8), st.sampled_from([None, 210]))
def test_without_max_tokens_a_request_gets_the_most_that_fits(prompt_len, width, window):
    capacity = changed(sliding_window=window)
    count = capacity.max_new_tokens(prompt_len, None, width)
    assert capacity.fits(prompt_len, count, width)
    assert prompt_len + count == 256 or not capacity.fits(prompt_len, count + 1, width)
