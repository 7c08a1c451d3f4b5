"""`scripts/stage_upstream.py`, and the folders in `patches/` that it reads."""

import ast
import re
import subprocess
import textwrap

import isort
import pytest
import ruff
from yapf.yapflib.yapf_api import FormatCode

from scripts.upstreaming import draft, inline, pulls
from scripts.upstreaming.draft import Draft, StagingError
from scripts.upstreaming.pulls import PATCHES
from tensorrt_llm_ext import processors, prompts
from tensorrt_llm_ext.overlay.plan import Plan
from tensorrt_llm_ext.patches.record import State
from tensorrt_llm_ext.seams.source import Site, bound_by, has_staged_fix
from tensorrt_llm_ext.settings import Settings
from tests.harness import fork, hosts, sources
from tests.harness.fork import git, stage

needs_source = pytest.mark.skipif(not hosts.present(["fork"]), reason="needs TensorRT-LLM's source")
EXECUTOR = "tensorrt_llm/_torch/pyexecutor/py_executor.py"
NO_IDENTITY = {"GIT_CONFIG_GLOBAL": "/dev/null", "GIT_CONFIG_NOSYSTEM": "1"}


def titles(checkout):
    return git(checkout, "log", "--reverse", "--format=%s", "base..").splitlines()


def titles_of(*names):
    return [pull.title for name in names for pull in pulls.pulls_of(name)]


def snapshot(checkout):
    return git(checkout, "for-each-ref"), git(checkout, "status", "--porcelain", "--ignored")


@pytest.fixture
def checkout(tmp_path):
    """Upstream's source, with nothing staged and no identity."""
    git(tmp_path, "clone", "--quiet", "--shared", "--branch", "base", fork.root(), "checkout")
    git(tmp_path / "checkout", "config", "user.useConfigOnly", "true")
    git(tmp_path / "checkout", "switch", "--quiet", "--create", "work")
    return tmp_path / "checkout"


@pytest.fixture(scope="module")
def stager():
    return pulls.Stager(Draft(hosts.source_root() / "tensorrt_llm"))


@pytest.fixture(scope="module")
def staged(stager):
    return [name for name in pulls.chosen() if stager.found[name].state is State.APPLIED]


def trees(stager, *only):
    """Each commit of a run, and the tree after it."""
    tree = Draft(stager.tree.package)
    for commit in stager.commits(pulls.chosen(only)):
        tree = Draft(tree.package, tree.written | commit.files)
        yield commit, tree


@pytest.fixture(scope="module")
def run(stager):
    return list(trees(stager))


def test_each_patch_that_a_fork_needs_has_a_pull_request():
    wanted = {name for name, patch in PATCHES.items() if not patch.overlay_only}
    assert {path.parent.name for path in pulls.FOLDER.glob("*/PR.md")} == wanted
    for pull in (pull for name in wanted for pull in pulls.pulls_of(name)):
        assert re.match(r"\[(#\d+|None)\]\[(fix|feat|perf)\] ", pull.title)
        assert "Later versions:" in pull.message and f"/test_{pull.name}.py" in pull.message, pull.title


@needs_source
def test_a_whole_run_makes_each_patchs_commits_and_a_second_makes_none(staged):
    assert titles(fork.root()) == titles_of(*staged)
    before = snapshot(fork.root())
    done = stage(fork.root())
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("skipped,") == len(PATCHES)
    assert snapshot(fork.root()) == before


@needs_source
def test_the_fork_has_no_trace_of_the_overlay():
    """A comment that speaks of one is reworded in patches/wording.py."""
    added = git(fork.root(), "log", "--patch", "--unified=0", "--format=+%B", "base..")
    added = "\n".join(line for line in added.splitlines() if not line.startswith(("-", "@@")))
    machinery = r"tensorrt_llm_ext|meta_path|\bwrapt\b|\bPATCH\b|\bSite\(|SourceTree|\bHook\b|\.handlers\b"
    assert not re.findall(rf".*(?:{machinery}|(?i:upstream|overlay|\bseams?\b|\bpatches\b)).*", added)


@needs_source
def test_each_commit_has_what_it_imports_and_stays_small(run):
    for commit, tree in run:
        for path, text in commit.files.items():
            for module, name in staged_names_used(path.relative_to(tree.package.parent), text):
                nodes = ast.walk(tree.parse(module) or ast.Pass())
                defined = any(name in bound_by(node) for node in nodes) or module == "decoding.serving.names"
                assert defined or tree.file(f"{module}.{name}"), (commit.pull.title, path, name)
        assert 0 < commit.diff.count("\n+") < 1500, f"give {commit.pull.name} another part"
    for ours in (processors, prompts):
        exports = run[-1][1].find(f"decoding.{ours.__name__.partition('.')[2]}:__all__").value
        assert ast.literal_eval(exports) == ours.__all__, "a commit brings the names that its test imports"


def staged_names_used(path, text):
    """(module, name) for each import from the staged package, and each name read from such a module."""
    nodes, imported = list(ast.walk(ast.parse(text))), {}
    for node in (node for node in nodes if isinstance(node, ast.ImportFrom)):
        module = ".".join(filter(None, (*path.parts[: -node.level], node.module)))
        if module.startswith("tensorrt_llm.decoding"):
            imported |= {
                each.asname or each.name: (module.partition(".")[2], each.name) for each in node.names
            }
    yield from imported.values()
    for node in (node for node in nodes if isinstance(node, ast.Attribute)):
        if (found := imported.get(getattr(node.value, "id", ""))) and found[0] == "decoding.features":
            yield ".".join(found), node.attr


@needs_source
def test_the_overlay_knows_what_a_part_of_the_series_holds(run):
    last = {commit.patch: tree for commit, tree in run}
    for name in ("beam_sampler", "logits_processors"):
        found = Plan(last[name], [*PATCHES.values()], Settings()).status()
        assert set(found.named(State.ALREADY_UPSTREAM)) == set([*last][: [*last].index(name) + 1])
        barred = {"penalties", "guided_decoding", "request_fields"} if name == "logits_processors" else set()
        assert set(found.named(State.UNSUPPORTED)) == barred
    assert "stage it too" in found["penalties"].reason


@needs_source
def test_upstreams_formatters_and_linter_have_nothing_to_add(tmp_path):
    def changed(kind):
        return git(fork.root(), "diff", "--name-only", f"--diff-filter={kind}", "base").split()

    rules = ("--select=D,E,F,I,PLE,W", "--ignore=D1,D417", "--config=lint.pydocstyle.convention='google'")
    for command in (("format", "--diff"), ("check", *rules, "--config=lint.pycodestyle.max-line-length=120")):
        arguments = [ruff.find_ruff_bin(), *command, *draft.RUFF, *changed("A")]
        done = subprocess.run(arguments, cwd=fork.root(), capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    for name in changed("M"):
        assert isort.check_code(text := (fork.root() / name).read_text(), **draft.ISORT), name
        if name.endswith(("/base_worker.py", "/py_executor_creator.py")):  # yapf takes seconds a file
            assert FormatCode(text, style_config=draft.YAPF)[0] == text


@needs_source
@pytest.mark.parametrize("name", sorted(path.parent.name for path in pulls.FOLDER.glob("*/edits.py")))
def test_a_small_fix_is_a_few_lines_in_place(run, name):
    commit, after = next(each for each in run if each[0].patch == name)
    assert not commit.note, f"make patches/{name}/edits.py do what the patch does now, and set its PIN"
    assert has_staged_fix(after, name)
    parts = re.findall(
        r"^--- (\S+)\n\+\+\+ b/tensorrt_llm/.*\n((?:(?!--- ).*\n)*)", commit.diff, re.MULTILINE
    )
    assert all(old != "/dev/null" for old, _ in parts)
    assert 0 < sum(hunks.count("\n+") for _, hunks in parts) < 50


@needs_source
def test_a_patch_that_has_changed_since_its_edits_is_staged_as_it_is_now(stager, monkeypatch):
    monkeypatch.setattr(stager, "pin", lambda name: "another")
    ((commit, tree),) = trees(stager, "skipped_steps")
    assert "its pin is another" in commit.note
    assert tree.find("decoding.features.skipped_steps:note_skipped_steps")
    schedule = ast.unparse(tree.find("_torch.pyexecutor.py_executor:PyExecutor._schedule"))
    assert "skipped_steps.note_skipped_steps(self, " in schedule
    assert not tree.find("decoding.features.skipped_steps:case")


@needs_source
def test_only_brings_what_guards_a_feature_and_no_other_feature(stager):
    *_, (_, tree) = trees(stager, "mixed_widths")
    assert tree.file("decoding.features.admission") and tree.file("decoding.beams.inheritance")
    assert not tree.file("decoding.processors") and not tree.file("decoding.prompts")
    assert not tree.find("decoding.serving.state:RequestState.chain")
    *_, (_, tree) = trees(stager, "logits_processors")
    assert tree.find("decoding.processors:Ban") and tree.find("decoding.processors:Choice")
    assert not tree.file("decoding.processors.penalties") and not tree.file("decoding.processors.grammars")


@needs_source
def test_only_signoff_and_format_patch_then_the_rest(checkout, tmp_path):
    assert (
        "needs your name" in stage(checkout, "--only", "skipped_steps", "--signoff", env=NO_IDENTITY).stderr
    )
    assert titles(checkout) == []
    git(checkout, "config", "user.name", "Ada")
    git(checkout, "config", "user.email", "ada@localhost")
    done = stage(checkout, "--only", "beam_sampler", "--signoff", "--format-patch", tmp_path / "mails")
    assert done.returncode == 0, done.stderr
    first = titles(checkout)
    assert set(titles_of("pipeline_reuse", "skipped_steps", "beam_sampler")) <= set(first)
    assert set(titles_of("mixed_widths", "prompt_embeds")).isdisjoint(first)
    assert git(checkout, "log", "-1", "--format=%(trailers)") == "Signed-off-by: Ada <ada@localhost>"
    assert (git(checkout, "branch", "--show-current"), git(checkout, "status", "--porcelain")) == ("work", "")

    staged = git(checkout, "rev-parse", "HEAD^{tree}")
    git(checkout, "reset", "--hard", "base")
    git(checkout, "am", "--keep", *sorted((tmp_path / "mails").iterdir()))
    assert git(checkout, "rev-parse", "HEAD^{tree}") == staged
    assert titles(checkout) == first

    (checkout / EXECUTOR).write_text((checkout / EXECUTOR).read_text() + "# mine\n")
    git(checkout, "commit", "--all", "--message", "Mine")
    done = stage(checkout)
    assert done.returncode == 0, done.stderr
    assert sorted(titles(checkout)) == sorted(["Mine", *titles(fork.root())])
    assert git(checkout, "diff", "--numstat", git(fork.root(), "rev-parse", "HEAD")) == f"1\t0\t{EXECUTOR}"


@needs_source
def test_check_changes_nothing(checkout):
    before, staged = snapshot(checkout), ["openai_server"]
    done = stage(checkout, "--check", "--only", *staged)
    assert (done.returncode, done.stdout.count("can be staged")) == (0, len(titles_of(*staged)))
    assert snapshot(checkout) == before


@needs_source
@pytest.mark.parametrize("file", [EXECUTOR, "notes.txt"], ids=["changed", "untracked"])
def test_a_dirty_tree_is_refused(checkout, file):
    with (checkout / file).open("a") as text:
        text.write("# mine\n")
    before = snapshot(checkout)
    done = stage(checkout)
    assert done.returncode == 1
    assert "dirty" in done.stderr
    assert file in done.stderr
    assert snapshot(checkout) == before


@needs_source
def test_a_missing_anchor_of_a_late_patch_is_named_and_nothing_is_committed(checkout):
    path = checkout / EXECUTOR
    path.write_text(path.read_text().replace("def _can_queue(", "def _may_queue("))
    git(checkout, "commit", "--all", "--message", "Rename")
    before = snapshot(checkout)
    done = stage(checkout)
    assert done.returncode == 1
    assert re.search(r"\w+: missing anchor: \S*PyExecutor._can_queue", done.stderr)
    assert snapshot(checkout) == before


@needs_source
def test_the_august_2026_layout_can_be_staged_with_its_greedy_flag(tmp_path):
    copy = sources.august_2026(tmp_path)
    flag = (r"^class SampleStateTorch\(.*\n", r"\g<0>    single_step_greedy: bool\n")
    copy.replace(sources.EXECUTOR + "sampler/sampler.py", flag)
    *_, (_, tree) = trees(pulls.Stager(Draft(copy.package)))
    found = Plan(tree, [*PATCHES.values()], Settings()).status()
    assert set(found.named(State.ALREADY_UPSTREAM)) == {
        name for name in PATCHES if not PATCHES[name].overlay_only
    }
    shapes = tree.read(tree.file("decoding.serving.shapes")).decode()
    assert "context_requests_last_chunk" in shapes and "kind(scheduled_requests=" not in shapes


def test_a_patch_that_needs_an_earlier_form_is_refused():
    root = hosts.source_root()
    if not (package := root.with_name(f"{root.name}-1.2.0rc2") / "tensorrt_llm").is_dir():
        pytest.skip("needs the source of 1.2.0rc2")
    with pytest.raises(StagingError, match=r"missing anchor: \S+, in the form that it has in 1\.3"):
        list(trees(pulls.Stager(Draft(package)), "mixed_widths"))


def test_mistakes_on_the_command_line(tmp_path):
    assert "no such patch: beams" in stage(tmp_path, "--only", "beams").stderr
    assert "not a checkout of TensorRT-LLM" in stage(tmp_path).stderr
    # Inside another repository, the commits would land in that one.
    git(tmp_path, "init", "--quiet")
    git(tmp_path, "commit", "--allow-empty", "--message", "Something else")
    (tmp_path / "vendored/tensorrt_llm/_torch/pyexecutor").mkdir(parents=True)
    assert "not the top of a git checkout" in stage(tmp_path / "vendored").stderr


TOY = '''\
import os


class Engine:
    def step(self, size):
        """Words."""
        # Count them.
        total = count(
            size)
        if total > self.limit:
            log(total)
        if total < 0:
            log(size)
        return 2 * total
'''
STEP, LIMIT, COUNT = "engine:Engine.step", (ast.If, "limit"), (ast.Assign, "count")


def toy(tmp_path):
    (tmp_path / "engine.py").write_text(TOY)
    return Draft(tmp_path)


@pytest.mark.parametrize(
    ("edit", "old", "new"),
    [
        (("edit", None, "size += 1\n"), "# Count them.\n", "size += 1\n# Count them.\n"),
        (("edit", LIMIT, "...\npass\n"), "    log(total)\n", "    log(total)\npass\n"),
        (
            ("edit", (ast.Return,), "with os:\n    ...\n"),
            "return 2 * total\n",
            "with os:\n    return 2 * total\n",
        ),
        (
            ("move", COUNT, LIMIT, "Later."),
            "# Count them.\ntotal = count(\n    size)\nif total > self.limit:\n    log(total)\n",
            "if total > self.limit:\n    log(total)\n# Later.\n# Count them.\ntotal = count(\n    size)\n",
        ),
    ],
)
def test_an_edit_changes_its_own_lines_and_no_others(tmp_path, edit, old, new):
    expected = TOY.replace(textwrap.indent(old, " " * 8), textwrap.indent(new, " " * 8))
    getattr(tree := toy(tmp_path), edit[0])(STEP, *edit[1:])
    assert tree.written[tmp_path / "engine.py"] == expected != (tmp_path / "engine.py").read_text()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (("need", "engine:Engine.stop"), "missing anchor: engine:Engine.stop"),
        (("edit", STEP, (ast.If, "size"), "...\n"), r"missing anchor: If\(size\)"),
        (("edit", STEP, (ast.If, "total"), "...\n"), r"ambiguous anchor: If\(total\)"),
        (("edit", STEP, None, "print(batch)\n"), "missing anchor: batch in engine:Engine.step"),
        (("move", STEP, LIMIT, COUNT, "Later."), "missing anchor: the order"),
    ],
)
def test_an_edit_that_does_not_fit_says_why(tmp_path, edit, message):
    with pytest.raises(StagingError, match=message):
        getattr(toy(tmp_path), edit[0])(*edit[1:])


@pytest.mark.parametrize(
    ("body", "result", "logged", "is_split"),
    [
        ("tell(TWO, amount); return step(amount + 1)", 8, [3, -3, 4], False),
        ("found = step(*args); tell(TWO, found); tell(NONE, found); return found", 6, [3, 6, -6], False),
        ("for each in TWO.handlers:\n        each(amount)\n    return step(amount)", 6, [3, -3, 3], False),
        ("with within(NONE, amount):\n        return step(amount)", 6, [3], False),
        ("total = 7; found = step(amount); tell(TWO, total); return found", 6, [3, 7, -7], True),
        (
            "try:\n        return step(amount)\n    finally:\n        tell(TWO, engine.limit)",
            6,
            [3, 1, -1],
            True,
        ),
        ("return step(amount) + step(1)", 8, [3], True),
    ],
)
def test_a_function_does_what_its_wrapper_did(tmp_path, body, result, logged, is_split):
    tree, text = toy(tmp_path), f"def wrapper(step, engine, amount, *args):\n    {body}\n"
    wrapper = inline.direct(
        ast.parse(text).body[0], draft.lines_of(text), {"TWO": ("log", "negate"), "NONE": ()}
    )
    tree.splice("engine", inline.splices(tree, Site(STEP), inline.fitted(wrapper, tree.find(STEP))))
    calls, code = [], tree.written[tmp_path / "engine.py"]
    exec(code, names := {"count": int, "log": calls.append, "negate": lambda value: calls.append(-value)})
    names["Engine"].limit = 1
    assert (names["Engine"]().step(3), calls, "_step_impl" in code) == (result, logged, is_split)
    assert names["Engine"].step.__doc__ == "Words."
