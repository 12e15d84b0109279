"""Install vLLM for an x86 CPU into the environment that runs this: python install.py VERSION

vLLM's wheel has the CPU platform's Python code but not its kernels, so those that this model needs are compiled,
unchanged, from the sdist. Needs Linux, AVX2 and g++ 12 or later.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

SITE = Path(sysconfig.get_path("platlib"))
TORCH = ("torch==2.14.1", "torchvision==0.29.1")
SDIST_TOOLS = ("setuptools>=77.0.3,<81", "setuptools-scm", "setuptools-rust", "wheel")
FOR_GPUS = re.compile("torch|pynv|flashinfer|tilelang|nvidia|nvtx|fastsafe|instantt|quack|tokenspeed|humming", re.I)
SOURCES = ("cpu_attn", "torch_bindings", "mamba_cpu", "utils", "spec_decode_utils", "cpu_isa", "sampling_kernels")
SOURCES += ("activation", "layernorm", "pos_encoding", "cpu_fused_moe")
COMPILER = ("g++", "-std=gnu++20", "-O1", "-fPIC", "-fopenmp", "-mavx2", "-mf16c", "-w")
MACROS = ("NDEBUG", "VLLM_CPU_EXTENSION", "VLLM_NUMA_DISABLED", "TORCH_EXTENSION_NAME=_C", "Py_LIMITED_API=3")


def pip(*args, **environment):
    command = [sys.executable, "-m", "pip", "--quiet", "--no-cache-dir", *args]
    subprocess.run(command, check=True, env=os.environ | environment)


def install_wheel(version):
    pip("install", "--upgrade", "pip")
    pip("install", "--no-deps", "--no-compile", f"vllm=={version}")
    needed = [line for line in metadata.requires("vllm") if "extra ==" not in line and not FOR_GPUS.match(line)]
    pip("install", "--no-compile", "--no-warn-conflicts", *needed, *TORCH, *SDIST_TOOLS)


def unpack_sdist(version, folder):
    options = ("--no-deps", "--no-binary=vllm", "--no-build-isolation", f"--dest={folder}")
    pip("download", *options, f"vllm=={version}", VLLM_VERSION_OVERRIDE=version, VLLM_TARGET_DEVICE="empty")
    subprocess.run(["tar", "xzf", f"vllm-{version}.tar.gz"], cwd=folder, check=True)
    return folder / f"vllm-{version}" / "csrc"


def compile_kernels(csrc):
    subprocess.run([sys.executable, "generate_cpu_attn_dispatch.py"], cwd=csrc / "cpu", check=True)
    torch = SITE / "torch" / "include"
    headers = (csrc, torch, torch / "torch/csrc/api/include", sysconfig.get_path("include"))
    command = [*COMPILER, *(f"-D{macro}" for macro in MACROS), *(f"-I{folder}" for folder in headers), "-c"]

    def compile_one(name):
        subprocess.run([*command, f"{name}.cpp"], cwd=csrc / "cpu", check=True)
        return csrc / "cpu" / f"{name}.o"

    with ThreadPoolExecutor(int(os.environ.get("JOBS", "2"))) as pool:
        return list(pool.map(compile_one, SOURCES))


def link(parts, library):
    torch = SITE / "torch" / "lib"
    libraries = (f"-L{torch}", f"-Wl,-rpath,{torch}", "-ltorch", "-ltorch_cpu", "-lc10")
    subprocess.run([*COMPILER, "-shared", *parts, *libraries, "-o", library], check=True)


def write_refusals(library, path):
    """The bindings name kernels that were left out (oneDNN, quantisation). Each becomes a function that throws."""
    report = subprocess.run(["ldd", "-r", library], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    lines = [
        f'void absent{index}() asm("{name}"); void absent{index}() {{ throw std::runtime_error("not built: {name}"); }}'
        for index, name in enumerate(sorted(set(re.findall(r"undefined symbol: (_Z\w+)", report))))
    ]
    path.write_text("\n".join(["#include <stdexcept>", *lines, ""]))
    return path


def hide_newer_instructions():
    """Where torch reports them, vLLM calls bfloat16 kernels that an AVX2 build lacks."""
    with (SITE / "torch" / "cpu" / "__init__.py").open("a") as file:
        file.write("\n_is_avx512_bf16_supported = _is_amx_tile_supported = lambda: False\n")


def install(version, scratch):
    install_wheel(version)
    objects, library = compile_kernels(unpack_sdist(version, scratch)), scratch / "kernels.so"
    link(objects, library)
    link([*objects, write_refusals(library, scratch / "absent.cpp")], library)
    for name in ("_C", "_C_AVX2", "_C_AVX512"):  # vLLM chooses by the CPU's flags, and AVX2 code runs on all three
        shutil.copy(library, SITE / "vllm" / f"{name}.abi3.so")
    hide_newer_instructions()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        install(sys.argv[1], Path(scratch))
