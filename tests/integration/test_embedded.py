"""What is the embedded host's own: its API, scheduler, cache and sampler."""

import ast
import asyncio
import copy
import dataclasses
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from tensorrt_llm_ext import telemetry
from tensorrt_llm_ext.embedded import LLM, GuidedDecodingParams, KvCacheConfig, RequestError, SamplingParams
from tensorrt_llm_ext.embedded import llm as llm_module
from tensorrt_llm_ext.processors import Allow, Ban, Prefix
from tensorrt_llm_ext.prompts import mixed_prompt
from tests.harness import hosts, models, oracle
from tests.harness.models import prompt
from tests.harness.requests import Request, answer_of, generate

WIDTHS = pytest.mark.parametrize("width", [1, 4])


def start(model="llama", **settings):
    return LLM(models.path(model), **{"max_beam_width": 8, "max_seq_len": 512} | settings)


def params(width=1, **fields):
    return SamplingParams(**Request(None, width, **fields).fields)


def tokens(result):
    return [output.token_ids for output in result.outputs]


def assert_idle(llm):
    engine = llm._engine
    assert not engine.scheduler.running and not engine.scheduler.waiting
    assert engine.cache.free == engine.cache.capacity
    assert sorted(engine.scheduler.free_slots) == list(range(llm._limits.max_batch_size))


def record_passes(llm, monkeypatch):
    """A list that gets the spans of each forward pass."""
    passes, forward = [], llm._engine._model.forward
    monkeypatch.setattr(
        llm._engine._model, "forward", lambda spans, cache: (passes.append(spans), forward(spans, cache))[1]
    )
    return passes


@pytest.fixture(scope="module")
def shared():
    with start() as llm:
        yield llm


@pytest.fixture
def llm(shared):
    yield shared
    assert_idle(shared)


@pytest.mark.parametrize("model", ["llama", "qwen2", "gpt2"])
def test_mixed_widths_and_lengths_equal_transformers(model):
    requests = [
        Request(prompt(w, 3 + 37 * (w % 3) ** 3), w, max_tokens=10 + 3 * w) for w in (1, 4, 2, 1, 8, 5, 4)
    ]
    oracle.assert_matches(model, requests, generate(start(model), requests))


def test_widths_share_passes_and_beams_share_their_prompt(llm, monkeypatch):
    passes = record_passes(llm, monkeypatch)
    results = [llm.generate_async(prompt(w, 100), params(w, max_tokens=6, ignore_eos=True)) for w in (1, 8)]
    next(results[0])
    assert [sum(len(span.tokens) for span in spans) for spans in passes] == [200] + [9] * 5
    assert max(len(span.cells) for spans in passes for span in spans) <= 100 + 8 * 5


def test_every_form_of_input(llm):
    ids = llm.tokenizer.encode("The quick brown")
    forms = [
        "The quick brown",
        ids,
        {"prompt": "The quick brown"},
        {"prompt_token_ids": ids},
        torch.tensor(ids),
    ]
    expected = oracle.expected_tokens("llama", Request(ids))
    assert [tokens(result) for result in llm.generate(forms)] == [expected] * 5
    assert [tokens(llm.generate(form)) for form in forms] == [expected] * 5
    assert llm.generate([]) == []
    result = llm.generate("The quick brown", SamplingParams(truncate_prompt_tokens=2, max_tokens=3))
    assert (result.prompt, result.prompt_token_ids, result.finished) == ("The quick brown", ids[:2], True)
    assert result.outputs[0].text == llm.tokenizer.decode(result.outputs[0].token_ids)
    with pytest.raises(ValueError, match="1 sampling_params for 2 prompts"):
        llm.generate(["a", "b"], [params()])


def test_the_callers_params_are_left_alone(llm):
    given = params(2, max_tokens=2, stop="zz", stop_token_ids=[5], bad="fox")
    before = copy.deepcopy(given)
    llm.generate("The", given)
    assert given == before


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (Request([1], 9), "width 9 is above max_beam_width 8"),
        (Request(""), "empty"),
        (Request([1, 400]), "token id 400"),
        (Request([1.5]), "integer token ids"),
        (Request({"multi_modal_data": 1, "prompt": "a"}), "multi_modal_data"),
        (Request([1], max_tokens=0), "max_tokens"),
        (Request([1], stop=""), "empty string"),
        (Request([1], 2, length_penalty=float("nan")), "length_penalty"),
        (Request(prompt(0, 600)), "600 tokens, which leaves none to generate within max_seq_len 512"),
        (Request(mixed_prompt(torch.zeros(2, 5))), "hidden size 5"),
        (Request([1], logits_processor=lambda *_: 1 / 0), "ZeroDivisionError"),
        (Request([1], 3, logits_processor=lambda _, logits, *__: logits.fill_(torch.nan)), "NaN"),
        (Request([1], logits_processor=[Allow([3]), Ban([3])]), "no legal token"),
        (Request([1], 3, guided_decoding={"regex": "("}), "egex"),
    ],
)
def test_a_bad_request_ends_alone(llm, bad, cause):
    good = [Request(prompt(1), max_tokens=5), Request(prompt(2), 3, max_tokens=5)]
    first, failed, last = generate(llm, [good[0], bad, good[1]])
    assert failed.error.startswith("RequestError") and cause in failed.error
    oracle.assert_matches("llama", good, [first, last])


def test_generate_leaves_nothing_queued_when_it_raises(llm):
    with pytest.raises(RequestError):
        llm.generate([[1], [2]], [params(), params(9)])


def test_overflow_in_one_requests_cache_reaches_no_other():
    llm = start()
    with torch.no_grad():
        llm._engine._model.module.get_input_embeddings().weight[399] = torch.nan
    good = [Request([5, 6], max_tokens=4), Request([5, 6], 2, max_tokens=4)]
    requests = [Request([399] * 9), Request([399] * 9, 2), Request(prompt(1, 30), max_tokens=4), *good]
    answers = generate(llm, requests)
    assert all("NaN" in answer.error for answer in answers[:2])
    oracle.assert_matches("llama", requests[2:], answers[2:])


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_the_engine_outlives_a_failed_pass(llm, monkeypatch, error):
    def fail(*_):
        raise error

    with monkeypatch.context() as patch, pytest.raises(RequestError if error is MemoryError else error):
        patch.setattr(llm._engine._model.module.model.norm, "forward", fail)
        llm.generate([1, 2], params(2))
    requests = [Request(prompt(2), 3, max_tokens=5)]
    oracle.assert_matches("llama", requests, generate(llm, requests))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"n": 2}, "Greedy"),
        ({"n": 3, "best_of": 2, "use_beam_search": True}, "best_of"),
        ({"top_p": 1.5}, "top_p"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_k": -1}, "top_k"),
        ({"logprobs_mode": "other"}, "logprobs_mode"),
    ],
)
def test_bad_sampling_params_are_refused(fields, cause):
    with pytest.raises(ValueError, match=cause):
        SamplingParams(**fields)


def test_a_request_takes_one_guide():
    with pytest.raises(ValueError, match="regex and json_object"):
        GuidedDecodingParams(regex="a", json_object=True)


@pytest.mark.skipif(hosts.why_absent("source") is not None, reason="needs upstream's source")
@pytest.mark.parametrize("ours", [SamplingParams, GuidedDecodingParams])
def test_fields_and_defaults_are_upstreams(ours):
    module = ast.parse((hosts.source_root() / "tensorrt_llm/sampling_params.py").read_text())
    theirs = next(node for node in module.body if getattr(node, "name", None) == ours.__name__)
    defaults = {
        node.target.id: "raw"
        if ast.unparse(node.value) == "LogprobMode.RAW"
        else ast.literal_eval(node.value)
        for node in theirs.body
        if isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_")
    }
    assert {field.name: field.default for field in dataclasses.fields(ours)} == defaults


def test_callers_may_switch_inference_mode_on_and_off():
    llm = start()
    with torch.inference_mode():
        inside = llm.generate([1], params(2, max_tokens=3))
    assert tokens(llm.generate([1], params(2, max_tokens=3))) == tokens(inside)


def test_a_field_without_effect_warns_once(llm, caplog):
    telemetry.warn_once.cache_clear()
    llm.generate([[1], [2]], params(max_tokens=1, length_penalty=1.0, top_p_decay=0.5))
    assert [message.split()[0] for message in caplog.messages] == ["top_p_decay", "length_penalty"]


@pytest.mark.parametrize("chunked", [False, True])
def test_requests_wait_for_a_small_cache(chunked, monkeypatch):
    budget = 16 if chunked else 64
    llm = start(
        kv_cache_config=KvCacheConfig(max_tokens=150),
        max_batch_size=3,
        max_num_tokens=budget,
        enable_chunked_prefill=chunked,
    )
    passes = record_passes(llm, monkeypatch)
    requests = [
        Request(prompt(i, 60 - 7 * i), w, max_tokens=9) for i, w in enumerate((8, 1, 4, 4, 1, 2, 8, 1))
    ]
    oracle.assert_matches("llama", requests, generate(llm, requests))
    assert max(sum(len(span.tokens) for span in spans) for spans in passes) <= budget
    assert max(map(len, passes)) == 3
    assert max(len(store) for store in llm._engine.cache._stores.values()) <= 150
    assert_idle(llm)


def test_what_never_fits_is_refused_and_the_window_ends_a_request():
    llm = start(kv_cache_config={"max_tokens": 100}, max_num_tokens=64, max_seq_len=70)
    with pytest.raises(RequestError, match=r"needs 132 tokens.*holds 100.*kv_cache_config\.max_tokens"):
        llm.generate_async(prompt(0, 60), params(8, max_tokens=10))
    with pytest.raises(RequestError, match=r"65 tokens, more than max_num_tokens 64.*enable_chunked_prefill"):
        llm.generate_async(prompt(0, 65))
    for width, max_tokens in ((1, 10**9), (4, 10**9), (1, None)):
        answers = generate(llm, [Request(prompt(0, 60), width, max_tokens=max_tokens)])
        oracle.assert_matches("llama", [Request(prompt(0, 60), width, max_tokens=10)], answers)
    assert llm.generate(prompt(0, 60), params(8, max_tokens=None)).outputs[0].length == 6


def test_a_wide_request_that_fills_each_pass_holds_up_no_other():
    llm = start(max_num_tokens=8)
    wide = llm.generate_async(prompt(1), params(8, max_tokens=240, ignore_eos=True))
    llm.generate(prompt(2), params(max_tokens=4))
    wide.abort()
    assert wide.result().outputs[0].length <= 5
    with pytest.raises(RequestError, match="width 8 is above max_num_tokens 7"):
        start(max_num_tokens=7).generate([1], params(8))


@WIDTHS
@pytest.mark.parametrize("include", [False, True])
def test_stop_tokens_and_strings_are_cut_as_upstream_cuts_them(llm, width, include):
    def run(**fields):
        forced = params(width, logits_processor=Prefix(ids), include_stop_str_in_output=include, **fields)
        output = llm.generate([1], forced).outputs[0]
        assert output.finish_reason == "stop"
        return output.token_ids, output.text, output.stop_reason

    head, stop, tail = (llm.tokenizer.encode(text) for text in ("It was", " the", " best"))
    ids = head + stop + tail
    kept = (head + stop, "It was the") if include else (head, "It was")
    assert run(stop=" the") == (*kept, " the")
    assert run(stop_token_ids=stop) == (*kept, stop[0])
    assert run(stop="s th") == (head + stop, "It was th" if include else "It wa", "s th")
    assert run(end_id=stop[0]) == (head + stop, "It was the", None)


@WIDTHS
def test_a_stream_adds_up_and_splits_no_character(llm, width):
    forced = Prefix(llm.tokenizer.encode("né 日本 😀 the"))
    settings = params(width, max_tokens=24, logits_processor=forced, logprobs=0, stop="qq")
    whole = llm.generate([1], settings).outputs
    items = [
        [(o.token_ids_diff, o.text_diff, o.logprobs_diff) for o in item.outputs]
        for item in llm.generate_async([1], settings, streaming=True)
    ]
    assert sum(bool(item[0][1]) for item in items) > 5
    for index, output in enumerate(whole):
        ids, texts, logprobs = zip(*(item[index] for item in items), strict=True)
        assert [token for diff in ids for token in diff] == output.token_ids
        assert "".join(texts) == output.text and output.text.startswith("né 日本 😀")
        assert [entry for diff in logprobs for entry in diff] == output.logprobs


@WIDTHS
def test_abort_keeps_what_was_found_and_frees_the_rest(llm, width):
    running = llm.generate_async(prompt(1), params(width, ignore_eos=True), streaming=True)
    for _ in range(3):
        next(running)
    waiting = llm.generate_async(prompt(2), params(width))
    for result, length in ((running, 3), (waiting, 0)):
        result.abort()
        assert result.aborted()
        assert [(o.length, o.finish_reason) for o in result.result().outputs] == [
            (length, "cancelled")
        ] * width


def test_threads_and_coroutines_share_the_engine(llm):
    requests = [Request(prompt(width), width, max_tokens=8) for width in (1, 2, 3, 4)]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda request: generate(llm, [request])[0], requests))
    oracle.assert_matches("llama", requests, answers)

    async def stream(request):
        settings = SamplingParams(**request.fields)
        return [item async for item in llm.generate_async(request.prompt, settings, streaming=True)][-1]

    async def main():
        return await asyncio.gather(
            llm.generate_async(prompt(1), params(max_tokens=8)), *map(stream, requests[1:])
        )

    oracle.assert_matches("llama", requests, [answer_of(result) for result in asyncio.run(main())])


def test_a_timeout_leaves_the_request_running(llm):
    result = llm.generate_async(prompt(1), params(max_tokens=5))
    with pytest.raises(TimeoutError):
        result.result(timeout=0)
    assert result.result().outputs[0].length == 5


def test_shutdown_frees_the_model_though_results_are_kept():
    with start() as llm:
        done, unfinished = llm.generate([1], params(2, max_tokens=2)), llm.generate_async([1])
        model = weakref.ref(llm._engine._model.module)
    assert unfinished.result().outputs[0].finish_reason == "cancelled" and done.finished
    gc.collect()
    assert model() is None
    with pytest.raises(RuntimeError, match="shut down"):
        llm.generate([1])


@WIDTHS
def test_logits_and_logprobs_follow_their_beams(width):
    llm = start(max_num_tokens=5, enable_chunked_prefill=True)
    asked = {
        "return_context_logits": True,
        "return_generation_logits": True,
        "logprobs": 2,
        "prompt_logprobs": 1,
    }
    result = llm.generate([prompt(1), prompt(2, 12)], [params(), params(width, max_tokens=9, **asked)])[1]
    for output in result.outputs:
        with torch.no_grad():
            logits = models.model("llama")(torch.tensor([prompt(2, 12) + output.token_ids[:-1]])).logits[0]
        torch.testing.assert_close(result.context_logits, logits[:12], atol=1e-3, rtol=0)
        torch.testing.assert_close(output.generation_logits, logits[11:], atol=1e-3, rtol=0)
        assert [list(entry) for entry in output.prompt_logprobs] == logits[:12].argmax(
            1, keepdim=True
        ).tolist()
        for token, entries, row in zip(
            output.token_ids, output.logprobs, logits[11:].log_softmax(1), strict=True
        ):
            best = row.topk(2).indices.tolist()
            assert set(entries) == {token, *best} and [entries[other].rank for other in best] == [1, 2]
            assert [entry.logprob for entry in entries.values()] == pytest.approx(
                row[list(entries)].tolist(), abs=1e-3
            )


@pytest.mark.parametrize(
    "field", [{}, {"top_k": 3}, {"top_p": 0.6}, {"min_p": 0.3}, {"top_k": 9, "top_p": 0.8}]
)
def test_samples_follow_the_distribution_of_transformers(llm, field):
    field = {"temperature": 0.7, "top_k": 0} | field
    scores = (
        models.model("llama")
        .generate(
            torch.tensor([prompt(3)]),
            generation_config=transformers.GenerationConfig(
                do_sample=True, max_new_tokens=1, output_scores=True, return_dict_in_generate=True, **field
            ),
        )
        .scores[0][0]
    )
    settings = SamplingParams(n=400, max_tokens=1, seed=1, logprobs=0, logprobs_mode="processed", **field)
    outputs = llm.generate(prompt(3), settings).outputs
    drawn = torch.tensor([output.token_ids[0] for output in outputs])
    assert [o.cumulative_logprob for o in outputs] == pytest.approx(
        scores.log_softmax(0)[drawn].tolist(), abs=1e-3
    )
    assert (drawn.bincount(minlength=400) / 400 - scores.softmax(0)).abs().max() < 0.08


def test_a_seed_fixes_the_samples_whatever_runs_beside_them(llm):
    seeded = SamplingParams(n=3, temperature=1.0, seed=5, max_tokens=8, logprobs=0)
    alone = llm.generate([1], seeded)
    beside = llm.generate(
        [[2], [1], [1]], [params(3), seeded, SamplingParams(n=3, temperature=1.0, max_tokens=8)]
    )
    assert tokens(beside[1]) == tokens(alone) != tokens(beside[2])
    assert len(set(map(tuple, tokens(alone)))) == 3
    best = llm.generate([1], SamplingParams(best_of=3, temperature=1.0, seed=5, max_tokens=8))
    assert tokens(best) == [max(alone.outputs, key=lambda output: output.cumulative_logprob).token_ids]


@WIDTHS
def test_penalties_and_guides_are_applied(llm, width):
    rules = {"repetition_penalty": 1.7, "no_repeat_ngram_size": 2}
    requests = [Request(prompt(4), width, max_tokens=20, **rules)]
    oracle.assert_matches("llama", requests, generate(llm, requests), **rules)
    outputs = llm.generate([1], params(width, guided_decoding=GuidedDecodingParams(regex="[ab]"))).outputs
    assert len(outputs) == min(width, 2) and {output.text for output in outputs} <= {"a", "b"}


@WIDTHS
def test_generation_logits_show_the_processors_edits_and_context_logits_do_not(llm, width):
    asked = {"return_context_logits": True, "return_generation_logits": True}
    result = llm.generate([1, 2], params(width, max_tokens=3, logits_processor=Ban([7]), **asked))
    assert result.outputs[0].generation_logits[:, 7].tolist() == [-torch.inf] * 3
    assert result.context_logits.isfinite().all()


def test_embedding_rows_survive_chunking_beside_other_requests():
    llm = start(max_num_tokens=5, enable_chunked_prefill=True)
    ids, table = prompt(5, 14), models.model("llama").get_input_embeddings().weight
    mixed = mixed_prompt(ids[:2], table[ids[2:11]], ids[11:])
    answers = generate(llm, [Request(ids, max_tokens=6), *(Request(mixed, w, max_tokens=6) for w in (1, 3))])
    oracle.assert_matches("llama", [Request(ids, w, max_tokens=6) for w in (1, 1, 3)], answers)
    echoed = llm.generate(mixed, params(max_tokens=1, exclude_input_from_output=False)).outputs[0]
    assert echoed.text == llm.tokenizer.decode(ids[:2] + ids[11:] + echoed.token_ids[14:])


def test_the_progress_bar_shows_only_on_long_work(llm, capsys, monkeypatch):
    monkeypatch.setattr(llm_module, "_BAR_DELAY_S", 3600)
    llm.generate([1])
    monkeypatch.setattr(llm_module, "_BAR_DELAY_S", 0)
    llm.generate([1], use_tqdm=False)
    assert not capsys.readouterr().err
    llm.generate([[1], [2]])
    assert "2.0/2" in capsys.readouterr().err
