"""One engine serves every width at once, and each request gets what `transformers` gives it alone."""

import pytest

from tests.harness import Request, answer_of, models, oracle, sampling_params
from tests.harness.engines import DEFAULTS
from tests.harness.processes import run_python

MODES = {
    "default": {},
    "no_overlap": {"disable_overlap_scheduler": True},
    "no_graphs": {"cuda_graph_config": None},
    "padded_graphs": {"cuda_graph_config": {"enable_padding": True, "batch_sizes": [1, 4, 8]}},
}


def every_width(max_tokens):
    # A misread table shows only when two requests share a width between 2 and the maximum less 1.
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


def record_passes(llm, wide, plain):
    """Submits `plain` once `wide` is generating. Returns each pass's width, and both answers."""
    engine, widths, futures = llm._executor.engine.model_engine, [], []

    def forward(batch, *args, **kwargs):
        widths.append(
            batch.generation_requests[0].sampling_config.beam_width if batch.generation_requests else 1
        )
        if len(widths) == 5:
            futures.append(llm.generate_async(plain.prompt, sampling_params(llm, **plain.fields)))
        return type(engine).forward(engine, batch, *args, **kwargs)

    engine.forward = forward
    try:
        first = answer_of(llm.generate_async(wide.prompt, sampling_params(llm, **wide.fields)))
        return widths, [first, answer_of(futures[0])]
    finally:
        del engine.forward


def test_a_long_wide_request_does_not_hold_up_a_plain_one(trtllm_host, engines):
    # One pass of the wide request fills the token budget, so the plain prompt can't slip in beside it.
    engine = engines.get(trtllm_host, max_num_tokens=8, max_seq_len=256)
    wide = Request(models.prompt(1), 8, max_tokens=240, ignore_eos=True)
    plain = Request(models.prompt(2), max_tokens=4, ignore_eos=True)
    widths, answers = engine.call(record_passes, wide, plain)
    assert widths[5:13] == [1, 8, 1, 8, 1, 8, 1, 8]
    assert set(widths[13:]) == {8}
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


def graph_shapes(llm):
    return sorted((key[-1], key[0]) for key in llm._executor.engine.model_engine.cuda_graph_runner.graphs)


@pytest.mark.parametrize(("env", "widths"), [({}, {1, 8}), ({"TLLM_EXT_GRAPH_WIDTHS": "3,1"}, {1, 3})])
def test_graphs_exist_for_the_chosen_widths_and_none_is_captured_later(trtllm_host, engines, env, widths):
    engine, requests = engines.get(trtllm_host, env=env, **MODES["padded_graphs"]), every_width(6)
    at_start = engine.call(graph_shapes)
    oracle.assert_matches("llama", requests, engine.generate(requests))
    assert at_start == sorted((width, size) for width in widths for size in (1, 4, 8))
    assert engine.call(graph_shapes) == at_start
