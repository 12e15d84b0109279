"""Build causal-conv1d 1.7.0 from its sdist, offline and for one GPU architecture. It needs nvcc, g++ and Python.h.

Its own installer compiles for every architecture, which takes longer than a short rental. The kernels are unchanged.
"""

import os
import re
import shutil
import subprocess
import sysconfig
import tarfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from torch.utils import cpp_extension

from benchmarks.gpu_check.job import Job, Skip
from benchmarks.gpu_check.plan import BUILT_CONVOLUTION

PACKAGE = "causal_conv1d"
EXTENSION = "causal_conv1d_cuda"
DTYPE_PAIRS = 9  # of input and weight, for each of which the backward pass is compiled
Command = list[str | Path]


def install(job: Job, archive_path: str) -> None:
    """Into the job's site. The archive is the sdist, or what an earlier build left in its folder of results."""
    with tarfile.open(archive_path) as archive:
        if f"{EXTENSION}.so" in archive.getnames():
            archive.extractall(job.site, filter="data")
            return
        archive.extractall(job.scratch, filter="data")
    sources = next(job.scratch.glob("*/csrc"), None)
    if sources is None:
        raise ValueError(f"{archive_path} is neither causal-conv1d's sdist nor a {BUILT_CONVOLUTION}.")
    if job.is_rehearsal or shutil.which("nvcc") is None:
        raise Skip("needs a GPU to build for, and nvcc on the PATH")

    build(sources, job.site / f"{EXTENSION}.so", job.machine["architecture"])
    shutil.copytree(sources.parent / PACKAGE, job.site / PACKAGE)
    with tarfile.open(job.results.folder / BUILT_CONVOLUTION, "w:gz") as archive:
        for name in (PACKAGE, f"{EXTENSION}.so"):
            archive.add(job.site / name, name)


def build(sources: Path, extension: Path, architecture: str) -> None:
    """Other stages are being timed meanwhile, so this takes half of the cores, at a low priority."""
    os.nice(10)
    toolkit = find_toolkit()
    units = split_backward_pass(sources)
    units += [sources / f"causal_conv1d{ending}" for ending in (".cpp", "_fwd.cu", "_update.cu")]
    commands = [compile_command(unit, toolkit, architecture) for unit in units]
    run = partial(subprocess.run, check=True)
    with ThreadPoolExecutor(max((os.cpu_count() or 1) // 2, 1)) as pool:
        list(pool.map(run, commands))
    run(link_command(units, toolkit, extension))


def find_toolkit() -> Path:
    """Ask nvcc, because torch guesses wrongly where the nvcc on the PATH is a wrapper script."""
    plan = subprocess.run(["nvcc", "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True)
    place = re.search(r"#\$ _HERE_=(.*)", plan.stderr)
    if place is None:
        raise RuntimeError(f"nvcc --dryrun does not say where it is: {plan.stderr}")
    return Path(place[1]).resolve().parent


def split_backward_pass(sources: Path) -> list[Path]:
    """The slowest file becomes one for each pair of dtypes, so that they compile side by side."""
    body = []
    instances: dict[str, list[str]] = {}
    for line in (sources / "causal_conv1d_bwd.cu").read_text().splitlines():
        instance = re.match("template void .*?<(.*)>", line)
        if instance:
            instances.setdefault(instance[1], []).append(line)
        else:
            body.append(line)
    if len(instances) != DTYPE_PAIRS:
        raise ValueError(f"The sdist has {len(instances)} pairs of dtypes, not {DTYPE_PAIRS}. Pass that of 1.7.0.")
    (sources / "bwd_body.cuh").write_text("\n".join([*body, ""]))
    units = []
    for number, lines in enumerate(instances.values()):
        unit = sources / f"bwd_{number}.cu"
        unit.write_text("\n".join(['#include "bwd_body.cuh"', *lines, ""]))
        units.append(unit)
    return units


def compile_command(unit: Path, toolkit: Path, architecture: str) -> Command:
    standard = "c++17" if torch.__version__ < "2.12" else "c++20"
    includes = [*cpp_extension.include_paths(), toolkit / "include", sysconfig.get_path("include"), unit.parent]
    flags = ["-c", "-O3", f"-std={standard}", f"-DTORCH_EXTENSION_NAME={EXTENSION}"]
    flags += [f"-I{folder}" for folder in includes]
    if unit.suffix == ".cpp":
        return ["g++", *flags, "-fPIC", unit, "-o", f"{unit}.o"]
    flags += ["-w", "-Xcompiler=-fPIC", "--use_fast_math", "--expt-relaxed-constexpr", "--expt-extended-lambda"]
    flags.append(f"-gencode=arch=compute_{architecture},code=sm_{architecture}")
    return [toolkit / "bin" / "nvcc", *flags, unit, "-o", f"{unit}.o"]


def link_command(units: list[Path], toolkit: Path, extension: Path) -> Command:
    objects = [f"{unit}.o" for unit in units]
    folders = [f"-L{folder}" for folder in (*cpp_extension.library_paths(), toolkit / "lib64", toolkit / "lib")]
    cuda_major = torch.version.cuda.split(".")[0]
    libraries = ["-lc10", "-lc10_cuda", "-ltorch", "-ltorch_cpu", "-ltorch_python", f"-l:libcudart.so.{cuda_major}"]
    return ["g++", "-shared", *objects, "-o", extension, *folders, *libraries]
