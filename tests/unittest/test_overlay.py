"""The patch machinery, on a toy package. The real patches are tested on upstream, in tests/integration."""

import asyncio
import functools
import importlib
import inspect
import subprocess
import sys
import textwrap
import weakref

import pytest

from tensorrt_llm_ext import settings, telemetry
from tensorrt_llm_ext.overlay import installer, ledger, plan
from tensorrt_llm_ext.overlay.needs import Needs
from tensorrt_llm_ext.patches.record import Finding, Patch, State
from tensorrt_llm_ext.seams import state
from tensorrt_llm_ext.seams.hooks import Hook, wraps
from tensorrt_llm_ext.seams.source import Site

TOY = """
class Engine:
    def add(self, left, right):
        return left + right + self.offset

    offset = 0

    async def wait(self):
        return 1

    @staticmethod
    def name():
        return "toy"
"""


ADD = Site("engine:Engine.add", ("left", "right"), ("offset",))


def seam(site, *order, plain=False):
    """A hook whose handlers change the result of the function at `site`."""
    hook = Hook(*order)

    @wraps(site, hook, plain=plain)
    def call(original, _, *args):
        return functools.reduce(lambda value, change: change(value), hook.handlers, original(*args))

    return hook


SUM = seam(ADD)


def doubling(name="double", hook=SUM, relies_on=(), change=lambda value: 2 * value, **fields):
    patch = Patch(name, "fault", "report", "never", **{"requires": (), "can_change_tokens": False, **fields})
    patch.on(hook)(change)
    patch.on(Hook(needs=relies_on))(None)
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
        "_ledger": ledger.Ledger(),
        "modules_of": lambda _: (),
        "_wanted": False,
        "_status": None,
    }.items():
        monkeypatch.setattr(installer, name, value)
    monkeypatch.setattr(ledger, "UPSTREAM", package)
    monkeypatch.setattr(state, "MAKERS", {Site("engine:Engine"): lambda _: []})

    def install(*patches, imported_first=False):
        needs = {patch.name: Needs() for patch in patches}
        for patch in patches:
            for hook, _ in patch.handlers:
                needs[patch.name].add(hook)
        for module in (installer, plan):
            monkeypatch.setattr(module, "needs_of", needs.get)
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


def test_handlers_share_one_wrapper_and_uninstall_restores_the_same_objects(overlay):
    naming = doubling("name", seam(Site("engine:Engine.name")), change=str.upper)
    engine = overlay(imported_first=True)
    before = dict(vars(engine))
    installer.uninstall()
    overlay(doubling(), doubling("again"), naming)
    assert (engine().add(1, 2), engine().name()) == (12, "TOY")
    assert vars(engine)["add"].__wrapped__ is before["add"]
    assert engine().ext is not (first := engine()).ext is first.ext
    installer.uninstall()
    assert dict(vars(engine)) == before


@pytest.mark.parametrize(
    ("order", "answer"), [(("add", "double"), 8), (("double", "add"), 7), (("double",), 7)]
)
def test_handlers_run_in_the_order_that_their_hook_gives(overlay, order, answer):
    hook = seam(ADD, *order)
    engine = overlay(doubling("add", hook, change=lambda value: value + 1), doubling("double", hook))
    assert engine().add(1, 2) == answer


@pytest.mark.parametrize("plain", [False, True])
def test_uninstall_keeps_what_another_library_has_added_since(overlay, plain):
    patch = doubling(hook=seam(ADD, plain=plain))
    engine = overlay(patch)
    ours = engine.add
    engine.add = lambda self, *args: -ours(self, *args)
    assert engine().add(1, 2) == -6
    installer.uninstall()
    assert engine().add(1, 2) == -3
    installer.install()
    assert engine().add(1, 2) == -6


def test_a_coroutine_function_stays_one(overlay):
    engine = overlay(doubling(hook=seam(Site("engine:Engine.wait")), change=lambda waiting: waiting))
    assert inspect.iscoroutinefunction(engine().wait)
    assert asyncio.run(engine().wait()) == 1


def test_a_plain_wrapper_can_be_held_weakly(overlay):
    engine = overlay(doubling(hook=seam(ADD, plain=True)))()
    assert weakref.WeakMethod(engine.add)()(1, 2) == 6


@pytest.mark.parametrize(
    ("site", "reason"),
    [
        (Site("engine:Engine.gone"), "engine:Engine.gone is missing"),
        (Site("nowhere:Engine"), "nowhere:Engine is missing"),
        (Site("engine:Engine.add", takes=("right", "left")), "does not take (right, left)"),
        (Site("engine:Engine.add", mentions=("scale",)), "does not use scale"),
    ],
)
def test_a_changed_seam_leaves_the_patch_and_its_dependents_off(overlay, caplog, site, reason):
    engine = overlay(doubling(relies_on=(site,)), doubling("dependent", requires=("double",)))
    assert engine().add(1, 2) == 3
    assert states() == {"double": State.UNSUPPORTED, "dependent": State.UNSUPPORTED}
    assert reason in installer.status()["double"].reason
    assert sum(reason in record.message for record in caplog.records) == 1


def test_a_patch_that_fails_halfway_sets_nothing_and_logs_the_traceback(overlay, monkeypatch, caplog):
    patch = doubling()
    patch.on(seam(Site("engine:Engine.name")))(str.upper)
    engine = overlay(imported_first=True)
    installer.uninstall()
    monkeypatch.delattr(engine, "name")  # still in the source, so only applying finds out
    overlay(patch)
    assert states() == {"double": State.UNSUPPORTED}
    assert "Traceback" in caplog.text
    assert engine().add(1, 2) == 3


@pytest.mark.parametrize(("uninstalled", "answer"), [(False, 6), (True, 3)])
def test_the_server_is_wrapped_only_once_something_imports_it(overlay, tmp_path, uninstalled, answer):
    (folder := tmp_path / installer.UPSTREAM / "serve").mkdir()
    (folder / "server.py").write_text(TOY)
    overlay(doubling("server", seam(Site("serve.server:Engine.add"))))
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
        overlay(doubling(), doubling("stale", relies_on=(Site("engine:Engine.gone"),)), imported_first=True)
    assert sys.modules[installer.UPSTREAM].Engine().add(1, 2) == 3


def test_disable_takes_dependents_with_it(overlay, monkeypatch):
    monkeypatch.setenv("TLLM_EXT_DISABLE", " double, ")
    overlay(doubling(), doubling("dependent", requires=("double",)), doubling("other"))
    assert states() == {"double": State.DISABLED, "dependent": State.DISABLED, "other": State.APPLIED}


def test_a_misspelt_name_in_disable_is_an_error(overlay, monkeypatch):
    monkeypatch.setenv("TLLM_EXT_DISABLE", "duoble")
    with pytest.raises(ValueError, match=r"no such patch: duoble.*double"):
        overlay(doubling())


@pytest.mark.parametrize(
    ("text", "value"),
    [*((on, True) for on in ("1", "true", "Yes", " ON ")), ("0", False), ("off", False), ("", False)],
)
def test_flags_are_read_alike(monkeypatch, text, value):
    for name in ("STRICT", "UNTESTED", "CHECK"):
        monkeypatch.setenv(f"TLLM_EXT_{name}", text)
    assert settings.read() == settings.Settings(frozenset(), value, value, value)


@pytest.mark.parametrize(
    ("name", "text"), [("STRICT", "ture"), *(("COMPILE_SECONDS", bad) for bad in ("3s", "0", "nan"))]
)
def test_a_bad_value_is_named(monkeypatch, name, text):
    monkeypatch.setenv(f"TLLM_EXT_{name}", text)
    with pytest.raises(ValueError, match=f"TLLM_EXT_{name} is '{text}', but must be"):
        settings.read()


def test_an_unknown_name_is_warned_of_but_not_one_that_was_released(monkeypatch, caplog):
    telemetry.warn_once.cache_clear()
    for name in ("STRIKT", "GRAPH_WIDTHS", "RIDE_WIDTHS"):
        monkeypatch.setenv(f"TLLM_EXT_{name}", "1")
    settings.read()
    assert caplog.messages == [
        "TLLM_EXT_STRIKT is no setting of tensorrt_llm_ext; did you mean TLLM_EXT_STRICT?"
    ]


def test_import_and_status_load_neither_torch_nor_tensorrt_llm():
    script = """
        import sys, tensorrt_llm_ext
        print(tensorrt_llm_ext.status())
        assert not {"torch", "tensorrt_llm", "transformers", "numpy"} & set(sys.modules)
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert any(line.split()[:2] == ["mixed_widths", "pending"] for line in done.stdout.splitlines())
