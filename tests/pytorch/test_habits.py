"""Each habit of a training loop gives what it gives with nn.Embedding."""

import copy
import gc
import signal
import tracemalloc
import weakref

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.checkpoint import checkpoint

import sparsetable as st
from sparsetable.torch import Embedding, EmbeddingBag, SparseOptimizer
from tests.helpers import contents
from tests.pytorch.twins import (
    KEYS,
    LR,
    WIDTH,
    Net,
    Twins,
    draw,
    fit,
    loss_of,
    new_net,
    with_optimizer,
)

each_layer = pytest.mark.parametrize("mode", [None, "mean"])


class Both:
    """Two optimizers, stepped as one."""

    def __init__(self, *optimizers):
        self.optimizers = optimizers

    def __getattr__(self, name):
        return lambda: [getattr(optimizer, name)() for optimizer in self.optimizers]


def lazy_adam_twins(mode=None):
    """Adam moves a row whose gradient is zero, so it shows which keys took part in a step."""
    twins = Twins(st.optim.Adam(LR), mode)
    twins.theirs.layer.sparse = True
    twins.their_optimizer = Both(
        torch.optim.SparseAdam(twins.theirs.layer.parameters(), LR),
        torch.optim.SGD(twins.theirs.head.parameters(), LR),
    )
    return twins


@each_layer
@pytest.mark.parametrize("passes", [1, 2, 9])
def test_accumulated_gradients_give_one_update(mode, passes):
    def loop(model, optimizer, ids):
        for step in range(3):
            optimizer.zero_grad()
            before = model.layer(ids(draw(0)))
            for part in range(passes):
                loss = loss_of(model, ids(draw([step, part])))
                (loss + loss_of(model, ids(draw([part, step], (2, 4))))).backward()
            assert torch.equal(model.layer(ids(draw(0))), before)
            optimizer.step()

    twins = lazy_adam_twins(mode)
    twins.run(loop, rtol=1e-4, atol=1e-4)
    assert twins.table.step == 3


@pytest.mark.parametrize("option", ["retain_graph", "create_graph"])
@pytest.mark.filterwarnings("ignore:.*reference cycle")
def test_a_kept_graph_counts_each_backward(option):
    def loop(model, optimizer, ids):
        loss = loss_of(model, ids(draw(0)))
        for _ in range(6):
            loss.backward(**{option: True})
        optimizer.step()

    Twins().run(loop)


@pytest.mark.parametrize(
    "clear",
    [
        lambda model, optimizer: optimizer.zero_grad(),
        lambda model, optimizer: optimizer.dense.zero_grad(),
        lambda model, optimizer: model.zero_grad(),
        lambda model, optimizer: model.zero_grad(set_to_none=False),
        lambda model, optimizer: [p.grad.data.zero_() for p in model.parameters()],
        lambda model, optimizer: [setattr(p, "grad", None) for p in model.parameters()],
    ],
)
def test_every_way_to_clear_gradients_drops_the_keys_too(clear):
    def loop(model, optimizer, ids):
        for step in range(3):
            loss_of(model, ids(draw(step + 10))).backward()
            loss = loss_of(model, ids(draw(step)))
            if model is twins.ours:
                clear(model, optimizer)
            else:
                optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    twins = lazy_adam_twins()
    twins.run(loop, rtol=1e-4, atol=1e-4)


def divide(model):
    for parameter in model.parameters():
        parameter.grad /= 4
        parameter.grad = parameter.grad * 3
        parameter.grad.data.mul_(2)
        parameter.grad.data = parameter.grad.data * 0.25


@each_layer
@pytest.mark.parametrize(
    "edit",
    [
        lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
        lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1e6),
        lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1, 1, foreach=False),
        lambda model: nn.utils.clip_grad_norm_(model.layer.parameters(), 0.01, "inf"),
        lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.01),
        lambda model: [p.grad.square().sum() for p in model.parameters()],
        divide,
    ],
)
def test_torchs_own_clipping_and_any_edit_of_grad_cover_the_rows(mode, edit):
    def loop(model, optimizer, ids):
        results = []
        for step in range(3):
            optimizer.zero_grad()
            for part in range(2):
                loss_of(model, ids(draw([step, part]))).backward()
                results.append(edit(model))
            optimizer.step()
        return results

    Twins(mode=mode).run(loop)


def test_the_optimizer_clips_by_one_norm():
    def loop(model, optimizer, ids):
        loss_of(model, ids(draw(0))).backward()
        if isinstance(optimizer, SparseOptimizer):
            norm = optimizer.clip_grad_norm_(0.1)
        else:
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return norm

    Twins().run(loop)


def test_the_norm_is_that_of_the_summed_gradient():
    layer = Embedding(1, optimizer=st.optim.SGD(1))
    optimizer = SparseOptimizer(layer)
    layer(torch.tensor([], dtype=torch.int64)).sum().backward()
    assert optimizer.clip_grad_norm_(1, norm_type=float("inf")) == 0
    layer(torch.tensor([5, 5])).backward(torch.tensor([[3.0], [4.0]]))
    assert optimizer.clip_grad_norm_(1) == 7


def test_modules_on_one_table_act_as_tied_weights():
    twins = lazy_adam_twins()
    twins.ours.bag = EmbeddingBag(table=twins.table)
    twins.theirs.bag = nn.EmbeddingBag(len(KEYS), WIDTH, sparse=True)
    twins.theirs.bag.weight = twins.theirs.layer.weight
    _, twins.our_optimizer = with_optimizer(twins.ours)

    def loop(model, optimizer, ids):
        norms = []
        for step in range(3):
            optimizer.zero_grad()
            (loss_of(model, ids(draw(step))) + loss_of(model.bag, ids(draw(step + 1)))).backward()
            grads = [p.grad.to_dense() for p in model.parameters() if p.grad is not None]
            norms.append(nn.utils.get_total_norm(grads))
            optimizer.step()
        return norms

    twins.run(loop, rtol=1e-4, atol=1e-4)
    assert twins.table.step == 3


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 3),
        lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 4),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=8),  # momentum too
    ],
)
@pytest.mark.filterwarnings("error")
def test_schedulers_drive_the_tables(schedule):
    def loop(model, optimizer, ids):
        scheduler = schedule(optimizer)
        for _ in range(6):
            optimizer.zero_grad()
            loss_of(model, ids(torch.arange(20))).backward()  # the same rows: laziness is unseen
            optimizer.step()
            scheduler.step()

    Twins().run(loop)


def test_a_cyclic_scheduler_copes_with_a_table_that_has_no_momentum():
    model, optimizer = with_optimizer(new_net(st.optim.Adagrad(1)), torch.optim.Adam)
    lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=8, div_factor=10)
    before = model.layer.table[KEYS]
    moves = fit(model, optimizer, 1).layer.table[KEYS] - before
    assert abs(moves).max() == pytest.approx(0.05, rel=1e-4)  # Adagrad's first step is its rate


def test_the_rate_may_be_set_on_the_table_or_in_its_group():
    model, optimizer = with_optimizer(new_net())
    table, group = model.layer.table, optimizer.param_groups[-1]
    rule = table.optimizer
    rule.lr = 0.5
    fit(model, optimizer, 1)
    assert table.optimizer.lr == group["lr"] == 0.5
    group["lr"] = 0.25
    fit(model, optimizer, 1)
    assert (rule.lr, group["lr"]) == (0.5, 0.25)
    table.optimizer = st.optim.Adam(0.125)
    fit(model, optimizer, 1)
    assert (table.optimizer, group["betas"]) == (st.optim.Adam(0.125), (0.9, 0.999))


def test_step_hooks_and_the_profiler_see_the_step():
    model, optimizer = with_optimizer(new_net())
    seen = []

    def hook(stepped, args, kwargs):
        if stepped is optimizer:
            seen.append(model.layer.table.step)

    with optimizer.register_step_pre_hook(hook):
        fit(model, optimizer, 1)
    with register_optimizer_step_post_hook(hook):
        fit(model, optimizer, 1)
    with torch.autograd.profiler.profile() as profile:
        fit(model, optimizer, 1)
    assert seen == [0, 2]
    assert "Optimizer.step#SparseOptimizer.step" in [each.key for each in profile.key_averages()]


def test_a_closure_is_run_once_and_its_loss_returned():
    def loop(model, optimizer, ids):
        def closure():
            optimizer.zero_grad()
            loss = loss_of(model, ids(draw(next(steps))))
            loss.backward()
            return loss

        steps = iter(range(3))
        with torch.no_grad():
            return [optimizer.step(closure) for _ in range(3)]

    Twins().run(loop)


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("clip", [False, True])
def test_grad_scaler_unscales_the_rows_once_and_skips_an_overflow(clip, fused, apart):
    def loop(model, optimizer, ids):
        scaler, scales = torch.amp.GradScaler("cpu", growth_interval=2), []
        optimizers = getattr(optimizer, "optimizers", [optimizer])
        for step in range(5):
            model.zero_grad()
            rows = model.layer(ids(draw(step)))
            if step == 2:  # which the dense gradients do not show
                rows.register_hook(lambda grad: grad * torch.inf)
            scaler.scale(loss_of(model.head, rows)).backward()
            if clip:
                for each in optimizers:
                    scaler.unscale_(each)
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            for each in optimizers:
                scaler.step(each)
            scaler.update()
            scales.append(scaler.get_scale())
        return scales

    twins = Twins()
    dense = torch.optim.SGD(twins.ours.parameters(), LR, fused=fused)
    twins.our_optimizer = (
        Both(dense, SparseOptimizer(twins.ours))
        if apart
        else SparseOptimizer(twins.ours, dense=dense)
    )
    twins.run(loop)
    assert twins.table.step == 4


@each_layer
def test_autocast(mode):
    def loop(model, optimizer, ids):
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model, ids(draw(0)))
        loss.backward()
        optimizer.step()
        return loss

    Twins(mode=mode).run(loop)


@each_layer
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(mode, reentrant):
    def loop(model, optimizer, ids):
        for step in range(2):
            optimizer.zero_grad()
            scale, keys = torch.ones((), requires_grad=True), ids(draw(step))
            inner = checkpoint(lambda k, s: model(k) * s, keys, scale, use_reentrant=reentrant)
            (inner + model(ids(draw(step + 5)))).square().mean().backward()
            optimizer.step()

    Twins(mode=mode).run(loop)


def test_a_gradient_penalty_trains_the_rows():
    def loop(model, optimizer, ids):
        rows = model.layer(ids(draw(0)))
        (slope,) = torch.autograd.grad(model.head(rows.tanh()).sum(), rows, create_graph=True)
        slope.square().sum().backward()
        optimizer.step()

    Twins().run(loop)


@pytest.mark.parametrize("passes", [1, 3])
def test_backward_with_inputs_reaches_the_rows_only_if_they_are_named(passes):
    def loop(model, optimizer, ids):
        for step in range(passes):
            loss_of(model, ids(draw(step))).backward(inputs=list(model.layer.parameters()))
            loss_of(model, ids(draw(step + 5))).backward(inputs=[model.head.weight])
        optimizer.step()

    Twins().run(loop)


def test_a_gradient_that_was_read_in_inference_mode_can_be_clipped():
    def loop(model, optimizer, ids):
        loss_of(model, ids(draw(0))).backward()
        with torch.inference_mode():
            norms = [p.grad.norm().item() for p in model.parameters()]
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return norms

    Twins().run(loop, rtol=1e-5, atol=1e-6)


def test_autograd_grad_and_a_failed_backward_leave_nothing_pending():
    model = new_net()
    grads = torch.autograd.grad(loss_of(model, KEYS), list(model.parameters()))
    assert model.layer.anchor.grad is None
    with pytest.raises(RuntimeError, match="cannot be assigned"):
        model.layer.anchor.grad = grads[0]
    early = model.head.bias.clone()  # made first, so it is reached last
    early.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (loss_of(model, KEYS) + early).backward()
    assert model.layer.anchor.grad is None


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_gradient_in_one_table_moves_nothing(bad):
    model, optimizer = with_optimizer(nn.ModuleDict({"good": new_net(), "bad": new_net()}))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    (loss_of(model.good, KEYS) + model.bad.layer(KEYS[:1]).sum() * bad).backward()
    with pytest.raises(FloatingPointError, match=r"'bad\.layer'.*key 0"):
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    model.bad.layer.anchor.grad.nan_to_num_(0, 0)
    optimizer.step()
    assert (model.good.layer.table.step, model.bad.layer.table.step) == (1, 1)


def fail(*_):
    raise ZeroDivisionError


@pytest.mark.parametrize("then", ["retry", "skip"])
def test_a_dense_step_that_fails_moves_no_row(then):
    def loop(model, optimizer, ids):
        loss_of(model, ids(draw(0))).backward()
        dense = getattr(optimizer, "dense", optimizer)
        with dense.register_step_pre_hook(fail), pytest.raises(ZeroDivisionError):
            optimizer.step()
        assert twins.table.step == (model is twins.theirs)
        if then == "skip":
            model.zero_grad()
            loss_of(model, ids(draw(1))).backward()
        optimizer.step()

    twins = Twins()
    twins.run(loop)


def test_a_batch_that_is_skipped_after_a_failed_step_of_another_optimizer_is_dropped():
    dense, optimizer = stepped_apart(model := new_net())
    loss_of(model, KEYS[:5]).backward()
    with dense.register_step_post_hook(fail), pytest.raises(ZeroDivisionError):
        dense.step()
    model.zero_grad()
    loss_of(model, KEYS[5:7]).backward()
    optimizer.step()
    assert len(model.layer.table) == 2


def test_a_gradient_is_not_applied_again_after_on_evict_failed():
    model, optimizer = with_optimizer(new_net(max_rows=2, on_evict=fail))
    with pytest.raises(ZeroDivisionError):
        fit(model, optimizer, 1)
    optimizer.step()
    assert model.layer.table.step == 1


def test_an_interrupt_waits_until_every_table_has_stepped():
    model, optimizer = with_optimizer(nn.ModuleList([new_net(), new_net()]))
    optimizer.dense.register_step_post_hook(lambda *_: signal.raise_signal(signal.SIGINT))
    sum(loss_of(net, KEYS) for net in model).backward()
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    assert [net.layer.table.step for net in model] == [1, 1]


def by_data(average, model):
    for ours, theirs in zip(average.parameters(), model.parameters(), strict=True):
        ours.data.mul_(0.9).add_(theirs.data, alpha=0.1)


def by_assignment(average, model):
    for ours, theirs in zip(average.parameters(), model.parameters(), strict=True):
        ours.data = 0.9 * ours.data + 0.1 * theirs.data


@pytest.mark.parametrize("remedy", ["share", "load", "set"])
@pytest.mark.parametrize(
    "update", [swa_utils.AveragedModel.update_parameters, by_data, by_assignment]
)
def test_an_average_of_parameters_is_refused_until_it_has_the_rows(update, remedy):
    model, optimizer = with_optimizer(new_net())
    average = swa_utils.AveragedModel(model)
    for step in range(3):
        update(average, fit(model, optimizer, [step]))
    for use in lambda: average(KEYS), average.state_dict:
        with pytest.raises(RuntimeError, match="rows are not parameters"):
            use()
    layer, table = average.module.layer, model.layer.table
    if remedy == "share":
        layer.table = table
    elif remedy == "load":
        layer.load_state_dict(model.layer.state_dict())
    else:
        layer.table.set(table.keys(), table.values())
    update(average, model)
    assert torch.equal(layer(KEYS), model.layer(KEYS))


def test_copies_that_are_no_average_go_their_own_way():
    model, optimizer = with_optimizer(new_net())
    snapshot, trained = copy.deepcopy(model).double(), copy.deepcopy(model)
    with torch.inference_mode():
        served = copy.deepcopy(model)
    before = model.layer(KEYS)
    fit(model, optimizer, 1)
    for parameter in trained.parameters():
        nn.init.normal_(parameter)
    assert fit(*with_optimizer(trained), 1).layer.table.step == 1
    assert torch.equal(snapshot.layer(KEYS), before.double())
    assert torch.equal(served.layer(KEYS), before)


@pytest.mark.parametrize("clear", [False, True])
@pytest.mark.parametrize("backward", [False, True])
def test_nothing_piles_up_in_a_loop_that_never_steps(backward, clear):
    model, keys, sizes = new_net(), KEYS[draw(0, (4000,))], []
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(60):
            loss = loss_of(model, keys)
            if clear:
                model.zero_grad()
            if backward:
                loss.backward()
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
        gc.enable()
    assert max(sizes[30:]) - max(sizes[:30]) < keys.nbytes


def test_a_dropped_model_frees_its_table():
    model = fit(*with_optimizer(new_net()), 2)
    loss_of(model, KEYS).backward()
    table = weakref.ref(model.layer.table)
    del model
    gc.collect()
    assert table() is None


@pytest.mark.parametrize("closure", [False, True])
def test_a_torch_optimizer_refuses_a_layer_that_has_its_own(closure):
    model = new_net()
    dense, before = torch.optim.SGD(model.parameters(), LR), model.head.weight.clone()
    with pytest.raises(RuntimeError, match=r"does not train the rows.*SparseOptimizer"):
        dense.step(lambda: loss_of(model, KEYS).backward()) if closure else fit(model, dense, 1)
    assert len(model.layer.table) == 0
    assert torch.equal(model.head.weight, before)
    model.layer.requires_grad_(False)
    assert not torch.equal(fit(model, dense, 4).head.weight, before)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_stepping_only_the_dense_optimizer_is_refused(is_wrapped):
    model = new_net()
    dense = torch.optim.SGD(model.parameters(), LR)
    _optimizer = SparseOptimizer(model, dense=dense if is_wrapped else None)
    with pytest.raises(RuntimeError, match="belong to a SparseOptimizer"):
        fit(model, dense, 3)


@pytest.mark.parametrize("order", [1, -1])
def test_the_dense_optimizer_may_be_stepped_apart(order):
    def trained(join):
        torch.manual_seed(0)
        model = new_net()
        dense = torch.optim.SGD(model.parameters(), LR, 0.9, nesterov=True, foreach=True)
        return fit(model, join(model, dense), 3).state_dict()

    apart = trained(lambda model, dense: Both(*[dense, SparseOptimizer(model)][::order]))
    together = trained(lambda model, dense: SparseOptimizer(model, dense=dense))
    torch.testing.assert_close(apart, together, rtol=0, atol=0)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_each_optimizer_may_step_and_clear_in_turn(set_to_none, foreach, order):
    def loop(model, optimizer, ids):
        for step in range(6):
            loss_of(model, ids(draw(step))).backward()
            for each in getattr(optimizer, "optimizers", [optimizer]):
                each.step()
                each.zero_grad(set_to_none)

    twins = Twins()
    dense = torch.optim.SGD(twins.ours.parameters(), LR, foreach=foreach)
    twins.our_optimizer = Both(*[dense, SparseOptimizer(twins.ours)][::order])
    twins.run(loop)


def stepped_apart(model):
    return torch.optim.SGD(model.parameters(), LR), SparseOptimizer(model)


def test_a_refused_gradient_can_be_cleared_after_the_dense_step():
    dense, optimizer = stepped_apart(model := new_net())
    (model.layer(KEYS).sum() * torch.nan).backward()
    dense.step()
    with pytest.raises(FloatingPointError):
        optimizer.step()
    model.zero_grad()
    assert model.layer.anchor.grad is None


def test_a_cleared_gradient_never_joins_the_next_one():
    dense, optimizer = stepped_apart(model := new_net())
    loss_of(model, KEYS[:5]).backward()
    dense.step()
    model.zero_grad()
    loss_of(model, KEYS[5:7]).backward()
    optimizer.step()
    assert len(model.layer.table) == 2


@pytest.mark.parametrize("left_out", ["never had", "not stepped", "added later"])
@pytest.mark.parametrize("clear", [False, True])
def test_rows_that_no_step_reaches_are_refused(left_out, clear):
    model = new_net()
    stepped = torch.optim.SGD(model.head.parameters(), LR)
    if left_out != "never had":
        optimizer = SparseOptimizer(model)
    if left_out == "added later":
        stepped, model.layer = optimizer, new_net().layer
    with pytest.raises(RuntimeError, match="does not train the rows"):
        for _ in range(150 if left_out == "not stepped" else 3):
            (model if clear else stepped).zero_grad()
            loss_of(model, KEYS).backward()
            stepped.step()


def test_the_rows_may_step_less_often_than_the_rest():
    model = new_net()
    dense, optimizer = torch.optim.SGD(model.head.parameters(), LR), SparseOptimizer(model)
    for _ in range(8):
        fit(model, dense, 20)
        optimizer.step()
    assert model.layer.table.step == 8


@pytest.mark.parametrize("assigned", [False, True])
def test_any_module_on_a_table_clips_and_clears_its_gradient(assigned):
    first = Embedding(1, optimizer=st.optim.SGD(1), init=st.init.Constant(0))
    second = Embedding(1) if assigned else Embedding(table=first.table)
    if assigned:
        second.table = first.table
    optimizer = SparseOptimizer(nn.ModuleList([first, second]))
    second(torch.tensor([1])).sum().backward()
    second.zero_grad()
    (100 * second(torch.tensor([2]))).sum().backward()
    assert nn.utils.clip_grad_norm_(second.parameters(), 1) == 100
    optimizer.step()
    assert first.table[[1, 2]].ravel().tolist() == pytest.approx([0, -1])


@each_layer
def test_a_hook_on_the_parameter_edits_each_backward_pass(mode):
    def loop(model, optimizer, ids):
        (parameter,), norms = model.layer.parameters(), []
        parameter.register_hook(lambda grad: norms.append(grad.norm()))
        clamp = parameter.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        for step in range(3):
            (loss_of(model, ids(draw(step))) + loss_of(model, ids(draw(9)))).backward()
            if step == 1:
                clamp.remove()
        optimizer.step()
        return norms

    Twins(mode=mode).run(loop)


@pytest.mark.parametrize("scheduler_steps", [0, 1])
def test_a_scheduler_goes_on_from_a_rate_set_on_the_table(scheduler_steps):
    model, optimizer = with_optimizer(new_net())
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    fit(model, optimizer, 1)
    for _ in range(scheduler_steps):
        scheduler.step()
    model.layer.table.optimizer.lr = 8
    scheduler.step()
    fit(model, optimizer, 1)
    assert (optimizer.param_groups[-1]["lr"], model.layer.table.optimizer.lr) == (4, 8)


@pytest.mark.parametrize("assigned", ["rate", "optimizer"])
def test_assigning_a_table_its_first_rate_again_undoes_a_decay(assigned):
    model, optimizer = with_optimizer(new_net())
    optimizer.param_groups[-1]["lr"] = 0
    if assigned == "rate":
        model.layer.table.optimizer.lr = LR
    else:
        model.layer.table.optimizer = st.optim.SGD(LR)
    assert optimizer.param_groups[-1]["lr"] == LR


def test_a_scheduler_that_never_saw_a_tables_rate_may_not_zero_it():
    layer = Embedding.from_pretrained([1], torch.ones(1, 2))
    optimizer = SparseOptimizer(layer)
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    optimizer.step()
    scheduler.step()
    layer.requires_grad_().table.optimizer = st.optim.SGD(0.5)
    with pytest.raises(RuntimeError, match="had no optimizer when the scheduler was made"):
        scheduler.step()
    assert layer.table.optimizer.lr == 0.5


def test_a_step_uses_its_gradient_up():
    model, optimizer = with_optimizer(new_net())
    before = contents(fit(model, optimizer, 1).layer.table)
    optimizer.step()
    assert contents(model.layer.table) == before


def test_a_replaced_table_needs_a_new_optimizer():
    model, optimizer = with_optimizer(new_net())
    model.layer.table = table = st.EmbeddingTable(WIDTH, optimizer=st.optim.SGD(LR))
    with pytest.raises(RuntimeError, match="make a new SparseOptimizer"):
        fit(model, optimizer, 1)
    fit(*with_optimizer(model), 1)
    assert table.step == 1


def test_on_evict_runs_once_every_table_has_stepped():
    seen = []

    def on_evict(keys, rows):
        seen.append([layer.table.step for layer in model])
        raise ZeroDivisionError

    settings = {"optimizer": st.optim.SGD(0.1), "max_rows": 4, "on_evict": on_evict}
    model = nn.ModuleList(Embedding(2, **settings) for _ in range(2))
    sum(layer(torch.arange(8)).sum() for layer in model).backward()
    with pytest.raises(ZeroDivisionError):
        SparseOptimizer(model).step()
    assert seen == [[1, 1], [1, 1]]
    assert model[0].table.on_evict is on_evict


@pytest.mark.parametrize("is_frozen_first", [False, True])
def test_freezing_an_average_that_shares_the_rows_leaves_them_training(is_frozen_first):
    model = Embedding(2, optimizer=st.optim.SGD(0.1))
    optimizer = SparseOptimizer(model)
    average = copy.deepcopy(model).requires_grad_(not is_frozen_first)
    average.table = model.table
    average.requires_grad_(False)
    model([1]).sum().backward()
    optimizer.step()
    assert len(average.table) == 1


def test_a_new_layer_on_a_frozen_layers_table_trains():
    frozen = new_net().layer.requires_grad_(False)
    model = fit(*with_optimizer(Net(Embedding(table=frozen.table))), 1)
    assert (model.layer.table.step, frozen.anchor.requires_grad) == (1, False)


@pytest.mark.parametrize("own_rule", [False, True])
def test_layers_that_were_thawed_apart_give_their_table_one_step(own_rule):
    rule = st.optim.Adagrad(1) if own_rule else None
    first = Embedding(1, optimizer=rule, init=st.init.Constant(0)).requires_grad_(False)
    model = nn.ModuleList([first, Embedding(table=first.table)]).requires_grad_()
    optimizer = SparseOptimizer(model) if own_rule else torch.optim.Adagrad(model.parameters(), 1)
    sum(layer([7]).sum() for layer in model).backward()
    optimizer.step()
    assert (first.table.step, first.table.state(7)["sum"]) == (1, 4)


def test_clipping_over_the_groups_counts_the_rows_once():
    layer = Embedding(1, optimizer=st.optim.SGD(1), init=st.init.Constant(0))
    optimizer = SparseOptimizer(layer, dense=torch.optim.SGD(layer.parameters(), 1))
    (10 * layer([5])).sum().backward()
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    assert nn.utils.clip_grad_norm_(parameters, 1) == 10
    optimizer.step()
    assert layer.table[5] == pytest.approx(-1)


def test_a_group_that_is_added_under_a_scheduler_keeps_its_own_rate():
    model, optimizer = with_optimizer(new_net(st.optim.SGD(1)))
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))], "lr": 1e-5})
    scheduler.base_lrs.append(1e-5)
    scheduler.lr_lambdas.append(lambda _: 1)
    fit(model, optimizer, 1)
    scheduler.step()
    assert [group["lr"] for group in optimizer.param_groups] == [LR, 1, 1e-5]
    assert optimizer.param_groups[1]["params"][0] is model.layer.anchor


@pytest.mark.parametrize("rate", [0, 0.5])
def test_a_dense_group_that_sets_a_tables_rate_is_refused(rate):
    model = new_net()
    groups = [{"params": model.layer.parameters(), "lr": rate}, {"params": model.head.parameters()}]
    dense = torch.optim.SGD(groups, 0.01)
    with pytest.raises(ValueError, match=f"lr={rate}, but that has its own optimizer"):
        SparseOptimizer(model, dense=dense)
    assert dense.param_groups[0]["params"][0] is model.layer.anchor


@pytest.mark.parametrize("own_rule", [False, True])
def test_a_table_that_was_scheduled_to_zero_is_saved_with_the_rate_first_given(tmp_path, own_rule):
    model = new_net() if own_rule else Net(Embedding(WIDTH))
    optimizer = with_optimizer(model)[1] if own_rule else torch.optim.SGD(model.parameters(), LR)
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 2)
    for _ in range(2):
        fit(model, optimizer, 1)
        scheduler.step()
    fit(model, optimizer, 1).layer.table.save(tmp_path)
    assert optimizer.param_groups[-1]["lr"] == 0
    assert SparseOptimizer(Embedding(table=st.load(tmp_path))).param_groups[0]["lr"] == LR


@pytest.mark.parametrize("size", [3, 5000])
@pytest.mark.parametrize("by", ["hook", "checkpoint"])
def test_the_rows_keep_their_gradient_when_a_dense_one_changes_during_backward(by, size):
    def loop(model, optimizer, ids):
        position = nn.Parameter(torch.ones(size, WIDTH))
        early = 0
        if by == "hook":
            position.register_post_accumulate_grad_hook(lambda p: (p.grad.mul_(3), None)[1])
        else:
            scale = torch.ones((), requires_grad=True)
            early = checkpoint(lambda s: (position * s).mean(), scale, use_reentrant=True)
        rows = model.layer(ids(draw(0, (1, size))))
        (model.head(rows + position[None]).mean() + early).backward()
        optimizer.step()

    Twins().run(loop)
