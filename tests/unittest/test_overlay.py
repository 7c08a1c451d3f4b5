"""The patch machinery, on a toy package. The real patches are tested on upstream, in tests/integration."""

import importlib
import subprocess
import sys
import textwrap

import pytest

from tensorrt_llm_ext.overlay import Finding, Patch, Seam, State, installer
from tensorrt_llm_ext.overlay.ledger import Ledger
from tensorrt_llm_ext.overlay.tested import Comparison

TOY = """
class Engine:
    def add(self, left, right):
        return left + right + self.offset

    offset = 0

    @staticmethod
    def name():
        return "toy"
"""


def doubling(name="double", **fields):
    patch = Patch(name, "fault", "report", "never", **fields)
    patch.wraps("engine:Engine.add", ("left", "right"), ("offset",))(
        lambda original, *args: 2 * original(*args)
    )
    return patch


@pytest.fixture
def overlay(tmp_path, monkeypatch):
    """Installs the given patches over a package that is not imported yet, and returns its name."""
    package = f"toy_{tmp_path.name}"
    (tmp_path / package).mkdir()
    (tmp_path / package / "__init__.py").write_text("from .engine import Engine")
    (tmp_path / package / "engine.py").write_text(TOY)
    monkeypatch.syspath_prepend(tmp_path)
    for name, value in {
        "UPSTREAM": package,
        "_ledger": Ledger(package),
        "_wanted": False,
        "_status": None,
    }.items():
        monkeypatch.setattr(installer, name, value)

    def install(*patches, imported_first=False):
        monkeypatch.setattr(installer, "all_patches", lambda: list(patches))
        if imported_first:
            __import__(package)
        installer.install()
        return __import__(package).Engine

    return install


def states():
    return {name: finding.state for name, finding in installer.status().items()}


@pytest.mark.parametrize("imported_first", [False, True])
def test_applies_once_in_either_import_order_and_undoes(overlay, imported_first):
    engine = overlay(doubling(), imported_first=imported_first)
    installer.install()
    assert engine().add(1, 2) == 6
    assert states() == {"double": State.APPLIED}
    installer.uninstall()
    assert engine().add(1, 2) == 3
    installer.install()
    assert engine().add(1, 2) == 6


def test_wrappers_stack_and_uninstall_restores_the_same_objects(overlay):
    naming = Patch("name", "fault", "report", "never")
    naming.wraps("engine:Engine.name")(lambda original: original().upper())
    engine = overlay(imported_first=True)
    before = dict(vars(engine))
    installer.uninstall()
    overlay(doubling(), doubling("again"), naming)
    assert (engine().add(1, 2), engine().name()) == (12, "TOY")
    installer.uninstall()
    assert dict(vars(engine)) == before


@pytest.mark.parametrize(
    ("seam", "reason"),
    [
        (Seam("engine:Engine.gone"), "engine:Engine.gone is missing"),
        (Seam("nowhere:Engine"), "nowhere:Engine is missing"),
        (Seam("engine:Engine.add", takes=("right", "left")), "does not take (right, left)"),
        (Seam("engine:Engine.add", mentions=("scale",)), "does not use scale"),
    ],
)
def test_a_changed_seam_leaves_the_patch_and_its_dependents_off(overlay, caplog, seam, reason):
    engine = overlay(doubling(relies_on=(seam,)), doubling("dependent", requires=("double",)))
    assert engine().add(1, 2) == 3
    assert states() == {"double": State.UNSUPPORTED, "dependent": State.UNSUPPORTED}
    assert reason in installer.status()["double"].reason
    assert sum(reason in record.message for record in caplog.records) == 1


def test_a_patch_that_fails_halfway_sets_nothing(overlay, monkeypatch):
    patch = doubling()
    patch.wraps("engine:Engine.name")(lambda original: original())
    engine = overlay(imported_first=True)
    installer.uninstall()
    monkeypatch.delattr(engine, "name")  # still in the source, so only applying finds out
    overlay(patch)
    assert states() == {"double": State.UNSUPPORTED}
    assert engine().add(1, 2) == 3


@pytest.mark.parametrize(("uninstalled", "answer"), [(False, 6), (True, 3)])
def test_the_server_is_wrapped_only_once_something_imports_it(overlay, tmp_path, uninstalled, answer):
    (folder := tmp_path / installer.UPSTREAM / "serve").mkdir()
    (folder / "server.py").write_text(TOY)
    patch = Patch("server", "fault", "report", "never")
    patch.wraps("serve.server:Engine.add")(lambda original, *args: 2 * original(*args))
    overlay(patch)
    assert states() == {"server": State.APPLIED}
    name = f"{installer.UPSTREAM}.serve.server"
    assert name not in sys.modules
    if uninstalled:
        installer.uninstall()
    engine = importlib.import_module(name).Engine
    assert engine().add(1, 2) == answer
    installer.uninstall()
    assert engine().add(1, 2) == 3


def test_a_fault_fixed_upstream_satisfies_its_dependents(overlay):
    fixed = doubling(probe=lambda tree: Finding(State.ALREADY_UPSTREAM))
    engine = overlay(fixed, doubling("dependent", requires=("double",)))
    assert states() == {"double": State.ALREADY_UPSTREAM, "dependent": State.APPLIED}
    assert engine().add(1, 2) == 6


def test_strict_makes_unsupported_an_error_and_undoes_the_rest(overlay, monkeypatch):
    monkeypatch.setenv("TLLM_EXT_STRICT", "1")
    with pytest.raises(RuntimeError, match=r"engine:Engine\.gone is missing"):
        overlay(doubling(), doubling("stale", relies_on=(Seam("engine:Engine.gone"),)), imported_first=True)
    assert sys.modules[installer.UPSTREAM].Engine().add(1, 2) == 3


def test_disable_takes_dependents_with_it(overlay, monkeypatch):
    monkeypatch.setenv("TLLM_EXT_DISABLE", " double, ")
    overlay(doubling(), doubling("dependent", requires=("double",)), doubling("other"))
    assert states() == {"double": State.DISABLED, "dependent": State.DISABLED, "other": State.APPLIED}


def test_a_misspelt_name_in_disable_is_an_error(overlay, monkeypatch):
    monkeypatch.setenv("TLLM_EXT_DISABLE", "duoble")
    with pytest.raises(ValueError, match=r"no such patch: duoble.*double"):
        overlay(doubling())


def test_an_untested_patch_applies_only_on_request_and_then_warns(overlay, monkeypatch, caplog):
    monkeypatch.setattr(Comparison, "changed_functions", lambda *_: ["engine:Engine.add"])
    assert overlay(doubling())().add(1, 2) == 3
    assert "TLLM_EXT_UNTESTED=1" in caplog.text
    installer.uninstall()
    monkeypatch.setenv("TLLM_EXT_UNTESTED", "1")
    assert overlay(doubling())().add(1, 2) == 6
    assert "never run on" in caplog.messages[-1]
    assert "verify" in caplog.messages[-1]


def test_import_and_status_load_neither_torch_nor_tensorrt_llm():
    script = """
        import sys, tensorrt_llm_ext
        print(tensorrt_llm_ext.status())
        assert not {"torch", "tensorrt_llm", "transformers", "numpy"} & set(sys.modules)
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert any(line.split()[:2] == ["mixed_widths", "pending"] for line in done.stdout.splitlines())
