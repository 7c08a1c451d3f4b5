"""`scripts/stage_upstream.py`, and the folders in `patches/` that it reads."""

import ast
import re
import textwrap

import pytest

from scripts.upstreaming import edits, pulls
from scripts.upstreaming.draft import Draft, StagingError
from tensorrt_llm_ext.overlay.plan import Plan, all_patches
from tensorrt_llm_ext.patches.record import State
from tensorrt_llm_ext.seams.source import SourceTree, bound_by
from tensorrt_llm_ext.settings import Settings
from tests.harness import fork, hosts, sources
from tests.harness.fork import git, stage

needs_source = pytest.mark.skipif(not hosts.present(["fork"]), reason="needs TensorRT-LLM's source")
PATCHES = {patch.name: patch for patch in all_patches()}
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


@pytest.fixture(scope="module")
def stager():
    return pulls.Stager(Draft(hosts.source_root() / "tensorrt_llm"))


@pytest.fixture(scope="module")
def staged(stager):
    return stager.found.named(State.APPLIED)


def trees(stager, *only):
    """Each commit of a run, and the tree after it."""
    tree = Draft(stager.tree.package)
    for commit in stager.commits(stager.chosen(only)):
        tree = tree.copy()
        tree.written |= commit.files
        yield commit, tree


def test_each_patch_has_a_folder_and_each_folder_a_patch():
    assert {path.parent.name for path in pulls.FOLDER.glob("*/PR.md")} == set(PATCHES)


@needs_source
def test_a_whole_run_makes_one_commit_per_patch_and_a_second_makes_none(staged):
    assert titles(fork.root()) == titles_of(*staged)
    before = snapshot(fork.root())
    done = stage(fork.root())
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("skipped,") == len(PATCHES)
    assert snapshot(fork.root()) == before


@needs_source
def test_the_fork_has_none_of_the_overlays_machinery():
    added = git(fork.root(), "log", "--patch", "--unified=0", "--format=", "base..")
    machinery = (
        r"tensorrt_llm_ext|meta_path|\bwrapt\b|sys\.modules|\bPATCH\b|\bSite\(|\.otherwise\(|SourceTree"
    )
    assert not re.findall(machinery, added)


@needs_source
def test_each_commit_has_what_it_imports_and_leaves_the_rest_to_the_overlay(stager, staged):
    run = list(trees(stager))
    for commit, tree in run:
        for path, text in commit.files.items():
            if path.is_relative_to(tree.package):
                for module, name in staged_names_used(path.relative_to(tree.package), text):
                    nodes = ast.walk(tree.parse(module) or ast.Pass())
                    defined = any(name in bound_by(node) for node in nodes)
                    assert defined or tree.file(f"{module}.{name}"), (commit.pull.title, path, name)
    for count in (len(run) // 2, len(run) - 1):
        found = Plan(run[count - 1][1], all_patches(), Settings()).status()
        assert found.named(State.ALREADY_UPSTREAM) == staged[:count]
        assert not found.named(State.UNSUPPORTED), "run scripts/record_upstream.py"


def staged_names_used(path, text):
    """(module, name) for each import from the staged package, and each decorator of a seam."""
    if "decoding" in path.parts:
        imports = (
            node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ImportFrom) and node.level
        )
        for node in imports:
            module = ".".join(filter(None, (*path.parts[: -node.level], node.module)))
            yield from ((module, alias.name) for alias in node.names)
    for seam, name in re.findall(r"(\w+)_hooks\.(around_\w+)", text.decode()):
        yield f"decoding.serving.{seam}", name


@needs_source
@pytest.mark.parametrize("name", sorted(path.parent.name for path in pulls.FOLDER.glob("*/edits.py")))
def test_a_small_fix_is_a_few_lines_in_place(stager, name):
    *_, (_, before), (commit, after) = (None, stager.tree), *trees(stager, name)
    assert not commit.note, f"make patches/{name}/edits.py do what the patch does now, and set its PIN"
    changed = [path for path in commit.files if path.is_relative_to(after.package)]
    assert all(path.is_file() for path in changed)
    assert 0 < sum(after.read(path).count(b"\n") - before.read(path).count(b"\n") for path in changed) < 50


@needs_source
def test_a_patch_that_has_changed_since_its_edits_is_staged_as_it_is_now(stager, monkeypatch):
    monkeypatch.setattr(stager._package, "pin", lambda name: "another")
    ((commit, tree),) = trees(stager, "skipped_steps")
    assert "its pin is another" in commit.note
    assert tree.find("decoding.features.skipped_steps:note_skipped_steps")
    assert "around_schedule" in ast.unparse(tree.find("_torch.pyexecutor.py_executor:PyExecutor._schedule"))
    assert not tree.find("decoding.features.skipped_steps:case")
    assert not tree.find("decoding.serving.schedule:LAUNCHING")


@needs_source
def test_only_brings_what_guards_a_feature_and_no_other_feature(stager):
    *_, (_, tree) = trees(stager, "mixed_widths")
    assert tree.file("decoding.features.admission") and tree.file("decoding.beams.inheritance")
    assert not tree.file("decoding.processors") and not tree.file("decoding.prompts")
    assert {"penalties", "guided_decoding"} <= {patch.name for patch in stager.chosen(["logits_processors"])}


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

    assert stage(checkout).returncode == 0
    assert sorted(titles(checkout)) == sorted(titles(fork.root()))
    assert git(checkout, "diff", "--stat", git(fork.root(), "rev-parse", "HEAD")) == ""


@needs_source
def test_check_changes_nothing(checkout, staged):
    before = snapshot(checkout)
    done = stage(checkout, "--check")
    assert (done.returncode, done.stdout.count("can be staged")) == (0, len(staged))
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
    found = Plan(tree, all_patches(), Settings()).status()
    assert set(found.named(State.ALREADY_UPSTREAM)) == {
        name for name in PATCHES if not PATCHES[name].overlay_only
    }
    shapes = tree.read(tree.file("decoding.serving.shapes")).decode()
    assert "context_requests_last_chunk" in shapes and "kind(scheduled_requests=" not in shapes


def test_a_patch_that_needs_an_earlier_form_is_refused():
    root = hosts.source_root()
    if not (package := root.with_name(f"{root.name}-1.2.0rc2") / "tensorrt_llm").is_dir():
        pytest.skip("needs the source of 1.2.0rc2")
    with pytest.raises(StagingError, match=r"missing anchor: \S+, in the form that it has from 1\.3 on"):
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
STEP = "engine:Engine.step"
LIMIT, COUNT = edits.Statement(ast.If, "limit"), edits.Statement(ast.Assign, "count")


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
        (edits.Edit(STEP, LIMIT, "...\npass"), "    log(total)\n", "    log(total)\npass\n"),
        (
            edits.Edit(STEP, edits.Statement(ast.Return), "with os:\n    ..."),
            "return 2 * total\n",
            "with os:\n    return 2 * total\n",
        ),
        (
            edits.Move(STEP, COUNT, LIMIT, "Later."),
            "# Count them.\ntotal = count(\n    size)\nif total > self.limit:\n    log(total)\n",
            "if total > self.limit:\n    log(total)\n# Later.\n# Count them.\ntotal = count(\n    size)\n",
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
        (edits.Edit(STEP, edits.Statement(ast.If, "size"), "..."), r"missing anchor: If\(size\)"),
        (edits.Edit(STEP, edits.Statement(ast.If, "total"), "..."), r"ambiguous anchor: If\(total\)"),
        (edits.Prepend(STEP, "print(batch)"), "missing anchor: batch in engine:Engine.step"),
        (edits.Move(STEP, LIMIT, COUNT, "Later."), "missing anchor: the order"),
    ],
)
def test_an_edit_that_does_not_fit_says_why(tmp_path, edit, message):
    with pytest.raises(StagingError, match=message):
        edited(tmp_path, edit)
