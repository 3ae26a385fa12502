"""The layers give what torch's give, forward and backward."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.func import functional_call

import sparsetable as st
from sparsetable.torch import Embedding, EmbeddingBag, SparseOptimizer
from tests.helpers import contents, run_python
from tests.pytorch.twins import KEYS, LR, WIDTH, Twins, draw, fit, loss_of, new_net, with_optimizer

MODES = ["sum", "mean", "max"]
OFFSETS = torch.tensor([0, 0, 1, 4, 4, 9, 20])  # of 20 keys, with empty bags at both ends


@pytest.mark.parametrize("padding", [None, 3])
@pytest.mark.parametrize("shape", [(), (0,), (40,), (4, 0), (2, 3, 5)])
def test_embedding_trains_as_torchs_does(shape, padding):
    def loop(model, optimizer, ids):
        outputs = []
        for rows in draw(0, shape), draw(1, (40,)), draw(2, shape):
            optimizer.zero_grad()
            outputs.append(model(ids(rows)))
            outputs[-1].square().sum().backward()
            optimizer.step()
        return outputs

    twins = Twins(padding=padding)
    twins.run(loop)
    assert padding is None or KEYS[padding] not in twins.table


@pytest.mark.parametrize("padding", [None, 3])
@pytest.mark.parametrize("form", ["offsets", "last offset", "2-D", "jagged"])
@pytest.mark.parametrize("mode", [*MODES, "weighted"])
def test_bags_train_as_torchs_do(mode, form, padding):
    def loop(model, optimizer, ids):
        seen = []
        for step in range(3):
            rows = draw(step, (20,)) % 8
            rows[0] = 3  # a bag of nothing but padding
            weights = torch.linspace(-1, 2, 20).requires_grad_()
            inputs = [ids(rows), OFFSETS, weights]
            if form == "2-D":
                inputs = [ids(rows).view(4, 5), None, weights.view(4, 5)]
            if form == "jagged":
                jagged = torch.nested.nested_tensor_from_jagged
                inputs = [jagged(ids(rows), OFFSETS), None, jagged(weights, OFFSETS)]
            optimizer.zero_grad()
            output = model(*inputs[: 3 if mode == "weighted" else 2])
            output.square().sum().backward()
            optimizer.step()
            with torch.no_grad():
                seen += [output, weights.grad, model(*inputs[: 3 if mode == "weighted" else 2])]
        return seen

    mode_name = "sum" if mode == "weighted" else mode
    Twins(mode=mode_name, padding=padding, include_last_offset=form == "last offset").run(loop)


@pytest.mark.parametrize("frozen", [False, True])
def test_weights_of_a_mean_get_their_gradient(frozen):
    layer = EmbeddingBag((2, 3), padding_key=3, dtype="float64", init=st.init.Normal(std=1))
    layer.requires_grad_(not frozen)
    keys, weights = draw(0, (20,)) % 5, torch.linspace(0.5, 2, 20).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda w: layer(keys, OFFSETS, w), [weights])


def test_max_sends_its_gradient_to_the_winner_of_the_forward_pass():
    rows = torch.tensor([[1.0, 5.0], [2.0, 3.0]])
    settings = {"freeze": False, "mode": "max", "optimizer": st.optim.SGD(1)}
    layer = EmbeddingBag.from_pretrained([7, 8], rows, **settings)
    output = layer(torch.tensor([[7, 8]]))
    layer.table.set(7, [9.0, 0.0])
    output.sum().backward()
    SparseOptimizer(layer).step()
    assert layer.table[[7, 8]].tolist() == [[9, -1], [1, 3]]


def test_embedding_keeps_a_jagged_input_jagged():
    layer, keys = Embedding(WIDTH), KEYS[:20]
    rows = layer(torch.nested.nested_tensor_from_jagged(keys, OFFSETS))
    assert torch.equal(rows.unbind()[2], layer(keys[1:4]))


@pytest.mark.parametrize("size", [20, 5000])
@pytest.mark.parametrize("form", ["tensor", "NumPy", "broadcast", "strided"])
@pytest.mark.parametrize("mode", [None, *MODES])
def test_buffers_may_be_refilled_before_backward_and_step(mode, form, size):
    def stepped(refill):
        torch.manual_seed(0)
        layer = (new_net() if mode is None else new_net(kind=EmbeddingBag, mode=mode)).layer
        inputs = [KEYS[draw(0, (size,))], torch.arange(size), torch.linspace(1, 2, size)]
        output = layer(*inputs[: {None: 1, "max": 2}.get(mode, 3)])
        grads = torch.randn(2 * size, WIDTH)
        grads = grads.numpy() if form == "NumPy" else grads
        part = {"broadcast": slice(1), "strided": slice(None, None, 2)}.get(form, slice(size))
        for buffer in inputs * refill:
            buffer.zero_()
        output.backward(torch.as_tensor(grads[part]).expand_as(output))
        grads *= 1 + refill
        SparseOptimizer(layer).step()
        return contents(layer.table)

    assert stepped(refill=True) == stepped(refill=False)


@pytest.mark.parametrize("size", [3, 5000])
def test_a_dense_gradient_that_shares_memory_does_not_change_the_rows(size):
    def loop(model, optimizer, ids):
        position = nn.Parameter(torch.ones(size, WIDTH))
        for step in range(2):
            model.head(model.layer(ids(draw(step, (1, size)))) + position[None]).mean().backward()
        position.grad.zero_()
        optimizer.step()

    Twins().run(loop)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("kind", [Embedding, EmbeddingBag])
def test_evaluation_makes_no_rows(kind, context):
    model, optimizer = with_optimizer(new_net(kind=kind).eval())
    with context():
        assert model(KEYS[draw(0)]).requires_grad == (context is torch.enable_grad)
    optimizer.step()
    assert (len(model.layer.table), model.layer.table.step) == (0, 0)


def test_a_frozen_module_stays_as_it_is_until_thawed():
    def loop(model, optimizer, ids):
        for step in range(4):
            model.layer.requires_grad_(step >= 2)
            optimizer.zero_grad()
            loss_of(model, ids(draw(step))).backward()
            optimizer.step()

    twins = Twins()
    twins.run(loop)
    assert twins.table.step == 2


def test_from_pretrained_copies_the_rows_and_is_frozen():
    rows = torch.randn(len(KEYS), WIDTH, dtype=torch.float64)
    layer = Embedding.from_pretrained(KEYS, rows)
    assert torch.equal(layer(KEYS), rows)
    assert not layer(KEYS).requires_grad
    rows.zero_()
    assert layer(KEYS).all()


def test_torchs_seed_fixes_the_first_values():
    seeds = []
    for seed in 1, 1, 2:
        torch.manual_seed(seed)
        seeds.append((Embedding(4).table.seed, Embedding(4).table.seed))
    assert seeds[0] == seeds[1]
    assert len({*seeds[0], *seeds[2]}) == 4


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_cast_model_gets_results_of_its_dtype_and_trains(dtype):
    model, optimizer = with_optimizer(new_net())
    fit(fit(model, optimizer, 1).to("cpu", dtype), optimizer, 1)
    table = model.layer.table
    assert (table.dtype, table.step) == (np.float32, 2)
    assert torch.equal(model.layer(KEYS), torch.from_numpy(table[KEYS]).to(dtype))


def test_a_half_precision_table_serves_float32():
    table = fit(*with_optimizer(model := new_net(dtype=torch.bfloat16)), 2).layer.table
    assert (table.dtype.name, table.step) == ("bfloat16", 2)
    assert model.layer(KEYS).dtype == torch.float32


@pytest.mark.parametrize(
    "use",
    [
        lambda rows: rows.tanh(),
        lambda rows: rows,
        lambda rows: rows.sum(1).tanh(),
        lambda rows: rows.transpose(0, 2).contiguous().tanh(),
        lambda rows: torch.cat([rows.flatten(1), torch.ones(len(rows), 1)], 1).tanh(),
    ],
)
def test_a_large_gradient_may_have_any_strides(use):
    def loop(model, optimizer, ids):
        (use(model.layer(ids(draw(0, (1000, 5))))).sum() / 1000).backward()
        optimizer.step()

    Twins().run(loop)


@pytest.mark.parametrize("size", [5, 5000])
@pytest.mark.parametrize(
    "use",
    [
        lambda rows: rows.gather(0, torch.ones(2, WIDTH, dtype=torch.int64), sparse_grad=True),
        torch.sgn,  # whose gradient is zeros that have no memory
    ],
)
def test_a_gradient_may_be_sparse_or_have_no_storage(use, size):
    def loop(model, optimizer, ids):
        keys = ids(draw(0, (size,)))
        (use(model.layer(keys)).sum() + loss_of(model, keys)).backward()
        optimizer.step()

    twins = Twins()
    twins.theirs.layer.register_forward_hook(lambda *hook: hook[2].to_sparse().to_dense())
    twins.run(loop)


def test_a_result_may_be_changed_in_place():
    def loop(model, optimizer, ids):
        model.head(model.layer(ids(draw(0))).mul_(2).relu_()).sum().backward()
        optimizer.step()

    Twins().run(loop)


def test_counts_reach_admission_through_accumulation_and_clipping():
    layer = Embedding(2, optimizer=st.optim.SGD(LR), admit_after=3)
    optimizer = SparseOptimizer(layer)
    for keys in [1, 1, 2], [1, 2]:
        layer(torch.tensor(keys)).sum().backward()
    optimizer.clip_grad_norm_(1)
    optimizer.step()
    assert (layer.table.keys().tolist(), layer.table.usage(1)) == ([1], (1, 3))


class Rows(torch.utils.data.Dataset):
    def __init__(self, layer):
        self.layer = layer

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return KEYS[draw(index)], self.layer(KEYS[draw(index, (20_000,))]).detach()


def test_dataloader_workers_can_read_a_table_that_the_parent_trains():
    model, optimizer = with_optimizer(new_net())
    before = fit(model, optimizer, 2).layer(KEYS).detach()
    loader = torch.utils.data.DataLoader(Rows(model.layer), batch_size=None, num_workers=2)
    for index, (keys, rows) in enumerate(loader):
        assert torch.equal(rows, before[draw(index, (20_000,))])
        loss_of(model, keys).backward()
        optimizer.step()
    assert model.layer.table.step == 6


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Embedding(1000, 64), TypeError, "no number of rows"),
        (lambda: Embedding(num_embeddings=9, embedding_dim=4), TypeError, "no number of rows"),
        (lambda: Embedding(), TypeError, "width of a row"),
        (lambda: Embedding(4, max_norm=1.0), TypeError, "max_norm is not supported"),
        (lambda: Embedding(4, table=st.EmbeddingTable(4)), TypeError, "not both"),
        (lambda: Embedding(table=st.SparseTable(4)), TypeError, "EmbeddingTable"),
        (lambda: Embedding(4)(torch.ones(3)), TypeError, "must be integers"),
        (lambda: torch.jit.trace(Embedding(4), KEYS), RuntimeError, "for constants"),
        (lambda: functional_call(Embedding(4), {"anchor": torch.ones(1)}, KEYS), TypeError, "func"),
        (lambda: Embedding(4).to("meta"), ValueError, "device"),
        (lambda: Embedding.from_pretrained([1, 2], torch.ones(3, 4)), ValueError, "row for each"),
        (lambda: EmbeddingBag(4, mode="min"), ValueError, "mode"),
        (lambda: EmbeddingBag(4)(KEYS), ValueError, "needs offsets"),
        (lambda: EmbeddingBag(4)(KEYS, torch.tensor([0, 31])), ValueError, "never fall"),
        (lambda: EmbeddingBag(4)(KEYS.view(5, 6), OFFSETS), ValueError, "flat"),
        (lambda: SparseOptimizer(Embedding(4)), ValueError, "has no optimizer"),
        (lambda: SparseOptimizer(nn.Linear(2, 2)), ValueError, "has no sparsetable"),
        (lambda: SparseOptimizer(new_net().parameters()), TypeError, "must be a Module"),
        (lambda: with_optimizer(new_net(), torch.optim.LBFGS), TypeError, "LBFGS"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_misuse_is_refused_with_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_layer_has_no_weight_to_read_or_assign():
    layer = Embedding(4)
    with pytest.raises(AttributeError, match=r"has no weight.*table"):
        nn.init.normal_(layer.weight)
    for name in "weight", "anchor":
        with pytest.raises(AttributeError, match="has no weight"):
            setattr(layer, name, nn.Parameter(torch.ones(3, 4)))


def test_reset_parameters_gives_an_empty_table_with_a_new_seed():
    def new(seed):
        torch.manual_seed(seed)
        return with_optimizer(new_net(st.optim.Adam(LR), padding_key=0, admit_after=2))

    model, optimizer = new(0)
    table = fit(model, optimizer, 2).layer.table
    torch.manual_seed(1)
    for module in model.layer, model.head:
        module.reset_parameters()
    fresh = new(1)
    assert (model.layer.table, len(table), table.seed) == (table, 0, fresh[0].layer.table.seed)
    assert contents(fit(model, optimizer, 2).layer.table) == contents(fit(*fresh, 2).layer.table)


def test_the_holes_in_a_jagged_input_get_no_rows():
    model, optimizer = with_optimizer(new_net(missing="error"))
    model.layer.table.insert(KEYS[[0, 1, 5]])
    starts, lengths = torch.tensor([0, 4, 5, 9]), torch.tensor([2, 0, 1])
    rows = model.layer(torch.nested.nested_tensor_from_jagged(KEYS[:9], starts, lengths))
    assert torch.equal(torch.cat(rows.unbind()), model.layer(KEYS[[0, 1, 5]]))
    rows.values().sum().backward()
    optimizer.step()
    assert (len(model.layer.table), model.layer.table.step) == (3, 1)


@pytest.mark.parametrize("kind", [Embedding, EmbeddingBag])
def test_rows_device_keeps_the_rows_behind_when_the_model_moves(kind):
    model = fit(*with_optimizer(new_net(kind=kind, rows_device="cpu")), 1)
    before = contents(model.layer.table)
    moved = copy.deepcopy(model).to("meta")  # the only other device that every machine has
    assert {parameter.device.type for parameter in moved.parameters()} == {"meta"}
    assert moved(KEYS[draw(0)]).is_meta
    assert (moved.layer.table.device, contents(moved.layer.table)) == ("cpu", before)
    assert kind(4, device="meta", rows_device="cpu").anchor.is_meta


def test_sharing_memory_is_refused_unless_the_rows_are_only_read():
    model = new_net()
    with pytest.raises(RuntimeError, match="cannot share"):
        model.share_memory()
    model.layer.requires_grad_(False)
    assert model.share_memory().head.weight.is_shared()


def test_only_the_adapter_needs_torch():
    code = """
        import sys, sparsetable
        assert "torch" not in sys.modules
        sys.modules["torch"] = None
        try:
            import sparsetable.torch
        except ModuleNotFoundError as error:
            print(error)
    """
    assert "sparsetable[torch]" in run_python(code)


@pytest.mark.parametrize("bags", [50, 40_000])
def test_each_call_of_a_bag_is_summed_in_order_whatever_its_size(bags):
    layer = EmbeddingBag(8, mode="sum", init=st.init.Constant(0), optimizer=st.optim.SGD(1))
    sums = np.zeros((3, 5, 8), np.float32)
    for own in sums:
        keys, grad = torch.randint(5, (bags, 2)), torch.randn(bags, 11)[:, 3:]
        layer(keys).backward(grad)
        np.add.at(own, keys.numpy(), grad[:, None].numpy())
    SparseOptimizer(layer).step()
    assert layer.table[range(5)].tolist() == (-(sums[0] + sums[1] + sums[2])).tolist()
