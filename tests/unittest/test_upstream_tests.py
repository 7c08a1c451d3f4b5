"""`scripts/upstream_tests.py` blames the overlay for what it alone breaks, and checks each waive."""

import runpy

import pytest

from tensorrt_llm_ext.overlay.plan import all_patches
from tests.harness import hosts, waives

compare = runpy.run_path(str(hosts.ROOT / "scripts/upstream_tests.py"))["compare"]
TEST = "unittest/a.py::test_b"


@pytest.mark.parametrize(
    ("with_overlay", "alone", "without_the_patch", "is_waived", "is_a_fault"),
    [
        ("passed", None, None, False, False),
        ("failed", "failed", None, False, False),
        ("failed", "passed", None, False, True),
        ("not reached", "passed", None, False, True),
        ("failed", "not reached", None, False, True),
        ("failed", "passed", "passed", True, False),
        ("failed", "passed", "failed", True, True),
        ("passed", None, None, True, True),
    ],
)
def test_verdicts(with_overlay, alone, without_the_patch, is_waived, is_a_fault):
    def run(only=None, overlay=True, disable=()):
        outcome = without_the_patch if disable == ("startup",) else with_overlay if overlay else alone
        return dict.fromkeys([f"{TEST}[1]"] if only is None else only, outcome)

    (verdict,) = compare(run, [waives.Waive(1, None, TEST, "startup: why")] * is_waived).values()
    assert verdict.isupper() == is_a_fault


def test_each_waive_names_a_patch():
    named = {waive.reason.partition(":")[0] for waive in waives.read(hosts.ROOT) if waive.is_upstreams}
    assert named and named <= {patch.name for patch in all_patches()}
