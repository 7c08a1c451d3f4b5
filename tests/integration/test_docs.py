"""The manual's examples run, its links lead somewhere, and its tables list every patch and setting."""

import contextlib
import functools
import io
import re
import runpy
import tempfile

import pytest

from tensorrt_llm_ext.overlay.plan import all_patches
from tests.harness import models
from tests.harness.hosts import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    f"{page.name}-{index}": code
    for page in PAGES
    for index, code in enumerate(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    )
}
ON_TENSORRT_LLM = [
    name for name, code in EXAMPLES.items() if re.search(r"^from tensorrt_llm import", code, re.M)
]


def output_of(code):
    """Runs it as a script, so that the classes that it defines can be pickled."""
    with tempfile.NamedTemporaryFile("w") as script, contextlib.redirect_stdout(io.StringIO()) as output:
        print(code, file=script, flush=True)
        runpy.run_path(script.name, run_name="__main__")
    return output.getvalue()


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name not in ON_TENSORRT_LLM])
def test_example(name):
    assert bool(output_of(EXAMPLES[name]).strip()) == ("print(" in EXAMPLES[name])


def output_on_a_small_engine(llm, code, folder):
    """The default limits are a server's, and warm-up really runs them. So this swaps in small ones."""
    import tensorrt_llm

    with contextlib.ExitStack() as stack:

        def start(model, **arguments):
            limits = {"max_batch_size": 4, "max_num_tokens": 64, "max_seq_len": 96}
            return stack.enter_context(type(llm)(folder, **limits | arguments))

        stack.callback(functools.partial(setattr, tensorrt_llm, "LLM", tensorrt_llm.LLM))
        tensorrt_llm.LLM = start
        return output_of(code)


@pytest.mark.parametrize("name", ON_TENSORRT_LLM)
def test_example_on_tensorrt_llm(trtllm_host, engines, name):
    output = engines.get(trtllm_host).call(output_on_a_small_engine, EXAMPLES[name], models.path("llama"))
    assert bool(output.strip()) == ("print(" in EXAMPLES[name])


def test_what_scripts_run_shows(capsys):
    runpy.run_path(str(ROOT / "examples/mixed_widths.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert re.findall(r"width (\d)", output) == ["1", "2", "4"]
    assert len(re.findall(r"^ +-\d+\.\d\d ", output, re.MULTILINE)) == 7


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_table_of_patches_is_made_from_their_records():
    text = (ROOT / "docs/architecture.md").read_text()
    rows = [
        f"| `{patch.name}` | {', '.join(f'`{name}`' for name in patch.requires)} | {patch.fault} "
        f"| {patch.report} | {patch.remove_when} |"
        for patch in all_patches()
    ]
    assert "\n".join(rows) in text, "docs/architecture.md should hold:\n" + "\n".join(rows)


def test_the_readme_lists_every_page_and_setting():
    readme = PAGES[0].read_text()
    source = "".join(path.read_text() for path in ROOT.glob("tensorrt_llm_ext/**/*.py"))
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
    of_scripts = {"TLLM_EXT_PYTHON", "TLLM_EXT_TEST_DEADLINE"}
    assert [
        name for name in set(re.findall(r"TLLM_EXT_[A-Z_]+", source)) - of_scripts if name not in readme
    ] == []
