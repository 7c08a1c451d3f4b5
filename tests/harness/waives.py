"""A pytest plugin: skips the tests that waives.txt lists, and fails the run on a line that is wrong."""

import ast
import functools
import re
from dataclasses import dataclass

import pytest

from . import hosts

#: The start of a test of TensorRT-LLM's own. `scripts/upstream_tests.py` checks those lines.
UPSTREAMS = "unittest/"
_LINE = re.compile(r"(?:full:(?P<platform>[^/\s]+)/)?(?P<test>.+?)\s+SKIP\b(?P<rest>.*)")
_REASON = re.compile(r"\s*\((?P<reason>.*\S.*)\)\s*(#.*)?")
_WAIVES = pytest.StashKey[list]()
_COLLECTED = pytest.StashKey[set]()


@dataclass
class Waive:
    line: int
    platform: str | None
    test: str
    reason: str

    @property
    def is_upstreams(self):
        return self.test.startswith(UPSTREAMS)

    def matches(self, node_id):
        if self.is_upstreams and "*" in self.test:
            return bool(re.fullmatch(".*".join(map(re.escape, self.test.split("*"))), node_id))
        return node_id == self.test or node_id.startswith(
            tuple(self.test + mark for mark in ("/", "::", "["))
        )


def read(root):
    lines = enumerate(map(str.strip, (root / "waives.txt").read_text().splitlines()), 1)
    return [_parse(number, text) for number, text in lines if text and not text.startswith("#")]


def pytest_addoption(parser):
    parser.addoption("--run-waived", action="store_true", help="run the tests that waives.txt lists too")


def pytest_configure(config):
    waives = [waive for waive in read(config.rootpath) if not waive.is_upstreams]
    for waive in waives:  # from the source, since this run may collect only other files
        if not _is_defined(config.rootpath, waive.test):
            raise _error(waive.line, f"{waive.test} names no test")
    config.stash[_WAIVES], config.stash[_COLLECTED] = waives, set()


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Sees each file's tests before the command line narrows them down."""
    report = yield
    collector.config.stash[_COLLECTED].update(node.nodeid for node in report.result)
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for waive in config.stash[_WAIVES]:
        _check_parameters(config, waive)
        for item in items:
            if not waive.matches(item.nodeid):
                continue
            if item.get_closest_marker("covers"):
                raise _error(waive.line, f"{item.nodeid} covers a patch, so it can't be waived")
            if _is_this_platform(waive.platform) and not config.getoption("run_waived"):
                item.add_marker(pytest.mark.skip(reason=f"waived: {waive.reason}"))


def _parse(number, text):
    line = _LINE.fullmatch(text)
    reason = line and _REASON.fullmatch(line["rest"])
    if not reason:
        raise _error(number, f"expected 'path::test SKIP (reason or link)', got {text!r}")
    return Waive(number, line["platform"], line["test"].rstrip("/"), reason["reason"])


def _is_defined(root, test):
    path, *names = test.partition("[")[0].split("::")
    if (root / path).is_dir():
        return not names and any((root / path).rglob("test_*.py"))
    if not ((root / path).is_file() and (root / path).match("test_*.py")):
        return False
    node = ast.parse((root / path).read_text())
    for name in names:
        node = next((child for child in node.body if getattr(child, "name", None) == name), None)
        if node is None or not name.lower().startswith("test"):
            return False
    return True


def _check_parameters(config, waive):
    function, _, parameters = waive.test.partition("[")
    running = hosts.present(config.getoption("host", None) or hosts.DEFAULT_HOSTS)
    if set(parameters.rstrip("]").split("-")) & (set(hosts.HOSTS) - set(running)):
        return  # only a run on that host has such a test
    cases = [case for case in config.stash[_COLLECTED] if case.partition("[")[0] == function]
    if cases and not any(map(waive.matches, cases)):
        raise _error(waive.line, f"{waive.test} names no test")


def _is_this_platform(platform):
    return platform is None or any(f"_{platform.lower()}_" in f"_{name}_" for name in platform_names())


@functools.cache
def platform_names():
    """Such as "sm90" and "nvidia_h100_80gb_hbm3"; "cpu" without a GPU."""
    import torch

    if not hosts.gpu_count():
        return ["cpu"]
    major, minor = torch.cuda.get_device_capability()
    return [f"sm{major}{minor}", torch.cuda.get_device_name().lower().replace(" ", "_")]


def _error(line, message):
    return pytest.UsageError(f"waives.txt:{line}: {message}")
