"""Shared-prompt attention in upstream's engine: a torch reference anywhere, and the kernels on a GPU."""

import contextlib
import gc
from unittest import mock

import pytest
import torch
import transformers

from tests.harness import Request, hosts, models, oracle, variants
from tests.harness.ranks import on_every_rank
from tests.harness.requests import generate

from . import shared_prompt_reference as reference
from .test_mixed_widths import record_passes

#: Unlike those of any other test, whose engine would not have the reference.
SMALL = {
    "max_beam_width": 5,
    "max_batch_size": 4,
    "max_seq_len": 191,
    "cuda_graph_config": {"batch_sizes": [2]},
}


def ask(seed, width, length, max_tokens=12):
    return Request(models.prompt(seed, length), width, max_tokens=max_tokens, end_id=-1)


#: A prompt that ends within a block, one that fills its last, and a plain request; then a late arrival.
FIRST, LATE = [ask(0, 5, 59), ask(1, 4, 64, 7), ask(2, 1, 3, 16)], [ask(3, 5, 40, 5)]


@pytest.fixture
def start(trtllm_host, engines):
    if trtllm_host == "fork":
        pytest.skip("the reference takes the kernels' place in the overlay")

    def started(model="llama", ranks=None, kernel=reference.Reference, only_rank=None, **arguments):
        if ranks and hosts.before_1_3():
            pytest.skip("before 1.3, each engine gets new ranks")
        usual = engines.get(trtllm_host, **ranks or {})
        usual.call(lambda llm: on_every_rank(reference.install, kernel, only_rank))
        engine = engines.get(trtllm_host, model, **SMALL | (ranks or {}) | arguments)
        engine.call(lambda llm: on_every_rank(reference.uninstall))
        return engine

    return started


def with_counts(llm, serve, *args):
    from tensorrt_llm_ext import counters

    before = counters(llm)
    return serve(llm, *args), counters(llm) - before


def native_rows(llm, first, late=()):
    """`record_passes`, how many graphs it captured, and the kind of each call of the native op."""
    from tensorrt_llm._torch.attention_backend.trtllm import TrtllmAttentionWrapper

    kinds, run = set(), TrtllmAttentionWrapper.run

    def spy(wrapper, *args, **kwargs):
        kinds.add((bool(wrapper.host_request_types.any()), wrapper.attention_input_type))
        return run(wrapper, *args, **kwargs)

    graphs = llm._executor.engine.model_engine.cuda_graph_runner.graphs
    before = len(graphs)
    with mock.patch.object(TrtllmAttentionWrapper, "run", spy):
        return *record_passes(llm, first, late), len(graphs) - before, kinds


def test_any_mix_gets_the_tokens_of_transformers_in_graphs_and_beside_prompts(start):
    engine = start()
    (answers, passes, captured, kinds), counts = engine.call(with_counts, native_rows, FIRST, LATE)
    oracle.assert_matches("llama", FIRST + LATE, answers)
    with_beams = [(prompts, graph) for prompts, widths, _, graph in passes if max(widths, default=1) > 1]
    assert counts["steps.shared_prompt"] == len(with_beams)
    assert {(0, True), (0, False), (1, False)} <= set(with_beams)
    # Outside graphs the op got prompts alone, or was told to leave the generation rows alone.
    assert (captured, kinds) == (0, {(False, 0), (True, 1)})


def test_a_plan_is_renewed_while_a_plain_request_grows_beside_beams(start):
    batch = [ask(0, 5, 59, 40), ask(2, 1, 1, 40)]
    answers, counts = start().call(with_counts, lambda llm: record_passes(llm, batch)[0])
    oracle.assert_matches("llama", batch, answers)
    assert counts["steps.shared_prompt"] >= 39


def test_without_it_the_op_reads_the_prompt_for_every_beam(trtllm_host, engines):
    engine = engines.get(trtllm_host, disable=["shared_prompt"], **SMALL)
    (answers, _, _, kinds), counts = engine.call(with_counts, native_rows, FIRST, LATE)
    oracle.assert_matches("llama", FIRST + LATE, answers)
    assert (counts["steps.shared_prompt"], kinds) == (0, {(False, 0), (True, 0)})


def test_passes_in_which_it_would_be_slower_keep_the_op(start):
    for batch in ([ask(0, 2, 59)], [ask(0, 1, 59)] * 3, [ask(0, 5, 4), ask(1, 1, 150)]):
        answers, counts = start().call(with_counts, lambda llm, batch: record_passes(llm, batch)[0], batch)
        oracle.assert_matches("llama", batch, answers)
        assert not counts["steps.shared_prompt"]


def test_without_overlap_too_and_a_layer_with_a_sliding_window_keeps_the_op(start):
    engine = start(variants.sliding(), disable_overlap_scheduler=True, **variants.SLIDING)
    answers, counts = engine.call(with_counts, generate, FIRST)
    oracle.assert_matches(variants.sliding(), FIRST, answers)
    assert counts["steps.shared_prompt"]
    assert engine.call(
        lambda llm: [each.layer.layer_idx for each in llm._executor.engine.ext.sharing.layers]
    ) == [1]


@pytest.mark.covers("shared_prompt")
def test_on_ranks(start, ranks):
    answers, counts = start(ranks=ranks).call(with_counts, generate, FIRST + LATE)
    oracle.assert_matches("llama", FIRST + LATE, answers)
    assert counts["steps.shared_prompt"] > 5


def test_a_kernel_that_disagrees_on_one_rank_is_used_on_none(start):
    from tensorrt_llm_ext import counters

    engine = start(
        ranks={"tensor_parallel_size": 2}, kernel=reference.OneTokenShort, only_rank=1, max_seq_len=190
    )
    oracle.assert_matches("llama", FIRST, engine.generate(FIRST))
    counts = engine.call(counters)
    assert counts["shared_prompt_faults"] and not counts["steps.shared_prompt"]


def views_at_each_release(llm):
    from tensorrt_llm import LLM

    from tensorrt_llm_ext.beams.inheritance import Inheritance

    def held():
        gc.collect()
        return sum(type(each) is Inheritance for each in gc.get_objects())

    native, before, found = type(llm._executor.engine.kv_cache_manager.impl), held(), []
    release = native.release_pools
    with mock.patch.object(
        native, "release_pools", lambda impl: (found.append(held() - before), release(impl))
    ):
        small = {"max_batch_size": 1, "max_seq_len": 64, "kv_cache_config": {"max_tokens": 512}}
        with LLM(models.path("llama"), max_beam_width=2, cuda_graph_config=None, **small):
            return found.copy(), held() - before


def test_no_view_outlives_the_cache_that_memory_is_measured_with(trtllm_host, engines):
    if trtllm_host != "source":
        pytest.skip("it looks into the stand-in's cache, under the overlay")
    at_release, serving = engines.get(trtllm_host).call(views_at_each_release)
    assert (set(at_release), serving) == ({0}, 1)


def served_by_the_kernels(llm, first, late):
    import triton

    state = llm._executor.engine.ext
    assert state.sharing
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(type(state.sharing.saving), "pays", lambda *_, **__: True))
        stack.enter_context(mock.patch.object(triton, "compile", None))
        return with_counts(llm, native_rows, first, late)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("kind", ["llama", "qwen3", "llama_fp8"])
def test_the_kernels_give_each_beam_the_score_of_transformers(trtllm_host, engines, tmp_path, kind):
    """Rounding may change which beams win. The op rotates for Llama, and the model for Qwen3."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 128}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": models.VOCAB_SIZE}
    config = transformers.AutoConfig.for_model(kind.partition("_")[0], initializer_range=0.08, **sizes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for part in (model, models.tokenizer("llama")):
        part.save_pretrained(tmp_path)
    engine = engines.get(trtllm_host, tmp_path, **SMALL, **variants.FP8 if "fp8" in kind else {})
    (answers, _, captured, kinds), counts = engine.call(served_by_the_kernels, FIRST, LATE)
    assert counts["steps.shared_prompt"] > 10 and (captured, kinds) == (0, {(False, 0), (True, 1)})
    model.float()
    for request, answer in zip(FIRST + LATE, answers, strict=True):
        for output in answer.outputs:
            cache = {"past_key_values": variants.Fp8Cache()} if "fp8" in kind else {}
            logits = model(torch.tensor([request.prompt + output.token_ids]), **cache).logits[0]
            log_probs = logits[len(request.prompt) - 1 : -1].log_softmax(dim=1)
            taken = log_probs[range(len(log_probs)), output.token_ids]
            slack = 0.8 if cache else 0.2
            if len(answer.outputs) > 1:
                assert output.cumulative_logprob == pytest.approx(taken.sum().item(), abs=slack)
            else:
                assert (log_probs.max(dim=1).values - taken).max() < slack
