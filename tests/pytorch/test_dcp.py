"""torch.distributed.checkpoint saves and resumes a model. test_ddp.py has it on two ranks."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import sparsetable as st
from sparsetable.torch import EmbeddingBag, LoadPlanner, SparseOptimizer
from tests.pytorch.test_following import plain_net
from tests.pytorch.test_state import assert_same_bits
from tests.pytorch.twins import KEYS, LR, fit, new_net, with_optimizer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class Run:
    """The Stateful of torch's tutorial."""

    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer

    def state_dict(self):
        return dict(
            zip(["model", "optim"], get_state_dict(self.model, self.optimizer), strict=True)
        )

    def load_state_dict(self, state):
        states = {"model_state_dict": state["model"], "optim_state_dict": state["optim"]}
        set_state_dict(self.model, self.optimizer, **states)


def new_run(own_rule, dense, wrap=lambda model: model):
    model = new_net(st.optim.Adagrad(LR), admit_after=2) if own_rule else plain_net(admit_after=2)
    model.tied = EmbeddingBag(table=model.layer.table)
    model = wrap(model)
    optimizer = dense(model.parameters(), LR)
    return Run(model, SparseOptimizer(model, dense=optimizer) if own_rule else optimizer)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dense", [torch.optim.SGD, torch.optim.Adagrad, torch.optim.AdamW])
@pytest.mark.parametrize("own_rule", [False, True])
def test_a_run_resumes_to_the_same_bits(tmp_path, own_rule, dense, compiled):
    first = new_run(own_rule, dense)
    fit(first.model, first.optimizer, 3)
    dcp.save({"run": first}, checkpoint_id=tmp_path)
    second = new_run(own_rule, dense, torch.compile if compiled else lambda model: model)
    dcp.load({"run": second}, checkpoint_id=tmp_path, planner=LoadPlanner(second.model))
    resumed = next(second.model.children()) if compiled else second.model
    assert_same_bits(fit(resumed, second.optimizer, 3), fit(first.model, first.optimizer, 3))


@pytest.mark.parametrize("then_load", [False, True])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("rule", [None, st.optim.Adam(LR), st.optim.Adagrad(LR)])
def test_the_planner_fills_a_table_of_any_size_and_state(tmp_path, rule, nested, then_load):
    def state_of(model):
        return {"model": model.state_dict()} if nested else model.state_dict()

    source, target = fit(*with_optimizer(new_net(st.optim.Adam(LR))), 2), plain_net(optimizer=rule)
    target.layer.table.insert([1, 2, 3])
    dcp.save(state_of(source), checkpoint_id=tmp_path)
    dcp.load(state := state_of(target), checkpoint_id=tmp_path, planner=LoadPlanner(target))
    if then_load:
        target.load_state_dict(state["model"] if nested else state)
    assert torch.equal(target(KEYS), source(KEYS))
    if not isinstance(rule, st.optim.Adagrad):
        assert_same_bits(target, source)


def test_a_state_dict_that_was_filled_in_place_must_be_loaded(tmp_path):
    model, optimizer = with_optimizer(new_net())
    model.layer.table.insert(KEYS)
    before = model(KEYS)
    dcp.save(model.state_dict(), checkpoint_id=tmp_path)
    fit(model, optimizer, 2)
    dcp.load(state := model.state_dict(), checkpoint_id=tmp_path)
    for use in lambda: model(KEYS), model.state_dict:
        with pytest.raises(RuntimeError, match=r"filled in place.*load_state_dict"):
            use()
    model.load_state_dict(state)
    assert torch.equal(model(KEYS), before)
