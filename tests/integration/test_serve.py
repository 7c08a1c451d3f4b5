"""`python -m tensorrt_llm_ext serve`, and the two patches that upstream's server needs."""

import json
import threading
import time
from unittest import mock

import jsonschema
import llguidance
import llguidance.hf
import pytest

from tensorrt_llm_ext.cli import main
from tensorrt_llm_ext.verify.in_engine import complete
from tests.harness import models, oracle, tree
from tests.harness.processes import run_python
from tests.harness.requests import Request, sampling_params

from . import serve_client
from .serve_client import BAD, GOOD, SCHEMA, WAYS, key

SERVER_DEFAULTS = {"length_penalty": 1.0, "early_stopping": 0}
CONFIG = {
    "kv_cache_config": {"max_tokens": 6144},
    "enable_iter_perf_stats": True,
    "return_perf_metrics": True,
    "cuda_graph_config": {"batch_sizes": [1, 2, 4]},
}
LIMITS = ["--max_beam_width", "4", "--max_batch_size", "8", "--max_seq_len", "2048", "--max_num_tokens", "64"]
each_way = pytest.mark.parametrize(("api", "stream"), WAYS)
_visits = {}


def visit(host, folder, *arguments):
    (config := folder / "config.yml").write_text(json.dumps(CONFIG))
    (items := folder / "items.csv").write_text("id,title\n1,red hat\n2,blue hat\n3,the fox\n")
    ours = ["--processors", "tests.integration.named_processors", "--catalogue", f"shop={items}:title"]
    arguments = [*ours, models.path("llama"), *LIMITS, "--extra_llm_api_options", str(config), *arguments]
    code, log = run_python(
        host, ["-m", serve_client.__name__, str(folder / "notes"), host, *arguments], spawns=True
    )
    assert code == 0, log[-8000:]
    return {**json.loads((folder / "notes").read_text()), "log": log}


@pytest.fixture
def notes(trtllm_host, tmp_path):
    """What one server answered, with the good and the bad requests all sent at once."""
    if trtllm_host not in _visits:
        _visits[trtllm_host] = None
        _visits[trtllm_host] = visit(trtllm_host, tmp_path)
    return _visits[trtllm_host] or pytest.fail("the server failed in an earlier test")


def expected_choices(api, fields, **generate_kwargs):
    tokenizer = models.tokenizer("llama")
    chat = tokenizer.apply_chat_template(serve_client.MESSAGES, tokenize=False, add_generation_prompt=True)
    request = Request(chat if api == "chat" else serve_client.PROMPT, **SERVER_DEFAULTS, **fields)
    return [
        [tokenizer.decode(output.token_ids, skip_special_tokens=True), output.finish_reason]
        for output in oracle.expected("llama", request, **generate_kwargs)
    ]


def within_schema():
    """A `prefix_allowed_tokens_fn` on llguidance alone."""
    tokenizer, prompts = llguidance.hf.from_tokenizer(models.tokenizer("llama")), []

    def allowed(_, token_ids):
        prompts.append(len(token_ids))
        matcher = llguidance.LLMatcher(tokenizer, llguidance.LLMatcher.grammar_from_json_schema(SCHEMA))
        if not matcher.consume_tokens(token_ids[prompts[0] :].tolist()):
            return [0]  # a beam that is dead already
        return [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]

    return allowed


@each_way
@pytest.mark.parametrize("name", ["plain", "beams", "best_of"])
def test_answers_equal_transformers(notes, name, api, stream):
    right = expected_choices(api, GOOD[name])
    assert len({text for text, _ in right}) == len(right)  # or their order would not show
    assert notes[key(name, api, stream)] == right


@each_way
def test_beams_fit_the_schema_as_a_client_sends_it(notes, api, stream):
    choices = notes[key("schema", api, stream)]
    assert [reason for _, reason in choices] == ["stop", "stop"]
    for text, _ in choices:
        jsonschema.validate(json.loads(text), SCHEMA)
    # Only the best: transformers may fill the list with the same text in other tokens.
    masked = {"prefix_allowed_tokens_fn": within_schema(), "renormalize_logits": True}
    assert choices[0] == expected_choices(api, GOOD["schema"], **masked)[0]


@each_way
@pytest.mark.parametrize("name", BAD)
def test_a_bad_request_gets_400_and_the_cause(notes, name, api, stream):
    refusal = notes[key(name, api, stream)]
    assert refusal["status"] == 400 and BAD[name][1] in refusal["error"]


def test_so_does_a_stream_of_several_prompts(notes):
    assert notes["several prompts"]["status"] == 400


@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_connection_frees_its_request(notes, stream):
    dropped = notes[key("dropped", stream)]
    assert dropped["steps"] < serve_client.HOG_TOKENS
    assert dropped["blocks"] == serve_client.IDLE_BLOCKS


def test_the_server_announces_the_patches_and_stops_when_told(notes):
    assert "features: mixed beam widths" in notes["log"]
    assert notes["exit status"] in (0, 1)  # click's for an interrupt
    assert "Application shutdown complete" in notes["log"]


def test_the_operators_processors_and_catalogues_are_served(notes):
    assert notes["named"] == [[models.tokenizer("llama").decode([5] * 3), "length"]]
    assert sorted(notes["catalogue"]) == [["blue hat", "stop"], ["the fox", "stop"]]


def test_the_status_lists_the_catalogues(notes):
    assert notes["status"]["catalogues"]["shop"] == {"items": 3, "changeable": False}


def test_the_counters_are_on_the_prometheus_page(notes):
    from prometheus_client.parser import text_string_to_metric_families as families

    for page in notes["prometheus"]:  # a second scrape adds nothing
        (ours,) = (family for family in families(page) if family.name == "tensorrt_llm_ext_events")
        shown = {sample.labels["event"]: sample.value for sample in ours.samples}
        assert shown == notes["status"]["counters"]
        assert shown["refusals"] > len(BAD) * len(WAYS) and shown["internal_errors"] == 0


def test_a_server_that_would_run_without_the_overlay_is_refused(capsys):
    assert main(["serve", "disaggregated_mpi_worker", "-c", "config.yml"]) == 1
    assert "does not reach" in capsys.readouterr().err


# The rest drive the same server with no socket, on the engines of other tests.

BEAMS = {"prompt": serve_client.PROMPT, **GOOD["beams"]}
TOO_WIDE = {**BEAMS, "n": 9, "stream": True}
GUIDED = {"prompt": serve_client.PROMPT, **GOOD["schema"]}
WORKERS = {"num_postprocess_workers": 2, "postprocess_tokenizer_dir": models.path("llama")}
only_tp2 = pytest.mark.parametrize("ranks", ["tp2"], indirect=True)


def post(llm, *bodies):
    return complete(list(bodies), llm)


def choices_in(answer):
    status, body = answer
    assert status == 200, body
    return [[choice["text"], choice["finish_reason"]] for choice in json.loads(body)["choices"]]


def events_in(answer):
    return [json.loads(line[5:]) for line in answer[1].splitlines() if line and "[DONE]" not in line]


def fits_schema(text):
    try:
        return jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))
    except ValueError:
        return False


class FailsLater:
    def __call__(self, request_id, logits, token_ids, *_):
        if len(token_ids[0]) > 8:
            raise RuntimeError("that is enough")


def post_with_a_late_failure(llm):
    prepare = llm._prepare_sampling_params

    def with_processor(params):
        params.logits_processor = FailsLater()
        return prepare(params)

    with mock.patch.object(llm, "_prepare_sampling_params", with_processor):
        return post(llm, {"prompt": [1, 2, 3], "max_tokens": 20, "ignore_eos": True, "stream": True})[0]


@pytest.mark.covers("openai_server")
def test_errors_and_schemas_on_several_ranks(trtllm_host, engines, ranks):
    engine = engines.get(trtllm_host, **ranks)
    bare = {**GUIDED, "response_format": {"type": "json_schema", "json_schema": SCHEMA}}
    refusal, wrapped, unwrapped = engine.call(post, TOO_WIDE, GUIDED, bare)
    assert refusal[0] == 400 and "max_beam_width" in refusal[1]
    assert [fits_schema(text) for text, _ in choices_in(wrapped)] == [True, True]
    assert choices_in(unwrapped) == choices_in(wrapped)

    *chunks, last = events_in(engine.call(post_with_a_late_failure))
    assert chunks and "that is enough" in last["error"]["message"]


def test_penalties_count_only_the_answer_unless_the_client_says_otherwise(trtllm_host, engines):
    prompt = list(range(1, 400, 3))
    body = {
        "prompt": prompt,
        "max_tokens": 6,
        "temperature": 0,
        "presence_penalty": 2,
        "frequency_penalty": 2,
    }
    beams = body | {"use_beam_search": True, "n": 2, "temperature": 1}
    ways = [{}, {"prompt_ignore_length": len(prompt)}, {"prompt_ignore_length": 0}]
    assert engines.get(trtllm_host).call(ignored_in_a_chat) > 10**6
    can_say = tree.has(trtllm_host, "serve.openai_protocol:CompletionRequest.prompt_ignore_length")
    send = post if can_say else post_with_the_length_beside
    for request in (body, beams):
        unsent, skipped, counted = map(
            choices_in, engines.get(trtllm_host).call(send, *(request | way for way in ways))
        )
        assert unsent == skipped != counted


def post_with_the_length_beside(llm, *bodies):
    """For a server that has no such field: sets it on the params that a body is turned into."""
    prepare, answers = llm._prepare_sampling_params, []
    for body in bodies:

        def with_length(params, length=body.pop("prompt_ignore_length", None)):  # noqa: B008
            if length is not None:
                params.prompt_ignore_length = length
            return prepare(params)

        with mock.patch.object(llm, "_prepare_sampling_params", with_length):
            answers += post(llm, body)
    return answers


def ignored_in_a_chat(llm):
    from tensorrt_llm.serve.openai_protocol import ChatCompletionRequest

    request = ChatCompletionRequest(model="m", messages=serve_client.MESSAGES, frequency_penalty=1)
    return int(request.to_sampling_params().prompt_ignore_length)


def threads_that_wait_for_a_trial(llm):
    from tensorrt_llm_ext.processors.trial import Trials

    threads, original = [], Trials.first_that_compiles

    def noted(*args):
        threads.append(threading.current_thread().name)
        return original(*args)

    with mock.patch.object(Trials, "first_that_compiles", noted):
        guides = [{"type": "regex", "regex": pattern} for pattern in ("new[0-9]", "(new")]
        answers = post(llm, *({"prompt": [1], "response_format": guide} for guide in guides))
    return [status for status, _ in answers], threads


def test_a_new_guide_is_compiled_off_the_servers_event_loop(trtllm_host, engines):
    if trtllm_host == "fork":
        pytest.skip("the fork has its own copy of the class that is watched")
    statuses, threads = engines.get(trtllm_host).call(threads_that_wait_for_a_trial)
    assert statuses == [200, 400]
    assert [name.partition("_")[0] for name in threads] == ["request reader"] * 2


def what_upstream_does(llm):
    with pytest.raises(Exception, match=r"max_beam_width|TaskGroup"):  # after the 200: the connection breaks
        post(llm, TOO_WIDE)
    return post(llm, GUIDED)[0]


@only_tp2
def test_without_the_patch_a_stream_breaks_and_a_schema_is_ignored(trtllm_host, engines, ranks):
    answer = engines.get(trtllm_host, disable=("openai_server",), **ranks).call(what_upstream_does)
    if tree.has(trtllm_host, "serve.openai_protocol:ResponseFormat.json_schema"):
        assert not any(fits_schema(text) for text, _ in choices_in(answer))
    else:
        assert answer[0] == 400 and "json_schema" in answer[1]


@pytest.mark.covers("postprocess_workers")
def test_postprocess_workers_serve_beams_and_outlive_errors(trtllm_host, engines, ranks):
    engine = engines.get(trtllm_host, **WORKERS, **ranks)
    cannot_echo = {"prompt": [1, 2], "max_tokens": 4, "echo": True, "stream": True}  # ids are no text
    answers = engine.call(post, TOO_WIDE, TOO_WIDE, cannot_echo, BEAMS, {**BEAMS, "stream": True})
    *refusals, failure, whole, streamed = answers
    assert all(status == 400 and "max_beam_width" in body for status, body in refusals)
    assert failure[0] == 400 and "Postprocessing failed" in failure[1]
    assert choices_in(whole) == expected_choices("completions", GOOD["beams"])
    deltas = [event["choices"][0] for event in events_in(streamed)]
    texts = ["".join(delta["text"] for delta in deltas if delta["index"] == index) for index in range(3)]
    assert texts == [text for text, _ in choices_in(whole)]

    requests = [Request(models.prompt(width), width, max_tokens=6) for width in (1, 4)]
    oracle.assert_matches("llama", requests, engine.generate(requests))


def beams_then_a_refusal(llm):
    """The lengths of four beams; then whether a refusal is answered while the other worker serves on."""

    def submit(width):
        return llm.generate_async([1, 2], sampling_params(llm, **Request([], width, max_tokens=4).fields))

    lengths = [len(output.token_ids) for output in submit(4).result().outputs]
    refused = submit(9)
    submit(1).result()
    time.sleep(1)
    return lengths, not refused.queue.empty()


@only_tp2
def test_without_the_patch_beams_are_lost_and_a_refusal_hangs(trtllm_host, engines, ranks):
    engine = engines.get(trtllm_host, disable=("postprocess_workers",), **WORKERS, **ranks)
    try:
        assert engine.call(beams_then_a_refusal) == ([4, 0, 0, 0], False)
    finally:
        engine.discard()
