"""The stand-in's native classes keep the awkward behaviour of the C++."""

import pickle

import pytest
import torch

from tests.standin.bindings import executor, runtime
from tests.standin.bindings.kv_cache import KVCacheManager
from tests.standin.bindings.llm_request import LlmRequest
from tests.standin.bindings.schedulers import CapacityScheduler, ContextChunkingConfig, MicroBatchScheduler
from tests.standin.errors import IllegalAccess

BLOCK = 4
Policy, State = executor.CapacitySchedulerPolicy, runtime.LlmRequestState


def make_cache(blocks=16, reuse=True, window=64, heads=(1,), size=2, dtype="FLOAT", full_layers=False):
    windows = [window, 64] if full_layers else [window]
    cache = KVCacheManager(
        num_kv_heads_per_layer=list(heads),
        size_per_head=size,
        tokens_per_block=BLOCK,
        blocks_per_window=dict.fromkeys(windows, (blocks, 0)),
        max_attention_window_vec=windows,
        temp_attention_window_inputs=None,
        dtype=runtime.DataType[dtype],
        sink_token_length=0,
        max_sequence_length=64,
        enable_block_reuse=reuse,
    )
    cache.allocate_pools(False)
    return cache


def make_request(request_id, prompt, width=1, max_tokens=4, streaming=False, **fields):
    return LlmRequest(request_id, max_tokens, prompt, runtime.SamplingConfig(width), streaming, **fields)


def admit(cache, request):
    cache.add_sequence(request.request_id, request.prompt_len, request.sampling_config.beam_width, request)
    return request


def places(cache, request_id, width=1):
    """[beam][position]: where a request's blocks lie in the first pool."""
    table = torch.full((cache.num_pools, width, 2, 16), -1, dtype=torch.int32)
    cache.copy_batch_block_offsets(table, [request_id], width, 0)
    stride = 2 * cache.get_unique_primary_pool().shape[1]
    return [[offset // stride for offset in row if offset >= 0] for row in table[0, :, 0].tolist()]


def generating(request):
    request.state = State.GENERATION_IN_PROGRESS
    return request


def reused_tokens(cache, prompt, **fields):
    """Runs a request from start to end, and says how much of its prompt was found in the cache."""
    request = admit(cache, make_request(1, prompt, **fields))
    cache.remove_sequence(1, request, False)
    return request.prepopulated_prompt_len


def test_a_pickled_request_loses_its_python_attributes():
    request = executor.Request([1, 2], 3, end_id=7)
    request.py_logits_post_processors = [abs]
    copy = pickle.loads(pickle.dumps(request))
    assert (copy.input_token_ids, copy.end_id) == ([1, 2], 7)
    assert not hasattr(copy, "py_logits_post_processors")


def test_a_request_refuses_a_guide_with_beams():
    guide = executor.GuidedDecodingParams(executor.GuidedDecodingParams.GuideType.JSON)
    with pytest.raises(RuntimeError, match="beam search"):
        executor.Request([1], 3, sampling_config=executor.SamplingConfig(2), guided_decoding_params=guide)


def test_sampling_settings_are_narrowed_checked_and_closed():
    config = executor.SamplingConfig(2, temperature=0.7)
    assert config.temperature == torch.tensor(0.7).item() != 0.7
    with pytest.raises(RuntimeError, match="length_penalty"):
        executor.SamplingConfig(2, length_penalty=-1.0)
    with pytest.raises(AttributeError):
        config.anything_else = 1


def test_streaming_sends_new_tokens_for_one_beam_and_all_tokens_for_several():
    for width, second in ((1, [[6]]), (2, [[5, 6], [5, 6]])):
        request = generating(make_request(1, [1, 2], width, streaming=True))
        request.add_new_tokens([5] * width)
        assert request.create_result().output_token_ids == [[5]] * width
        assert request.create_result() is None
        request.add_new_tokens([6] * width)
        assert request.create_result().output_token_ids == second


def test_a_beam_that_the_request_lacks_raises():
    with pytest.raises(IllegalAccess):
        make_request(1, [1], width=2).get_last_tokens(2)


def test_pausing_keeps_the_tokens_of_one_beam_and_drops_those_of_several():
    for width, prompt in ((1, [1, 2, 5]), (2, [1, 2])):
        request = generating(make_request(1, [1, 2], width))
        request.add_new_tokens([5] * width)
        request.pause(64)
        assert (request.get_tokens(0), request.prompt_len) == (prompt, len(prompt))


def test_whole_and_partial_blocks_are_reused():
    cache, prompt = make_cache(), list(range(11))
    assert reused_tokens(cache, prompt) == 0
    assert reused_tokens(cache, prompt) == 10  # never the last token
    assert reused_tokens(cache, [*prompt[:6], 99, 99]) == 6
    assert reused_tokens(cache, prompt, cache_salt_id=1) == 0


def test_the_least_recently_used_blocks_are_evicted():
    cache, first = make_cache(blocks=4), list(range(9))
    reused_tokens(cache, first)
    reused_tokens(cache, list(range(20, 29)))  # takes the unused block, then the last two of the first
    assert reused_tokens(cache, first) == BLOCK


def test_multimodal_hashes_part_blocks_unless_their_lists_do_not_pair_up():
    def span(digest, lengths):
        return {
            "multimodal_hashes": [[digest] * 8],
            "multimodal_positions": [5],
            "multimodal_lengths": lengths,
        }

    for lengths, reused in (([2], BLOCK), ([2, 2], 10)):
        cache, prompt = make_cache(), list(range(11))
        reused_tokens(cache, prompt, **span(1, lengths))
        assert reused_tokens(cache, prompt, **span(2, lengths)) == reused


@pytest.mark.parametrize(("reuse", "taken"), [(False, 2), (True, 2 + 3)])
def test_the_scheduler_misses_width_minus_one_blocks_when_blocks_are_reused(reuse, taken):
    cache, request = make_cache(reuse=reuse), make_request(1, list(range(2 * BLOCK)), width=4)
    assert cache.get_needed_blocks_one_step(request, False, 64) == 2
    admit(cache, request)
    assert cache.get_kv_cache_stats().used_num_blocks == taken


def test_block_offsets_take_as_many_rows_as_the_sequence_has_beams():
    cache, table = make_cache(), torch.full((1, 3, 2, 16), -1, dtype=torch.int32)
    admit(cache, make_request(1, [1, 2], width=2))
    cache.copy_batch_block_offsets(table, [1], 1, 0)
    assert (table[0, :, 0, 0] >= 0).tolist() == [True, True, False]
    with pytest.raises(IllegalAccess):
        cache.copy_batch_block_offsets(table, [1], 1, 2)


def test_pools_have_the_native_shapes_and_strides():
    cache, volume = make_cache(heads=(3, 3, 3)), 3 * BLOCK * 2
    pool, layer = cache.get_unique_primary_pool(), cache.get_primary_pool_data(1)
    assert pool.shape == (16, 3, 2, volume) and pool.is_contiguous()
    assert (layer.shape, layer.stride()) == ((16, 2, volume), (6 * volume, volume, 1))
    assert layer.data_ptr() == pool[0, 1].data_ptr()
    assert cache.get_block_pool_pointers().tolist() == [[pool.data_ptr(), 0]]
    with pytest.raises(IndexError):
        cache.get_primary_pool_data(-1)


def test_several_windows_have_no_unique_pool():
    cache = make_cache(window=8, heads=(1, 1, 1), full_layers=True)
    assert cache.get_layer_to_pool_mapping().tolist() == [[0, 0], [1, 0], [0, 1]]
    with pytest.raises(RuntimeError, match="single window size"):
        cache.get_unique_primary_pool()


def test_no_block_lies_at_its_id():
    cache = make_cache()
    admit(cache, make_request(1, [1] * 16 * BLOCK))
    (ids,), (found,) = cache.get_cache_block_ids(1, 64), places(cache, 1)
    assert sorted(found) == sorted(ids) and all(map(int.__ne__, ids, found))


@pytest.mark.parametrize("reuse", [False, True])
def test_a_block_holds_nan_unless_it_is_written_or_kept_for_reuse(reuse):
    cache = make_cache(blocks=2, reuse=reuse)
    pool = cache.get_unique_primary_pool().zero_()  # as upstream does after its warm-up
    request = admit(cache, make_request(1, [1] * 2 * BLOCK))
    assert pool.isnan().all()
    pool.fill_(1)
    cache.remove_sequence(1, request, False)
    assert pool.isfinite().all() if reuse else pool.isnan().all()
    admit(cache, make_request(2, [2] * 2 * BLOCK))
    assert pool.isnan().all()


@pytest.mark.parametrize("still_held", [False, True])
def test_partial_reuse_hands_on_the_first_tokens_of_every_head(still_held):
    cache = make_cache(heads=(2,))
    blocks, first = cache.get_primary_pool_data(0).view(16, 2, 2, BLOCK, 2), make_request(1, [1] * 5)
    cache.store_context_blocks(admit(cache, first))
    blocks[places(cache, 1)[0][0]] = 1
    if not still_held:
        cache.remove_sequence(1, first, False)
    admit(cache, make_request(2, [1, 1, 1, 2, 2]))
    block = blocks[places(cache, 2)[0][0]]
    assert (block[:, :, :3] == 1).all() and block[:, :, 3:].isnan().all()


def test_a_block_slides_out_of_the_window_of_one_beam_only():
    cache = make_cache(window=8)
    for request_id, width in ((1, 1), (2, 2)):
        admit(cache, make_request(request_id, [request_id] * 11, width))
    used = cache.get_kv_cache_stats().used_num_blocks
    cache.add_token(1)
    assert cache.get_kv_cache_stats().used_num_blocks == used - 1
    with pytest.raises(RuntimeError, match="beamWidth > 1"):
        cache.add_token(2)


def test_a_request_that_does_not_fit_holds_up_those_behind_it():
    small, large, behind = make_request(1, [1]), make_request(2, [2] * 40), make_request(3, [3])
    schedule = CapacityScheduler(8, Policy.GUARANTEED_NO_EVICT, True)
    assert schedule([small, large, behind], make_cache(blocks=8))[0] == [small]


def test_a_prompt_waits_for_an_equal_one_to_fill_the_cache():
    first, equal, other = (make_request(index, [token] * 9) for index, token in enumerate((1, 1, 2)))
    schedule = CapacityScheduler(8, Policy.GUARANTEED_NO_EVICT, True)
    assert schedule([first, equal, other], make_cache())[0] == [first, other]


def test_max_utilization_pauses_the_last_started_request():
    cache = make_cache(blocks=2)
    first, last = (generating(admit(cache, make_request(index, [index] * BLOCK))) for index in (1, 2))
    assert CapacityScheduler(8, Policy.MAX_UTILIZATION, True)([first, last], cache) == ([first], [], [last])


def test_a_micro_batch_takes_the_first_generation_width_and_any_context():
    context = make_request(0, [1], width=8)
    wide, narrow, wide_too = (generating(make_request(i, [1], width)) for i, width in enumerate((4, 1, 4), 1))
    assert MicroBatchScheduler()([context, wide, narrow, wide_too], set(), 8, 64) == (
        [context],
        [wide, wide_too],
    )


def test_chunks_end_on_whole_units_and_last_chunks_go_last():
    chunking = ContextChunkingConfig(executor.ContextChunkingPolicy.FIRST_COME_FIRST_SERVED, BLOCK)
    short, long = make_request(1, [1] * 3), make_request(2, [2] * 30)
    assert MicroBatchScheduler(chunking, 16)([short, long], set(), 8, 16) == ([long, short], [])
    assert (short.context_chunk_size, long.context_chunk_size) == (3, 12)
