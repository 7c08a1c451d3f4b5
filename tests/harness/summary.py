"""A pytest plugin: counts per host, what is absent, and `--require-host`."""

from collections import Counter, defaultdict

import pytest

from . import hosts

_counts = defaultdict(Counter)


def pytest_addoption(parser):
    parser.addoption(
        "--require-host", action="append", default=[], choices=hosts.HOSTS, help="fail if this host is absent"
    )
    parser.addoption(
        "--host", action="append", choices=hosts.HOSTS, help="run the integration tests on it alone"
    )


def pytest_configure(config):
    for host in config.getoption("require_host"):
        if reason := hosts.why_absent(host):
            raise pytest.UsageError(f"the host '{host}' is required but absent: {reason}")


def pytest_itemcollected(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    host = params.get("host", params.get("trtllm_host"))
    item.user_properties.append(("host", host if isinstance(host, str) else "no host"))


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        _counts[dict(report.user_properties).get("host", "no host")][report.outcome] += 1


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("hosts")
    for host in (*hosts.HOSTS, "no host"):
        reason = hosts.why_absent(host)
        counts = ", ".join(
            f"{_counts[host][outcome]} {outcome}" for outcome in ("passed", "failed", "skipped")
        )
        terminalreporter.write_line(f"{host} host is absent: {reason}" if reason else f"{host} -> {counts}")
    if not any(_counts[host]["passed"] for host in hosts.TRTLLM_HOSTS):
        terminalreporter.write_line(
            "No patch was tested: nothing ran on TensorRT-LLM.", yellow=True, bold=True
        )
