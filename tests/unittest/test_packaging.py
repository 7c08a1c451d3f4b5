"""The wheel, and what a newcomer gets from it or from a git URL, away from the checkout and with no index."""

import email
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import wrapt
from packaging.requirements import Requirement

from tensorrt_llm_ext import __version__
from tests.harness import models, oracle
from tests.harness.hosts import ROOT
from tests.harness.requests import Request

ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))}
OFFLINE = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--disable-pip-version-check"]


def run(*command, cwd, check=True):
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


class Venv:
    """A new environment that holds only wrapt."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder, self.python = folder, folder / "bin" / "python"
        (self.packages,) = folder.glob("lib/*/site-packages")
        (self.packages / "wrapt").symlink_to(Path(wrapt.__file__).parent)

    def run(self, *arguments, check=True):
        return run(self.python, *arguments, cwd=self.folder, check=check)

    def advice(self, *arguments):
        """The arguments of the `pip install` that a command's one line of error suggests."""
        done = self.run("-m", "tensorrt_llm_ext", *arguments, check=False)
        (line,) = done.stderr.splitlines()
        assert done.returncode == 1
        return shlex.split(line.partition("pip install ")[2])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy to build from, since a build leaves files behind."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    for name in ("tensorrt_llm_ext", "tests", "scripts", "patches"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    git = [
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "-c",
        "commit.gpgsign=false",
    ]
    for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
        run(*git, *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=source)
    return source / "dist" / f"tensorrt_llm_ext-{__version__}-py3-none-any.whl"


@pytest.fixture(scope="module")
def metadata(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return email.message_from_bytes(archive.read(f"tensorrt_llm_ext-{__version__}.dist-info/METADATA"))


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    bare = Venv(tmp_path_factory.mktemp("venv"))
    run(sys.executable, "-m", "pip", "--python", bare.python, "install", *OFFLINE, wheel, cwd=bare.folder)
    return bare


def test_the_wheel_holds_the_package_and_nothing_else(source, wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    files = {
        str(path.relative_to(source)) for path in (source / "tensorrt_llm_ext").rglob("*") if path.is_file()
    }
    assert {name for name in names if ".dist-info/" not in name} == files
    assert {
        "tensorrt_llm_ext/py.typed",
        f"tensorrt_llm_ext-{__version__}.dist-info/licenses/LICENSE",
    } <= names


def test_the_metadata_names_the_licence_and_the_extras(metadata):
    assert metadata["License-Expression"] == "Apache-2.0"
    assert {"embedded", "grammars", "dev"} <= set(metadata.get_all("Provides-Extra"))


def test_installing_it_can_move_no_package(metadata):
    requirements = [Requirement(line) for line in metadata.get_all("Requires-Dist")]
    assert [str(requirement) for requirement in requirements if not requirement.marker] == ["wrapt"]
    for_users = [requirement for requirement in requirements if "dev" not in str(requirement.marker)]
    assert {bound.operator for requirement in for_users for bound in requirement.specifier} <= {">="}


def test_the_import_and_the_console_script_need_no_extra(installed):
    where = installed.run("-c", "import tensorrt_llm_ext; print(tensorrt_llm_ext.__file__)").stdout
    assert where.startswith(str(installed.packages))
    script = installed.folder / "bin" / "tensorrt-llm-ext"
    assert "mixed_widths" in run(script, "status", cwd=installed.folder).stdout
    listed = re.findall(r"^ {4}(\w+)", run(script, "--help", cwd=installed.folder).stdout, re.MULTILINE)
    assert {"generate", "serve", "status", "verify"} <= set(listed)


@pytest.mark.parametrize(
    ("command", "extra"),
    [
        ("generate --model m text", "embedded"),
        ("serve m", "tensorrt_llm"),
        ("verify --model m", "tensorrt_llm"),
    ],
)
def test_a_missing_extra_gets_one_line_that_names_the_wheel(installed, wheel, command, extra):
    assert installed.advice(*command.split()) == [f"tensorrt_llm_ext[{extra}] @ {wheel.as_uri()}"]


def test_importing_the_embedded_host_names_its_extra(installed):
    done = installed.run("-c", "import tensorrt_llm_ext.embedded", check=False)
    assert "pip install 'tensorrt_llm_ext[embedded] @ file://" in done.stderr.splitlines()[-1]


def test_it_installs_from_a_git_url_and_generates(source, tmp_path):
    new, url = Venv(tmp_path), f"git+{source.as_uri()}"
    # This environment's packages, setuptools and torch among them, but not its editable install.
    borrowed = new.packages / "borrowed.pth"
    borrowed.write_text(sysconfig.get_path("purelib"))
    new.run("-m", "pip", "install", *OFFLINE, "--no-build-isolation", "--ignore-installed", url)

    lines = new.run(
        "-m", "tensorrt_llm_ext", "generate", "--model", models.path("llama"), "--json", "fox"
    ).stdout
    assert f'"token_ids": {oracle.expected_tokens("llama", Request("fox"))[0]}' in lines

    borrowed.unlink()
    commit = run("git", "rev-parse", "HEAD", cwd=source).stdout.strip()
    origin = f"git+file://localhost{source}@{commit}"
    assert new.advice("generate", "--model", "m", "text") == [f"tensorrt_llm_ext[embedded] @ {origin}"]
