"""The fork host: a copy of upstream's source on which `scripts/stage_upstream.py` has run."""

import fcntl
import functools
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from .hosts import ROOT, source_root

#: Tests that take a host but are about the overlay itself: its start-up, wrappers and counters.
OVERLAY_TESTS = (
    "test_allreduce_guard.py::test_on_two_ranks_with_and_without_the_patch",
    "test_launch_guards.py::test_only_the_value_checks_touch_the_device",
    "test_no_harm.py::test_other_engines_keep_upstreams_sampler",
    "test_no_harm.py::test_ray_starts_with_one_warning",
    "test_no_harm.py::test_lora_and_multimodal_requests_pass_through",
    "test_no_harm.py::test_requests_for_other_backends_pass_through",
    "test_parallel_startup.py::test_a_rank_with_other_patch_states",
    "test_parallel_startup.py::test_counters",
    "test_parallel_startup.py::test_engines_in_one_process_count_apart",
    "test_parallel_startup.py::test_ranks_under_mpirun_get_the_overlay",
    "test_parallel_startup.py::test_spawned_ranks",
    "test_parallel_startup.py::test_the_rpc_orchestrator",
    "test_parallel_startup.py::test_upstreams_launcher",
    "test_pinned_inputs.py::test_every_refill_waits_for_the_last_copies",
    "test_request_fields.py::test_a_fault_of_ours_is_logged_counted",
    "test_request_fields.py::test_the_status",
    "test_serve.py::test_the_counters",
    "test_serve.py::test_the_server_announces_the_patches",
    "test_serve.py::test_the_status",
    "test_verify.py",
)
_IDENTITY = ("-c", "user.name=Tester", "-c", "user.email=tester@localhost", "-c", "commit.gpgsign=false")


def pytest_itemcollected(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    if params.get("host", params.get("trtllm_host")) == "fork" and any(
        name in item.nodeid for name in OVERLAY_TESTS
    ):
        item.add_marker(pytest.mark.skip(reason="a fork has no overlay"))


def git(checkout, *arguments):
    done = subprocess.run(["git", "-C", checkout, *_IDENTITY, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def stage(checkout, *options, env=None):
    command = [sys.executable, ROOT / "scripts/stage_upstream.py", checkout, *options]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}))


@functools.cache
def root():
    """The staged checkout; its tag `base` is the source. It outlives the run, and so does its bytecode."""
    version = (source_root() / "tensorrt_llm/version.py").stat().st_mtime_ns
    folder = Path(
        tempfile.gettempdir(), f"tensorrt_llm_ext-fork-{_hash([os.getuid(), ROOT, source_root(), version])}"
    )
    folder.mkdir(exist_ok=True)
    checkout, stamp = folder / "checkout", folder / "staged-from"
    ours = [
        path for name in ("tensorrt_llm_ext", "patches", "scripts") for path in (ROOT / name).rglob("*.*")
    ]
    wanted = _hash(path.read_bytes() for path in sorted(ours) if path.suffix in (".py", ".md"))
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (checkout / ".git/refs/tags/base").exists():
            _copy_source(checkout)
        elif stamp.exists() and stamp.read_text() == wanted:
            return checkout
        stamp.unlink(missing_ok=True)
        git(checkout, "reset", "--hard", "base")
        done = stage(checkout)
        assert done.returncode == 0, done.stdout + done.stderr
        stamp.write_text(wanted)
    return checkout


def environment(stand_in):
    """The stand-in's environment, turned to the fork."""
    path = os.pathsep.join([str(Path(__file__).parent / "fork_site"), stand_in["PYTHONPATH"]])
    return stand_in | {"TRTLLM_SOURCE": str(root()), "PYTHONPATH": path}


def _copy_source(checkout):
    shutil.rmtree(checkout, ignore_errors=True)
    skip = shutil.ignore_patterns("__pycache__")
    shutil.copytree(source_root() / "tensorrt_llm", checkout / "tensorrt_llm", ignore=skip)
    (checkout / "triton_kernels").symlink_to(source_root().resolve() / "triton_kernels")
    git(checkout, "init", "--quiet")
    git(checkout, "add", "--force", ".")
    git(checkout, "commit", "--quiet", "--no-verify", "--message", "The source")
    git(checkout, "update-ref", "refs/tags/base", "HEAD")


def _hash(parts):
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:12]
