"""A pytest plugin for TensorRT-LLM's own tests, which `scripts/upstream_tests.py` runs where they lie.

Their `conftest.py` and `utils` need the CUDA driver's bindings, so the few helpers that they use are here.
"""

import contextlib
import difflib
import importlib
import json
import os
import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

#: Holds the run's settings as JSON: `overlay`, the `outcomes` file, and a file of the `only` tests or None.
SETTINGS = "TLLM_TEST_UPSTREAM_RUN"
_settings = json.loads(os.environ.get(SETTINGS, "{}"))


def pytest_configure():
    if _settings["overlay"]:
        importlib.import_module("tensorrt_llm_ext")
    importlib.import_module("tensorrt_llm")  # the stand-in then keeps bytecode out of the tree
    if device := sys.modules.get("tests.standin.device"):
        device.POISON = 0  # some of them count on `torch.empty` giving zeros
    helpers = {
        "utils": {},
        "utils.llm_data": {"llm_models_root": lambda check=False: Path(os.environ["LLM_MODELS_ROOT"])},
        "utils.util": {
            "force_ampere": lambda test: test,  # which only saves their newer GPUs' time
            "assert_no_cuda_sync": lambda *_, **__: contextlib.nullcontext(),
            "similar": lambda a, b, threshold=0.8: difflib.SequenceMatcher(None, a, b).ratio() >= threshold,
        },
    }
    for name, contents in helpers.items():
        vars(sys.modules.setdefault(name, ModuleType(name))).update(contents)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    if _settings["only"]:
        only = set(json.loads(Path(_settings["only"]).read_text()))
        items[:] = [item for item in items if item.nodeid in only]
    _note({item.nodeid: ("not reached", "") for item in items})  # which stands if the process dies


def pytest_collectreport(report):
    if report.failed:
        pytest_runtest_logreport(report)
    elif report.nodeid.endswith(".py") and report.nodeid in _files_asked_for():
        _note({report.nodeid: ("passed", "")})


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        errors = re.findall(
            r"^(?:E +)?([\w.]*(?:Error|Exception|Failed)\b.*)", report.longreprtext, re.MULTILINE
        )
        _note({report.nodeid: (report.outcome, "".join(errors[-1:]))})


def _files_asked_for():
    return json.loads(Path(_settings["only"]).read_text()) if _settings["only"] else ()


def _note(outcomes):
    with open(_settings["outcomes"], "a") as file:
        print(json.dumps(outcomes), file=file)
