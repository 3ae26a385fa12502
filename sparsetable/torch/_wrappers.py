"""Noticing when a model is wrapped in DistributedDataParallel or by torch.compile.

torch.distributed.checkpoint takes a wrapper's prefix off every name in a state_dict. It puts that
back only on parameters and buffers, and wants an entry for each parameter. Two hooks mend that.
"""

from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from sparsetable.torch import _replicas, _state
from sparsetable.torch._anchor import Anchor
from sparsetable.torch._bridge import uncompiled
from sparsetable.torch._private import COMPILED_CHILD
from sparsetable.torch.modules import TableModule

_CHILDREN = ("module", COMPILED_CHILD)


def install_hooks() -> None:
    register_module_module_registration_hook(_on_child)


def _on_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    # The compiler makes wrappers for its own use too, and cannot trace one that is half made.
    is_compiled = name == COMPILED_CHILD and not torch.compiler.is_dynamo_compiling()
    if is_compiled or (name == "module" and isinstance(parent, DistributedDataParallel)):
        _on_wrap(parent, child)


@uncompiled
def _on_wrap(wrapper: Any, model: nn.Module | None) -> None:
    if model is not None and any(isinstance(each, Anchor) for each in model.parameters()):
        wrapper.register_state_dict_post_hook(_add_anchors)
        wrapper.register_load_state_dict_pre_hook(_restore_prefixes)
        if isinstance(wrapper, DistributedDataParallel):
            _replicas.on_wrap(wrapper, model)


def layers_of(model: nn.Module) -> dict[str, TableModule]:
    """The layers by their paths, which end with a dot as a state_dict's prefixes do."""
    named = model.named_modules(remove_duplicate=False)
    return {path + "." * bool(path): each for path, each in named if isinstance(each, TableModule)}


def first_layers(model: nn.Module) -> dict[str, TableModule]:
    """The first layer that has each table, by its path without the dot."""
    first: dict[int, tuple[str, TableModule]] = {}
    for path, layer in layers_of(model).items():
        first.setdefault(id(layer.table), (path.removesuffix("."), layer))
    return dict(first.values())


def unwrapped(model: nn.Module) -> nn.Module:
    while isinstance(model, DistributedDataParallel) or hasattr(model, COMPILED_CHILD):
        model = next(model.children())
    return model


def _add_anchors(wrapper: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for path in layers_of(wrapper):
        if prefix + path + _state.SETTINGS in state:
            state[prefix + path + "anchor"] = torch.zeros(1, device="cpu")


def _restore_prefixes(wrapper: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for path in layers_of(wrapper):
        if prefix + path + "anchor" not in state or prefix + path + _state.SETTINGS in state:
            continue
        bare = prefix + "".join(
            f"{name}." for name in path.split(".")[:-1] if name not in _CHILDREN
        )
        for key in [key for key in state if key.startswith(bare)]:
            if _state.is_entry(name := key.removeprefix(bare)):
                state[prefix + path + name] = state.pop(key)
