"""What a bug report needs to say about this installation."""

import platform
from importlib import import_module, metadata

from sparsetable._store.cpu import runtime, threads

_PACKAGES = ("sparsetable", "numpy", "ml-dtypes", "xxhash", "torch", "ray")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _gpus() -> list[str]:
    try:
        return list(import_module("sparsetable._store.cuda.device").describe_all())
    except (ImportError, RuntimeError) as error:
        return [f"and no GPU ({' '.join(str(error).split())})"]


def show_config() -> None:
    """Print versions, the instruction set, threads and devices."""
    facts = {
        "python": f"{platform.python_version()} on {platform.platform()}",
        **{package: _version(package) for package in _PACKAGES},
        "instruction set": f"{runtime.INSTRUCTION_SET}, of {runtime.usable_instruction_sets()}",
        "threads": f"{runtime.get_num_threads()}, {'with' if threads.OPENMP else 'without'} OpenMP",
        "devices": ", ".join(["cpu", *_gpus()]),
    }
    for name, fact in facts.items():
        print(f"{name:16}{fact}")
