"""Imports point one way, from the hosts to the core; and types bite in every layer."""

import ast
import importlib.util
import re
import subprocess
import sys

import pytest

from tests.harness.hosts import ROOT

PACKAGE = ROOT / "tensorrt_llm_ext"
CORE = {
    "beams",
    "kernels",
    "processors",
    "prompts",
    "scheduling",
    "settings",
    "telemetry",
    "transfer",
    "vocabulary",
}


def imports_of(part):
    """What a part of the package imports, inside functions too: other parts, and top-level packages."""
    found = set()
    for path in [*PACKAGE.glob(f"{part}/**/*.py"), *PACKAGE.glob(f"{part}.py")]:
        package = ".".join(path.relative_to(ROOT).parent.parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                found.update(f"{base}.{alias.name}" for alias in node.names)
    assert found
    return {name.removeprefix(f"{PACKAGE.name}.").partition(".")[0] for name in found}


@pytest.mark.parametrize("part", sorted(CORE))
def test_the_core_imports_neither_host(part):
    outside = {path.stem for path in PACKAGE.iterdir()} - CORE
    assert not imports_of(part) & {*outside, "tensorrt_llm", "transformers"}


def test_the_layers_of_the_overlay_point_one_way():
    assert not imports_of("seams") & {"embedded", "overlay", "patches", "verify"}
    assert not imports_of("patches") & {"embedded", "overlay", "verify"}
    assert not imports_of("embedded") & {"seams", "overlay", "patches"}


@pytest.mark.parametrize("part", ["embedded", "overlay", "patches", "seams", "verify"])
def test_upstream_is_reached_only_through_the_seams_declared_names(part):
    assert "tensorrt_llm" not in imports_of(part)
    if part != "seams":
        assert not [
            path for path in PACKAGE.glob(f"{part}/**/*.py") if re.search(r"\bSite\([f\"]", path.read_text())
        ]


def test_each_function_has_one_wrapper_and_each_order_names_patches():
    from tensorrt_llm_ext.overlay.plan import all_patches
    from tensorrt_llm_ext.seams.hooks import Hook

    stems = {path.stem for path in PACKAGE.glob("seams/[!_]*.py")} - {"sampler"}
    modules = [importlib.import_module(f"{PACKAGE.name}.seams.{stem}") for stem in stems]
    hooks = [value for module in modules for value in vars(module).values() if isinstance(value, Hook)]
    wrappings = {wrapping for hook in hooks for wrapping in hook.wrappings}
    assert len({wrapping.site.target for wrapping in wrappings}) == len(wrappings) > 0
    assert {name for hook in hooks for name in hook.order} <= {patch.name for patch in all_patches()}


def test_few_parameters_outside_the_core_are_any():
    paths = [
        path
        for path in PACKAGE.rglob("*.py")
        if path.relative_to(PACKAGE).parts[0].removesuffix(".py") not in CORE
    ]
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    kinds = [ast.unparse(node.annotation) for node in nodes if isinstance(node, ast.arg) and node.annotation]
    assert sum(bool(re.search(r"\bAny\b", kind)) for kind in kinds) < 0.15 * len(kinds)


PLANTED = """
from tensorrt_llm_ext.patches.skipped_steps import PATCH
from tensorrt_llm_ext.seams import names, requests, schedule, no_such_module
from tensorrt_llm_ext.seams.engine import Executor, Request

@PATCH.on(schedule.VALIDATED)
def sound(executor: Executor, request: Request) -> None:
    requests.no_such_function(request)
    requests.end_with_error(executor, request)
    request.py_seq_slto = 1
    request.ext.serach = None
    print(names.NoSuchClass)

@PATCH.on(schedule.VALIDATED)
def takes_too_little(executor: Executor) -> None: ...
"""


def test_mypy_names_each_error_planted_in_a_patch(tmp_path):
    (tmp_path / "planted.py").write_text(PLANTED)
    command = [sys.executable, "-m", "mypy", str(tmp_path / "planted.py")]
    errors = [
        line
        for line in subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.splitlines()
        if ": error:" in line
    ]
    words = [
        "no_such_module",
        "no_such_function",
        '"message"',
        "py_seq_slto",
        "serach",
        "NoSuchClass",
        "Callable[[Executor], None]",
    ]
    assert len(errors) == len(words), errors
    assert all(word in error for word, error in zip(words, errors, strict=True)), errors
