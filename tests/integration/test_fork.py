"""The staged fork works with no overlay. `--host fork` runs the whole integration suite on it."""

import sys

import pytest

from tensorrt_llm_ext.processors import Ban
from tensorrt_llm_ext.prompts import mixed_prompt
from tests.harness import Request, fork, hosts, models, oracle
from tests.harness.processes import run_python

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
    assert engine.call(whose_code) == ("tensorrt_llm.decoding.serving.sampler", False)


def test_two_pipeline_ranks(engines):
    oracle.assert_matches("llama", MIXED, engines.get("fork", pipeline_parallel_size=2).generate(MIXED))


def run_the_pull_requests_tests(*options):
    arguments = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "-W", "ignore", str(fork.root() / "tests")]
    env = {"TLLM_WORKER_USE_SINGLE_PROCESS": "1"}
    code, output = run_python("fork", [*arguments, *options], spawns=True, env=env, deadline=540)
    assert code == 0, output


def test_the_pull_requests_tests_for_one_rank():
    run_the_pull_requests_tests("-m", "not gpu2")


@pytest.fixture
def on_request(request):
    if "fork" not in (request.config.getoption("host") or ()):
        pytest.skip("starts many processes, so it runs only with --host fork")


def test_the_pull_requests_tests_for_two_ranks(on_request):
    run_the_pull_requests_tests("-m", "gpu2")


def test_each_commit_imports_by_itself(on_request, tmp_path):
    script = """
import importlib, sys, tensorrt_llm
assert tensorrt_llm.__file__.startswith(sys.argv[1])
for module in sys.argv[2:]:
    importlib.import_module(module)
"""
    fork.git(tmp_path, "clone", "--quiet", "--shared", fork.root(), checkout := tmp_path / "checkout")
    for commit in fork.git(checkout, "rev-list", "--reverse", "base..").split():
        fork.git(checkout, "checkout", "--quiet", commit)
        files = fork.git(checkout, "diff", "--name-only", "base", "--", "tensorrt_llm").split()
        modules = [file.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for file in files]
        code, output = run_python(
            "fork", ["-c", script, checkout, *modules], env={"TRTLLM_SOURCE": str(checkout)}
        )
        assert modules and code == 0, output


def test_the_overlay_on_top_wraps_nothing(monkeypatch):
    monkeypatch.setenv("TRTLLM_SOURCE", str(fork.root()))
    script = """
import tensorrt_llm_ext, tensorrt_llm
print("states:", sorted({finding.state.value for finding in tensorrt_llm_ext.status().values()}))
print("wrapped:", tensorrt_llm_ext.overlay.installer._ledger._reversals)
"""
    code, output = run_python("source", ["-c", script], env={"TLLM_EXT_STRICT": "1"})
    assert code == 0, output
    assert "states: ['already upstream', 'not needed']" in output
    assert "wrapped: []" in output
