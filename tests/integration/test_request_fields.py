"""Our fields and routes, through the `openai` client and a socket on loopback, on shared engines."""

import base64
import contextlib
import functools
import io
import json
import logging
import re
import runpy
import socket
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import openai
import pytest
import safetensors.torch
import torch

import tensorrt_llm_ext
from tensorrt_llm_ext.processors import Choice, register, registry
from tensorrt_llm_ext.seams.refusals import OUR_FAULT
from tensorrt_llm_ext.verify.in_engine import server_for
from tests.conftest import RANKS
from tests.harness import brute_force, models, oracle
from tests.harness.hosts import ROOT
from tests.harness.requests import Request

from . import named_processors
from .serve_client import MESSAGES, SCHEMA, WAYS
from .test_retrieval import PROMPT, log_probs, retrieved
from .test_serve import SERVER_DEFAULTS, WORKERS, fits_schema, only_tp2, post

GREEDY = {"max_tokens": 6, "temperature": 0}
BEAMS = {"max_tokens": 6, "use_beam_search": True, "n": 3}
IDS = {"prompt": PROMPT, "detokenize": False}


@contextlib.contextmanager
def client_of(llm):
    import uvicorn

    assert named_processors.ITEMS  # importing it has registered them
    app = server_for(llm).app
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        url, http = (
            f"http://127.0.0.1:{listener.getsockname()[1]}",
            openai.DefaultHttpxClient(trust_env=False),
        )
        try:
            with openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0, http_client=http) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def ask(client, api, stream, fields):
    """The choices, each with its whole text; or the status and the message."""
    create = functools.partial(client.completions.create, prompt="The quick brown fox")
    if api == "chat":
        create = functools.partial(client.chat.completions.create, messages=MESSAGES)
    choices = {}
    try:
        response = create(model="m", stream=stream, extra_body=fields)
        for chunk in response if stream else [response]:
            for choice in chunk.to_dict()["choices"]:
                text = choice.get("text") or choice.get("delta", choice.get("message", {})).get("content")
                before = choices.get(choice["index"], {"text": ""})["text"]
                choices[choice["index"]] = choice | {"text": before + (text or "")}
    except openai.APIStatusError as error:
        return error.status_code, error.body["message"]
    return [choices[index] for index in sorted(choices)]


def ask_all(llm, asks):
    with client_of(llm) as client:
        return [ask(client, *each) for each in asks]


def complete(engine, *bodies):
    return engine.call(ask_all, [("completions", False, body) for body in bodies])


def column(choices, name="text"):
    assert isinstance(choices, list), choices
    return [choice[name] for choice in choices]


def decoded(outputs):
    return [models.tokenizer("llama").decode(each.token_ids, skip_special_tokens=True) for each in outputs]


def assert_same_beams(choices, outputs):
    assert column(choices, "token_ids") == [output.token_ids for output in outputs]
    scores = [output.cumulative_logprob for output in outputs]
    assert column(choices, "cumulative_logprob") == pytest.approx(scores, abs=2e-3)


def encoded(rows, kind="npy"):
    file = io.BytesIO(safetensors.torch.save({"rows": rows}) if kind == "safetensors" else b"")
    if kind != "safetensors":
        np.save(file, rows.numpy()) if kind == "npy" else torch.save(rows, file)
    return base64.b64encode(file.getvalue()).decode()


def embedded(token_ids):
    return models.model("llama").get_input_embeddings().weight[token_ids].detach()


@pytest.fixture(params=["one rank", pytest.param("tp2", marks=pytest.mark.mpi)])
def engine(request, engines, trtllm_host):
    return engines.get(trtllm_host, **RANKS.get(request.param, {}))


def test_a_named_processor_runs_on_each_route_at_each_width(engine):
    always = {"logits_processors": [{"name": "always", "args": {"token": 5}}], "max_tokens": 3}
    answers = engine.call(ask_all, [(*way, width | always) for way in WAYS for width in (GREEDY, BEAMS)])
    assert [column(answer)[0] for answer in answers] == [models.tokenizer("llama").decode([5] * 3)] * 8
    assert ["cumulative_logprob" in answer[0] for answer in answers] == [False, True] * 4


@pytest.mark.covers("request_fields")
def test_a_catalogue_with_exclusions_is_ranked_by_the_model(engines, trtllm_host, ranks):
    items = named_processors.ITEMS
    seen = [output.token_ids[:-1] for output in retrieved(items, 8)]
    body = IDS | BEAMS | {"n": 8, "catalogue": {"name": "items", "exclude": seen}}
    plain = IDS | BEAMS | {"catalogue": {"name": "items", "renormalize": True}}
    second_page, renormalized = complete(engines.get(trtllm_host, **ranks), body, plain)
    assert_same_beams(second_page, retrieved([item for item in items if item not in seen], 8))
    assert_same_beams(renormalized, retrieved(items, 3, renormalize=True))


def test_a_catalogue_ranks_by_the_sum_and_not_by_the_mean(engines, trtllm_host):
    long = oracle.expected("llama", Request(PROMPT, max_tokens=5))[0].token_ids
    items = [long, log_probs([[]])[0].topk(2).indices[1:].tolist()]

    def rank(llm):
        register(name := uuid.uuid4().hex, Choice(items))
        body = IDS | BEAMS | {"n": 2, "catalogue": name}
        return ask_all(llm, [("completions", False, body | more) for more in ({}, {"length_penalty": 1})])

    by_sum, by_mean = engines.get(trtllm_host).call(rank)
    assert_same_beams(by_sum, retrieved(items, 2))
    assert column(by_mean, "token_ids") == column(by_sum, "token_ids")[::-1]


def change_catalogues(llm):
    register(name := f"shop/{uuid.uuid4().hex}", Choice(["red hat", "blue hat"]), changeable=True)
    changes = [
        (name, {"add": ["the fox", "the dog"], "remove": ["red hat"]}),
        (name, {"remove": ["blue hat", "the fox", "the dog"]}),
        (name, {"add": ["a cat", [400]]}),
        (name, {"add": "a cat"}),
        (name, {"add": ["a cat", ""]}),
        (name, {"add": [[1] * 4097]}),
        (name, {"delete": ["blue hat"]}),
        ("items", {"add": ["a cat"]}),
        ("nothing", {}),
    ]
    with client_of(llm) as client:
        answers = []
        for which, body in changes:
            try:
                url = str(client.base_url.join(f"/ext/catalogues/{which}"))
                answers.append(client.post(url, body=body, cast_to=object)["items"])
            except openai.APIStatusError as error:
                answers.append(f"{error.status_code} {error.body['message']}")
        return answers, ask(client, "chat", True, BEAMS | {"max_tokens": 12, "catalogue": name})


def test_a_catalogue_changes_whole_or_not_at_all(engine):
    (size, *refusals), choices = engine.call(change_catalogues)
    assert size == 3 and sorted(column(choices)) == ["blue hat", "the dog", "the fox"]
    causes = ["400 .*with no item", "400 .*vocabulary of 400", "400 add", "400 add.1: .*at least 1"]
    causes += [
        "400 .*the limit is 4,096",
        "400 .*'delete'. There are: add, remove",
        "403 .*--allow",
        "400 .*items",
    ]
    assert all(map(re.match, causes, refusals)), refusals


def test_vllms_fields_equal_transformers(engine):
    tokenizer, allowed = models.tokenizer("llama"), list(range(40, 46))
    request = Request(PROMPT, 3, max_tokens=6, **SERVER_DEFAULTS)
    plain = oracle.expected("llama", request)
    word = next(text for token in plain[0].token_ids if (text := tokenizer.decode(token).strip()).isalnum())
    bodies = [
        {},
        {"allowed_token_ids": allowed, "no_repeat_ngram_size": 1},
        {"bad_words": [word], "catalogue": None},
        {"beam_width_array": [1, 5, 3], "length_penalty": 0, "best_of": 5, "ignore_eos": True},
    ]
    unchanged, narrowed, banned, varied = complete(engine, *(IDS | BEAMS | body for body in bodies))
    assert_same_beams(unchanged, plain)
    only = {"prefix_allowed_tokens_fn": lambda *_: allowed, "renormalize_logits": True}
    assert_same_beams(narrowed, oracle.expected("llama", request, no_repeat_ngram_size=1, **only))
    bad = [tokenizer.encode(text) for text in (word, f" {word}")]
    assert_same_beams(banned, oracle.expected("llama", request, bad_words_ids=bad))
    assert column(banned, "token_ids") != column(unchanged, "token_ids")
    assert_same_beams(varied, brute_force.search(log_probs, 6, [1, 5, 3])[:3])


def test_structured_outputs_hold_on_every_beam(engine):
    kinds = [
        ({"choice": ["yes", "no", "maybe"]}, {"yes", "no", "maybe"}.__contains__),
        ({"regex": "[0-9]{3}"}, re.compile("[0-9]{3}").fullmatch),
        ({"grammar": 'root ::= "a" [xyz] "b"'}, re.compile("a[xyz]b").fullmatch),
        ({"json": json.dumps(SCHEMA)}, fits_schema),
    ]
    beams = BEAMS | {"max_tokens": 30, "n": 2}
    asks = [(*way, beams | {"structured_outputs": kind}) for way, (kind, _) in zip(WAYS, kinds, strict=True)]
    for answer, (_, fits) in zip(engine.call(ask_all, asks), kinds, strict=True):
        assert len(answer) == 2 and all(map(fits, column(answer))), answer


def test_embeddings_give_what_their_tokens_give(engine):
    mask, tokenizer = [False] * 3 + [True] * 4, models.tokenizer("llama")
    whole = {"prompt": None, "prompt_embeds": encoded(embedded(PROMPT)[None])}
    mixed = {"prompt_embeds": encoded(embedded(PROMPT[3:]), "safetensors"), "prompt_embeds_mask": mask}
    for answer in complete(engine, IDS | BEAMS | whole, IDS | BEAMS | mixed):
        assert_same_beams(
            answer, oracle.expected("llama", Request(PROMPT, 3, max_tokens=6, **SERVER_DEFAULTS))
        )

    parts = [{"type": "text", "text": "Hear"}, {"type": "prompt_embeds", "data": encoded(embedded(PROMPT))}]
    chat = BEAMS | {"messages": [{"role": "user", "content": parts}]}
    token_ids = tokenizer.encode("user: Hear") + PROMPT + tokenizer.encode("\nassistant:")
    right = oracle.expected("llama", Request(token_ids, 3, max_tokens=6, **SERVER_DEFAULTS))
    for answer in engine.call(ask_all, [("chat", stream, chat) for stream in (False, True)]):
        assert column(answer) == decoded(right)


def test_a_bad_field_gets_400_and_the_cause(engine):
    def named(name, **args):
        return {"logits_processors": [{"name": name, "args": args}]}

    rows = embedded(PROMPT)
    bad = [
        (named("os.system"), r"There are: .*Allow\(token_ids\), .*always\(token\)"),
        (named("always", tokens=5), r"always\(token\): .*tokens"),
        (named("always", token=999), "Always.*999"),
        (named("sevens", token=5), "takes no args"),
        (named("Regex", pattern="(a"), "unclosed group"),
        ({"logits_processors": ["always"]}, "logits_processors.0"),
        ({"catalogue": "always"}, "No catalogue .* items"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one"),
        ({"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}}, "not both"),
        ({"allowed_token_ids": [400]}, "vocabulary of 400"),
        ({"bad_words": "no"}, "bad_words"),
        ({"bad_words": [" "]}, "bad_words.0: .*white space"),
        ({"bad_words": ["x" * 256] * 256}, "the limit is 65,536"),
        (named("Ban", banned=[1] * 2**17), "the limit is 262,144"),
        ({"structured_outputs": {"regex": "x" * 2**21}}, "the limit is 2,097,152"),
        ({"structured_outputs": {"choice": ["x" * 4097]}}, "at most 4096"),
        (named("Choice", choices=[[1] * 4097]), "the limit is 4,096"),
        (named("Choice", choices=["a"], renormalize="false"), "true or false"),
        (named("StateMachine", transitions=[]), "must be {state"),
        ({"structured_outputs": {"json": "[1]"}}, "must be an object"),
        ({"structured_outputs": {"ebnf": "a"}}, "no key 'ebnf'. There are: choice, regex, json,"),
        ({"catalogue": {"name": "items", "exclude": [1] * 9}}, "^catalogue.exclude.0: an item must[^;]*$"),
        ({"allowed_token_ids": [-1] * 9}, "^allowed_token_ids.0: [^;]*$"),
        (
            {"catalogue": {"name": "items", "exclude": named_processors.ITEMS}},
            "leaves none of the 5,9.. items",
        ),
        ({"beam_width_array": [2]}, "needs use_beam_search"),
        ({"beam_width_array": [9], "use_beam_search": True}, "max_beam_width"),
        ({"prompt_embeds": encoded(rows)}, "the place of prompt"),
        ({"prompt": "", "prompt_embeds": encoded(rows, "pickle")}, "is a pickle"),
        ({"prompt": "", "prompt_embeds": encoded(rows[:, :8])}, "hidden size is 64"),
        ({"no_such_field": 1, "bad_words": ["a"]}, "no_such_field"),
    ]
    asks = [("completions", index % 2 == 0, GREEDY | body) for index, (body, _) in enumerate(bad)]
    for (status, message), (_, cause) in zip(engine.call(ask_all, asks), bad, strict=True):
        assert status == 400 and re.search(cause, message), message


def test_odd_requests_are_served(engines, trtllm_host):
    nulls = {"catalogue": {"name": "items", "exclude": None, "renormalize": None}, "prompt_embeds": None}
    strangers = {"catalogue": {"name": "items", "exclude": ["", [], [999]]}}
    special = {"structured_outputs": {"choice": ["a<|end|>b"], "json": None}, "max_tokens": 12}
    bodies = [{"catalogue": "items"}, nulls, strangers, special, {"prompt_embeds": "AAAA"}]
    asks = [("chat", False, BEAMS | body) for body in bodies]
    plain, *same, text, refusal = engines.get(trtllm_host).call(ask_all, asks)
    assert len(plain) == 3 and [column(each) for each in same] == [column(plain)] * 2
    assert column(text) == ["a<|end|>b"]
    assert refusal[0] == 400 and "as a content part" in refusal[1]


def ask_while_reading_is_slow(llm):
    from tensorrt_llm_ext.patches.request_fields import routes

    take, waiting, go_on = routes._take_fields, threading.Semaphore(0), threading.Event()
    count = ThreadPoolExecutor()._max_workers  # as many as asyncio has

    def slowly(*args):
        waiting.release()
        go_on.wait(30)
        return take(*args)

    with (
        client_of(llm) as client,
        mock.patch.object(routes, "_take_fields", slowly),
        ThreadPoolExecutor(count) as pool,
    ):
        slow = [
            pool.submit(ask, client, "completions", False, GREEDY | {"bad_words": [""]}) for _ in range(count)
        ]
        assert all(waiting.acquire(timeout=30) for _ in slow)
        plain, overtook = ask(client, "completions", False, GREEDY), not any(each.done() for each in slow)
        go_on.set()
    return len(plain), overtook


def test_a_plain_request_does_not_wait_for_others_fields_to_be_read(engines, trtllm_host):
    assert engines.get(trtllm_host).call(ask_while_reading_is_slow) == (1, True)


def test_bad_words_are_not_tokenized_on_the_event_loop(engines, trtllm_host):
    def threads_that_see_the_word(llm):
        kind, seen = type(llm.tokenizer.tokenizer), []
        encode = kind._batch_encode_plus

        def spy(self, batch_text_or_text_pairs, **options):
            texts = batch_text_or_text_pairs
            seen.extend(threading.current_thread().name for text in texts if text == "zebra")
            return encode(self, texts, **options)

        with mock.patch.object(kind, "_batch_encode_plus", spy):
            ask_all(llm, [("completions", False, GREEDY | {"prompt": ["a", "b"], "bad_words": ["zebra"]})])
        return seen

    (thread,) = engines.get(trtllm_host).call(threads_that_see_the_word)
    assert thread.startswith("request reader")


def test_a_registered_object_that_cannot_be_served_stops_the_start(engines, trtllm_host):
    def start(llm):
        with mock.patch.dict(registry._named), pytest.raises(ValueError) as raised:
            register("locked", named_processors.Always(threading.Lock()))
            server_for(llm)
        return str(raised.value)

    assert re.search("'locked' can't be served: .*can't be pickled", engines.get(trtllm_host).call(start))


@pytest.mark.parametrize("workers", [{}, WORKERS], ids=["in the server", "in postprocess workers"])
@only_tp2
def test_each_prompts_beams_have_their_scores(engines, trtllm_host, ranks, workers):
    prompts = [PROMPT, models.prompt(4)]
    requests = [Request(prompt, 3, max_tokens=6, **SERVER_DEFAULTS) for prompt in prompts]
    right = [output.cumulative_logprob for each in requests for output in oracle.expected("llama", each)]
    asks = [("completions", stream, BEAMS | {"prompt": prompts}) for stream in (False, True)]
    asks += [("chat", stream, BEAMS | {"prompt_token_ids": PROMPT}) for stream in (False, True)]
    two = {"logits_processors": [{"name": "Choice", "args": {"choices": [[5], [6]], "renormalize": False}}]}
    asks += [("completions", False, BEAMS | two | {"prompt": [PROMPT] * 2, "length_penalty": 0})]
    *answers, fewer = engines.get(trtllm_host, **workers, **ranks).call(ask_all, asks)
    of_two = [output.cumulative_logprob for output in retrieved([[5], [6]], 2)]
    assert column(fewer, "cumulative_logprob") == pytest.approx(of_two * 2, abs=2e-3)
    for answer, scores in zip(answers, (right, right, right[:3], right[:3]), strict=True):
        assert column(answer, "cumulative_logprob") == pytest.approx(scores, abs=2e-3)


def read_status(llm):
    with client_of(llm) as client:
        ask(client, "chat", False, BEAMS | {"n": 9})
        return client.get(str(client.base_url.join("/ext/status")), cast_to=object)


@pytest.mark.covers("server_status")
def test_the_status_has_what_the_package_and_the_worker_know(engines, trtllm_host, ranks):
    engine = engines.get(trtllm_host, **ranks)
    before, status = engine.call(tensorrt_llm_ext.counters), engine.call(read_status)
    assert status["versions"]["tensorrt_llm_ext"] == tensorrt_llm_ext.__version__
    assert status["patches"]["mixed_widths"] == {"state": "applied", "reason": ""}
    assert status["patches"]["single_step_greedy"]["state"] == "not needed"
    assert all(status["features"].values()) and status["processors"]["always"] == "(token)"
    assert status["counters"]["refusals"] == before["refusals"] + 1


def with_upstreams_sampler(llm, function, *args):
    with mock.patch.object(llm, "args", llm.args.model_copy(update={"sampler_type": "TRTLLMSampler"})):
        return function(llm, *args)


def test_a_field_is_refused_where_it_would_be_ignored(engines, trtllm_host):
    asks = [("chat", False, GREEDY | each) for each in ({"bad_words": ["a"]}, {"allowed_token_ids": [5]})]
    refusals = engines.get(trtllm_host).call(with_upstreams_sampler, ask_all, asks)
    assert all(status == 400 and "sampler_type" in message for status, message in refusals)


def test_the_status_leaves_out_what_upstreams_sampler_rules_out(engines, trtllm_host):
    features = engines.get(trtllm_host).call(with_upstreams_sampler, read_status)["features"]
    assert not features["penalties"] and features["prompt_embeds"]


@only_tp2
def test_without_the_patch_fields_are_refused_and_plain_requests_get_the_same(engines, trtllm_host, ranks):
    bodies = [IDS | GREEDY, {"max_tokens": 1}, IDS | BEAMS, IDS | GREEDY | {"allowed_token_ids": [5]}]
    ours = engines.get(trtllm_host, **ranks).call(post, *bodies)
    theirs = engines.get(trtllm_host, disable=("request_fields",), **ranks).call(post, *bodies)
    assert [status for status, _ in ours + theirs] == [200, 400, 200, 200, 200, 400, 200, 400]
    assert ours[1] == theirs[1]  # upstream's refusal of a body with no prompt
    plain, beams = ([json.loads(side[index][1])["choices"] for side in (ours, theirs)] for index in (0, 2))
    assert plain[0] == plain[1]
    assert all(choice.pop("cumulative_logprob") < 0 for choice in beams[0]) and beams[0] == beams[1]


def meet_a_fault_of_ours(llm, function):
    body, log = GREEDY | {"allowed_token_ids": [5]}, logging.StreamHandler(io.StringIO())
    before = tensorrt_llm_ext.counters(llm)
    with client_of(llm) as client:
        with (
            mock.patch(f"tensorrt_llm_ext.patches.{function}", lambda *_: None.no_such_name),
            mock.patch.object(logging.getLogger("tensorrt_llm_ext"), "handlers", [log]),
        ):
            failed = [ask(client, *way, body) for way in WAYS]
        counts = tensorrt_llm_ext.counters(llm) - before
        return failed, log.stream.getvalue(), counts, ask(client, "completions", False, body | IDS)


@pytest.mark.parametrize(
    "function",
    ["logits_processors.requests.assemble", "request_fields.routes.packed"],
    ids=["worker", "server"],
)
def test_a_fault_of_ours_is_logged_counted_and_a_500(engine, function):
    failed, log, counts, afterwards = engine.call(meet_a_fault_of_ours, function)
    assert all(status == 500 and message.startswith(OUR_FAULT) for status, message in failed), failed
    assert log.count("Traceback (most recent call last)") == log.count("no_such_name'") == len(WAYS)
    assert (counts["internal_errors"], counts["refusals"]) == (len(WAYS), 0)
    assert column(afterwards, "token_ids") == [[5] * 6]


def test_the_example_pages_through_a_catalogue(engines, trtllm_host):
    def run(llm):
        example = runpy.run_path(str(ROOT / "examples/serve_catalogue.py"))
        register("products", Choice(example["TITLES"]))
        with client_of(llm) as client:
            return example["TITLES"], example["pages"](client, "boots", 2)

    titles, pages = engines.get(trtllm_host).call(run)
    found = [title for page in pages for _, title in page]
    assert len(set(found)) == 8 and set(found) <= set(titles)
