"""Builds the native kernels with ninja. Without a compiler the install still succeeds."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCE_DIRECTORY = Path(__file__).parent.absolute() / "csrc"

CXX = f"{os.environ.get('CXX', 'c++')} {os.environ.get('CXXFLAGS', '')}"
COMPILE = f"{CXX} -std=c++20 -fPIC -fvisibility=hidden"
INCLUDES = shlex.join([f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"])
BINDINGS = f"{COMPILE} -O1 {INCLUDES}"
# Not -ffast-math: NaN and infinity must propagate.
KERNELS = f"{COMPILE} -O3 -ffp-contract=fast -fno-signed-zeros -fno-trapping-math"

# Narrowest first: the linker keeps the first copy of a shared inline function, which must run on
# every machine.
TARGETS = {"baseline": "-DVECTOR_BYTES=16"}
if platform.machine().lower() in ("x86_64", "amd64"):
    BINDINGS += " -DDERAINOPS_X86"
    TARGETS["avx2"] = "-DVECTOR_BYTES=32 -mavx2 -mfma"
    TARGETS["avx512"] = "-DVECTOR_BYTES=64 -mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma"

# Each module's link command, and each of its objects' source and compile command.
MODULES = {
    "derainops._cpu": (
        f"{CXX} -shared" + " -undefined dynamic_lookup" * (sys.platform == "darwin"),
        [("cpu/bindings.cpp", BINDINGS)]
        + [("cpu/target.cpp", f"{KERNELS} -DTARGET={x} {flags}") for x, flags in TARGETS.items()],
    )
}
if shutil.which("nvcc"):
    GPU_ARCHITECTURES = "-gencode arch=compute_80,code=sm_80"
    GPU_ARCHITECTURES += " -gencode arch=compute_90,code=[sm_90,compute_90]"
    MODULES["derainops._cuda"] = (
        "nvcc -shared -cudart static",
        [
            ("cuda/bindings.cpp", BINDINGS),
            ("cuda/launch.cu", f"nvcc -std=c++20 -O3 -Xcompiler -fPIC {GPU_ARCHITECTURES}"),
        ],
    )


class BuildWithNinja(build_ext):
    def build_extension(self, extension: Extension) -> None:
        link, objects = MODULES[extension.name]
        build_directory = Path(self.build_temp, extension.name)
        build_directory.mkdir(parents=True, exist_ok=True)
        with (build_directory / "build.ninja").open("w") as file:
            writer = ninja.Writer(file)
            writer.rule("compile", "$with -MMD -MF $out.d -c $in -o $out", depfile="$out.d")
            writer.rule("link", f"{link} $in -o $out")
            for index, (source, command) in enumerate(objects):
                writer.build(
                    f"{index}.o",
                    "compile",
                    str(SOURCE_DIRECTORY / source),
                    variables={"with": command},
                )
            writer.build("module.so", "link", [f"{index}.o" for index in range(len(objects))])
        if subprocess.run(
            [Path(ninja.BIN_DIR, "ninja"), "-C", build_directory], check=False
        ).returncode:
            raise CompileError(f"{extension.name} did not build")
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(build_directory / "module.so", target)


setup(
    ext_modules=[Extension(name, sources=[], optional=True) for name in MODULES],
    cmdclass={"build_ext": BuildWithNinja},
)
