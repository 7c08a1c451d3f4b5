"""`scripts/stage_upstream.py`, and the folders in `patches/` that it reads."""

import ast
import dataclasses
import re
import textwrap

import pytest

from scripts.upstreaming import edits, pulls
from scripts.upstreaming.draft import Draft, StagingError
from tensorrt_llm_ext.overlay import SourceTree, State
from tensorrt_llm_ext.overlay.plan import Plan, all_patches
from tensorrt_llm_ext.overlay.source import bound_by
from tests.harness import fork, hosts, sources
from tests.harness.fork import git, stage

needs_source = pytest.mark.skipif(not hosts.present(["fork"]), reason="needs TensorRT-LLM's source")
PATCHES = {patch.name: patch for patch in all_patches()}
STAGED = [name for name in PATCHES if name not in ("worker_startup", "single_step_greedy")]
EXECUTOR = "tensorrt_llm/_torch/pyexecutor/py_executor.py"
NO_IDENTITY = {"GIT_CONFIG_GLOBAL": "/dev/null", "GIT_CONFIG_NOSYSTEM": "1"}


def titles(checkout):
    return git(checkout, "log", "--reverse", "--format=%s", "base..").splitlines()


def titles_of(*names):
    return [pulls.Pull(PATCHES[name]).title for name in names]


def snapshot(checkout):
    return git(checkout, "for-each-ref"), git(checkout, "status", "--porcelain", "--ignored")


@pytest.fixture
def checkout(tmp_path):
    """Upstream's source, with nothing staged and no identity."""
    git(tmp_path, "clone", "--quiet", "--shared", "--branch", "base", fork.root(), "checkout")
    git(tmp_path / "checkout", "config", "user.useConfigOnly", "true")
    git(tmp_path / "checkout", "switch", "--quiet", "--create", "work")
    return tmp_path / "checkout"


@pytest.mark.parametrize("name", PATCHES)
def test_each_patch_has_its_text_a_test_and_edits_that_match_its_wrappers(name):
    pull = pulls.Pull(PATCHES[name])
    assert re.fullmatch(r"\[(None|#\d+)\]\[(fix|feat|chore)\] .{10,}", pull.title)
    assert re.findall(r"^(.*):$", pull.message, re.MULTILINE) == ["Root cause", "Fix", "Test plan"]
    assert "def test_" in (pull.folder / "test.py").read_text()
    assert not pull.stale(), f"make patches/{name}/edits.py do what these wrappers do now, and set their pins"


@needs_source
def test_a_wrapper_that_has_changed_is_staged_as_it_is_now():
    pull, draft = pulls.Pull(PATCHES["penalties"]), Draft(hosts.source_root() / "tensorrt_llm")
    pull.in_place = [dataclasses.replace(entry, pin="old") for entry in pull.in_place]
    assert set(pull.stale()) == {"prepare_sampling_params", "enqueue_request"}
    pull.apply(draft)
    assert edits.is_decorated(draft, "executor.base_worker:BaseWorker._enqueue_request")
    assert "with_penalties" in ast.unparse(draft.find("decoding.decorators.penalties:enqueue_request"))


def test_no_folder_outlives_its_patch():
    assert {path.parent.name for path in pulls.FOLDER.glob("*/PR.md")} == set(PATCHES)


@needs_source
def test_a_whole_run_makes_one_commit_per_patch_and_a_second_makes_none():
    assert titles(fork.root()) == titles_of(*STAGED)
    before = snapshot(fork.root())
    done = stage(fork.root())
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("skipped,") == len(PATCHES)
    assert snapshot(fork.root()) == before


@needs_source
def test_the_fork_has_no_trace_of_the_overlay():
    added = git(fork.root(), "log", "--patch", "--unified=0", "base..")
    assert not re.findall(r"tensorrt_llm_ext|meta_path|\bwrapt\b|sys\.modules|PATCH\b", added)


@needs_source
def test_each_commit_has_what_it_imports_and_leaves_the_rest_to_the_overlay():
    tree = Draft(hosts.source_root() / "tensorrt_llm")
    commits = list(pulls.commits(tree, list(PATCHES.values()), pulls.states(tree)))
    for commit in commits:
        for path, text in commit.files.items():
            if path.is_relative_to(tree.package):
                for module, name in staged_names_used(path.relative_to(tree.package), text):
                    body = getattr(commit.result.parse(module), "body", ())
                    defined = any(name in bound_by(node) for node in body)
                    assert defined or commit.result.file(f"{module}.{name}"), (commit.pull.title, path, name)
    found = Plan(commits[len(commits) // 2].result, all_patches(), set(), untested=False).status()
    assert found.named(State.ALREADY_UPSTREAM) == STAGED[: len(commits) // 2 + 1]
    assert not found.named(State.UNSUPPORTED), "run scripts/record_upstream.py"


def staged_names_used(path, text):
    """(module, name) for each import from the staged package, and each `serving.module.name`."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom):
            package = ("tensorrt_llm", *path.parts)[: -node.level] if node.level else ()
            module = ".".join(filter(None, (*package, node.module))).partition(".")[2]
            if module.startswith("decoding"):
                yield from ((module, alias.name) for alias in node.names)
    yield from (
        (f"decoding.serving.{module}", name)
        for module, name in re.findall(r"\bserving\.(\w+)\.(\w+)", text.decode())
    )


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
    assert titles(checkout) == titles_of("pipeline_reuse", "skipped_steps", "beam_sampler")
    assert git(checkout, "log", "-1", "--format=%(trailers)") == "Signed-off-by: Ada <ada@localhost>"
    assert (git(checkout, "branch", "--show-current"), git(checkout, "status", "--porcelain")) == ("work", "")

    staged = git(checkout, "rev-parse", "HEAD^{tree}")
    git(checkout, "reset", "--hard", "base")
    git(checkout, "am", "--keep", *sorted((tmp_path / "mails").iterdir()))
    assert git(checkout, "rev-parse", "HEAD^{tree}") == staged
    assert titles(checkout) == titles_of("pipeline_reuse", "skipped_steps", "beam_sampler")

    assert stage(checkout).returncode == 0
    assert sorted(titles(checkout)) == sorted(titles_of(*STAGED))


@needs_source
def test_check_changes_nothing_and_a_small_fix_is_small(checkout):
    before = snapshot(checkout)
    done = stage(checkout, "--check")
    assert (done.returncode, done.stdout.count("can be staged")) == (0, len(STAGED))
    assert snapshot(checkout) == before

    assert stage(checkout, "--only", "skipped_steps", env=NO_IDENTITY).returncode == 0
    added, removed, file = git(checkout, "diff", "--numstat", "base", "--", "tensorrt_llm").split()
    assert file == EXECUTOR
    assert int(added) + int(removed) < 30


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
    for options in ([], ["--check"]):
        done = stage(checkout, *options)
        assert done.returncode == 1
        assert re.search(r"launch_guards: missing anchor: \S*PyExecutor._can_queue", done.stderr)
    assert snapshot(checkout) == before


@needs_source
def test_the_august_2026_layout_can_be_staged_with_its_greedy_flag(tmp_path):
    copy = sources.august_2026(tmp_path)
    flag = (r"^class SampleStateTorch\(.*\n", r"\g<0>    single_step_greedy: bool\n")
    copy.replace(sources.EXECUTOR + "sampler/sampler.py", flag)
    tree = Draft(copy.package)
    *_, last = pulls.commits(tree, list(PATCHES.values()), pulls.states(tree))
    assert set(pulls.states(last.result).named(State.ALREADY_UPSTREAM)) == set(PATCHES) - {"worker_startup"}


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

    def peek(self):
        if self.limit:
            return 1
        return 0
'''
STEP = "engine:Engine.step"


def edited(tmp_path, edit, newline="\n"):
    (tmp_path / "engine.py").write_bytes(TOY.replace("\n", newline).encode())
    edit.apply(draft := Draft(tmp_path))
    assert SourceTree(tmp_path).read(tmp_path / "engine.py").decode() == TOY.replace("\n", newline)
    return draft.read(tmp_path / "engine.py").decode()


@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["lf", "crlf"])
@pytest.mark.parametrize(
    ("edit", "old", "new"),
    [
        (edits.Prepend(STEP, "size += 1"), "# Count them.\n", "size += 1\n# Count them.\n"),
        (edits.After(STEP, edits.condition("limit"), "pass"), "    log(total)\n", "    log(total)\npass\n"),
        (
            edits.AlsoRequire(STEP, edits.condition("limit"), "size"),
            "if total > self.limit:\n",
            "if (total > self.limit\n        and size):\n",
        ),
        (
            edits.Returning(STEP, "doubled", "log(doubled)"),
            "return 2 * total\n",
            "doubled = 2 * total\nlog(doubled)\nreturn doubled\n",
        ),
    ],
)
def test_an_edit_changes_its_own_lines_and_no_others(tmp_path, edit, old, new, newline):
    expected = TOY.replace(textwrap.indent(old, " " * 8), textwrap.indent(new, " " * 8))
    assert expected != TOY
    assert edited(tmp_path, edit, newline) == expected.replace("\n", newline)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (edits.Prepend("engine:Engine.stop", "pass"), "missing anchor: engine:Engine.stop"),
        (edits.After(STEP, edits.condition("size"), "pass"), "missing anchor: the test of size"),
        (edits.After(STEP, edits.condition("total"), "pass"), "ambiguous anchor: the test of total"),
        (edits.Prepend(STEP, "print(batch)"), "missing anchor: batch in engine:Engine.step"),
        (edits.Append(STEP, "pass"), "can return early"),
        (edits.Returning("engine:Engine.peek", "result", "pass"), "missing anchor: the one return"),
    ],
)
def test_an_edit_that_does_not_fit_says_why(tmp_path, edit, message):
    with pytest.raises(StagingError, match=message):
        edited(tmp_path, edit)
