"""torch.compile keeps the layers in one graph, forward and backward; other tracers are refused."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import sparsetable as st
from sparsetable.torch import Embedding, EmbeddingBag
from tests.helpers import contents
from tests.pytorch.twins import KEYS, LR, WIDTH, Net, Twins, draw, every_row, fit, loss_of, new_net

OFFSETS = torch.tensor([0, 0, 1, 4, 4, 9, 20])
whole = partial(torch.compile, fullgraph=True, backend="aot_eager")


@pytest.fixture(autouse=True)
def forget_graphs():
    torch.compiler.reset()


@pytest.mark.parametrize("follow", [None, partial(torch.optim.SGD, lr=LR)])
@pytest.mark.parametrize("mode", [None, "mean", "max"])
def test_a_compiled_model_trains_and_is_not_compiled_again_as_the_table_grows(mode, follow):
    def loop(model, optimizer, ids):
        run, norms = whole(model) if model is twins.ours else model, []
        for step in range(3):
            with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
                loss_of(model, ids(draw(step + 5))).backward()  # pending while it compiles
                loss_of(run, ids(draw(step))).backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            return norms, run(ids(draw(0)))

    twins = Twins(mode=mode, padding=3, follow=follow)
    twins.run(loop)


@pytest.mark.parametrize("form", ["offsets", "last offset", "jagged", "frozen"])
def test_weighted_bags_of_changing_sizes_compile(form):
    def loop(model, optimizer, ids):
        run, grads = whole(model) if model is twins.ours else model, []
        for size in 20, 24, 27:
            model.layer.requires_grad_(form != "frozen" or size == 27)
            offsets = torch.cat([OFFSETS[:-1], torch.tensor([size])])
            weights = torch.linspace(-1, 2, size).requires_grad_()
            inputs = [ids(draw(size, (size,))), offsets, weights]
            if form == "jagged":
                jagged = partial(torch.nested.nested_tensor_from_jagged, offsets=offsets)
                inputs = [jagged(inputs[0]), None, jagged(weights)]
            optimizer.zero_grad()
            loss_of(run, *inputs).backward()
            optimizer.step()
            grads.append(weights.grad)
        return grads

    twins = Twins(mode="sum", include_last_offset=form == "last offset")
    twins.run(loop)


class Features(nn.Module):
    def __init__(self, count):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(Embedding(2) for _ in range(count))
        self.bags = EmbeddingBag((1, 2), mode="max")
        self.weighted = EmbeddingBag(2, dtype="bfloat16")
        self.weights = nn.Parameter(torch.linspace(1, 2, 3))

    def forward(self, keys):
        total = self.bags(keys).sum() + self.weighted(keys, None, self.weights.expand_as(keys))
        for layer in self.layers:
            total = total + layer(keys + 1).sum(1) + layer(keys + 1).sum(1)  # two equal calls
        return total.sum(1)


def assert_trains_as_in_eager_mode(count, compile):
    eager, model = Features(count), Features(count)
    fit(eager, torch.optim.SGD(eager.parameters(), 0.001), 3)
    fit(compile(model), torch.optim.SGD(model.parameters(), 0.001), 3)
    torch.testing.assert_close(model.state_dict(), eager.state_dict())


def test_inductor_trains_as_eager_mode_does():
    assert_trains_as_in_eager_mode(2, partial(torch.compile, fullgraph=True))


def test_a_loop_over_26_layers_is_one_graph():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    assert_trains_as_in_eager_mode(26, partial(torch.compile, backend=backend))
    assert len(graphs) == 1


def test_layers_that_are_compiled_one_by_one_share_their_code():
    layers = [Embedding(WIDTH) for _ in range(12)]
    for at, layer in enumerate(layers):
        with torch.compiler.set_stance("fail_on_recompile" if at else "default"):
            assert torch.equal(whole(layer)(KEYS), layer(KEYS))


def test_a_cast_model_compiles():
    eager, model = (Features(1).double() for _ in range(2))
    for each in eager, whole(model):
        fit(each, torch.optim.SGD(each.parameters(), 0.001), 1)
    torch.testing.assert_close(model.state_dict(), eager.state_dict())


def test_autograd_grad_through_compiled_code_leaves_nothing_pending():
    model = new_net()
    torch.autograd.grad(loss_of(whole(model), KEYS), model.head.weight)
    assert model.layer.anchor.grad is None


def test_compiled_activation_checkpointing_counts_each_gradient_once():
    def loop(model, optimizer, ids):
        run = partial(torch.utils.checkpoint.checkpoint, model, use_reentrant=False)
        loss_of(
            whole(lambda keys: run(keys)) if model is twins.ours else run, ids(draw(0))
        ).backward()
        optimizer.step()

    twins = Twins()
    twins.run(loop)


@pytest.mark.parametrize("follow", [None, partial(torch.optim.Adam, lr=LR)])
@pytest.mark.parametrize("cleared", ["optimizer", "model"])
def test_a_whole_training_step_may_be_compiled(cleared, follow):
    def loop(model, optimizer, ids):
        def step(keys):
            (model if cleared == "model" else optimizer).zero_grad()
            loss_of(model, keys).backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            return norm

        run = torch.compile(step, backend="aot_eager") if model is twins.ours else step
        return [run(ids(every_row(number))) for number in range(3)]

    twins = Twins(follow=follow)
    twins.run(loop, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", [Embedding, EmbeddingBag])
@pytest.mark.parametrize(
    "trace",
    [
        lambda model, keys: torch.export.export(model, (keys,)),
        lambda model, keys: torch.export.export(model, (keys,), strict=True),
        lambda model, keys: make_fx(model)(keys),
        lambda model, keys: make_fx(model, pre_dispatch=True)(keys),
        lambda model, keys: torch.fx.symbolic_trace(nn.Sequential(model.layer)),
        lambda model, keys: torch.jit.trace(model, keys),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_live_table_is_not_baked_into_a_trace(trace, kind):
    with pytest.raises(RuntimeError, match=r"sparsetable\.torch\.freeze"):
        trace(new_net(kind=kind), KEYS[draw(0)])


def test_an_error_in_compiled_code_is_the_tables_own():
    model = Net(Embedding(table=st.EmbeddingTable(WIDTH, missing="error")))
    with pytest.raises(KeyError, match="not in the table"):
        whole(model)(KEYS)
    assert contents(model.layer.table) == contents(st.EmbeddingTable(WIDTH))


def test_compiled_autograd_is_refused_only_for_a_table():
    def backward(model, input):
        with torch._dynamo.config.patch(compiled_autograd=True):
            torch.compile(lambda: model(input).sum().backward(), backend="aot_eager")()

    backward(dense := nn.Linear(1, 1), torch.ones(1))
    assert dense.bias.grad == 1
    with pytest.raises(RuntimeError, match="compiled autograd"):
        backward(new_net(), KEYS)
