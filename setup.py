"""Builds the Cython modules. Everything else is in pyproject.toml.

SPARSETABLE_BUILD=portable leaves out OpenMP and all that is special to x86, Arm or Linux.
SPARSETABLE_BUILD=sanitize adds AddressSanitizer, UBSan and Cython's bounds checks.
SPARSETABLE_BUILD=manylinux puts GCC's OpenMP library in the package, for auditwheel to leave alone.
"""

import os
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

# No contraction and no fast-math: results are the same bits on every instruction set.
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]
FLAGS += ["-fno-strict-aliasing", "-Wno-unused-function", "-Wno-maybe-uninitialized"]
FLAGS += ["-fsigned-char"]  # as on x86; on Arm, Linux's char is unsigned
AVX2 = ["-mavx2", "-mf16c", "-mbmi", "-mbmi2", "-mpopcnt", "-mprfchw"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mprefer-vector-width=512"]
X86_ONLY = {"isa_avx2": AVX2, "isa_avx512": AVX512}
BUILD = os.environ.get("SPARSETABLE_BUILD", "")
# A prefetch may be aimed anywhere, and an empty column has a null address.
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize=pointer-overflow,nonnull-attribute"]
BUILD_FLAGS = {
    "": [],
    "manylinux": [],
    "portable": ["-DST_PORTABLE"],
    "sanitize": [*SANITIZERS, "-fno-sanitize-recover=all", "-O1", "-g1"],
}[BUILD]
PLATFORM = "" if BUILD == "portable" else sysconfig.get_platform()
IS_X86, IS_ARM = PLATFORM.endswith("x86_64"), PLATFORM.endswith(("aarch64", "arm64"))
# The kernels rely on `inline` to compile a loop for each usual width, and GCC takes it as a hint.
INLINE = [] if BUILD == "sanitize" else ["-DCYTHON_INLINE=inline __attribute__((always_inline))"]
PACKAGE = Path("sparsetable")


def extension(source: Path) -> Extension:
    return Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        language="c++",
        include_dirs=[numpy.get_include(), "sparsetable/_store", "sparsetable/_store/cpu"],
        depends=[str(header) for header in PACKAGE.rglob("*.h")],
        define_macros=[
            ("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION"),
            ("ST_X86", f"{IS_X86:d}"),
            ("ST_ARM", f"{IS_ARM:d}"),
        ],
        extra_compile_args=FLAGS + INLINE + X86_ONLY.get(source.stem, []) + BUILD_FLAGS,
        extra_link_args=[*BUILD_FLAGS],
    )


class BuildExt(build_ext):
    def build_extensions(self) -> None:
        self.parallel = self.parallel or os.cpu_count()
        if BUILD != "portable" and self.has_openmp():
            threads = next(module for module in self.extensions if module.name.endswith(".threads"))
            threads.extra_compile_args.append("-fopenmp")
            threads.extra_link_args.append("-fopenmp")
            if BUILD == "manylinux":
                self.bundle_openmp(threads)
        else:
            self.warn("this compiler has no OpenMP, so sparsetable will use one thread")
        super().build_extensions()

    def bundle_openmp(self, module: Extension) -> None:
        """Under its own name, as torch has it, so that a process loads only the first of the two.

        auditwheel would rename it, and two pools of threads would then spin against each other.
        """
        name, folder = "libgomp.so.1", Path(self.get_ext_fullpath(module.name)).parent
        find = [*self.compiler.compiler, f"-print-file-name={name}"]
        folder.mkdir(parents=True, exist_ok=True)
        self.copy_file(subprocess.check_output(find, text=True).strip(), str(folder / name))
        module.runtime_library_dirs.append("$ORIGIN")

    def has_openmp(self) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.c")
            source.write_text("#include <omp.h>\nint main(void) { return !omp_get_max_threads(); }")
            try:
                objects = self.compiler.compile([str(source)], folder, extra_postargs=["-fopenmp"])
                self.compiler.link_executable(objects, "probe", folder, extra_postargs=["-fopenmp"])
            except CCompilerError:
                return False
        return True


sources = [path for path in sorted(PACKAGE.rglob("*.pyx")) if IS_X86 or path.stem not in X86_ONLY]
setup(
    cmdclass={"build_ext": BuildExt},
    ext_modules=cythonize(
        [extension(source) for source in sources],
        build_dir="build/cython",
        compiler_directives={
            "language_level": 3,
            "boundscheck": BUILD == "sanitize",
            "wraparound": False,
            "cdivision": True,
            "auto_pickle": False,
        },
    ),
)
