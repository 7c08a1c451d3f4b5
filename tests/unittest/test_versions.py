"""What the probes make of altered copies of upstream's source. Nothing here imports it."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

from tensorrt_llm_ext.overlay.needs import needs_of
from tensorrt_llm_ext.overlay.plan import Plan, all_patches
from tensorrt_llm_ext.patches.record import State
from tensorrt_llm_ext.seams import earlier
from tensorrt_llm_ext.seams.source import SourceTree
from tensorrt_llm_ext.settings import Settings
from tests.harness import hosts, later, sources
from tests.harness.sources import EXECUTOR

needs_source = pytest.mark.skipif(not hosts.present(["source"]), reason="needs TensorRT-LLM's source")
NAMES = [patch.name for patch in all_patches()]
_parsed = {}


class Tree(SourceTree):
    """Parses each real file once, however many copies link to it."""

    def parse(self, module):
        if (path := self.file(module)) and path.resolve() not in _parsed:
            _parsed[path.resolve()] = super().parse(module)
        return path and _parsed[path.resolve()]


def status(copy, untested=False, disabled=()):
    return Plan(Tree(copy.package), all_patches(), Settings(frozenset(disabled), untested=untested)).status()


def status_command(*arguments):
    """Run where neither torch nor TensorRT-LLM can be imported."""
    script = (
        "import sys; sys.modules.update(torch=None, tensorrt_llm=None); from tensorrt_llm_ext.cli import main"
    )
    command = [sys.executable, "-c", f"{script}; sys.exit(main())", "status", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def copy(tmp_path):
    return sources.Copy(tmp_path)


def test_a_patch_needs_what_its_own_code_reaches_and_no_more():
    sampler, guard = needs_of("beam_sampler"), needs_of("allreduce_guard")
    assert {"py_seq_slot", "cum_log_probs"} <= sampler.attributes - guard.attributes
    reached = [{site.path[-1] for site in needs.fixed} for needs in (sampler, guard)]
    assert {"_handle_responses", "AsyncWorkerMixin", "_collect_py_objects"} <= reached[0] - reached[1]
    assert "is_mla" not in reached[0]  # beside a function that it does call


@needs_source
def test_another_number_and_harmless_edits_change_nothing(copy):
    copy.replace("version.py", (r"1\.3\.0rc3", "1.2.1"))
    copy.write(EXECUTOR + "sampler.py", ast.unparse(ast.parse(copy.read(EXECUTOR + "sampler.py"))))
    copy.replace(
        EXECUTOR + "py_executor.py",
        (r"^    def _schedule\(self\):\n", '    def _schedule(self) -> tuple:\n        """New words."""\n'),
        (r"^    def _validate_request\(", "    def unrelated(self):\n        return 1\n\n\\g<0>"),
    )
    found = status(copy)
    assert set(found.named(State.APPLIED)) == set(NAMES) - {"single_step_greedy"}


@needs_source
@pytest.mark.parametrize(
    ("name", "patch"),
    [
        ("_handle_responses", "beam_sampler"),  # wrapped
        ("get_primary_pool_data", "mixed_widths"),  # declared in a seam
        ("AsyncWorkerMixin", "beam_sampler"),  # imported
        ("py_decoding_iter", "beam_sampler"),  # only ever set, so that running would raise nothing
        ("py_additional_outputs", "mixed_widths"),
        ("exclude_input_from_output", "prompt_embeds"),
    ],
)
def test_a_renamed_name_is_unsupported_whatever_the_user_allows(copy, name, patch):
    copy.rename(name, "renamed")
    finding = status(copy, untested=True)[patch]
    assert finding.state is State.UNSUPPORTED
    assert any(name in seam for seam in finding.missing)


@needs_source
def test_the_august_2026_layout_attaches(tmp_path):
    copy = sources.august_2026(tmp_path)
    copy.replace(
        EXECUTOR + "sampler/sampler.py",
        (r"^class SampleStateTorch\(.*\n", r"\g<0>    single_step_greedy: bool\n"),
    )
    found = status(copy)
    assert not any(finding.missing for finding in found.values())
    assert found.named(State.APPLIED) == NAMES
    copy.replace(
        EXECUTOR + "py_executor.py",
        (r"^    def _schedule\(", "    def _wait_for_model_engine_input_copy(self): ...\n\n\\g<0>"),
    )
    _parsed.pop((copy.package / EXECUTOR / "py_executor.py").resolve())
    assert status(copy)["pinned_inputs"].state is State.ALREADY_UPSTREAM
    # There, the sampler's inner TorchSampler would lose its flag without that patch.
    assert status(copy, True, ["single_step_greedy"])["beam_sampler"].state is State.DISABLED


@needs_source
def test_a_postprocess_worker_that_passes_errors_on_is_left_alone(copy):
    assert status(copy)["postprocess_workers"].state is State.APPLIED
    sources.pass_postprocess_errors_on(copy)
    assert status(copy).named(State.ALREADY_UPSTREAM) == ["postprocess_workers"]
    assert "first output" in status(copy)["postprocess_workers"].reason


@needs_source
def test_a_postprocess_worker_that_returns_fewer_values_is_unsupported(copy):
    copy.replace("executor/postproc_worker.py", (r"\bperf_metrics\b", "other"))
    assert status(copy).named(State.UNSUPPORTED) == ["postprocess_workers"]


@needs_source
def test_the_allreduce_helper_is_found_where_it_moved(copy):
    helper = copy.read("plugin/plugin.py")
    copy.write("plugin/plugin.py", None)
    assert status(copy)["allreduce_guard"].state is State.UNSUPPORTED
    copy.write("_torch/distributed/allreduce_helper.py", helper)
    assert status(copy)["allreduce_guard"].state is State.APPLIED


@needs_source
def test_disabling_a_patch_that_is_not_needed_takes_no_other_with_it(copy):
    assert status(copy, disabled=["single_step_greedy"]).named(State.DISABLED) == ["single_step_greedy"]


@needs_source
def test_a_layout_older_than_1_2_gets_the_small_patches_and_a_reason(copy):
    copy.rename("orchestrator_type", "nothing")
    for file in ("rpc_proxy", "base_worker"):
        copy.write(f"executor/{file}.py", None)
    found = status(copy)
    assert {"worker_startup", "allreduce_guard"} <= set(found.named(State.APPLIED))
    assert {"prompt_embeds", "beam_sampler", "mixed_widths"} <= set(found.named(State.UNSUPPORTED))
    assert "start at 1.2.0rc1" in found["prompt_embeds"].reason


@needs_source
def test_a_class_is_followed_to_the_module_that_it_is_imported_from(copy):
    target = "_torch.pyexecutor.sampler:AsyncWorkerMixin._record_sampler_event"
    copy.write(EXECUTOR + "events.py", copy.read(EXECUTOR + "sampler.py"))
    copy.write(EXECUTOR + "sampler.py", "from .events import AsyncWorkerMixin\n")
    assert SourceTree(copy.package).find(target)
    copy.write(EXECUTOR + "events.py", "class AsyncWorkerMixin: ...\n")
    assert not SourceTree(copy.package).find(target)


@needs_source
@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize(("base", "other"), [("", "-1.2.0rc2"), ("-1.2.0rc2", "")], ids=["1.3", "1.2"])
def test_every_second_seam_may_be_of_the_other_version(tmp_path, monkeypatch, base, other, first):
    roots = [Path(f"{hosts.source_root()}{suffix}") for suffix in (base, other)]
    if not all(root.is_dir() for root in roots):
        pytest.skip("needs the source of 1.2.0rc2 beside that of 1.3.0rc3")
    monkeypatch.setenv("TRTLLM_SOURCE", str(roots[0]))
    copy = sources.Copy(tmp_path)
    swapped = [form for form in earlier.FORMS if ":" in form.stands_for[0]][first::2]
    for form in swapped:
        targets = [*(name for name in form.stands_for if ":" in name), *(site.target for site in form.has)]
        copy.graft(Tree(roots[1] / "tensorrt_llm"), *targets)
    plan = Plan(Tree(copy.package), all_patches(), Settings(frozenset()))
    assert not {name: found.reason for name, found in plan.status().items() if not found.state.fault_is_gone}
    assert {form in plan.forms for form in swapped} == {bool(other)}
    assert plan.forms


@needs_source
def test_an_orchestrator_that_has_only_moved_is_unsupported(copy):
    copy.write("executor/rpc_proxy.py", None)
    assert status(copy, untested=True)["worker_startup"].state is State.UNSUPPORTED


@needs_source
def test_a_file_that_does_not_parse_is_unsupported(copy):
    copy.write(EXECUTOR + "py_executor.py", "def (")
    assert "py_executor.py" in status(copy)["skipped_steps"].reason


@needs_source
def test_status_reads_a_source_tree_and_fails_on_a_missing_seam(copy):
    done = status_command("--source", copy.package)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [line.split()[0] for line in done.stdout.splitlines()[-len(NAMES) :]] == NAMES

    copy.rename("_schedule", "_plan")
    copy.rename("HandleLogits", "Logits")
    done = status_command("--source", copy.root, "--verbose")
    assert done.returncode == 1
    assert "skipped_steps: _torch.pyexecutor.py_executor:PyExecutor._schedule is missing" in done.stdout
    assert "mixed_widths: _torch.pyexecutor.handle_logits:HandleLogits.__call__ is" in done.stdout


def test_status_refuses_a_folder_that_is_not_the_source(tmp_path):
    done = status_command("--source", tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    assert "is not TensorRT-LLM's source" in done.stderr


@needs_source
def test_widths_are_not_mixed_where_the_refusals_that_guard_them_are_unsupported(copy):
    copy.rename("is_mla", "has_latent_attention")
    found = status(copy, untested=True)
    assert found["admission"].state is found["mixed_widths"].state is State.UNSUPPORTED


@needs_source
def test_a_renamed_local_does_not_hide_the_pipeline_fault(copy):
    copy.rename("finished_ctx_reqs", "last_chunks")
    assert status(copy, untested=True)["pipeline_reuse"].state is not State.NOT_NEEDED


@needs_source
def test_attention_layers_of_an_unknown_form_cost_only_shared_prompt(copy):
    later.layers_have_no_wrapper(copy)
    assert not status(copy).named(State.UNSUPPORTED)
    copy.replace("_torch/attention_backend/trtllm.py", ("q_scaling", "renamed"))
    _parsed.pop((copy.package / "_torch/attention_backend/trtllm.py").resolve())
    assert status(copy).named(State.UNSUPPORTED) == ["shared_prompt"]


@needs_source
def test_routes_that_have_left_the_server_cost_only_request_fields(copy):
    later.the_protocol_is_a_package(copy)
    later.a_router_has_the_completions(copy)
    assert status(copy).named(State.UNSUPPORTED) == ["request_fields"]


@needs_source
@pytest.mark.parametrize(
    "statement",
    [
        "self.by_row = position_ids",
        "inputs['by_row'] = position_ids",
        "inputs.update({'by_row': position_ids})",
        "attn_metadata.by_row[:8].copy_(position_ids)",
        "attn_metadata.set_rows(position_ids)",
    ],
)
def test_inputs_that_may_hold_more_for_each_row_are_left_to_upstream(copy, statement):
    assert status(copy)["beam_inputs"].state is State.APPLIED
    anchor = r"^        previous_batch_len = len\(previous_batch_indices\)\n"
    copy.replace(f"{EXECUTOR}model_engine.py", (anchor, rf"\g<0>        {statement}\n"))
    found = status(copy)
    assert found["beam_inputs"].state is State.NOT_NEEDED and not found.named(State.UNSUPPORTED)
