"""The CPU kernels for instruction sets that this CPU need not have: Arm's under qemu, and AVX-512 through SIMDe."""

import ctypes
import platform
import runpy
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch
from support import PACKAGE, ROOT

HERE = Path(__file__).parent / "native"
SETUP = runpy.run_path(str(ROOT / "setup.py"))
ARM_COMPILER = "aarch64-linux-gnu-g++"
# The oldest CPUs that each build is meant for. The first has no dot product.
ARM_CPUS = {"neon": "cortex-a53", "neon_dot": "cortex-a76"}


class Runner:
    """Takes the place of a `Library`, and sends each call to runner.cpp."""

    def __init__(self, *command):
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def result_of(self, function, *arguments):
        request = struct.pack("32sq", function.encode(), len(arguments))
        for each in arguments:
            if torch.is_tensor(each):
                assert each.is_contiguous()
                request += struct.pack("qq", each.nbytes, True) + ctypes.string_at(each.data_ptr(), each.nbytes)
            else:
                request += struct.pack("dq" if isinstance(each, float) else "qq", each or 0, False)
        self.process.stdin.write(request)
        self.process.stdin.flush()
        answer = self.process.stdout.read(8)
        assert answer, f"{function} ended the process with {self.process.wait()}"
        for tensor in filter(torch.is_tensor, arguments):
            ctypes.memmove(tensor.data_ptr(), self.process.stdout.read(tensor.nbytes), tensor.nbytes)
        return struct.unpack("q", answer)[0]

    def has(self, function):
        return True

    def call(self, function, *arguments):
        assert self.result_of(function, *arguments) == 0

    def close(self):
        self.process.communicate()


def compile_runner(compiler, flags, program):
    """Without optimisation, which would take several times as long as the tests."""
    sources = ["-I", PACKAGE / "ops" / "native", HERE / "runner.cpp"]
    subprocess.run([compiler, *SETUP["FLAGS"], "-O0", "-w", "-Wno-psabi", *flags, *sources, "-o", program], check=True)
    return program


def arm_program(name, folder):
    if not (shutil.which(ARM_COMPILER) and shutil.which("qemu-aarch64")):
        pytest.skip("needs Debian's g++-aarch64-linux-gnu and qemu-user")
    program = folder / name
    return program if program.exists() else compile_runner(ARM_COMPILER, [*SETUP["ARM"][name], "-static"], program)


def start_emulated(name, folder):
    if name in ARM_CPUS:
        return Runner("qemu-aarch64", "-cpu", ARM_CPUS[name], arm_program(name, folder))
    has_avx2 = platform.machine() == "x86_64" and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not (has_avx2 and shutil.which("g++") and Path("/usr/include/simde").exists()):
        pytest.skip("needs a CPU with AVX2, and Debian's g++ and libsimde-dev")
    flags = [flag for flag in SETUP["X86"][name] if not flag.startswith("-mavx512")]
    return Runner(compile_runner("g++", [*flags, "-I", HERE / "emulated_avx512"], folder / name))
