"""What the suite says of absent hosts, and its warm interpreters."""

import signal

import pytest

from tests.harness.processes import run_python
from tests.standin.handover import SERVER


@pytest.mark.parametrize(
    ("options", "code", "words"),
    [([], 0, "No patch was tested"), (["--require-host", "source"], 4, "'source' is required but absent")],
)
def test_a_run_without_the_source_says_so(tmp_path, options, code, words):
    arguments = ["-m", "pytest", "-p", "no:cacheprovider", "tests/unittest/test_row_budget.py", *options]
    found, output = run_python("source", arguments, env={"TRTLLM_SOURCE": str(tmp_path)})
    assert (found, words in output) == (code, True), output


@pytest.mark.parametrize(
    ("ending", "code"), [("sys.exit(3)", 3), ("1 / 0", 1), ("os.abort()", -signal.SIGABRT)]
)
def test_an_interpreter_keeps_its_arguments_environment_and_exit_code(ending, code):
    script = f"import os, sys; print(sys.argv[1], os.environ['GREETING']); {ending}"
    found, output = run_python("source", ["-c", script, "good"], env={"GREETING": "day"})
    assert (found, output.splitlines()[0]) == (code, "good day")


def test_a_lost_server_is_a_failure(tmp_path):
    code, output = run_python("source", ["-c", "print('ran')"], env={SERVER: str(tmp_path / "absent")})
    assert (code, "ran" in output.split()) == (1, False)
