"""The manual's examples print what it shows, its links work, and it lists every patch and setting."""

import contextlib
import functools
import io
import re
import runpy
import shlex
import sys
import tempfile

import pytest

from tensorrt_llm_ext.cli import main
from tensorrt_llm_ext.overlay.plan import all_patches
from tests.harness import models
from tests.harness.hosts import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
#: Code, and the block after it if that shows its output.
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)
EXAMPLES = {
    f"{page.name}-{index}": example
    for page in PAGES
    for index, example in enumerate(EXAMPLE.findall(page.read_text()))
}
ON_TENSORRT_LLM = [name for name, (code, _) in EXAMPLES.items() if "\nfrom tensorrt_llm import" in code]


def output_of(code):
    """Runs it as a script, so that the classes that it defines can be pickled."""
    with tempfile.NamedTemporaryFile("w") as script, contextlib.redirect_stdout(io.StringIO()) as output:
        print(code, file=script, flush=True)
        runpy.run_path(script.name, run_name="__main__")
    return output.getvalue()


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name not in ON_TENSORRT_LLM])
def test_example(name):
    code, shown = EXAMPLES[name]
    assert output_of(code) == shown


def output_on_a_small_engine(llm, code, folder):
    """The default limits are a server's, and warm-up really runs them. So this swaps in small ones."""
    import tensorrt_llm

    with contextlib.ExitStack() as stack:

        def start(model, **arguments):
            limits = {"max_batch_size": 2, "max_num_tokens": 16, "max_seq_len": 32, "cuda_graph_config": None}
            cache = {"kv_cache_config": {"max_tokens": 512}}
            with contextlib.redirect_stdout(sys.stderr):  # TensorRT-LLM prints as it loads
                return stack.enter_context(type(llm)(folder, **limits | cache | arguments))

        stack.callback(functools.partial(setattr, tensorrt_llm, "LLM", tensorrt_llm.LLM))
        tensorrt_llm.LLM = start
        return output_of(code)


@pytest.mark.parametrize("name", ON_TENSORRT_LLM)
def test_example_on_tensorrt_llm(trtllm_host, engines, name):
    code, shown = EXAMPLES[name]
    engine = engines.get(trtllm_host, env={"STANDIN_MEMORY_GIB": "2"})
    assert engine.call(output_on_a_small_engine, code, models.path("smollm2")) == shown


def test_the_generate_command_prints_what_is_shown(capsys):
    page = (ROOT / "docs/embedded.md").read_text().replace("\\\n", "")
    arguments, shown = re.search(r"\$ python -m tensorrt_llm_ext (.*?)\n(.*?)```", page, re.DOTALL).groups()
    assert main(shlex.split(arguments)) == 0

    def rounded(text):
        return re.sub(r"(?<=\.\d\d)\d+", "", text)

    assert rounded(capsys.readouterr().out) == rounded(shown)


def test_what_scripts_run_shows(capsys):
    runpy.run_path(str(ROOT / "examples/mixed_widths.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert re.findall(r"width (\d)", output) == ["1", "2", "4"]
    assert len(re.findall(r"^ +-\d+\.\d\d ", output, re.MULTILINE)) == 7


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{path}#{anchor}"


def test_the_table_of_changes_names_every_patch():
    table = PAGES[0].read_text().partition("## What the import changes")[2]
    assert [patch.name for patch in all_patches() if f"`{patch.name}`" not in table] == []


def test_every_page_and_setting_is_listed():
    readme, settings = PAGES[0].read_text(), (ROOT / "docs/operating.md").read_text()
    source = "".join(path.read_text() for path in ROOT.glob("tensorrt_llm_ext/**/*.py"))
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
    internal = {"TLLM_EXT_PYTHON", "TLLM_EXT_TEST_DEADLINE", "TLLM_EXT_WITHDRAWN"}
    assert [
        name for name in set(re.findall(r"TLLM_EXT_[A-Z_]+", source)) - internal if name not in settings
    ] == []
