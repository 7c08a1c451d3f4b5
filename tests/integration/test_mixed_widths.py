"""One engine serves every width at once, and each request gets what `transformers` gives it alone."""

from unittest import mock

import pytest

from tests.harness import Request, answer_of, models, oracle, sampling_params, tree
from tests.harness.engines import DEFAULTS
from tests.harness.processes import run_python

from .engine_state import arriving_together

MODES = {
    "default": {},
    "no_overlap": {"disable_overlap_scheduler": True},
    "no_graphs": {"cuda_graph_config": None},
    "padded_graphs": {"cuda_graph_config": {"enable_padding": True, "batch_sizes": [1, 4, 8]}},
}


def every_width(max_tokens):
    widths = [*range(1, 9), 3, 3, 8, 1, 8, 1]
    return [
        Request(
            models.prompt(index, 3 + 5 * index), width, max_tokens=max_tokens + index % 5, ignore_eos=True
        )
        for index, width in enumerate(widths)
    ]


def test_every_width_at_once(host, engines):
    requests = every_width(64)
    oracle.assert_matches("llama", requests, engines.get(host).generate(requests))


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "default"])
def test_every_width_in_other_modes(trtllm_host, engines, mode):
    requests = every_width(64)
    oracle.assert_matches("llama", requests, engines.get(trtllm_host, **MODES[mode]).generate(requests))


def test_every_width_with_chunked_prefill(host, engines):
    requests = every_width(6)
    engine = engines.get(host, max_num_tokens=48, enable_chunked_prefill=True)
    oracle.assert_matches("llama", requests, engine.generate(requests))


def test_every_width_with_the_python_scheduler(trtllm_host, engines):
    requests = every_width(6)
    engine = engines.get(trtllm_host, env={"TLLM_USE_PYTHON_SCHEDULER": "1"})
    oracle.assert_matches("llama", requests, engine.generate(requests))


def test_the_import_under_the_main_guard_reaches_a_spawned_worker(trtllm_host, tmp_path):
    requests = every_width(64)[:8]
    script = tmp_path / "user.py"
    script.write_text(f"""
if __name__ == "__main__":
    from tensorrt_llm import LLM, SamplingParams
    import tensorrt_llm_ext

    with LLM({models.path("llama")!r}, **{DEFAULTS!r}) as llm:
        params = [SamplingParams(**fields) for fields in {[request.fields for request in requests]!r}]
        results = llm.generate({[request.prompt for request in requests]!r}, params)
        print("in a worker:", not hasattr(llm._executor, "engine"))
        print("tokens:", [[output.token_ids for output in result.outputs] for result in results])
""")
    code, output = run_python(trtllm_host, [str(script)], spawns=True)
    assert code == 0, output
    assert "in a worker: True" in output
    assert f"tokens: {[oracle.expected_tokens('llama', request) for request in requests]}" in output


def test_a_real_model(host, engines):
    prompts = {"The capital of France is": 4, "def fibonacci(n):": 1, "Once upon a time": 2}
    requests = [Request(prompt, width, max_tokens=10) for prompt, width in prompts.items()]
    limits = {"max_batch_size": 3, "max_num_tokens": 32, "max_seq_len": 32, "cuda_graph_config": None}
    engine = engines.get(host, "smollm2", max_beam_width=4, kv_cache_config={"max_tokens": 1024}, **limits)
    answers = engine.generate(requests)
    oracle.assert_matches("smollm2", requests, answers)
    assert "Paris" in answers[0].outputs[0].text


def test_upstream_alone_refuses_narrower_requests(trtllm_host, engines):
    engine = engines.get(trtllm_host, overlay=False, sampler_type="TorchSampler", max_beam_width=4)
    answers = engine.generate([Request(models.prompt(0), width, max_tokens=4) for width in (1, 2, 4)])
    assert "beam width 1 is not equal to max_beam_width 4" in answers[0].error
    assert "beam width 2 is not equal to max_beam_width 4" in answers[1].error
    assert answers[2].error is None


@pytest.mark.parametrize("too_wide", [{"width": 9}, {"width": 2, "beam_width_array": [2, 9]}])
def test_too_wide_is_refused_alone(host, engines, too_wide):
    beside = [Request(models.prompt(seed), width, max_tokens=12) for seed, width in enumerate((8, 1))]
    first, refused, last = engines.get(host).generate([beside[0], Request([1, 2], **too_wide), beside[1]])
    assert "width 9" in refused.error
    assert "max_beam_width 8" in refused.error
    oracle.assert_matches("llama", beside, [first, last])


def test_upstreams_later_checks_still_run(host, engines):
    (answer,) = engines.get(host).generate([Request([1, models.VOCAB_SIZE + 5], 2)])
    assert "range" in answer.error


def record_passes(llm, first, late=()):
    """Submits `first` as one batch, and `late` during the fifth pass. Returns the answers, and for each pass:
    its prompts, the widths that generated, attention's width, and whether it ran in a graph."""
    executor, passes, futures = llm._executor.engine, [], []
    engine, forward, prepare = (
        executor.model_engine,
        executor._forward_step,
        executor.model_engine._prepare_inputs,
    )

    def submit(requests):
        futures.extend(llm.generate_async(r.prompt, sampling_params(llm, **r.fields)) for r in requests)

    def forward_step(batch, *args):
        widths = sorted(request.sampling_config.beam_width for request in batch.generation_requests)
        passes.append([len(batch.context_requests), widths])
        if len(passes) == 5:
            submit(late)
        return forward(batch, *args)

    def prepare_inputs(*args):
        inputs = prepare(*args)
        metadata = inputs[0]["attn_metadata"]
        passes[-1] += [metadata.beam_width, metadata.is_cuda_graph]
        return inputs

    with (
        mock.patch.object(executor, "_forward_step", forward_step),
        mock.patch.object(engine, "_prepare_inputs", prepare_inputs),
    ):
        with arriving_together(executor):
            submit(first)
        return [answer_of(future) for future in futures], passes


def test_every_width_shares_each_pass_under_graphs(trtllm_host, engines):
    requests = [Request(models.prompt(width), width, max_tokens=40, ignore_eos=True) for width in range(1, 9)]
    answers, passes = engines.get(trtllm_host).call(record_passes, requests)
    oracle.assert_matches("llama", requests, answers)
    count = 39 + tree.passes_after_the_last(trtllm_host)
    assert passes == [[8, [], 1, False]] + [[0, [1, 2, 3, 4, 5, 6, 7, 8], 1, True]] * count


def test_a_prompt_joins_the_pass_of_the_beams(trtllm_host, engines):
    first = [Request(models.prompt(width), width, max_tokens=12, ignore_eos=True) for width in (5, 1, 2)]
    late = [Request(models.prompt(9, 40), 3, max_tokens=4, ignore_eos=True)]
    answers, passes = engines.get(trtllm_host).call(record_passes, first, late)
    oracle.assert_matches("llama", first + late, answers)
    assert len(passes) == 12 + tree.passes_after_the_last(trtllm_host)
    assert [each[:2] for each in passes[5:7]] == [[1, [1, 2, 5]], [0, [1, 2, 3, 5]]]


def test_a_long_wide_request_does_not_hold_up_a_plain_one(trtllm_host, engines):
    # One pass of the wide request fills the token budget, so the plain prompt can't slip in beside it.
    engine = engines.get(trtllm_host, max_num_tokens=8, max_seq_len=256)
    wide = Request(models.prompt(1), 8, max_tokens=240, ignore_eos=True)
    plain = Request(models.prompt(2), max_tokens=4, ignore_eos=True)
    answers, passes = engine.call(record_passes, [wide], [plain])
    widths = [widths for _, widths, *_ in passes]
    assert widths[5:14] == [[8], [], [8], [1], [8], [1], [8], [1], [8]]
    assert widths[14:] == [[8]] * (244 - 14 + tree.passes_after_the_last(trtllm_host))
    oracle.assert_matches("llama", [wide, plain], answers)


def requests_that_sit_out_steps():
    return [Request(models.prompt(seed, 3), 4, max_tokens=8 + seed, ignore_eos=True) for seed in range(8)]


def test_a_request_that_sits_out_a_step_stays_right(trtllm_host, engines):
    requests = requests_that_sit_out_steps()
    answers = engines.get(trtllm_host, max_beam_width=4, max_num_tokens=16).generate(requests)
    oracle.assert_matches("llama", requests, answers)


def test_upstream_alone_goes_wrong_after_a_skipped_step(trtllm_host, engines):
    requests, limits = requests_that_sit_out_steps(), {"max_beam_width": 4, "cuda_graph_config": None}

    def wrong_answers(**arguments):
        answers = engines.get(trtllm_host, sampler_type="TorchSampler", **limits, **arguments).generate(
            requests
        )
        right = [sorted(oracle.expected_tokens("llama", request)) for request in requests]
        return sum(sorted(answer.tokens) != tokens for answer, tokens in zip(answers, right, strict=True))

    assert wrong_answers(overlay=False, max_num_tokens=16) > 0
    assert wrong_answers(disable=["beam_sampler"], max_num_tokens=16) == 0  # skipped_steps alone mends it


def graph_rows(llm):
    return sorted(key[0] for key in llm._executor.engine.model_engine.cuda_graph_runner.graphs)


@pytest.mark.parametrize("env", [{}, {"TLLM_EXT_GRAPH_WIDTHS": "3,1", "TLLM_EXT_RIDE_WIDTHS": "8"}], ids=len)
def test_graphs_count_rows_and_none_is_captured_later(trtllm_host, engines, env):
    engine, requests = engines.get(trtllm_host, env=env, **MODES["padded_graphs"]), every_width(6)
    at_start = engine.call(graph_rows)
    oracle.assert_matches("llama", requests, engine.generate(requests))
    assert engine.call(graph_rows) == at_start == [1, 4, 8, 16, 24, 32, 40, 48, 56, 64]


def test_the_users_arguments_keep_their_values(trtllm_host, engines):
    def sizes(llm):
        executor = llm._executor.engine
        return {
            (args.max_beam_width, args.max_batch_size, args.cuda_graph_config.enable_padding)
            for args in (llm.args, executor.llm_args)
        }, executor.max_num_active_requests

    assert engines.get(trtllm_host).call(sizes) == ({(8, 8, False)}, 8)


def test_without_the_patch_beams_of_the_full_width_run_natively(trtllm_host, engines):
    requests = [Request(models.prompt(seed), 4, max_tokens=40, ignore_eos=True) for seed in range(2)]
    engine = engines.get(trtllm_host, disable=["mixed_widths"], max_beam_width=4, max_batch_size=2)
    answers, passes = engine.call(record_passes, requests)
    oracle.assert_matches("llama", requests, answers)
    assert passes[1] == [0, [4, 4], 4, True]
