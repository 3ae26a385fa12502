"""A layer without `optimizer=` is trained by the torch optimizer that holds its parameter."""

import copy
import gc
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import sparsetable as st
from sparsetable.torch import Embedding, SparseOptimizer
from tests.helpers import contents
from tests.pytorch.test_state import assert_same_bits, through_a_file
from tests.pytorch.twins import KEYS, LR, WIDTH, Net, Twins, draw, every_row, fit, loss_of, new_net

CLOSE = {"rtol": 1e-4, "atol": 1e-5}
OPTIMIZERS = {
    "SGD": partial(optim.SGD, lr=LR, weight_decay=0.1),
    "momentum": partial(optim.SGD, lr=LR, momentum=0.9, nesterov=True),
    "Adagrad": partial(optim.Adagrad, lr=LR, initial_accumulator_value=0.1, weight_decay=0.1),
    "Adam": partial(optim.Adam, lr=LR, betas=(0.8, 0.9), eps=1e-3),
    "AdamW": partial(optim.AdamW, lr=LR, weight_decay=0.5, foreach=True),
    "fused": partial(optim.AdamW, lr=torch.tensor(LR), fused=True),
    "decoupled": partial(optim.Adam, lr=LR, weight_decay=0.5, decoupled_weight_decay=True),
}
each_optimizer = pytest.mark.parametrize("new", OPTIMIZERS.values(), ids=OPTIMIZERS)
ADAM = OPTIMIZERS["Adam"]


def plain_net(**settings):
    return Net(Embedding(WIDTH, init=st.init.Normal(std=1), **settings))


def train(model, optimizer, ids, steps=range(4), scheduler=None):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, ids(every_row(step))).backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step()


@each_optimizer
@pytest.mark.parametrize("mode", [None, "mean"])
def test_the_rows_follow_the_optimizers_rule(new, mode):
    Twins(mode=mode, follow=new).run(train, **CLOSE)


def test_sparse_adam_trains_the_rows_as_it_does_torchs():
    def loop(model, optimizer, ids):
        for step in range(4):
            optimizer.zero_grad()
            loss_of(model, ids(draw(step))).backward()
            optimizer.step()

    twins = Twins(follow=lambda parameters: optim.SparseAdam([next(parameters)], LR, eps=1e-3))
    twins.theirs.layer.sparse = True
    twins.run(loop, **CLOSE)


def test_a_row_outside_the_batch_stays():
    model = plain_net()
    optimizer = optim.AdamW(model.parameters(), LR)
    rows = []
    for keys in KEYS[:2], KEYS[2:]:
        loss_of(model, keys).backward()
        optimizer.step()
        rows.append(model.layer(KEYS[:2]))
    assert torch.equal(*rows)


@pytest.mark.parametrize("new", [partial(optim.SGD, lr=LR), ADAM])
def test_groups_and_schedulers_reach_the_rows(new):
    def loop(model, optimizer, ids):
        scheduler = lr_scheduler.OneCycleLR(optimizer, [0.3, 0.05], total_steps=8)  # momentum too
        train(model, optimizer, ids, range(6), scheduler)

    def grouped(parameters):
        return new([{"params": [next(parameters)]}, {"params": parameters}])

    Twins(follow=grouped).run(loop, **CLOSE)


def test_a_layer_may_be_thawed_into_a_new_group():
    def loop(model, _, ids):
        model.layer.requires_grad_(False)
        optimizer = ADAM(model.head.parameters())
        train(model, optimizer, ids)
        optimizer.add_param_group({"params": model.layer.requires_grad_().parameters(), "lr": 0.01})
        train(model, optimizer, ids)

    Twins(follow=ADAM).run(loop, **CLOSE)


@pytest.mark.parametrize("second", ["Adam", "SGD", "momentum", "Adagrad"])
def test_a_new_optimizer_starts_its_state_afresh(second):
    def loop(model, optimizer, ids):
        train(model, optimizer, ids)
        train(model, OPTIMIZERS[second](model.parameters()), ids)

    Twins(follow=ADAM).run(loop, **CLOSE)


@pytest.mark.parametrize("closure", [False, True])
def test_the_optimizers_own_hooks_come_before_and_after_the_rows_step(closure):
    def loop(model, optimizer, ids):
        def clip(*_):
            seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))

        def backward():
            (loss := loss_of(model, ids(every_row(0)))).backward()
            clip()
            return loss

        seen = []
        optimizer.register_step_post_hook(lambda *_: seen.append(model.layer(ids(draw(0)))))
        if closure:
            return optimizer.step(backward), seen
        optimizer.register_step_pre_hook(clip)
        loss_of(model, ids(every_row(0))).backward()
        return optimizer.step(None), seen

    Twins(follow=OPTIMIZERS["SGD"]).run(loop, **CLOSE)


def test_the_optimizer_may_step_inside_backward():
    def loop(model, _, ids):
        def step(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        optimizers = {parameter: ADAM([parameter]) for parameter in model.parameters()}
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(step)
        for number in range(4):
            loss_of(model, ids(every_row(number))).backward()

    Twins(follow=ADAM).run(loop, **CLOSE)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("clip", [False, True])
def test_grad_scaler_unscales_the_rows_and_skips_an_overflow(clip, fused):
    def loop(model, optimizer, ids):
        scaler = torch.amp.GradScaler("cpu")
        for step in range(8):
            optimizer.zero_grad()
            rows = model.layer(ids(every_row(step)))
            if 1 <= step <= 4:
                rows.register_hook(lambda grad: grad * torch.inf)
            scaler.scale(loss_of(model.head, rows)).backward()
            if clip:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale()

    twins = Twins(follow=partial(ADAM, fused=fused))
    twins.run(loop, **CLOSE)
    assert twins.table.step == 4


@each_optimizer
@pytest.mark.parametrize("way", ["model first", "optimizer first", "pickle"])
def test_training_resumes_to_the_same_bits(new, way):
    model, fresh = plain_net(), plain_net()
    optimizer, fresh_optimizer = new(model.parameters()), new(fresh.parameters())
    fit(model, optimizer, 3)
    if way == "pickle":
        fresh, fresh_optimizer = through_a_file((model, optimizer), weights_only=False)
    else:
        pairs = [(fresh, model), (fresh_optimizer, optimizer)]
        for target, source in pairs[:: 1 if way == "model first" else -1]:
            target.load_state_dict(through_a_file(source.state_dict()))
    assert_same_bits(fit(fresh, fresh_optimizer, range(3, 6)), fit(model, optimizer, range(3, 6)))


def test_a_given_table_keeps_its_state_and_its_rate():
    table = st.EmbeddingTable(1, optimizer=st.optim.Adagrad(1), init=st.init.Constant(0))
    table.update(7, [3])
    layer = Embedding(table=table)
    (4 * layer([7])).sum().backward()
    optim.Adagrad(layer.parameters(), 10).step()
    assert (table[7], table.optimizer.lr) == (pytest.approx(-1 - 10 * 4 / 5), 1)
    layer([7]).sum().backward()
    with pytest.raises(RuntimeError, match="another kind of optimizer"):
        optim.Adam(layer.parameters()).step()
    assert table.state(7)["sum"] == 25


class Rescaled(optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize(
    ("new", "error", "message"),
    [
        (optim.RMSprop, TypeError, "RMSprop has no lazy form"),
        (optim.LBFGS, TypeError, "LBFGS has no lazy form"),
        (Rescaled, TypeError, "Rescaled has no lazy form"),
        (partial(optim.Adam, weight_decay=0.1), ValueError, "weight_decay=0.1.*Use AdamW"),
        (partial(optim.AdamW, amsgrad=True), ValueError, "amsgrad=True"),
        (partial(optim.SGD, maximize=True), ValueError, "maximize=True"),
        (partial(optim.SGD, momentum=0.9, dampening=0.5), ValueError, "dampening=0.5"),
        (partial(optim.Adagrad, lr_decay=0.5), ValueError, "lr_decay=0.5"),
    ],
)
def test_what_has_no_lazy_form_is_refused_before_anything_moves(new, error, message):
    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model, KEYS)).backward()
        return loss

    model = plain_net()
    optimizer, before = new(model.parameters()), copy.deepcopy(model)
    with pytest.raises(error, match=message + ".*SparseOptimizer"):
        optimizer.step(closure)
    assert_same_bits(model, before)
    model.layer.requires_grad_(False)
    optimizer.step(closure)
    assert not torch.equal(model.head.weight, before.head.weight)


def test_a_bad_gradient_in_one_table_moves_nothing():
    model = nn.ModuleList([plain_net(), plain_net()])
    optimizer = ADAM(model.parameters())
    before = model[0](KEYS)
    (loss_of(model[0], KEYS) + model[1].layer(KEYS).sum() * torch.nan).backward()
    with pytest.raises(FloatingPointError):
        optimizer.step()
    assert torch.equal(model[0](KEYS), before)


def test_two_optimizers_cannot_take_turns_on_one_state():
    model = plain_net()
    first, second = ADAM(model.parameters()), ADAM(model.parameters())
    fit(fit(model, first, 1), second, 1)
    with pytest.raises(RuntimeError, match="two optimizers in turn"):
        fit(model, first, 1)


def test_the_rows_optimizer_may_step_less_often_than_another():
    model = plain_net()
    critic, generator = ADAM(model.head.parameters()), ADAM(model.layer.parameters())
    for _ in range(2):
        fit(fit(model, critic, 10), generator, 1)
    assert model.layer.table.step == 2


def test_a_layer_that_no_optimizer_holds_is_refused():
    model = plain_net()
    optimizer = ADAM(model.parameters())
    model.layer = Embedding(WIDTH)
    with pytest.raises(RuntimeError, match="no optimizer holds its parameter"):
        fit(model, optimizer, 3)


def test_a_sparse_optimizer_takes_precedence_for_as_long_as_it_lives():
    table = st.EmbeddingTable(1, optimizer=st.optim.SGD(1), init=st.init.Constant(0))
    layer = Embedding(table=table)
    dense, sparse = optim.SGD(layer.parameters(), 10), SparseOptimizer(layer)
    layer([7]).sum().backward()
    dense.step()
    sparse.step()
    assert table[7] == -1
    gc.disable()
    try:
        sparse.cycle = sparse
        del sparse
        layer([7]).sum().backward()
        optim.SGD(layer.parameters(), 10).step()
    finally:
        gc.enable()
    assert table[7] == -11


@pytest.mark.parametrize("loads_first", [False, True])
def test_a_sparse_optimizer_leaves_a_layer_without_a_rule_to_its_dense_one(loads_first):
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.own, self.plain = new_net(st.optim.Adagrad(LR)), plain_net()

        def forward(self, keys):
            return self.own(keys) + self.plain(keys)

    def wrap(model):
        return SparseOptimizer(model, dense=ADAM(model.parameters()))

    model, fresh = Both(), Both()
    optimizer, early = wrap(model), None if loads_first else wrap(fresh)
    fit(model, optimizer, 2)
    assert type(model.plain.layer.table.optimizer) is st.optim.Adam
    fresh.load_state_dict(model.state_dict())
    fresh_optimizer = early or wrap(fresh)
    fresh_optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_same_bits(fit(fresh, fresh_optimizer, 2), fit(model, optimizer, 2))
    assert [net.layer.table.step for net in fresh.children()] == [4, 4]


def test_evicted_rows_are_reported():
    gone = []
    model = plain_net(max_rows=4, on_evict=lambda keys, rows: gone.extend(keys))
    loss_of(model, KEYS).backward()
    ADAM(model.parameters()).step()
    assert sorted([*gone, *model.layer.table.keys()]) == sorted(KEYS.tolist())


def test_a_step_uses_the_gradient_up():
    model = plain_net()
    optimizer = ADAM(model.parameters())
    before = contents(fit(model, optimizer, 1).layer.table)
    optimizer.step()
    assert contents(model.layer.table) == before
