"""Embedding prompts, in what only TensorRT-LLM has: prefix caching, graphs, pauses, ranks, other engines."""

import types
from unittest import mock

import pytest
import torch

from tensorrt_llm_ext.prompts import mixed_prompt
from tests.harness import hosts, models, oracle
from tests.harness.requests import Request, answer_of, generate, sampling_params
from tests.integration.embedding_prompts import PLACEHOLDER, assert_served, crowd, expected, rows, spoken

BLOCK = 32
CHUNKED = {"enable_chunked_prefill": True, "max_num_tokens": 64}


def test_without_the_patch_the_rows_are_ignored(trtllm_host, engines):
    token_ids, values = [4, 5, 6, 7], rows(50, 2)
    keys = {
        "prompt_token_ids": token_ids,
        "prompt_embeds": values,
        "prompt_embeds_mask": [False, True, True, False],
    }
    request = Request(keys, max_tokens=6)
    right = expected("llama", Request(mixed_prompt([4], values, [7]), max_tokens=6))

    unpatched = engines.get(trtllm_host, overlay=False, max_beam_width=1)
    ignored, alone = unpatched.generate([request, Request({"prompt_embeds": values}, max_tokens=6)])
    assert ignored.tokens == oracle.expected_tokens("llama", Request(token_ids, max_tokens=6))
    assert ignored.tokens != [right[0].token_ids]
    assert alone.error == "AssertionError: "

    oracle.assert_same(engines.get(trtllm_host).generate([request])[0], right)


def test_graphs_with_padding_and_overlap(trtllm_host, engines):
    graphs = {"batch_sizes": [2, 8], "enable_padding": True}
    engine = engines.get(trtllm_host, cuda_graph_config=graphs, disable_overlap_scheduler=False)
    assert_served(engine, crowd(200, widths=(1, 8)) + crowd(210, widths=(8, 1, 3)))
    assert engine.call(lambda llm: len(llm._executor.engine.model_engine.cuda_graph_runner.graphs))


def cached_tokens(engine, prompt, width=1):
    [answer] = assert_served(engine, [Request(prompt, width, max_tokens=5)])
    return answer.cached_tokens


@pytest.mark.parametrize("settings", [{}, CHUNKED], ids=["whole", "chunked"])
def test_equal_prompts_share_cache_blocks_and_others_never_do(trtllm_host, engines, settings):
    engine = engines.get(trtllm_host, **settings)
    head, values, tail = models.prompt(60, BLOCK + 8), rows(60, 70), models.prompt(61, 10)
    assert cached_tokens(engine, mixed_prompt(head, values, tail)) == 0

    # Equal: all but the last position, through the span and into a partly filled block.
    assert cached_tokens(engine, mixed_prompt(head, values.double().numpy(), tail)) == 119
    assert cached_tokens(engine, mixed_prompt(head, values[:9], values[9:], tail), width=3) == 3 * BLOCK
    assert cached_tokens(engine, mixed_prompt(head, values, models.prompt(62, 10))) == 110

    # Different: only the block of tokens before the rows.
    last_row_differs = torch.cat([values[:-1], rows(63, 1)])
    assert cached_tokens(engine, mixed_prompt(head, rows(64, 70), tail)) == BLOCK
    assert cached_tokens(engine, mixed_prompt(head, last_row_differs, tail)) == BLOCK
    assert cached_tokens(engine, mixed_prompt(head, values.flip(0), tail)) == BLOCK
    assert cached_tokens(engine, mixed_prompt(head[:-1], values, head[-1:], tail)) == BLOCK
    assert cached_tokens(engine, head + tail) == BLOCK


def test_reuse_that_ends_inside_a_span_and_spans_that_swap_places(trtllm_host, engines):
    engine = engines.get(trtllm_host)
    first, second = rows(70, 5), rows(71, 5)
    assert cached_tokens(engine, mixed_prompt(first, [9], second)) == 0
    assert cached_tokens(engine, mixed_prompt(first, [9], second)) == 10
    assert cached_tokens(engine, mixed_prompt(second, [9], first)) == 0
    long = mixed_prompt(rows(72, 2 * BLOCK + 9))
    assert cached_tokens(engine, long) == 0
    assert cached_tokens(engine, long, width=2) == 2 * BLOCK


def test_it_is_the_hashes_that_keep_prompts_apart(trtllm_host, engines):
    """Without them the cache gives one prompt the other's answer, so the tests above can fail."""
    requests = [Request(mixed_prompt([73, 74], rows(seed, 40), [75]), max_tokens=5) for seed in (73, 74)]

    def without_hashes(llm):
        with mock.patch("tensorrt_llm_ext.patches.prompt_embeds.prompts._cache_keys", return_value=None):
            return [generate(llm, [request])[0] for request in requests]

    first, second = engines.get(trtllm_host).call(without_hashes)
    assert second.cached_tokens > BLOCK
    assert second.tokens == first.tokens != [expected("llama", requests[1])[0].token_ids]


def test_a_paused_request_is_prefilled_again_with_its_rows(trtllm_host, engines):
    engine = engines.get(
        trtllm_host,
        max_beam_width=1,
        max_seq_len=96,
        scheduler_config={"capacity_scheduler_policy": "MAX_UTILIZATION"},
        kv_cache_config={"max_tokens": 6 * BLOCK, "enable_block_reuse": False},
        cuda_graph_config=None,
    )
    requests = [Request(spoken(seed, 3, 22, 2), max_tokens=45, ignore_eos=True) for seed in range(80, 84)]

    def count_pauses(llm):
        executor = llm._executor.engine
        with mock.patch.object(executor, "_pause_requests", wraps=executor._pause_requests) as pause:
            return generate(llm, requests), sum(len(call.args[0]) for call in pause.call_args_list)

    answers, pauses = engine.call(count_pauses)
    assert pauses
    for request, answer in zip(requests, answers, strict=True):
        oracle.assert_same(answer, expected("llama", request))


def test_each_row_enters_one_pass_and_other_passes_are_upstreams_own(trtllm_host, engines):
    def rows_per_pass(llm, request):
        from tensorrt_llm_ext.patches.prompt_embeds import passes as ours

        with mock.patch.object(ours, "embed_with_rows", wraps=ours.embed_with_rows) as embed:
            assert generate(llm, [request])[0].error is None
        assert "forward" not in vars(llm._executor.engine.model_engine.model.model.embed_tokens)
        return [sum(map(len, call.args[2])) for call in embed.call_args_list]

    engine = engines.get(trtllm_host, **CHUNKED)
    assert engine.call(rows_per_pass, Request(spoken(85, 10, 100, 2), max_tokens=4)) == [54, 46]
    assert engine.call(rows_per_pass, Request(models.prompt(86, 112), max_tokens=4)) == []


@pytest.mark.parametrize("streaming", [False, True])
def test_output_that_includes_the_prompt_decodes_no_placeholder(trtllm_host, engines, streaming):
    prompt = mixed_prompt("The quick", rows(87, 3), " fox")

    def generate_strictly(llm):
        """A real tokenizer may raise for the id, or have a token there."""

        def strict(name):
            method = getattr(llm.tokenizer, name)
            return mock.patch.object(
                llm.tokenizer,
                name,
                lambda ids, **options: 1 / 0 if PLACEHOLDER in ids else method(ids, **options),
            )

        params = sampling_params(llm, max_tokens=3, exclude_input_from_output=False)
        with strict("decode"), strict("decode_incrementally"):
            return answer_of(llm.generate_async(prompt, params, streaming=streaming))

    answer = engines.get(trtllm_host).call(generate_strictly)
    [token_ids] = answer.tokens
    assert token_ids[-3:] == expected("llama", Request(prompt, max_tokens=3))[0].token_ids
    if not streaming:  # upstream streams the new tokens alone
        assert token_ids.count(PLACEHOLDER) == 3
        assert answer.outputs[0].text.startswith("The quick fox")


def test_the_worker_keeps_the_range_check_outside_the_spans(trtllm_host, engines):
    def with_a_stray_id(llm):
        from tensorrt_llm_ext.patches.prompt_embeds.prompts import as_tokens

        prompt = as_tokens(llm, spoken(88), None, False)
        prompt["prompt_token_ids"][0] = PLACEHOLDER
        return generate(llm, [Request(prompt, max_tokens=2)])[0]

    assert "out of range" in engines.get(trtllm_host).call(with_a_stray_id).error


def test_a_vision_models_own_request_reaches_the_model_untouched(trtllm_host, engines):
    """Its input processor's data and hashes take upstream's route, and its ids keep upstream's check."""

    def submit_pictures(llm):
        model = llm._executor.engine.model_engine.model
        data = {"multimodal_embedding": [1.0]}

        def processor(inputs, params):
            return inputs["ids"], {"multimodal_data": dict(data)}

        with (
            mock.patch.object(llm, "input_processor", processor),
            mock.patch.object(model, "forward", wraps=model.forward) as forward,
        ):
            prompts = [{"prompt": "a picture", "ids": ids} for ids in ([91, 92], [91, PLACEHOLDER])]
            answers = generate(llm, [Request(prompt, max_tokens=1) for prompt in prompts])
        inputs = forward.call_args_list[0].kwargs
        assert [params.multimodal_data for params in inputs["multimodal_params"]] == [data]
        assert inputs["inputs_embeds"] is None
        return answers

    served, stray = engines.get(trtllm_host).call(submit_pictures)
    assert served.tokens == oracle.expected_tokens("llama", Request([91, 92], max_tokens=1))
    assert "out of range" in stray.error


OTHER_ENGINES = {
    "the _autodeploy backend": lambda llm: (llm.args, "backend", "_autodeploy"),
    "the TensorRT backend": lambda llm: (llm.args, "backend", None),
    "a multimodal model": lambda llm: (llm, "input_processor", object()),
    "torch_compile_config": lambda llm: (llm.args, "torch_compile_config", object()),
    "no_repeat_ngram_size under TRTLLMSampler": lambda llm: (llm.args, "sampler_type", "TRTLLMSampler"),
    "context parallelism": lambda llm: (llm.args.parallel_config, "cp_size", 2),
    "a KV cache connector": lambda llm: (llm.args, "kv_connector_config", object()),
    "block reuse in use_kv_cache_manager_v2": lambda llm: (
        llm.args.kv_cache_config,
        "use_kv_cache_manager_v2",
        True,
    ),
}
if hosts.before_1_3():
    del OTHER_ENGINES["block reuse in use_kv_cache_manager_v2"]  # no such setting


def test_engines_that_cannot_serve_it_refuse_by_name(trtllm_host, engines):
    def submit_to_each(llm):
        from tensorrt_llm.executor.utils import RequestError

        prompt, params = spoken(89), sampling_params(llm, max_tokens=2, no_repeat_ngram_size=2)
        for name, setting in OTHER_ENGINES.items():
            owner, field, value = setting(llm)
            with (
                mock.patch.dict(vars(owner), {field: value}),
                pytest.raises(RequestError, match=f"with {name}"),
            ):
                llm.generate(prompt, params)
        with pytest.raises(RequestError, match="with disaggregated serving"):
            llm.generate(prompt, params, disaggregated_params=types.SimpleNamespace())
        with (
            mock.patch.dict(vars(llm.args), num_postprocess_workers=1),
            pytest.raises(RequestError, match="num_postprocess_workers"),
        ):
            llm.generate(prompt, sampling_params(llm, exclude_input_from_output=False))

    engines.get(trtllm_host).call(submit_to_each)


def test_speculative_decoding_refuses_it_and_serves_other_requests(trtllm_host, engines):
    def speculate(llm, requests, graphs):
        from tensorrt_llm.llmapi import KvCacheConfig, NGramDecodingConfig

        with type(llm)(
            llm.args.model,
            speculative_config=NGramDecodingConfig(max_draft_len=2, max_matching_ngram_size=2),
            disable_overlap_scheduler=True,
            kv_cache_config=KvCacheConfig(max_tokens=1024),
            max_batch_size=2,
            max_num_tokens=64,
            max_seq_len=64,
            cuda_graph_config=graphs,
        ) as drafting:
            return generate(drafting, requests)

    requests = [Request(spoken(90), max_tokens=4), Request(models.prompt(90), max_tokens=4)]
    refused, served = engines.get(trtllm_host).call(speculate, requests, None)
    assert "not supported with speculative decoding" in refused.error
    oracle.assert_same(served, expected("llama", requests[1]))
    # Under graphs, 1.2 alone gives other tokens on the stand-in.
    (theirs,) = engines.get(trtllm_host, overlay=False, max_beam_width=1).call(speculate, requests[1:], {})
    assert engines.get(trtllm_host).call(speculate, requests, {})[1].tokens == theirs.tokens


def test_the_worker_refuses_what_only_it_can_see_and_serves_on(trtllm_host, engines):
    def submit(llm):
        with mock.patch.dict(vars(llm.args), max_seq_len=None, model_kwargs={"hidden_size": 48}):
            too_narrow = generate(llm, [Request(mixed_prompt(torch.ones(2, 48)), max_tokens=2)])
        with mock.patch.dict(vars(llm.args), max_seq_len=None):
            too_long = generate(llm, [Request(mixed_prompt(rows(93, 200)), max_tokens=2)])
        with mock.patch.dict(vars(llm._executor.engine.model_engine.model.model_config), is_generation=False):
            no_decoder = generate(llm, [Request(spoken(93), max_tokens=2)])
        return [answer.error for answer in too_narrow + too_long + no_decoder]

    engine = engines.get(trtllm_host)
    too_narrow, too_long, no_decoder = engine.call(submit)
    assert "hidden size 48, but the model's hidden size is 64" in too_narrow
    assert "200" in too_long and "max_seq_len" in too_long
    assert "not supported with LlamaForCausalLM" in no_decoder
    assert_served(engine, [Request(spoken(93), max_tokens=2)])


def test_the_rows_cross_to_a_spawned_worker(trtllm_host, engines):
    engine = engines.get(trtllm_host, spawn=True)
    assert_served(engine, crowd(300))


@pytest.mark.covers("prompt_embeds")
def test_several_ranks(trtllm_host, engines, ranks):
    engine = engines.get(trtllm_host, **ranks)
    long = Request(spoken(410, 10, 90, 5), max_tokens=4)
    assert_served(engine, [*crowd(400), long])
    [again] = assert_served(engine, [long])
    assert again.cached_tokens >= 3 * BLOCK
