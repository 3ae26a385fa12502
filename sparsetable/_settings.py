"""Initializers and optimizers as plain JSON values, and back."""

from dataclasses import asdict
from typing import Any, TypeAlias

from sparsetable import init, optim

Settings: TypeAlias = dict[str, Any]

_KINDS = {
    name: getattr(module, name)
    for module in (init, optim)
    for name in module.__all__
    if name not in ("Initializer", "Optimizer")
}


def check_kind(name: str, value: Any, base: type) -> None:
    """Only the library's own classes will do: a kernel cannot run a subclass's code."""
    kinds = [kind for kind in _KINDS.values() if issubclass(kind, base)]
    if type(value) not in kinds:
        calls = ", ".join(f"{kind.__name__}(...)" for kind in kinds)
        raise TypeError(f"{name} must be made by {base.__module__}: {calls}; got {value!r}")


def describe(value: init.Initializer | optim.Optimizer | None) -> Settings | None:
    if value is None:
        return None
    fields = {name: list(v) if isinstance(v, tuple) else v for name, v in asdict(value).items()}
    return {"kind": type(value).__name__, **fields}


def rebuild(settings: Settings | None) -> Any:
    if settings is None:
        return None
    return _KINDS[settings["kind"]](**{name: v for name, v in settings.items() if name != "kind"})
