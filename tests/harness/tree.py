"""Asks the TensorRT-LLM under test for one thing that versions differ in, by reading its source."""

import ast
import functools
import importlib.util
from pathlib import Path

import pytest

from tensorrt_llm_ext.seams.source import EXECUTOR, SourceTree

from . import hosts

PARAMS = "sampling_params:SamplingParams"
_read = functools.cache(SourceTree)


def has(host, target, text=""):
    """Whether it defines "module:Class.member", with `text` in it. The embedded host lacks nothing."""
    if host == "embedded":
        return True
    if host == "wheel":
        package = Path(importlib.util.find_spec("tensorrt_llm").origin).parent
    else:
        package = hosts.source_root() / "tensorrt_llm"
    node = _read(package).find(target)
    return node is not None and text in ast.unparse(node)


def require(host, target, text=""):
    if not has(host, target, text):
        pytest.skip(f"this TensorRT-LLM has no {target.partition(':')[2]}{f' with `{text}`' * bool(text)}")


def passes_after_the_last(host):
    """Under the overlap scheduler, some versions learn a pass late that a request has reached its length."""
    return int(not has(host, f"{EXECUTOR}._update_request_states_tp", "GENERATION_TO_COMPLETE"))


def fewest_logprobs(host):
    """The least `logprobs` for which a plain request gets any."""
    return int(not has(host, f"{PARAMS}._get_output_config", "self.logprobs is not None"))


def lists_last_chunks(host):
    """Whether its pipeline loop has the fault of `pipeline_reuse`."""
    return has(host, f"{EXECUTOR}._add_inflight_ids", "return finished_ctx_reqs")
