"""However the ranks start, each gets the overlay; and if they differ, start-up fails and says where."""

import importlib
import os
import signal
import sys
import time

import psutil
import pytest

import tensorrt_llm_ext
from tests.harness import Request, hosts, models, oracle, tree
from tests.harness.child import open_result_queues, session_over
from tests.harness.engines import DEFAULT_CACHE, DEFAULTS
from tests.harness.processes import EngineError, EngineLost, run
from tests.harness.ranks import number, on_every_rank
from tests.harness.requests import generate

pp2 = pytest.mark.parametrize("ranks", ["pp2"], indirect=True)
tp2 = pytest.mark.parametrize("ranks", ["tp2"], indirect=True)

MIXED = [Request(models.prompt(seed), width, max_tokens=6) for seed, width in enumerate((3, 1, 8))]
RPC = "executor.executor:GenerationExecutor._create_rpc_executor"
QUICK = {"cuda_graph_config": None, "max_num_tokens": 32, "max_seq_len": 32}


def states():
    return {name: finding.state.value for name, finding in sys.modules["tensorrt_llm_ext"].status().items()}


def generate_and_count(llm, requests):
    before = tensorrt_llm_ext.counters(llm)
    answers = generate(llm, requests)
    return answers, tensorrt_llm_ext.counters(llm) - before


def check_answers_and_counters(engine, extra_passes=0):
    answers, counts = engine.call(generate_and_count, [*MIXED, Request([1, 2], 9)])
    oracle.assert_matches("llama", MIXED, answers[:-1])
    assert "max_beam_width 8" in answers[-1].error
    # The first token comes from the prompt's pass.
    steps = 5 + extra_passes
    assert (counts["steps.width_3"], counts["steps.width_8"], counts["refusals"]) == (steps, steps, 1)
    assert counts["waits"] == 0


def test_counters_of_an_engine_in_this_process(trtllm_host, engines):
    check_answers_and_counters(engines.get(trtllm_host), tree.passes_after_the_last(trtllm_host))


def test_engines_in_one_process_count_apart(host, engines):
    busy, idle = engines.get(host), engines.get(host, cuda_graph_config=None, max_batch_size=2)
    before = idle.call(tensorrt_llm_ext.counters)
    _, counts = busy.call(generate_and_count, [MIXED[0], Request([1, 2], 9)])
    assert counts["steps.width_3"] and counts["refusals"]
    assert idle.call(tensorrt_llm_ext.counters) == before


def test_counters_of_the_embedded_host(engines):
    _, counts = engines.get("embedded").call(generate_and_count, [MIXED[0], Request([1, 2], 9)])
    assert counts == {"steps.width_3": 6, "refusals": 1}


@pytest.mark.covers("worker_startup")
def test_ranks_under_mpirun_get_the_overlay_from_the_first(trtllm_host, engines, ranks):
    engine = engines.get(trtllm_host, **ranks)
    first, second = engine.call(lambda _: on_every_rank(states))
    assert first == second
    assert second["mixed_widths"] == "applied"
    overlaps = "pipeline_parallel_size" not in ranks
    check_answers_and_counters(engine, overlaps * tree.passes_after_the_last(trtllm_host))


@pp2
def test_spawned_ranks(trtllm_host, engines, ranks):
    engine = engines.get(trtllm_host, spawn=True, **ranks, **QUICK)
    check_answers_and_counters(engine)
    engine.discard()


@pp2
def test_the_rpc_orchestrator(trtllm_host, engines, ranks):
    tree.require(trtllm_host, RPC)
    engine = engines.get(trtllm_host, orchestrator_type="rpc", **ranks, **QUICK)
    check_answers_and_counters(engine)


@pp2
def test_a_refusal_is_answered_over_rpc(trtllm_host, engines, ranks):
    tree.require(trtllm_host, RPC)
    engine = engines.get(trtllm_host, orchestrator_type="rpc", **ranks, **QUICK)
    refused, served = engine.generate([Request([1, 2], 9), MIXED[0]])
    assert "max_beam_width 8" in refused.error
    oracle.assert_matches("llama", MIXED[:1], [served])


USER_SCRIPT = """
import os
import tensorrt_llm_ext
from tensorrt_llm import LLM, SamplingParams

if os.path.exists("hidden/tensorrt_llm_ext.py"):
    try:
        LLM({model!r}, **{arguments!r})
    except RuntimeError as error:
        print("refused:", error)
    os.remove("hidden/tensorrt_llm_ext.py")
    if {one_llm_a_launch}:
        raise SystemExit
with LLM({model!r}, **{arguments!r}) as llm:
    results = llm.generate({prompts!r}, [SamplingParams(**fields) for fields in {fields!r}])
    print("tokens:", [[output.token_ids for output in result.outputs] for result in results])
    print("steps:", tensorrt_llm_ext.counters(llm)["steps.width_3"])
"""


@pp2
def test_upstreams_launcher_with_a_rank_that_lacks_the_overlay_at_first(trtllm_host, ranks, tmp_path):
    if trtllm_host == "wheel":
        launcher = "trtllm-llmapi-launch"
    else:
        launcher = f"bash {hosts.source_root()}/tensorrt_llm/llmapi/trtllm-llmapi-launch"
    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden/tensorrt_llm_ext.py").write_text("raise ModuleNotFoundError('not on this node')")
    # The launcher takes one connection, so a second LLM needs the first one's client.
    one_llm_a_launch = not tree.has(trtllm_host, "llmapi.mpi_session:RemoteMpiCommSessionClient.__new__")
    script = USER_SCRIPT.format(
        one_llm_a_launch=one_llm_a_launch,
        model=models.path("llama"),
        arguments=DEFAULTS | ranks | QUICK | {"kv_cache_config": DEFAULT_CACHE},
        prompts=[request.prompt for request in MIXED],
        fields=[request.fields for request in MIXED],
    )
    (tmp_path / "user.py").write_text(script)
    shell = f"""cd {tmp_path}
        [ "$OMPI_COMM_WORLD_RANK" = 0 ] || export PYTHONPATH=$PWD/hidden:$PYTHONPATH
        exec {launcher} {sys.executable} user.py"""
    codes, outputs = zip(
        *(run(trtllm_host, ["sh", "-c", shell], ranks=2) for _ in range(1 + one_llm_a_launch)), strict=True
    )
    output = "".join(outputs)
    assert not any(codes), output
    refusal = output.partition("refused:")[2].partition("Install the same")[0]
    assert "rank 1 on" in refusal and "not on this node" in refusal and "rank 0" not in refusal, output
    assert f"tokens: {[oracle.expected_tokens('llama', request) for request in MIXED]}" in output
    assert "steps: 5" in output
    # Nothing has set up logging, and each start still names the features, once.
    lines = [line for line in output.splitlines() if "features: mixed beam widths" in line]
    assert len(lines) == 2
    assert lines[0].endswith("logits processors, constraints, embedding prompts")


def pretend_another_upstream(another):
    """On rank 1, `mixed_widths` finds a tree that it can't patch."""
    if number() == 1:
        overlay = importlib.import_module("tensorrt_llm_ext.overlay")
        record = importlib.import_module("tensorrt_llm_ext.patches.record")
        finding = record.Finding(record.State.UNSUPPORTED, "a seam is missing")
        patch = importlib.import_module("tensorrt_llm_ext.patches.mixed_widths").PATCH
        patch.probe, patch.usual_probe = (
            ((lambda _: finding), patch.probe) if another else (patch.usual_probe, None)
        )
        overlay.uninstall()
        overlay.install()


@tp2
@pytest.mark.parametrize("orchestrator", [None, "rpc"])
def test_a_rank_with_other_patch_states_fails_the_start(trtllm_host, engines, ranks, orchestrator):
    if orchestrator:
        tree.require(trtllm_host, RPC)
    arguments = DEFAULTS | ranks | {"orchestrator_type": orchestrator}

    def start_again(llm):
        llm.shutdown()
        on_every_rank(pretend_another_upstream, True)
        try:
            type(llm)(llm.args.model, _mpi_session=session_over(2), **arguments)
        finally:
            on_every_rank(pretend_another_upstream, False)

    # The odd size keeps other tests from sharing an engine that this one shuts down.
    engine = engines.get(trtllm_host, max_batch_size=2 + bool(orchestrator), **ranks, **QUICK)
    with pytest.raises(
        EngineError, match=r"rank 1 on \S+: mixed_widths is unsupported \(a seam is missing\)"
    ):
        engine.call(start_again)


@tp2
def test_disabling_reaches_every_rank_with_the_dependent_patches(trtllm_host, engines, ranks):
    engine = engines.get(trtllm_host, disable=["beam_sampler"], max_beam_width=1, **ranks, **QUICK)
    for found in engine.call(lambda _: on_every_rank(states)):
        assert (found["beam_sampler"], found["mixed_widths"]) == ("disabled", "disabled")
        assert found["skipped_steps"] == "applied"
    oracle.assert_matches("llama", MIXED[1:2], engine.generate(MIXED[1:2]))


@pp2
def test_without_the_sampler_beams_go_wrong_on_the_ring(trtllm_host, engines, ranks):
    def beams_are_right(**layout):
        request = Request(models.prompt(0), 4, max_tokens=12, ignore_eos=True)
        arguments = {"disable": ["beam_sampler"], "sampler_type": "TorchSampler", "max_beam_width": 4}
        engine = engines.get(trtllm_host, **arguments, **layout, **QUICK)
        (answer,) = engine.generate([request])
        if layout:
            engine.discard()  # its ranks may be apart, and would never shut down
        return answer.error is None and sorted(answer.tokens) == sorted(
            oracle.expected_tokens("llama", request)
        )

    assert beams_are_right()
    assert not beams_are_right(**ranks)


@tp2
def test_a_lost_engine_is_reported_by_rank_and_its_ranks_end(trtllm_host, engines, ranks):
    engine = engines.get(trtllm_host, **ranks)
    processes = engine.call(lambda _: on_every_rank(os.getpid))
    os.kill(processes[1], signal.SIGSTOP)
    with pytest.raises(EngineLost, match=r"(?s)deadline.*rank 0:\n.*py_executor.*rank 1 is dead or does not"):
        engine.generate(MIXED, deadline=2)
    time.sleep(0.5)
    for process in processes:
        assert not psutil.pid_exists(process) or psutil.Process(process).status() == psutil.STATUS_ZOMBIE


@pp2
def test_an_ended_engine_leaves_no_socket_to_take_the_next_ones_port(trtllm_host, engines, ranks):
    for size in (2, 3):
        engine = engines.get(trtllm_host, max_batch_size=size, **ranks, **QUICK)
        assert engine.generate(MIXED[1:2])[0].tokens
    assert engine.call(lambda _: len(open_result_queues())) == 1
