"""Builds the CPU kernels. Everything else about the package is in pyproject.toml.

They are plain shared libraries, one for each instruction set, which use no header of Python or torch. They are
optional: without GCC or Clang the package installs all the same.
"""

import platform
import sys
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("src/nemotron_h_vl/ops/native")
FLAGS = ["-std=c++17", "-O2", "-g0", "-ffp-contract=fast", "-fvisibility=hidden", "-fno-exceptions"]

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
X86 = {
    "avx2": ["-DUSE_AVX2", *AVX2],
    "avx512": ["-DUSE_AVX512", *AVX512],
    "avx512_vnni": ["-DUSE_AVX512", "-DUSE_VNNI", *AVX512, "-mavx512vnni"],
}
ARM = {
    "neon": ["-DUSE_NEON"],
    "neon_dot": ["-DUSE_NEON", "-DUSE_DOT", "-march=armv8.2-a+dotprod"],
}
BUILDS = {"x86_64": X86, "aarch64": ARM, "arm64": ARM}
AMX = [*X86["avx512"], "-mavx512vbmi", "-mamx-tile", "-mamx-bf16"]  # from GCC 11 and Clang 12 on


def library(name: str, source: str, flags: list[str]) -> Extension:
    # Some builds of Python for macOS would otherwise compile for both of its architectures.
    architecture = ["-arch", platform.machine()] if sys.platform == "darwin" else []
    return Extension(
        f"nemotron_h_vl.ops.native.{name}",
        sources=[(SOURCES / source).as_posix()],
        depends=sorted(header.as_posix() for header in SOURCES.glob("*.h")),
        extra_compile_args=[*FLAGS, *flags, *architecture],
        extra_link_args=architecture,
        py_limited_api=True,  # names the file alike for every release of Python
        optional=True,
    )


def libraries() -> list[Extension]:
    builds = BUILDS.get(platform.machine(), {})
    extensions = [library(name, "kernels.cpp", flags) for name, flags in builds.items()]
    if builds is X86 and sys.platform == "linux":
        extensions.append(library("amx", "amx.cpp", AMX))
    return extensions


if __name__ == "__main__":
    setup(ext_modules=libraries())
