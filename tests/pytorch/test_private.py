"""Each of torch's private names that the adapter uses still means what it is used for.

The two that need a process group, `running_ddp` and `is_joining`, are tried in test_ddp.py.
"""

import pytest
import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from sparsetable.torch import _private
from tests.helpers import run_python


def test_actions_run_in_order_after_a_backward_pass_that_knows_its_kind():
    def hook(_):
        seen.append(_private.is_plain_backward())
        _private.after_backward(lambda: _private.after_backward(lambda: seen.append("last")))
        _private.after_backward(lambda: seen.append(leaf.grad is not None))

    seen, leaf = [], torch.ones((), requires_grad=True)
    (result := leaf * 2).register_hook(hook)
    torch.autograd.grad(result, leaf, retain_graph=True)
    result.backward()
    assert seen == [False, False, "last", True, True, "last"]


def test_writes_are_counted_across_aliases():
    tensor = torch.zeros(1)
    alias = tensor.detach()
    alias.data = torch.zeros(2)
    before = _private.writes_to(tensor)
    alias.copy_(torch.ones(2))
    assert (_private.writes_to(tensor), tensor.item()) == (before + 1, 0)


def test_grad_scaler_and_zero_grad_reach_gradients_through_the_known_calls():
    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.add(func)
            return super().__torch_function__(func, types, args, kwargs)

    seen, parameter = set(), nn.Parameter(torch.ones(1))
    optimizer, scaler = torch.optim.SGD([parameter], foreach=True), torch.amp.GradScaler("cpu")
    scaler.scale(parameter)
    parameter.grad = torch.ones(1).as_subclass(Watched)
    scaler.unscale_(optimizer)
    optimizer.zero_grad(set_to_none=False)
    assert {_private.UNSCALE, _private.ZERO_ALL} <= seen


def test_the_compiler_keeps_each_call_of_an_ordered_operator():
    @torch.library.custom_op("sparsetable_tests::note", mutates_args=())
    def note(value: torch.Tensor) -> None:
        seen.append("note")

    def backend(graph, inputs):
        seen.append(_private.is_compiler_asking())
        return torch.compile(graph, backend="aot_eager")

    seen = []
    note.register_fake(lambda value: None)
    note.register_effect(_private.ORDERED)
    torch.compile(lambda x: (note(x), note(x), x + 1), backend=backend)(torch.ones(1))
    assert (seen, _private.is_compiler_asking()) == ([True, "note", "note"], False)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_jit_trace_is_noticed():
    seen = [_private.is_jit_tracing()]
    torch.jit.trace(lambda x: seen.append(_private.is_jit_tracing()) or x + 1, torch.ones(1))
    assert seen[:2] == [False, True]


def test_a_compiled_model_holds_its_source_under_the_known_name():
    model = nn.Linear(1, 1)
    assert dict(torch.compile(model).named_children()) == {_private.COMPILED_CHILD: model}


def test_a_module_keeps_its_forward_hooks_under_the_known_names():
    names = {name for name in vars(nn.Module()) if name.startswith("_forward")}
    assert names == set(_private.FORWARD_HOOKS)


def test_the_tensors_of_a_nested_output_are_found():
    one, two = torch.ones(1), torch.ones(2)
    assert list(map(id, _private.tensors_in({"a": [one, None], "b": (two,)}))) == [id(one), id(two)]


@pytest.mark.parametrize(
    "observe",
    [
        lambda optimizer: optimizer.register_step_pre_hook(print),
        lambda optimizer: optimizer.register_step_post_hook(print),
        lambda optimizer: register_optimizer_step_pre_hook(print),
        lambda optimizer: register_optimizer_step_post_hook(print),
        lambda optimizer: torch.autograd.profiler.profile(),
    ],
)
def test_every_observer_of_a_step_is_noticed(observe):
    optimizer = torch.optim.SGD([torch.zeros(1)])
    with observe(optimizer):
        assert _private.is_observed(optimizer)
    assert not _private.is_observed(optimizer)


@pytest.mark.slow
def test_importing_changes_none_of_torchs_settings():
    code = """
        import torch._dynamo
        from torch.utils._foreach_utils import _foreach_supported_types as types

        def settings():
            return list(types), set(torch._dynamo.config.nontraceable_tensor_subclasses)

        before = settings()
        import sparsetable.torch
        print(settings() == before)
    """
    assert run_python(code).strip() == "True"
