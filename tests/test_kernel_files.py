"""The kernels' .pxi files share one namespace, so these tests keep their dependencies visible."""

import re

import pytest

from tests.helpers import ROOT

FOLDER = ROOT / "sparsetable" / "_store" / "cpu"
INCLUDED = re.findall(r'^include "(.*)"', (FOLDER / "kernels.pxi").read_text(), re.M)
FILES = [name for name in INCLUDED if name != "prelude.pxi"]
each_file = pytest.mark.parametrize("name", FILES)


def code_of(name):
    """The file without its comments and strings."""
    return re.sub(r'""".*?"""|"[^"\n]*"|#[^\n]*', "", (FOLDER / name).read_text(), flags=re.S)


def defined_in(name):
    code = code_of(name)
    types = re.findall(r"^(?:cdef|ctypedef) (?:struct|class|enum|fused) (\w+)", code, re.M)
    functions = re.findall(r"^(?:cdef|cpdef|def) [^=(\n]*?(\w+)\(", code, re.M)
    enums = "".join(re.findall(r"^cdef enum.*\n((?:    .*\n)+)", code, re.M))
    variables = "\n".join(re.findall(r"^(?:cdef [^(\n]*|\w+) = .*", code, re.M))
    members, assigned = re.findall(r"^    (\w+)", enums, re.M), re.findall(r"(\w+) = ", variables)
    return {*types, *functions, *members, *assigned}


DEFINED = {name: defined_in(name) for name in FILES}


def used_by(name):
    """The other files that define a name which this one mentions, except as a field."""
    code = re.sub(r"(?m)^(    \w+\**) \w+(\[.*\])$", r"\1 \2", code_of(name))  # an array field
    words = set(re.findall(r"(?<![.\w])\w+", code)) - DEFINED[name]
    return [other for other in FILES if words & DEFINED[other]]


def test_every_file_is_included():
    found = {path.relative_to(FOLDER).as_posix() for path in FOLDER.rglob("*.pxi")}
    assert found == {"kernels.pxi", *INCLUDED}


@each_file
def test_the_uses_line_is_true(name):
    line = re.search(r"^# Uses: (.*(?:\n#   .*)*)", (FOLDER / name).read_text(), re.M)[1]
    used = [other.removesuffix(".pxi") for other in used_by(name)] or ["nothing"]
    assert re.findall(r"[\w/]+", line) == used, f"it should be: # Uses: {', '.join(used)}"


@each_file
def test_a_file_uses_only_earlier_ones_so_none_use_each_other(name):
    assert set(used_by(name)) <= set(FILES[: FILES.index(name)])


@each_file
def test_imports_are_in_the_prelude(name):
    assert not re.findall(r"^(?:from|c?import|cdef extern) .*", code_of(name), re.M)
