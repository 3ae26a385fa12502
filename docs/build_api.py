"""Rewrites docs/api.md from the docstrings: python -m docs.build_api"""

import inspect
import re
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("api.md")
_PARTS = "", ".init", ".optim", ".ops", ".io", ".torch", ".distributed"
MODULES = [f"sparsetable{part}" for part in _PARTS]
OPERATORS = {
    "__len__": "len(x)",
    "__iter__": "iter(x)",
    "__contains__": "key in x",
    "__getitem__": "x[keys]",
    "__setitem__": "x[keys] = values",
    "__delitem__": "del x[keys]",
    "__add__": "x + other",
    "__mul__": "x * factor",
}


@cache
def exports(module: str) -> dict[str, Any]:
    """A module's public functions and classes, each after any that it extends."""
    namespace = vars(import_module(module))
    values = [(name, namespace[name]) for name in namespace["__all__"] if callable(namespace[name])]
    return dict(sorted(values, key=lambda item: (not inspect.isclass(item[1]), depth(item[1]))))


def home(value: Any) -> str | None:
    """The first module that exports `value`."""
    return next((module for module in MODULES if value in exports(module).values()), None)


def ours(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if base.__module__.startswith("sparsetable")]


def depth(value: Any) -> int:
    return len(ours(value)) if inspect.isclass(value) else 0


def members(kind: type) -> dict[str, Any]:
    """Public methods and properties, but for those that a public base class explains already."""
    found = {}
    for base in [kind, *(base for base in ours(kind) if not home(base))]:
        for name in vars(base):
            value = getattr(kind, name, None)
            is_code = isinstance(value, property) or inspect.isroutine(value)
            is_new = value.__doc__ or not hasattr(base.__base__, name)
            is_internal = ":meta private:" in (inspect.getdoc(value) or "")
            if is_code and is_new and not is_internal and (name[0] != "_" or name in OPERATORS):
                found[name] = value
    return found


def usage(name: str, value: Any) -> str:
    """How it is called, without annotations."""
    if name in OPERATORS or isinstance(value, property) or inspect.isabstract(value):
        return OPERATORS.get(name, name)
    if inspect.isclass(value) and issubclass(value, Exception):
        return f"{name}({value.__bases__[0].__name__})"
    parameters = inspect.signature(value).parameters.values()
    shown = [p.replace(annotation=p.empty) for p in parameters if not re.match("_|self$", p.name)]
    return f"{name}{inspect.Signature(shown)}"


def markdown(value: Any) -> str:
    """The docstring, with the entries under "Args:" and the like as a list."""
    text = re.sub(r"(?m)^(\w+:)$", r"\1\n", inspect.cleandoc(value.__doc__ or ""))
    text = re.sub(r"(?m)^    (\w+):", r"- `\1`:", text)
    return re.sub(r"(?m)^ {8}(?=\S)", "  ", text)


def link(name: str) -> str:
    return f"[{name}](#{name.lower().replace('.', '')})"


def entry(name: str, value: Any) -> Iterator[str]:
    yield f"### {name}\n\n`{usage(name, value)}`\n\n{markdown(value)}"
    if not inspect.isclass(value):
        return
    if home(base := value.__bases__[0]) and members(base):
        yield f"Members, beside those of {link(base.__name__)}:"
    elif members(value):
        yield "Members:"
    items = (
        f"**`{usage(*member)}`** {markdown(member[1])}".rstrip()
        for member in members(value).items()
    )
    yield "\n".join("- " + re.sub(r"\n(?=.)", "\n  ", item) for item in items)


def page() -> str:
    blocks = ["# API reference", "`python -m docs.build_api` builds this page from the docstrings."]
    blocks.append(" · ".join(map(link, MODULES)))
    for module in MODULES:
        blocks += f"## {module}", markdown(import_module(module)).partition("\n\n")[0]
        for name, value in exports(module).items():
            blocks += entry(name, value) if home(value) == module else ()
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
