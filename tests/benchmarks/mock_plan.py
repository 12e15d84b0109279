"""`python mock_plan.py OPTIONS` is the GPU check with stages that only pass, fail, crash or hang, on a mock GPU."""

import os
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

from benchmarks.__main__ import main
from benchmarks.common import report
from benchmarks.gpu_check import plan, targets

sys.modules["torch"] = SimpleNamespace(cuda=SimpleNamespace(mem_get_info=lambda: (15e9, 16e9)))


def machine(job):
    name = os.environ.get("MOCK_GPU", "Mock H100")
    if not name:
        raise RuntimeError("no CUDA device")
    job.results.append("machine", "machine", description=name)


def passes(job):
    job.figure(targets.GENERATE, 114, "tokens/s", limit=120)
    job.figure(targets.FIRST_TOKEN, 200, "ms", limit=150)
    job.check("right", True)
    warnings.warn("a slow path", stacklevel=1)


def fails_once(job):
    marker = Path("failed")
    job.check("the answer", marker.exists(), "off by 2")
    marker.touch()


def raises(job):
    raise ValueError("a bad shape")


def is_killed(job):
    job.figure("Before the crash", 7, "s")
    os.kill(os.getpid(), signal.SIGKILL)


def hangs(job):
    compiler = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"])
    Path("compiler.pid").write_text(str(compiler.pid))
    time.sleep(300)


def waits_for_a_file(job):
    while not Path("go").exists():
        time.sleep(0.05)


def lacks_a_package(job):
    job.require("no_such_package")


def stage(function, name=None, seconds=100, gigabytes=1):
    return plan.Stage(name or function.__name__, [plan.Step("__main__", function.__name__)], seconds, gigabytes)


if __name__ == "__main__":
    report.PAGE = Path("page.md")
    plan.MACHINE = stage(machine)
    plan.EARLY_STAGES = [
        stage(fails_once),
        stage(raises),
        stage(is_killed),
        stage(hangs, seconds=5),
        stage(lacks_a_package),
        stage(raises, "too_large", gigabytes=31),
    ]
    plan.LATE_STAGES = [stage(waits_for_a_file), stage(passes)]
    sys.exit(main(["gpu-check", *sys.argv[1:]]))
