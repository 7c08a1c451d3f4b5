"""A constraint means the same at every width, on a tokenizer with the oddities of real ones."""

import enum
import json
import pathlib
import re

import pydantic
import pytest
import torch
import transformers

from tensorrt_llm_ext.processors import Choice, Grammar, Regex
from tests.harness import models, tree
from tests.harness.requests import Request

from .processor_samples import LikesOneSpace, PushTo

END, OTHER_END, THINK, A_1, B_2, LONG_ID, SPECIAL_ID = 0, *range(400, 406)
WIDTHS = (1, 4)


@pytest.fixture(scope="module")
def folder():
    """Added tokens, padding and truncation, two end tokens, and more logits than tokens."""
    folder = pathlib.Path(models.path("llama")).with_name("llama-with-added-tokens")
    if not (folder / "tokenizer.json").exists():
        tokenizer = transformers.AutoTokenizer.from_pretrained(models.path("llama"))
        tokenizer.add_tokens(["<|turn|>"], special_tokens=True)
        tokenizer.add_tokens(["<think>", "<a_1>", "<b_2>", "<item_code_17>"])
        tokenizer.add_tokens(["<c_3>"], special_tokens=True)
        tokenizer.backend_tokenizer.enable_padding(length=16, pad_token="<|end|>", direction="left")
        tokenizer.backend_tokenizer.enable_truncation(2, direction="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(models.path("llama"))
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model.resize_token_embeddings(448, mean_resizing=False)
        model.generation_config.eos_token_id = [END, OTHER_END]
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(params=[None, "xgrammar"])
def engine(request, engines, host, folder):
    if request.param and host == "embedded":
        pytest.skip("the embedded host has no backend to choose")
    backend = {"guided_decoding_backend": request.param} if request.param else {}
    return engines.get(host, folder, cuda_graph_config=None, **backend)


def at_each_width(engine, pushed_to=(), own=(), **fields):
    """Each width's outputs. `pushed_to` holds token ids, and texts in the tokenizer's spelling."""
    spell = models.tokenizer("llama").encode
    tokens = [token for part in pushed_to for token in (spell(part) if isinstance(part, str) else [part])]
    fields = {"max_tokens": 40, "logits_processor": [PushTo(tokens), *own]} | fields
    answers = engine.generate([Request(models.prompt(1), width, **fields) for width in WIDTHS])
    assert [answer.error for answer in answers] == [None] * len(WIDTHS)
    return [answer.outputs for answer in answers]


def best(engine, *args, **fields):
    """The best output's text and finish reason, which every width must agree on."""
    (ending,) = {(one[0].text, one[0].finish_reason) for one in at_each_width(engine, *args, **fields)}
    return ending


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        ('root ::= word "s" | "(" root ")"\nword ::= [a-z]+', "(cats)"),
        ('root ::= "yes"\n  | "no"', "no"),
        ('root ::= start "!"\nstart ::= [a-z]+', "go!"),
    ],
)
def test_ebnf_means_what_it_means_to_xgrammar(engine, grammar, text):
    assert best(engine, [text, END], guided_decoding={"grammar": grammar}) == (text, "stop")


@pytest.mark.parametrize(
    ("pattern", "tokens", "text"),
    [
        ("<think>ok", [THINK], "<think>ok"),
        ("<a_1><b_2>", [A_1, B_2], "<a_1><b_2>"),
        ("<a_[0-9]+><b_[0-9]+>", [A_1, B_2], "<a_1><b_2>"),
        ("<item_code_1[0-9]>", [LONG_ID], "<item_code_17>"),
    ],
)
def test_added_tokens_are_within_reach(engine, pattern, tokens, text):
    fields = {"guided_decoding": {"regex": pattern}, "spaces_between_special_tokens": False}
    for outputs in at_each_width(engine, tokens, **fields):
        assert (outputs[0].token_ids[: len(tokens)], outputs[0].text) == (tokens, text)


def test_a_special_token_is_text_only_if_the_answer_shows_it(engine):
    for skips in (True, False):
        for outputs in at_each_width(engine, [SPECIAL_ID], [Regex("<c_[3]>")], skip_special_tokens=skips):
            assert outputs[0].text.removesuffix("<|end|>") == "<c_3>"
            assert (outputs[0].token_ids[0] == SPECIAL_ID) != skips


def test_lark_names_an_added_token_or_spells_it_out(engine):
    for outputs in at_each_width(engine, own=[Grammar('start: <think> "<think>"')]):
        assert outputs[0].token_ids.count(THINK) == 1
        assert outputs[0].text.replace(" ", "") == "<think><think>"


@pytest.mark.parametrize("ending", [END, OTHER_END, 7])
def test_every_ending_token_ends_a_complete_text_and_no_other(engine, host, ending):
    if ending == OTHER_END:
        tree.require(host, f"{tree.PARAMS}._setup", "in generation_config.eos_token_id")
    fields = {"guided_decoding": {"regex": "[0-9]{2,}"}, "stop_token_ids": [7]}
    assert best(engine, ["123", ending], **fields) == ("123", "stop")
    for outputs in at_each_width(engine, [ending] * 40, **fields):
        texts = [output.text for output in outputs]
        assert len(texts[0]) == 2 and len(set(texts)) == len(texts)
        assert all(re.fullmatch("[0-9]{2,}", text) for text in texts)


def test_a_stop_token_that_the_grammar_could_take_does_not_cut_it_short(engine):
    stop = models.tokenizer("llama").convert_tokens_to_ids("#")
    for outputs in at_each_width(
        engine, ["###"], guided_decoding={"regex": "[#$]{3}"}, stop_token_ids=[stop]
    ):
        assert outputs[0].text == "$$$"


def test_padding_and_truncation_do_not_change_the_masks(engine, folder):
    assert json.loads(pathlib.Path(folder, "tokenizer.json").read_text())["padding"]
    text = "The quick brown fox jumps"
    assert best(engine, guided_decoding={"regex": text}) == (text, "stop")


def test_a_finished_constraint_wins_over_min_tokens(engine):
    assert best(engine, ["yes"], guided_decoding={"regex": "yes|no"}, min_tokens=6) == ("yes", "stop")
    assert best(engine, ["no"], [Regex("yes|no")], min_tokens=6) == ("no", "stop")
    for outputs in at_each_width(engine, own=[Choice([[5, 6], [8]])], min_tokens=6):
        assert outputs[0].finish_reason == "stop"
    for outputs in at_each_width(engine, [END] * 40, guided_decoding={"regex": "[0-9]+"}, min_tokens=6):
        assert len(outputs[0].text) >= 6 and outputs[0].finish_reason == "stop"


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Record(pydantic.BaseModel):
    tags: set[str]
    url: pydantic.HttpUrl
    id: pydantic.UUID4
    path: pathlib.Path
    data: bytes
    counts: dict[Colour, int]


def test_a_pydantic_model_with_unusual_types_is_served(engine):
    record = {"tags": ["a"], "url": "http://a.b/", "id": "12345678-1234-4234-8234-123456789012"}
    text = json.dumps(record | {"path": "/a", "data": "b", "counts": {"red": 1}}, separators=(",", ":"))
    Record.model_validate_json(text)
    guide = {"json": Record.model_json_schema()}
    request = Request(models.prompt(1), 2, max_tokens=150, guided_decoding=guide)
    request.fields["logits_processor"] = PushTo(text=text)
    assert engine.generate([request])[0].outputs[0].text == text


def test_an_object_whose_pattern_is_used_up_closes(engine):
    schema = {
        "type": "object",
        "properties": {"score": {"type": "boolean"}},
        "patternProperties": {"^score$": {"type": "boolean"}},
        "required": ["score"],
        "additionalProperties": False,
    }
    pushes = [PushTo(text='{"score":true,'), PushTo(text='{"score":true}', strength=50)]
    assert best(engine, guided_decoding={"json": schema}, logits_processor=pushes) == (
        '{"score":true}',
        "stop",
    )


def test_beams_that_differ_in_white_space_leave_room_for_other_content(engine):
    item = {"enum": ["a", "b"]}
    schema = {"type": "array", "items": item, "minItems": 2, "maxItems": 2}
    fields = {"guided_decoding": {"json": schema}, "logits_processor": LikesOneSpace(), "max_tokens": 30}
    outputs = engine.generate([Request(models.prompt(1), 8, **fields)])[0].outputs
    contents = ["".join(json.loads(output.text)) for output in outputs if output.finish_reason == "stop"]
    assert sorted(contents) == ["aa", "ab", "ba", "bb"]


def test_a_structural_tag_is_served(engine):
    tag = {"begin": "<f>", "content": {"type": "json_schema", "json_schema": {"const": 1}}, "end": "</f>"}
    guide = {"structural_tag": json.dumps({"type": "structural_tag", "format": {"type": "tag", **tag}})}
    assert best(engine, guided_decoding=guide) == ("<f>1</f>", "stop")
