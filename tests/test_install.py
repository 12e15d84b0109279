"""The package as users install it, run from outside the checkout."""

import shutil
import subprocess
import tarfile
import zipfile

import pytest
from support import ROOT, run_python
from support.native_builds import SETUP

PIP = ("-m", "pip", "--quiet")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index")
LIBRARIES = SETUP["libraries"]() if shutil.which("c++") else []


def installed_files(clone):
    """The package's own files. The kernels' sources stay behind."""
    return {name for name in files_in(clone / "src" / "nemotron_h_vl") if not name.startswith("ops/native/")}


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


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_the_sdist_holds_the_project_and_its_wheel_the_package_whose_command_answers(clone, tmp_path):
    project = {name for name in files_in(clone) if not name.startswith(".")}
    package_files = {f"nemotron_h_vl/{name}" for name in installed_files(clone)}
    package_files |= {f"{library.name.replace('.', '/')}.abi3.so" for library in LIBRARIES}
    run_python("-c", f"from setuptools import build_meta; build_meta.build_sdist({str(tmp_path)!r})", cwd=clone)
    (sdist,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert project - {name.partition("/")[2] for name in archive.getnames()} == set()

    run_python(*PIP, "wheel", *OFFLINE, "--no-cache-dir", sdist, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == package_files

    site = tmp_path / "site"
    run_python(*PIP, "install", *OFFLINE, "--target", site, wheel, cwd=tmp_path)
    package = site / "nemotron_h_vl"
    question = ("What is in the picture?", package / "demo" / "scene.png")
    done = run_python(
        site / "bin" / "nemotron-h-vl", "ask", *question, "--model=demo", cwd=tmp_path, PYTHONPATH=str(site)
    )
    assert done.stdout == "A red circle and a blue square.\n"
    assert f"Loading {package}" in done.stderr


@pytest.mark.slow
def test_installing_from_git_without_a_compiler_gives_the_package_and_the_command(clone, tmp_path):
    site = tmp_path / "site"
    options = ("--no-compile", "--no-cache-dir", "--target", site)
    run_python(*PIP, "install", *OFFLINE, *options, f"git+{clone.as_uri()}", cwd=tmp_path, CC="absent", CXX="absent")
    assert files_in(site / "nemotron_h_vl") == installed_files(clone)
    assert (site / "bin" / "nemotron-h-vl").exists()


def test_importing_the_package_does_not_import_torch(tmp_path):
    code = "import sys, nemotron_h_vl.cli.main; nemotron_h_vl.demo.CHECKPOINT; print('torch' in sys.modules)"
    assert run_python("-c", code, cwd=tmp_path).stdout == "False\n"
