import os
import shutil

import pytest
from support import ROOT, run_python
from with_vllm.engines import Vllm


@pytest.fixture(scope="session", params=os.environ["VLLM_ENVIRONMENTS"].split(), ids=os.path.basename)
def vllm(request, tmp_path_factory):
    return Vllm(request.param, tmp_path_factory.mktemp("vllm"))


@pytest.fixture
def show(vllm, capsys):
    def show(text):
        with capsys.disabled():
            print(f"\nvLLM {vllm.version}: {text}", end=" ")

    return show


@pytest.fixture(scope="session")
def plugin(tmp_path_factory):
    """The variables under which vLLM's environment has this package too."""
    root = tmp_path_factory.mktemp("plugin")
    shutil.copytree(ROOT, root / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    offline = ("--no-deps", "--no-build-isolation", "--no-index")
    run_python("-m", "pip", "install", *offline, "--target=site", "./source", cwd=root)
    return {"PYTHONPATH": str(root / "site")}
