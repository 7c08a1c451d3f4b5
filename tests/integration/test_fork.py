"""The staged fork works with no overlay. `--host fork` runs the whole integration suite on it."""

import re
import shutil
import sys

import pytest

from scripts.upstreaming import pulls
from tensorrt_llm_ext.processors import Ban
from tensorrt_llm_ext.prompts import mixed_prompt
from tests.harness import Request, fork, hosts, models, oracle
from tests.harness.processes import run_python
from tests.unittest.interpreter import run_interpreted

pytestmark = pytest.mark.skipif(not hosts.present(["fork"]), reason="needs TensorRT-LLM's source")

MIXED = [
    Request(models.prompt(seed), width, max_tokens=20 + seed, ignore_eos=True)
    for seed, width in enumerate([8, 1, 3, 3, 1, 2, 8])
]


def whose_code(llm):
    installer = sys.modules.get("tensorrt_llm_ext.overlay.installer")
    return type(llm._executor.engine.sampler).__module__, bool(installer and installer.is_installed())


@pytest.mark.parametrize("sampler_type", ["auto", "TorchSampler"])
def test_mixed_widths_processors_and_embeddings(engines, sampler_type):
    engine = engines.get("fork", sampler_type=sampler_type)
    tokens = models.prompt(9, 12)
    rows = models.model("llama").get_input_embeddings().weight.detach()[tokens[4:8]]
    favourite = oracle.expected_tokens("llama", MIXED[2])[0][0]
    banning = Request(MIXED[2].prompt, 3, max_tokens=8, logits_processor=Ban([favourite]))
    embedding = Request(mixed_prompt(tokens[:4], rows, tokens[8:]), 4, max_tokens=8)

    *answers, banned, embedded, too_wide = engine.generate([*MIXED, banning, embedding, Request([1], 9)])
    oracle.assert_matches("llama", MIXED, answers)
    assert len(banned.tokens) == 3
    assert not any(favourite in beam for beam in banned.tokens)
    assert embedded.tokens == oracle.expected_tokens("llama", Request(tokens, 4, max_tokens=8))
    assert "max_beam_width 8" in too_wide.error
    assert engine.call(whose_code) == ("tensorrt_llm.decoding.features.beam_sampler.sampler", False)


def test_two_pipeline_ranks(engines):
    oracle.assert_matches("llama", MIXED, engines.get("fork", pipeline_parallel_size=2).generate(MIXED))


def run_the_pull_requests_tests(*options, checkout=None):
    arguments = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "-W", "ignore", *options]
    env = {"TLLM_WORKER_USE_SINGLE_PROCESS": "1", "TRTLLM_SOURCE": str(checkout or fork.root())}
    code, output = run_python("fork", arguments, spawns=True, env=env, deadline=540)
    assert code == 0, output


def test_the_pull_requests_tests_for_one_rank():
    run_the_pull_requests_tests(fork.root() / "tests", "-m", "not gpu2")


@pytest.fixture
def on_request(request):
    if "fork" not in (request.config.getoption("host") or ()):
        pytest.skip("starts many processes, so it runs only with --host fork")


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("series")
    fork.git(folder, "clone", "--quiet", "--shared", fork.root(), ".")
    return folder


PULLS = [
    pull for name in pulls.chosen() if not pulls.PATCHES[name].overlay_only for pull in pulls.pulls_of(name)
]

IN_THE_INTERPRETER = """
import runpy, sys, types
from tests.unittest.interpreter import prepare_interpreter

prepare_interpreter()
sys.modules["tensorrt_llm"] = types.SimpleNamespace(__path__=[sys.argv[1]], __spec__=None)
runpy.run_path(sys.argv[2])["test_the_kernels_equal_the_torch_step"]()
"""


@pytest.mark.parametrize("pull", PULLS, ids=lambda pull: pull.name)
def test_each_commit_passes_its_own_tests(on_request, clone, pull):
    test = f"tests/unittest/_torch/decoding/test_{pull.name}.py"
    if not (commit := fork.git(fork.root(), "log", "--format=%H", "--", test)):
        pytest.skip("this source does not need it")
    fork.git(clone, "checkout", "--quiet", commit)
    if pull.name == "beam_kernels":  # the stand-in's processes have imported Triton too early for that
        run_interpreted("-c", IN_THE_INTERPRETER, clone / "tensorrt_llm", clone / test)
    else:
        run_the_pull_requests_tests(clone / test, checkout=clone)


def test_the_overlay_on_top_wraps_nothing(monkeypatch):
    monkeypatch.setenv("TRTLLM_SOURCE", str(fork.root()))
    script = """
import tensorrt_llm_ext, tensorrt_llm
print("states:", sorted({finding.state.value for finding in tensorrt_llm_ext.status().values()}))
print("wrapped:", tensorrt_llm_ext.overlay.installer._ledger.entries)
"""
    code, output = run_python("source", ["-c", script], env={"TLLM_EXT_STRICT": "1"})
    assert code == 0, output
    assert "states: ['already upstream', 'not needed']" in output
    assert "wrapped: {}" in output


OVER_A_PART = """
import tensorrt_llm_ext, tensorrt_llm
from tensorrt_llm.decoding.prompts import mixed_prompt
from tensorrt_llm_ext.processors import Ban
from tensorrt_llm_ext.seams import submit as submitting
from tests.harness import Request, models, oracle
from tests.integration.test_fork import MIXED

print("states:", tensorrt_llm_ext.status().summary())

homes = [handler.__module__ for handler in submitting.ENQUEUE.handlers + submitting.HANDING_OVER.handlers]
print("enqueue:", *(home.replace("tensorrt_llm.decoding.features", "fork").split(".")[0] for home in homes))
sizes = dict(max_batch_size=8, max_num_tokens=256, max_seq_len=128, kv_cache_config={"max_tokens": 8192})
with tensorrt_llm.LLM(models.path("llama"), max_beam_width=8, cuda_graph_config=None, **sizes) as llm:
    def submit(prompt, width, max_tokens, **fields):
        beams = dict(n=width, use_beam_search=width > 1, max_tokens=max_tokens, ignore_eos=True)
        return llm.generate_async(prompt, tensorrt_llm.SamplingParams(**beams, **fields))

    def tokens_of(result):
        return [list(output.token_ids) for output in result.result(timeout=120).outputs]

    tokens = models.prompt(9, 12)
    rows = models.model("llama").get_input_embeddings().weight.detach()[tokens[4:8]]
    expected = [oracle.expected_tokens("llama", request) for request in MIXED[:3]]
    results = [submit(r.prompt, r.fields.get("n", 1), r.fields["max_tokens"]) for r in MIXED[:3]]
    embedded = submit(mixed_prompt(tokens[:4], rows, tokens[8:]), 4, 8)
    banned = submit(MIXED[2].prompt, 3, 8, logits_processor=Ban(expected[2][0][:1]))
    assert list(map(tokens_of, results)) == expected
    as_tokens = Request(tokens, 4, max_tokens=8, ignore_eos=True)
    assert tokens_of(embedded) == oracle.expected_tokens("llama", as_tokens)
    assert [expected[2][0][0] in beam for beam in tokens_of(banned)] == [False] * 3
    # The fork's search must read min_tokens before the overlay's penalties clear it.
    plain = submit(MIXED[2].prompt, 3, 8).result(timeout=120).outputs[0]
    first = llm.tokenizer.decode(plain.token_ids[:1])
    stopped = submit(MIXED[2].prompt, 3, 8, stop=first, min_tokens=4)
    assert min(map(len, tokens_of(stopped))) >= 4
"""


def test_the_overlay_applies_the_rest_over_a_part(tmp_path, monkeypatch):
    checkout = shutil.copytree(fork.root(), tmp_path / "checkout", symlinks=True)  # with its bytecode
    fork.git(checkout, "update-index", "--refresh")
    fork.git(checkout, "reset", "--hard", "base")
    done = fork.stage(checkout, "--only", "beam_sampler", "--only", "prompt_embeds")
    assert done.returncode == 0, done.stderr
    monkeypatch.setenv("TRTLLM_SOURCE", str(checkout))
    env = {"TLLM_EXT_STRICT": "1", "TLLM_WORKER_USE_SINGLE_PROCESS": "1"}
    code, output = run_python("source", ["-c", OVER_A_PART], env=env)
    assert code == 0, output
    applied, staged = re.search(r"states: applied: (.*); already upstream: (.*);", output).groups()
    assert "mixed_widths" in applied and "beam_sampler" in staged and "prompt_embeds" in staged
    assert re.search(r"enqueue: (tensorrt_llm_ext )+fork( tensorrt_llm_ext)+\n", output)
