"""The embedded host's samples, stops, streams and logits."""

import pytest
import torch
import transformers

from tensorrt_llm_ext.embedded import GuidedDecodingParams, SamplingParams
from tensorrt_llm_ext.processors import Ban, Prefix
from tests.harness import models, oracle
from tests.harness.models import prompt
from tests.harness.requests import Request, generate

from .embedded_engines import WIDTHS, params, start, tokens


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
