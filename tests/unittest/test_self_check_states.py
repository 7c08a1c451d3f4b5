"""Which sources get the start-up check, and what `status` says of them. Nothing here imports TensorRT-LLM."""

import runpy
import shutil

import pytest

from scripts.record_upstream import record
from tensorrt_llm_ext import cli
from tensorrt_llm_ext.patches import self_check
from tensorrt_llm_ext.patches.record import State
from tensorrt_llm_ext.patches.self_check import PATCH, TESTED, digest
from tensorrt_llm_ext.seams.source import SourceTree
from tests.harness import hosts, sources

pytestmark = pytest.mark.skipif(not hosts.present(["source"]), reason="needs TensorRT-LLM's source")


@pytest.fixture
def copy(tmp_path, monkeypatch):
    monkeypatch.delenv("TLLM_EXT_SELF_CHECK", raising=False)
    return sources.Copy(tmp_path)


def status(copy, capsys):
    return cli.main(["status", "--source", str(copy.root)]), capsys.readouterr().out


@pytest.mark.parametrize("file", ["bindings.cpython-312-x86_64-linux-gnu.so", "_torch/pyexecutor/new.py"])
def test_only_the_very_source_that_has_run_goes_unchecked(copy, file, monkeypatch):
    tree = SourceTree(copy.package)
    assert TESTED.get(digest(tree)) == hosts.source_version(), "see scripts/record_upstream.py"
    assert PATCH.probe(tree).state is State.NOT_NEEDED
    copy.write(file, "#")
    assert PATCH.probe(tree) is None
    monkeypatch.setenv("TLLM_EXT_UNTESTED", "1")
    assert PATCH.probe(tree).state is State.DISABLED


def test_a_new_source_is_recorded_once(copy, tmp_path):
    module = shutil.copyfile(self_check.__file__, tmp_path / "recorded.py")
    copy.write("_torch/pyexecutor/new.py", "#")
    record(copy.package, module)
    text = module.read_text()
    record(copy.package, module)
    assert module.read_text() == text
    recorded = runpy.run_path(str(module), run_name=f"{self_check.__name__}.recorded")["TESTED"]
    assert recorded == TESTED | {digest(SourceTree(copy.package)): hosts.source_version()}


def test_where_the_check_cannot_run_the_features_are_off_unless_forced(copy, capsys, monkeypatch):
    copy.replace("llmapi/mpi_session.py", (r"\bis_comm_session\b", "renamed"))
    code, text = status(copy, capsys)
    assert code == 1 and text.startswith("Does not work:\n  mixed beam widths")
    assert "TLLM_EXT_UNTESTED=1" in text.splitlines()[1] and "is_comm_session" not in text

    monkeypatch.setenv("TLLM_EXT_UNTESTED", "1")
    code, text = status(copy, capsys)
    assert code == 0 and text.startswith("Works:\n  mixed beam widths") and "Nothing checks these" in text
