"""The git side. Commits are built apart from the work tree, which moves once, at the end."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from .draft import Draft, StagingError
from .package import ROOT
from .pulls import Commit

_NOBODY = {"NAME": "stage_upstream", "EMAIL": "stage_upstream@localhost"}
#: Set by a git hook that calls us, these would point git at another repository.
_REDIRECTING = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


class Checkout:
    def __init__(self, root: Path) -> None:
        """Refuses one with changed or untracked files."""
        self._env = {name: value for name, value in os.environ.items() if name not in _REDIRECTING}
        self.root = root.expanduser().resolve()
        self.package = self.root / "tensorrt_llm"
        if not (self.package / "_torch" / "pyexecutor").is_dir():
            raise StagingError(
                f"{root} is not a checkout of TensorRT-LLM: no tensorrt_llm/_torch/pyexecutor/"
            )
        if self._try("rev-parse", "--show-cdup") != "" or not self._try("rev-parse", "--verify", "HEAD"):
            raise StagingError(f"{root} is not the top of a git checkout with at least one commit")
        status = self._git("--no-optional-locks", "status", "--porcelain", "--untracked-files=all")
        if changes := [
            line.strip() for line in status.splitlines() if not re.fullmatch(r"\?\? .*\.pyc", line)
        ]:
            listed = ", ".join(changes[:5]) + (", ..." if len(changes) > 5 else "")
            raise StagingError(f"{self.root} is dirty: commit or stash its changes first ({listed})")

    def before_features(self) -> Draft:
        """The calls in a function are written as a whole, so more features start from the plain function."""
        ours = self.root / ROOT.replace(".", "/")
        first = self._git("log", "-1", "--diff-filter=A", "--format=%P", "--", ours / "__init__.py")
        if not (first and (ours / "__init__.py").is_file()):
            return Draft(self.package)
        changed = self._git("diff", "--name-only", "--diff-filter=M", first, "--", "tensorrt_llm/*.py")
        then = {self.root / name: self._git("show", f"{first}:{name}") + "\n" for name in changed.split()}
        return Draft(self.package, then | dict.fromkeys(ours.rglob("*.py")))

    def commit(self, commits: Iterable[Commit], signoff: bool, only_check: bool) -> None:
        if not (identity := self._try("var", "GIT_COMMITTER_IDENT")) and signoff:
            raise StagingError("--signoff needs your name: set user.name and user.email with git config")
        trailer = f"\nSigned-off-by: {identity.rsplit(' ', 2)[0]}\n" if signoff else ""
        roles = [role for role in ("AUTHOR", "COMMITTER") if not self._try("var", f"GIT_{role}_IDENT")]
        self._env |= {f"GIT_{role}_{part}": value for role in roles for part, value in _NOBODY.items()}
        with tempfile.TemporaryDirectory() as folder:
            self._env["GIT_INDEX_FILE"] = f"{folder}/index"
            self._git("read-tree", head := "HEAD")
            for commit in commits:
                self._git("apply", "--cached", "--whitespace=nowarn", "-C1", stdin=commit.diff)
                tree = self._git("write-tree", "--missing-ok")
                head = self._git("commit-tree", tree, "-p", head, stdin=commit.pull.message + trailer)
            del self._env["GIT_INDEX_FILE"]
        if not only_check:
            self._git("merge", "--ff-only", "--quiet", head)

    def format_patches(self, titles: Iterable[str], folder: Path) -> list[str]:
        """Writes the commits with those titles as mails, whether this run made them or an earlier one."""
        log = self._git("log", "--max-count=1000", "--reverse", "--format=%H %s").splitlines()
        commits = [*{line[41:]: line[:40] for line in log if line[41:] in titles}.values()]
        # Without --keep-subject, and then `git am --keep`, a title loses its bracketed ticket and type.
        options = ("format-patch", "--keep-subject", "-1", "--output-directory", folder)
        return [self._git(*options, f"--start-number={at}", commit) for at, commit in enumerate(commits, 1)]

    def _try(self, *arguments: str) -> str | None:
        try:
            return self._git(*arguments)
        except StagingError:
            return None

    def _git(self, *arguments: str | Path, stdin: str = "") -> str:
        command = ["git", "-C", self.root, *arguments]
        done = subprocess.run(command, input=stdin.encode(), capture_output=True, env=self._env)
        if done.returncode:
            raise StagingError(f"git {arguments[0]} failed: {done.stderr.decode(errors='replace').strip()}")
        return done.stdout.decode(errors="replace").rstrip("\n")
