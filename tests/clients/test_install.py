"""A newcomer's install: an empty environment outside the checkout, and only the declared dependencies.

llama-cpp-python comes from pip's cache, where installing this project put it.
"""

import shutil
import subprocess
import sys

import pytest

from tests.support.harness import ROOT, serving
from tests.support.scripts import COUNT, chat


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, text=True, capture_output=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def source(tmp_path):
    """The working tree as a repository of its own, so that nothing ignored or left from a build can help."""
    folder = tmp_path / "source"
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        run("git", *identity, *step, cwd=folder)
    return folder


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_a_clean_install_answers_and_shows_its_page(origin, source, tmp_path, puppet_path):
    pip, programs = [sys.executable, "-m", "pip"], tmp_path / "venv/bin"
    package = f"git+{source.as_uri()}"
    if origin == "wheel":
        run(*pip, "wheel", "--no-deps", source, cwd=tmp_path)
        (package,) = tmp_path.glob("lastword-*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", programs.parent, cwd=tmp_path)
    run(*pip, "--python", programs / "python", "install", "--no-compile", package, cwd=tmp_path)
    shutil.rmtree(source)

    command = ["env", "-C", tmp_path, "-u", "PYTHONPATH", programs / "lastword", "serve", puppet_path, "--threads", "1"]
    with serving(command=command) as server:
        server.both(chat("cuethink"), content=COUNT)
        assert "<title>lastword</title>" in server.get("/").text
        for file in (ROOT / "app/static").iterdir():
            assert server.get(f"/static/{file.name}").content == file.read_bytes()
