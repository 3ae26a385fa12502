"""The lazy form of a torch optimizer's rule, for one of its parameter groups."""

import inspect
import math
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from sparsetable import optim

_KINDS = {
    inspect.unwrap(kind.step): kind
    for kind in (torch.optim.SGD, torch.optim.Adagrad, torch.optim.Adam, torch.optim.SparseAdam)
}
_unwrapped = lru_cache(inspect.unwrap)
_REFUSED = ("amsgrad", "dampening", "differentiable", "lr_decay", "maximize")
OWN_RULE = (
    "give the layer optimizer=sparsetable.optim.Adagrad(...) or the like, and step "
    "sparsetable.torch.SparseOptimizer(model, dense=optimizer)"
)


def kind_of(optimizer: torch.optim.Optimizer) -> type | None:
    """The one of torch's optimizers whose step this one has, if that has a lazy form."""
    return _KINDS.get(_unwrapped(type(optimizer).step))


def lazy_rule(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> optim.Optimizer:
    kind, name = kind_of(optimizer), type(optimizer).__name__
    if kind is None:
        raise TypeError(
            f"{name} has no lazy form, so it cannot train a table's rows. Use torch's SGD, "
            f"Adagrad, Adam or AdamW for the layer's parameter; or {OWN_RULE}."
        )
    lr, decay = float(group["lr"]), float(group.get("weight_decay", 0))
    is_decoupled = group.get("decoupled_weight_decay", False)
    refused = _REFUSED + ("weight_decay",) * (kind is torch.optim.Adam and not is_decoupled)
    for option in filter(group.get, refused):
        instead = "Use AdamW, or put" if option == "weight_decay" else "Put"
        raise ValueError(
            f"{name} with {option}={group[option]} has no lazy form, so it cannot train a table's "
            f"rows. {instead} the layer's parameter in a group without it; or {OWN_RULE}."
        )
    if kind is torch.optim.SGD:
        momentum = group["momentum"]
        nesterov = bool(momentum and group["nesterov"])
        return optim.SGD(lr, momentum=momentum, nesterov=nesterov, weight_decay=decay)
    if kind is torch.optim.Adagrad:
        first = optimizer.defaults["initial_accumulator_value"]  # torch ignores the group's
        eps = group["eps"]
        return optim.Adagrad(lr, eps=eps, initial_accumulator_value=first, weight_decay=decay)
    betas = float(group["betas"][0]), float(group["betas"][1])
    if is_decoupled:
        return optim.AdamW(lr, betas=betas, eps=group["eps"], weight_decay=decay)
    return optim.Adam(lr, betas=betas, eps=group["eps"])


def as_dense_adam(rule: optim.Adam, count: int) -> optim.Adam:
    """For step `count`: torch's Adam adds eps after the bias correction, and SparseAdam before."""
    return replace(rule, eps=rule.eps * math.sqrt(1 - rule.betas[1] ** count))
