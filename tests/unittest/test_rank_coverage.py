"""Every patch has a TP2 and a PP2 test: one marked `covers(name)` that takes the `ranks` fixture."""

import importlib
import inspect
import pkgutil

import pytest

from tensorrt_llm_ext.overlay.plan import all_patches
from tests import integration
from tests.conftest import DEFAULT_RANKS

PATCHES = [patch.name for patch in all_patches()]


def coverage_of(function, module_marks=()):
    """The (patch, layout) pairs that a test function runs."""
    marks = [*getattr(function, "pytestmark", []), *module_marks]
    takes_ranks = "ranks" in inspect.signature(function).parameters
    if not takes_ranks or any(mark.name in ("skip", "xfail") for mark in marks):
        return set()
    chosen = [mark.args[1] for mark in marks if mark.name == "parametrize" and mark.args[0] == "ranks"]
    patches = [patch for mark in marks if mark.name == "covers" for patch in mark.args]
    return {(patch, layout) for patch in patches for layout in (chosen[0] if chosen else DEFAULT_RANKS)}


@pytest.fixture(scope="module")
def covered():
    pairs = set()
    for file in pkgutil.iter_modules(integration.__path__):
        if file.name.startswith("test_"):
            module = importlib.import_module(f"{integration.__name__}.{file.name}")
            marks = getattr(module, "pytestmark", [])
            for name, function in inspect.getmembers(module, inspect.isfunction):
                if name.startswith("test"):
                    pairs |= coverage_of(function, marks if isinstance(marks, list) else [marks])
    return pairs


@pytest.mark.parametrize("layout", ["tp2", "pp2"])
@pytest.mark.parametrize("patch", PATCHES)
def test_each_patch_is_tested_on_two_ranks(covered, patch, layout):
    assert (patch, layout) in covered, f'no {layout} test in tests/integration is marked covers("{patch}")'


def test_marks_name_real_patches(covered):
    assert {patch for patch, _ in covered} <= set(PATCHES)


def test_only_a_test_that_runs_a_layout_counts_for_it():
    covers = pytest.mark.covers("a")
    only_pp2 = pytest.mark.parametrize("ranks", ["pp2"], indirect=True)

    def on_ranks():
        def test(ranks): ...

        return test

    def on_one_rank(engines): ...

    assert coverage_of(covers(on_ranks())) == {("a", "tp2"), ("a", "pp2")}
    assert coverage_of(covers(only_pp2(on_ranks()))) == {("a", "pp2")}
    assert coverage_of(covers(pytest.mark.skip(on_ranks()))) == set()
    assert coverage_of(covers(on_one_rank)) == set()
    assert coverage_of(on_ranks()) == set()
