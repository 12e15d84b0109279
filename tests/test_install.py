"""The package as users install it, run from outside the checkout."""

import shutil
import subprocess

import pytest
from support import ROOT, run_python

PIP = ("-m", "pip", "--quiet")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index")


@pytest.fixture
def clone(tmp_path):
    """The working tree as one commit, so that a file that git ignores is missed as it would be by a user."""
    if not shutil.which("git") or not (ROOT / ".git").exists():
        pytest.skip("needs git and a git checkout")
    folder = tmp_path / "clone"
    subprocess.run(["git", "init", "--quiet", folder], check=True)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    listed = subprocess.check_output(
        [*git, "ls-files", "--cached", "--others", "--exclude-standard"], cwd=ROOT, text=True
    )
    for name in filter(lambda name: (ROOT / name).exists(), listed.splitlines()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    for command in (["add", "."], ["commit", "--quiet", "--message=test"]):
        subprocess.run([*git, *command], cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_command_answers(clone, tmp_path, source):
    site, requirement = tmp_path / "site", f"git+{clone.as_uri()}"
    if source == "wheel":
        run_python(*PIP, "wheel", *OFFLINE, clone, cwd=tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
    run_python(*PIP, "install", *OFFLINE, "--target", site, requirement, cwd=tmp_path)

    package = site / "nemotron_h_vl"
    question = ("What is in the picture?", package / "demo" / "scene.png")
    done = run_python(
        site / "bin" / "nemotron-h-vl", "ask", *question, "--model=demo", cwd=tmp_path, PYTHONPATH=str(site)
    )
    assert done.stdout == "A red circle and a blue square.\n"
    assert f"Loading {package}" in done.stderr
    assert (package / "nano" / "chat_template.jinja").exists()


def test_importing_the_package_does_not_import_torch(tmp_path):
    code = "import sys, nemotron_h_vl.cli.main; nemotron_h_vl.demo.CHECKPOINT; print('torch' in sys.modules)"
    assert run_python("-c", code, cwd=tmp_path).stdout == "False\n"
