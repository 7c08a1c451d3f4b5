"""The parts of `verify` that need no TensorRT-LLM: its cases, its judge and its deadlines."""

import copy
import json
import signal
import time
from dataclasses import replace

import psutil
import pytest

from tensorrt_llm_ext import __version__, cli
from tensorrt_llm_ext.overlay.plan import all_patches
from tensorrt_llm_ext.patches.trial import Answer, Ask, Failed, Output, Skipped
from tensorrt_llm_ext.scheduling.admission import Capacity
from tensorrt_llm_ext.verify import report
from tensorrt_llm_ext.verify.engine import EngineError, EngineProcess
from tensorrt_llm_ext.verify.judge import judge
from tensorrt_llm_ext.verify.reference import Reference
from tensorrt_llm_ext.verify.session import Result, cases
from tests.harness import models, oracle, requests

BEAMS = Ask(models.prompt(1), 4)


@pytest.fixture(scope="module")
def reference():
    return Reference(models.path("llama"))


def tolerating(reference, tolerance):
    loose = copy.copy(reference)
    loose.tolerance = tolerance
    return loose


def test_every_patch_has_a_case():
    assert set(cases()) == {patch.name for patch in all_patches()} - {"features_off"}


def test_the_reference_is_transformers(reference):
    end_id = reference.expected(BEAMS).outputs[0].token_ids[3]
    fields = {"max_tokens": 8, "end_id": end_id, "length_penalty": 0.5}
    right = oracle.expected("llama", requests.Request(BEAMS.prompt, 4, **fields))
    outputs = [Output(output.token_ids, output.cumulative_logprob) for output in right]
    assert len({len(output.token_ids) for output in outputs}) > 1
    agreement = judge(reference, replace(BEAMS, **fields), Answer(outputs))
    assert agreement.identical and agreement.largest_gap < 1e-3


def test_a_wrong_score_order_count_or_length_fails(reference):
    best, *others = reference.expected(BEAMS).outputs
    for outputs, words in [
        ([replace(best, score=best.score + 0.1), *others], "scores"),
        ([replace(best, score=float("nan")), *others], "scores"),
        ([*others, best], "order"),
        ([best, best, *others[1:]], "width 4 gave"),
        ([replace(best, token_ids=best.token_ids[:-1]), *others], "7 tokens"),
    ]:
        with pytest.raises(Failed, match=words):
            judge(reference, BEAMS, Answer(outputs))


def test_other_beams_pass_only_after_a_near_tie(reference):
    wider = Answer(
        reference.expected(replace(BEAMS, width=8)).outputs[4:]
    )  # rightly scored, but not the best
    closest = reference.expected(BEAMS).closest_call
    assert not judge(tolerating(reference, 1.1 * closest), BEAMS, wider).identical
    with pytest.raises(Failed, match="no near tie"):
        judge(tolerating(reference, 0.9 * closest), BEAMS, wider)


def test_a_runner_up_token_passes_only_within_the_tolerance(reference):
    request = Ask(models.prompt(2), max_tokens=1)
    best = reference.scores_along(request, [0])[0].topk(2)
    gap, answer = (best.values[0] - best.values[1]).item(), Answer([Output([best.indices[1].item()])])
    assert not judge(tolerating(reference, 1.1 * gap), request, answer).identical
    with pytest.raises(Failed, match="behind"):
        judge(tolerating(reference, 0.9 * gap), request, answer)


def test_only_what_the_model_rules_out_is_skipped(reference):
    with pytest.raises(ValueError) as refusal:
        Capacity(4, 64, 64, 64, 4, bars_beams="MLA").max_new_tokens(4, 4, 4)
    with pytest.raises(Skipped, match="MLA"):
        judge(reference, BEAMS, Answer(error=str(refusal.value)))
    with pytest.raises(Failed):
        judge(reference, BEAMS, Answer(error="out of memory"))


def test_skipping_everything_is_no_success():
    assert not report.succeeded([Result("a", "skipped", "")])
    assert report.succeeded([Result("a", "skipped", ""), Result("b", "passed", "")])


@pytest.mark.parametrize(
    ("seconds", "code", "words"),
    [(0.5, "__import__('time').sleep(600)", "deadline"), (60, "__import__('os')._exit(3)", "status 3")],
    ids=["hang", "crash"],
)
def test_a_lost_engine_is_ended_with_its_ranks(seconds, code, words):
    process = EngineProcess()
    start = "__import__('subprocess').Popen(['sleep', '600'], start_new_session=True).pid"
    rank = psutil.Process(process.call(60, eval, start))
    with pytest.raises(EngineError, match=words):
        process.call(seconds, eval, code)
    for _ in range(100):
        if not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE:
            break
        time.sleep(0.05)
    else:
        pytest.fail("the rank lives on")
    assert not process.alive


def test_the_report_says_why_tensorrt_llm_did_not_load(tmp_path, monkeypatch):
    def fail(*args):
        raise EngineError("libnvinfer.so is missing", "the engine's output")

    monkeypatch.setattr("tensorrt_llm_ext.cli.verify._require_tensorrt_llm", lambda: None)
    monkeypatch.setattr("tensorrt_llm_ext.verify.reference.Reference", lambda model: None)
    monkeypatch.setattr(EngineProcess, "__init__", lambda self: None)
    monkeypatch.setattr(EngineProcess, "call", fail)
    monkeypatch.setattr(signal, "signal", lambda *args: None)
    file = tmp_path / "report.json"
    file.write_text('{"succeeded": true}')
    assert cli.main(["verify", "--model", "any", "--json", str(file)]) != 0
    data = json.loads(file.read_text())
    assert data["succeeded"] is False and data["versions"]["tensorrt_llm_ext"] == __version__
    assert "can't be loaded: libnvinfer.so is missing" in data["error"]
    assert data["log"] == "the engine's output"


def test_a_folder_with_no_tokenizer_is_named(tmp_path):
    models.model("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"{tmp_path} has no tokenizer"):
        Reference(str(tmp_path))
