"""What torch offers only under private names. tests/pytorch/test_private.py tries each.

Besides these, the layers use nn.Module's `_parameters`, and override four methods that torch's own
layers override too: `_apply`, `_save_to_state_dict`, `_load_from_state_dict` and
`_replicate_for_data_parallel`. Every test of a layer depends on those.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import _profiler_enabled
from torch._guards import TracingContext
from torch._library.effects import EffectType
from torch.nn.parallel.distributed import DistributedDataParallel, _find_tensors
from torch.optim.optimizer import (
    Optimizer,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)

# Without it, the compiler drops an operator that returns nothing, or merges two equal calls.
ORDERED = EffectType.ORDERED
# How GradScaler and a foreach optimizer's zero_grad reach a gradient.
UNSCALE = torch._amp_foreach_non_finite_check_and_unscale_
ZERO_ALL = torch._foreach_zero_
# The name under which torch.compile's wrapper holds a model, and so a prefix in its state_dict.
COMPILED_CHILD = "_orig_mod"
# Where a module keeps its forward hooks, which its frozen copy must go on calling.
FORWARD_HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)

# Runs an action once this backward pass has succeeded, after the actions given earlier.
after_backward: Callable[[Callable[[], None]], None] = (
    torch.autograd.Variable._execution_engine.queue_callback
)
# Whether this pass is for all parameters: not autograd.grad, nor backward with `inputs`.
is_plain_backward: Callable[[], bool] = torch.autograd._is_checkpoint_valid
# torch.jit.is_tracing, without two Python calls on every forward pass.
is_jit_tracing: Callable[[], bool] = torch._C._is_tracing


def is_compiler_asking() -> bool:
    """Whether this thread is compiling. `torch.compiler.is_compiling` answers for all threads."""
    return TracingContext.try_get() is not None


def writes_to(tensor: Tensor) -> int:
    """How often it was changed in place. Reading its value instead would wait for a GPU."""
    return tensor._version


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """Its live dict of them. Going through the attribute would double the time of one sample."""
    return module._parameters


def running_ddp() -> DistributedDataParallel | None:
    """The wrapper whose forward is running, even if that was called without its hooks."""
    return DistributedDataParallel._active_ddp_module


def is_joining(model: DistributedDataParallel) -> bool:
    """Whether it runs under `join()`, where a rank that has finished would miss our collectives."""
    return bool(model._join_config.enable)


def tensors_in(output: Any) -> list[Tensor]:
    """The tensors of a model's output, as DistributedDataParallel finds them."""
    return list(_find_tensors(output))  # type: ignore[no-untyped-call]


def is_observed(optimizer: Optimizer) -> bool:
    """Whether a profiler, or any hook but our two, wants to see this optimizer's step.

    If not, torch's wrapper for them can be skipped. It would slow a step of 256 keys by a third.
    """
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or len(_global_optimizer_pre_hooks) + len(_global_optimizer_post_hooks) > 2
        or _profiler_enabled()
    )
