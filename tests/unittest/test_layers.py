"""Imports point one way: from the hosts to the core."""

import ast
import importlib.util

import pytest

from tests.harness.hosts import ROOT

PACKAGE = ROOT / "tensorrt_llm_ext"
CORE = {"beams", "kernels", "processors", "prompts", "scheduling", "telemetry", "transfer", "vocabulary"}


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


def test_the_hosts_do_not_import_each_other():
    assert "tensorrt_llm" in imports_of("trtllm")
    assert not imports_of("trtllm") & {"embedded", "overlay", "patches"}
    assert not imports_of("embedded") & {"trtllm", "tensorrt_llm", "overlay", "patches"}
