"""`python -m tensorrt_llm_ext verify`, run whole: on sound patches, and on broken ones."""

import copy
import json
import shutil
import sys

import psutil
import torch

from tensorrt_llm_ext import __version__
from tensorrt_llm_ext.overlay.plan import all_patches
from tests.harness import hosts, models, tree
from tests.harness.processes import DEADLINE, run

#: Their cases can't provoke their faults.
BLIND = ("dead_loop", "launch_guards", "pinned_inputs")
#: Each leaves its patch applied, and wrong.
BREAKAGES = {
    "penalties": ("Penalties(recipes)", "Penalties(recipes[:-1])"),
    "queued_aborts": (
        "@PATCH.on(schedule.CANCELLING)",
        "PATCH.on(schedule.CANCELLING)(lambda _: __import__('os').abort())",
    ),
}


def verify(host, folder, model, *arguments, **launch):
    """Runs in `folder`, so that a copy of the package there takes the real one's place."""
    command = ["env", "-C", str(folder), sys.executable, "-m", "tensorrt_llm_ext", "verify", "--model", model]
    code, table = run(host, [*command, "--json", "report.json", *arguments], deadline=2 * DEADLINE, **launch)
    print(table)
    report = json.loads((folder / "report.json").read_text())
    rows = {line.split()[0]: line.split()[1].lower() for line in table.splitlines() if len(line.split()) > 1}
    assert all(rows[case["patch"]] == case["outcome"] for case in report["cases"])
    return code, report, {case["patch"]: case for case in report["cases"]}


def in_bfloat16(folder):
    copy.deepcopy(models.model("llama")).to(torch.bfloat16).save_pretrained(folder / "model")
    models.tokenizer("llama").save_pretrained(folder / "model")
    return "model"


def named(cases, outcome):
    return {name for name, case in cases.items() if case["outcome"] == outcome}


def test_sound_patches_pass_on_two_ranks(trtllm_host, tmp_path):
    env = {"STANDIN_NATIVE_FLOAT32": "1", "TLLM_EXT_SELF_CHECK": "1"}
    model = models.path("llama")
    code, report, cases = verify(trtllm_host, tmp_path, model, "--tp", "2", spawns=True, env=env)
    assert (code, report["succeeded"]) == (0, True)
    assert named(cases, "passed") == {patch.name for patch in all_patches() if patch.case} - named(
        cases, "skipped"
    )
    assert named(cases, "skipped") == {*BLIND, "single_step_greedy", "pipeline_reuse", "shared_prompt"}
    assert all(agreement["identical"] for case in cases.values() for agreement in case["agreements"])
    assert report["versions"]["tensorrt_llm_ext"] == __version__ and report["versions"]["tensorrt_llm"]
    assert report["patches"]["mixed_widths"]["state"] == "applied"
    assert not [p.info for p in psutil.process_iter(["cwd", "cmdline"]) if p.info["cwd"] == str(tmp_path)]


def test_sound_patches_pass_on_a_pipeline(trtllm_host, tmp_path):
    env = {"TLLM_EXT_DISABLE": "postprocess_workers"}  # its case needs an engine of its own
    code, _, cases = verify(trtllm_host, tmp_path, in_bfloat16(tmp_path), "--pp", "2", spawns=True, env=env)
    assert code == 0
    not_run = {
        *BLIND,
        "self_check",
        "beam_inputs",
        "shared_prompt",
        "postprocess_workers",
        "allreduce_guard",
        "single_step_greedy",
        "skipped_steps",
    }
    if not tree.lists_last_chunks(trtllm_host):
        not_run.add("pipeline_reuse")
    assert named(cases, "passed") == {patch.name for patch in all_patches() if patch.case} - not_run


def test_in_bfloat16_the_broken_patches_fail_and_no_others(trtllm_host, tmp_path):
    package = shutil.copytree(hosts.ROOT / "tensorrt_llm_ext", tmp_path / "tensorrt_llm_ext")
    for name, (sound, broken) in BREAKAGES.items():
        file = package / "patches" / f"{name}.py"
        assert sound in file.read_text()
        file.write_text(file.read_text().replace(sound, broken))
    env = {"TLLM_WORKER_USE_SINGLE_PROCESS": "1", "TLLM_EXT_DISABLE": "postprocess_workers"}

    code, report, cases = verify(trtllm_host, tmp_path, in_bfloat16(tmp_path), env=env)
    assert (code, report["succeeded"], report["setup"]["dtype"]) == (1, False, "bfloat16")
    assert named(cases, "failed") == set(BREAKAGES)
    assert "transformers" in cases["penalties"]["detail"]
    assert "process ended" in cases["queued_aborts"]["detail"]
    assert "queued_aborts.py" in cases["queued_aborts"]["log"]
    assert cases["mixed_widths"]["outcome"] == "passed"  # on a new engine, after the crash
    assert "TLLM_EXT_DISABLE" in cases["postprocess_workers"]["detail"]
    assert "--tp 2" in cases["allreduce_guard"]["detail"]
    assert {"postprocess_workers", "allreduce_guard", "worker_startup"} <= named(cases, "skipped")
