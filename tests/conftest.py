import http.server
import os
import threading
import time
from contextlib import nullcontext, suppress

import huggingface_hub
import pytest
import torch
from support import OFTEN_ABSENT, checkpoints
from support.pretend_cuda import pretend_cuda
from transformers import AutoProcessor

import nemotron_h_vl

nemotron_h_vl.register()
huggingface_hub.constants.HF_HUB_OFFLINE = True  # PEFT imports bitsandbytes, which would ask the Hub for a kernel
# For the GPU tests: no autotuning, which takes minutes, and float32 products that are not rounded to TF32.
os.environ.setdefault("MAMBA_DETERMINISTIC", "1")
os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")


class ModuleOnBareMachine(pytest.Module):
    """A rented GPU machine may lack what other tests import. That skips a file, and does not stop the whole run."""

    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            cause = error.__cause__
            if isinstance(cause, ModuleNotFoundError) and cause.name.partition(".")[0] in OFTEN_ABSENT:
                pytest.skip(f"{self.nodeid} needs {cause.name}")
            raise


def pytest_pycollect_makemodule(module_path, parent):
    if parent.config.getoption("markexpr") == "gpu":
        return ModuleOnBareMachine.from_parent(parent, path=module_path)
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """A tiny checkpoint as NVIDIA publishes it."""
    return checkpoints.write_published(tmp_path_factory.mktemp("published"), checkpoints.make_config())


@pytest.fixture
def model():
    """The model in `published`."""
    return checkpoints.make_model()


@pytest.fixture(params=["pretend", pytest.param("real", marks=pytest.mark.gpu)])
def cuda(request):
    """The test runs on pretend CUDA tensors, and again on a GPU if there is one."""
    with pretend_cuda() if request.param == "pretend" else nullcontext() as activity:
        yield activity


@pytest.fixture
def processor(published):
    return AutoProcessor.from_pretrained(published)


@pytest.fixture
def server(tmp_path):
    """Serves `tmp_path` on loopback, and at /endless, /slow and /silent behaves as they say. Notes each request."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *args):
            super().__init__(*args, directory=tmp_path)

        def do_GET(self):
            httpd.requests.append(self.path)
            if self.path == "/silent":
                time.sleep(1)
            elif self.path in ("/endless", "/slow"):
                self.send_response(200)
                self.end_headers()
                with suppress(OSError):
                    while True:
                        self.wfile.write(bytes(1000))
                        time.sleep(0.02 if self.path == "/slow" else 0)
            else:
                super().do_GET()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.requests, httpd.url = [], f"http://127.0.0.1:{httpd.server_port}"
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        yield httpd
        httpd.shutdown()
