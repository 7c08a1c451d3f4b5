"""The git side. Commits are built apart from the work tree, which moves once, at the end."""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from .draft import StagingError
from .pulls import Commit

_NOBODY = {"NAME": "stage_upstream", "EMAIL": "stage_upstream@localhost"}


class Checkout:
    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().resolve()
        self.package = self.root / "tensorrt_llm"
        # Set by a git hook that calls us, these would point git at another repository.
        redirecting = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
        self._env = {name: value for name, value in os.environ.items() if name not in redirecting}
        if not (self.package / "_torch" / "pyexecutor").is_dir():
            raise StagingError(
                f"{root} is not a checkout of TensorRT-LLM: no tensorrt_llm/_torch/pyexecutor/"
            )
        top = self._try("rev-parse", "--show-toplevel")
        if top is None or Path(top).resolve() != self.root or not self._try("rev-parse", "--verify", "HEAD"):
            raise StagingError(f"{root} is not the top of a git checkout with at least one commit")

    def refuse_if_dirty(self) -> None:
        status = self._git("--no-optional-locks", "status", "--porcelain", "--untracked-files=all")
        changes = [line.strip() for line in status.splitlines() if not re.fullmatch(r"\?\? .*\.pyc", line)]
        if changes:
            listed = ", ".join(changes[:5]) + (", ..." if len(changes) > 5 else "")
            raise StagingError(f"{self.root} is dirty: commit or stash its changes first ({listed})")

    def commit(self, commits: Iterable[Commit], signoff: bool) -> None:
        identity = self._try("var", "GIT_COMMITTER_IDENT")
        if identity is None and signoff:
            raise StagingError("--signoff needs your name: set user.name and user.email with git config")
        trailer = f"\nSigned-off-by: {identity.rsplit(' ', 2)[0]}\n" if signoff else ""
        roles = [role for role in ("AUTHOR", "COMMITTER") if not self._try("var", f"GIT_{role}_IDENT")]
        env = {f"GIT_{role}_{part}": value for role in roles for part, value in _NOBODY.items()}
        head = self._git("rev-parse", "HEAD")
        with tempfile.TemporaryDirectory() as folder:
            env["GIT_INDEX_FILE"] = f"{folder}/index"
            self._git("read-tree", head, env=env)
            for commit in commits:
                for path, contents in commit.files.items():
                    name = path.relative_to(self.root).as_posix()
                    mode = self._git("ls-files", "--stage", "--", name, env=env)[:6] or "100644"
                    blob = self._git("hash-object", "-w", "--stdin", "--path", name, stdin=contents)
                    self._git("update-index", "--add", "--cacheinfo", f"{mode},{blob},{name}", env=env)
                tree = self._git("write-tree", "--missing-ok", env=env)
                message = (commit.pull.message + trailer).encode()
                head = self._git("commit-tree", tree, "-p", head, stdin=message, env=env)
        del env["GIT_INDEX_FILE"]
        self._git("merge", "--ff-only", "--quiet", head, env=env)

    def format_patches(self, titles: Iterable[str], folder: Path) -> list[str]:
        """Writes the commits with those titles as mails, whether this run made them or an earlier one."""
        log = self._git("log", "--max-count=1000", "--format=%H %s").splitlines()
        by_title = {title: commit for commit, _, title in (line.partition(" ") for line in reversed(log))}
        commits = [by_title[title] for title in titles if title in by_title]
        # Without --keep-subject, and then `git am --keep`, a title loses its bracketed ticket and type.
        options = ("format-patch", "--keep-subject", "-1", "--output-directory", str(folder))
        return [
            self._git(*options, f"--start-number={number}", commit)
            for number, commit in enumerate(commits, 1)
        ]

    def _try(self, *arguments: str) -> str | None:
        try:
            return self._git(*arguments)
        except StagingError:
            return None

    def _git(self, *arguments: str, stdin: bytes = b"", env: dict[str, str] | None = None) -> str:
        command = ["git", "-C", str(self.root), *arguments]
        done = subprocess.run(command, input=stdin, capture_output=True, env=self._env | (env or {}))
        if done.returncode:
            raise StagingError(f"git {arguments[0]} failed: {done.stderr.decode(errors='replace').strip()}")
        return done.stdout.decode(errors="replace").rstrip("\n")
