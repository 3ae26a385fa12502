"""What this process may use: how many threads, and which build of the kernels."""

import os
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from sparsetable._checks import whole_number
from sparsetable._store.cpu import threads
from sparsetable._store.cpu.cgroups import cpus_in_quota

INSTRUCTION_SETS = ("baseline", "avx2", "avx512")


def get_num_threads() -> int:
    """The most threads that one call uses."""
    return threads.get_count()


def set_num_threads(count: int) -> None:
    """Set the most threads that one call uses. Results do not depend on it.

    The default is OpenMP's count, within the CPUs that this process is allowed. A forked child,
    and a build without OpenMP, always use one.
    """
    threads.set_count(whole_number("the thread count", count, 1, threads.MAX_THREADS))


def _allowed_cpus() -> int:
    cpus = threads.processors()
    return min(cpus, cpus_in_quota() or cpus)


def _forked_before_import() -> bool:
    with suppress(OSError):
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        return bool(int(flags) & 0x40)  # Linux's PF_FORKNOEXEC
    return False


def usable_instruction_sets() -> tuple[str, ...]:
    return INSTRUCTION_SETS[: threads.best_instruction_set() + 1]


def _instruction_set() -> str:
    usable = usable_instruction_sets()
    name = os.environ.get("SPARSETABLE_ISA") or usable[-1]
    if name not in usable:
        raise ImportError(
            f"SPARSETABLE_ISA is {name!r}, but this processor runs only {', '.join(usable)}. "
            "Name one of those, or unset it."
        )
    return name


threads.set_allowed(_allowed_cpus())
# OpenMP hangs in a child if any library started its threads in the parent.
os.register_at_fork(after_in_child=threads.stay_serial)
if _forked_before_import():
    threads.stay_serial()

INSTRUCTION_SET = _instruction_set()
if TYPE_CHECKING:
    from sparsetable._store.cpu import isa_baseline as kernels
else:
    kernels = import_module(f"sparsetable._store.cpu.isa_{INSTRUCTION_SET}")

__all__ = ["INSTRUCTION_SET", "get_num_threads", "kernels", "set_num_threads"]
