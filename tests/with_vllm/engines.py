"""Run a release of vLLM from its own environment, on the CPU."""

import os
import pickle
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

SETTINGS = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "PYTHONPATH": "",
    "PYTHONDONTWRITEBYTECODE": "",  # the environment is installed without bytecode, and would start slowly each time
}
# Speculative decoding needs Triton, as does all of x86 from 0.34. Its interpreter will do, but without a device list
# vLLM switches it off.
TRITON = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
# Only what a CPU needs. The CPU's Mamba prefill fails with prefix caching.
SERVER_FLAGS = ("--enforce-eager", "--no-enable-prefix-caching", "--max-model-len=4096", "--max-num-seqs=4")
SERVER_FLAGS += ("--gpu-memory-utilization=0.1", "--skip-mm-profiling")
START_SECONDS = 600


class Vllm:
    def __init__(self, environment, scratch):
        self.bin = Path(environment, "bin")
        self.scratch = scratch
        self.version = environment.rpartition("-")[2]
        self.variables = os.environ | SETTINGS | ({} if self.version.startswith("0.33.") else TRITON)
        self.variables |= {"HF_HOME": str(scratch / "hf"), "VLLM_CACHE_ROOT": str(scratch / "cache")}

    def call(self, function, variables=None, **arguments):
        """A function of worker.py, in a fresh process. What it printed is left in `log`."""
        with tempfile.TemporaryDirectory() as folder:
            job, result = Path(folder, "job"), Path(folder, "result")
            job.write_bytes(pickle.dumps((function, arguments)))
            done = subprocess.run(
                [self.bin / "python", Path(__file__).with_name("worker.py"), job, result],
                cwd=folder,
                env=self.variables | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | (variables or {}),
                capture_output=True,
                text=True,
            )
            self.log = done.stdout + done.stderr
            assert done.returncode == 0, self.log[-6000:]
            return pickle.loads(result.read_bytes())

    @contextmanager
    def serve(self, model, *flags, variables=None):
        """`vllm serve` on loopback. Gives its URL."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command = [self.bin / "vllm", "serve", model, "--trust-remote-code", "--host=127.0.0.1", f"--port={port}"]
        log, url = self.scratch / f"server-{port}.log", f"http://127.0.0.1:{port}/v1"
        with log.open("w") as output:
            server = subprocess.Popen(
                [*command, *SERVER_FLAGS, *flags],
                cwd=self.scratch,
                env=self.variables | (variables or {}),
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _answers(f"{url}/models"):
                assert server.poll() is None, f"The server ended; see {log}"
                assert time.monotonic() < deadline, f"The server does not answer; see {log}"
                time.sleep(0.5)
            yield url
        finally:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(30)
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)  # the engine's processes too
            server.wait()


def _answers(url):
    with suppress(OSError), urlopen(url, timeout=10):
        return True
    return False
