"""The scripts in examples/ that show processors, on the real SmolLM2."""

import importlib
import runpy

import jsonschema
import pytest
import torch

from tests.harness import hosts, models


def example(name):
    return runpy.run_path(str(hosts.ROOT / "examples" / f"{name}.py"))


@pytest.fixture
def llm(engines):
    return engines.get("embedded", "smollm2").call(lambda llm: llm)


def test_json_extraction(llm):
    script = example("json_extraction")
    records = [record for _, record in script["extract"](llm)]
    assert records[0] == {"name": "Ada Lovelace", "age": 36, "city": "London"}
    assert len(set(map(str, records))) == 3
    for record in records:
        jsonschema.validate(record, script["SCHEMA"])


def test_acrostic_poem(llm, monkeypatch):
    monkeypatch.syspath_prepend(hosts.ROOT / "examples")  # its processor must pickle, so it needs a module
    lines = importlib.import_module("acrostic_poem").compose(llm).split("\n")
    assert [(line[0], len(line.split())) for line in lines] == [("S", 5), ("E", 5), ("A", 5)]


def test_catalogue_retrieval(llm):
    script = example("catalogue_retrieval")
    found = script["retrieve"](llm)
    assert len(set(script["CATALOGUE"])) == 100_000
    assert len({title for _, title in found} & set(script["CATALOGUE"])) == 4
    assert found[0][1] == "Black leather boots, size 42"
    others = {title for _, title in script["retrieve"](llm, seen=[found[0][1]])}
    assert len(others & set(script["CATALOGUE"]) - {found[0][1]}) == 4

    tokenizer = models.tokenizer("smollm2")
    prompt = tokenizer.encode(script["PROMPT"].format(query="boots of black leather in 42"))
    title = [*tokenizer.encode(found[0][1]), tokenizer.eos_token_id]
    with torch.inference_mode():
        log_probs = models.model("smollm2")(torch.tensor([prompt + title[:-1]])).logits[0].log_softmax(dim=1)
    own = log_probs[len(prompt) - 1 :].gather(1, torch.tensor(title)[:, None]).sum()
    assert found[0][0] == pytest.approx(own.item(), abs=1e-2)
