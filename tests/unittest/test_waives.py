import pytest

from tests.harness import hosts, waives

pytest_plugins = ["pytester"]

SAMPLE = """
import pytest

def test_plain(): pass

@pytest.mark.parametrize("size", [1, 2])
def test_sized(size): pass

@pytest.mark.covers("some_patch")
def test_of_a_patch(): pass

def helper(): pass
"""


@pytest.fixture
def run(pytester, monkeypatch):
    monkeypatch.setattr(waives, "platform_names", lambda: ["sm90", "nvidia_h100_80gb_hbm3"])
    monkeypatch.setattr(hosts, "present", lambda _: ["embedded"])
    pytester.makeini("[pytest]\nmarkers = covers")
    pytester.makepyfile(test_sample=SAMPLE, test_other="def test_other(): pass")

    def run(line, *arguments):
        pytester.path.joinpath("waives.txt").write_text(f"# a comment\n\n{line}\n")
        return pytester.runpytest_inprocess("-rs", *arguments, plugins=[waives])

    return run


@pytest.mark.parametrize(
    ("test", "skipped"),
    [
        ("test_sample.py::test_plain", 1),
        ("test_sample.py::test_sized", 2),
        ("test_sample.py::test_sized[2]", 1),
        ("test_other.py", 1),
        ("full:sm90/test_sample.py::test_plain", 1),
        ("full:H100/test_sample.py::test_plain", 1),
        ("full:H10/test_sample.py::test_plain", 0),
        ("full:sm100/test_sample.py::test_plain", 0),
    ],
)
def test_a_line_skips_what_it_names(run, test, skipped):
    result = run(f"{test} SKIP (https://example.com/bugs/1#c2)")
    result.assert_outcomes(passed=5 - skipped, skipped=skipped)
    assert ("waived: https://example.com/bugs/1#c2" in result.stdout.str()) == bool(skipped)


def test_a_case_of_an_absent_host_is_not_a_wrong_line(run):
    run("test_sample.py::test_sized[wheel-2] SKIP (flaky)").assert_outcomes(passed=5)


def test_run_waived_runs_them(run):
    run("test_sample.py::test_plain SKIP (flaky)", "--run-waived").assert_outcomes(passed=5)


@pytest.mark.parametrize("selection", ["test_other.py", "test_sample.py::test_sized[1]", "-ktest_plain"])
def test_a_waived_test_need_not_be_selected(run, selection):
    run("test_sample.py::test_sized[2] SKIP (flaky)", selection).assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("test_sample.py::test_plain", "reason"),
        ("test_sample.py::test_plain SKIP", "reason"),
        ("test_sample.py::test_plain SKIP ( )", "reason"),
        ("test_sample.py::test_plain SKIP # (in a comment)", "reason"),
        ("SKIP (no test)", "path::test"),
        ("test_gone.py::test_plain SKIP (why)", "names no test"),
        ("test_other.py::test_gone SKIP (why)", "names no test"),
        ("test_sample.py::test_pla SKIP (why)", "names no test"),
        ("test_sample.py::helper SKIP (why)", "names no test"),
        ("test_sample.py::test_sized[3] SKIP (why)", "names no test"),
        ("full:sm100/test_sample.py::test_gone SKIP (why)", "names no test"),
        ("test_sample.py SKIP (why)", "covers a patch"),
    ],
)
def test_a_wrong_line_fails_the_run(run, line, message):
    result = run(line, "test_sample.py", "--run-waived")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"*waives.txt:3: *{message}*"])
