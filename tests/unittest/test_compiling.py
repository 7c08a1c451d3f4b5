"""A constraint's trial in another process, and what is said of a schema's keywords."""

import importlib.util
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorrt_llm_ext import processors as p
from tensorrt_llm_ext import settings
from tensorrt_llm_ext.processors import compiler, trial
from tensorrt_llm_ext.processors.compiler import Spec

from .moving_beams import Beams

LONG_CHAIN = "start: r0\n" + "".join(f'r{i}: "x" r{i + 1}\n' for i in range(20_000)) + 'r20000: "y"'


@pytest.fixture
def fresh(vocabulary):
    return compiler.Compiler(vocabulary.tokenizer)


@pytest.mark.parametrize(
    ("spec", "seconds", "cause"),
    [
        (Spec("lark", LONG_CHAIN), 60, "llguidance crashes, most likely at the limit of its stack"),
        (Spec("regex", "a?" * 40_000), 0.05, r"llguidance takes over 0.05 s, the limit \(TLLM_EXT_"),
        (Spec("regex", "a?" * 40_000), 60, "llguidance needs over 0.5 GiB of memory, the limit"),
    ],
    ids=["stack", "time", "memory"],
)
def test_a_limit_is_named_and_the_next_constraint_compiles(fresh, monkeypatch, spec, seconds, cause):
    monkeypatch.setattr(trial, "MAX_MEMORY", 512 << 20)
    monkeypatch.setenv(settings.COMPILE_SECONDS, str(seconds))
    with pytest.raises(ValueError, match=cause):
        fresh.program(spec)
    monkeypatch.delenv(settings.COMPILE_SECONDS)
    assert fresh.program(Spec("regex", "a")).library == "llguidance"


def test_rewriting_a_schema_is_under_the_limits_too(fresh, monkeypatch):
    schema = {"type": "null"}
    for _ in range(40):  # each level doubles it
        schema = {"required": ["a", "b"], "patternProperties": {"^(a|b)$": schema}}
    monkeypatch.setenv(settings.COMPILE_SECONDS, "0.05")
    with pytest.raises(ValueError, match="the limit"):
        fresh.program(Spec("json", json.dumps(schema)))


def test_the_trial_is_not_misled_by_the_callers_modules_or_signals(fresh, monkeypatch, tmp_path, request):
    (tmp_path / "libraries.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    before = signal.signal(signal.SIGALRM, signal.SIG_IGN)
    request.addfinalizer(lambda: signal.signal(signal.SIGALRM, before))
    monkeypatch.setenv(settings.COMPILE_SECONDS, "0.001")
    with pytest.raises(ValueError, match="takes over"):
        fresh.program(Spec("regex", "a?" * 5000))


def test_a_panic_is_reported_without_its_backtrace(vocabulary, monkeypatch):
    monkeypatch.setenv(settings.COMPILE_SECONDS, "60")
    grammar = "start: " + " | ".join(f'"{i}" "x{i}" "y{i}"' for i in range(22_000))
    with pytest.raises(ValueError, match=r"does not compile: panic: [^\n]*$"):
        p.Grammar(grammar).tokenized(vocabulary.tokenizer)


def test_large_schemas_are_judged_by_the_trial_alone(vocabulary):
    wide = {"type": "object", "properties": {f"p{i}": {"type": "null"} for i in range(2500)}}
    for schema in (wide, {"type": "array", "maxItems": 60_000}):
        assert Beams([p.JsonSchema(schema)], 1, vocabulary).allowed()[0]


def test_an_outcome_is_kept_and_a_refusal_for_a_minute(fresh, monkeypatch):
    tried, attempt = [], fresh._trials.first_that_compiles
    monkeypatch.setattr(fresh._trials, "first_that_compiles", lambda s: tried.append(s[0].text) or attempt(s))

    def ask(pattern):
        try:
            return fresh.program(Spec("regex", pattern)).library
        except ValueError as error:
            return "unclosed group" in str(error)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, ["a", "(a"] * 4)) == ["llguidance", True] * 4
    assert sorted(tried) == ["(a", "a"]
    later = time.monotonic() + 61
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert (ask("a"), ask("(a"), tried[2:]) == ("llguidance", True, ["(a"])


def test_a_loaded_constraint_leaves_the_loop_nothing_to_compile(vocabulary):
    ready = p.Grammar('root ::= "loaded"').loaded(vocabulary.tokenizer, False)
    loads = compiler.compiler_for(vocabulary.tokenizer)._small.cache_info
    before = loads().misses
    assert Beams([ready], 2, vocabulary).allowed()[0]
    assert loads().misses == before


def test_a_schema_that_is_too_slow_for_the_backend_goes_to_the_other_library(fresh, monkeypatch, caplog):
    monkeypatch.setenv(settings.COMPILE_SECONDS, "1e-5")
    monkeypatch.setattr(trial, "_LAST_CHANCE_S", 60)
    assert fresh.program(Spec("json", '{"type": "string"}', "xgrammar")).library == "llguidance"
    assert "runs on llguidance instead" in caplog.text


def test_ebnf_runs_on_llguidance_alone_with_a_warning(fresh, monkeypatch, caplog):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name == "llguidance")
    assert fresh.program(Spec("ebnf", 'root ::= "a" root | "b"')).library == "llguidance"
    assert "xgrammar is missing" in caplog.text
    with pytest.raises(ValueError, match="pip install xgrammar"):
        fresh.program(Spec("structural tag", "{}"))


GAPS = {
    "type": "object",
    "properties": {
        "tags": {"type": "array", "items": {"type": "string", "format": "colour"}, "uniqueItems": True},
        "uniqueItems": {"type": "string", "format": "date"},
        "list": {"type": "array", "uniqueItems": False},
    },
}
PATHS = "#/properties/tags/uniqueItems, #/properties/tags/items/format"


@pytest.mark.parametrize("backend", [None, "xgrammar"])
def test_what_is_not_enforced_is_said_once_or_refused(vocabulary, backend, caplog):
    shared = compiler.compiler_for(vocabulary.tokenizer)
    for _ in range(2):
        shared.program(Spec("json", json.dumps(GAPS), backend))
    assert [f"can't enforce {PATHS}. " in message for message in caplog.messages] == [True]
    with pytest.raises(ValueError, match=f"can't enforce {PATHS}, and the schema is strict"):
        shared.program(Spec("json", json.dumps(GAPS | {"x-strict": True}), backend))


def test_strict_refuses_a_keyword_behind_any_reference(vocabulary):
    schema = {"$ref": "#tags", "$defs": {"tags": {"$anchor": "tags", "type": "array", "uniqueItems": True}}}
    with pytest.raises(ValueError, match=r"can't enforce .*uniqueItems"):
        p.JsonSchema(schema, strict=True).tokenized(vocabulary.tokenizer)


def test_strict_takes_what_is_enforced_in_full(vocabulary):
    keys = {
        "type": "object",
        "propertyNames": {"enum": ["a.b", "c"]},
        "additionalProperties": {"type": "null"},
    }
    for schema in (keys, {"type": "string", "format": "uuid4"}, GAPS["properties"]["list"]):
        assert Beams([p.JsonSchema(schema, strict=True)], 1, vocabulary).allowed()[0]
    with pytest.raises(ValueError, match="#/not"):
        p.JsonSchema('{"not": {"const": 1}}', strict=True).tokenized(vocabulary.tokenizer)
