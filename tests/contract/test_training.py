import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import sparsetable as st
from sparsetable.optim import FTRL, SGD, Adagrad, Adam, AdamW, RowwiseAdagrad
from tests.helpers import FLOAT_DTYPES, contents, each_optimizer, train

ROWS = 40
ALL = np.arange(ROWS)


def batches(width, steps=8):
    """(keys, gradient, the rows in the batch, their summed gradient)"""
    rng = np.random.default_rng(width)
    for _ in range(steps):
        keys, grad = rng.integers(0, ROWS, 30), rng.standard_normal((30, width))
        dense = np.zeros((ROWS, width))
        np.add.at(dense, keys, grad)
        yield keys, grad, np.unique(keys), dense[np.unique(keys)]


precisions = pytest.mark.parametrize(("dtype", "error"), [("float32", 2e-5), ("float64", 1e-12)])
widths = pytest.mark.parametrize("width", [1, 19, 64])


@precisions
@widths
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("SGD", {}),
        ("SGD", {"lr": 0.1, "momentum": 0.9}),
        ("SGD", {"lr": 0.1, "momentum": 0.5, "nesterov": True, "weight_decay": 0.1}),
        ("Adagrad", {}),
        ("Adagrad", {"lr": 0.3, "eps": 0.1, "initial_accumulator_value": 2, "weight_decay": 0.1}),
    ],
)
def test_lazy_rules_match_torch_on_each_row(new_embedding, dtype, error, width, kind, settings):
    table = new_embedding(width, optimizer=getattr(st.optim, kind)(**settings), dtype=dtype, seed=0)
    rows = [torch.tensor(row, dtype=torch.float64, requires_grad=True) for row in table[ALL]]
    peer = getattr(torch.optim, kind)(rows, **settings)
    for keys, grad, distinct, sums in batches(width):
        table.update(keys, grad)
        peer.zero_grad()
        for key, total in zip(distinct, sums, strict=True):
            rows[key].grad = torch.tensor(total)
        peer.step()
    assert_allclose(table[ALL], torch.stack(rows).detach(), error, error)
    for name, state in table.state(distinct[0]).items():
        assert_allclose(state, peer.state[rows[distinct[0]]][name], error, error)


@precisions
@widths
@pytest.mark.parametrize("optimizer", [Adam(), AdamW(0.1, betas=(0.5, 0.9), eps=0.01)])
def test_adam_matches_sparse_adam(new_embedding, dtype, error, width, optimizer):
    table = new_embedding(width, optimizer=optimizer, dtype=dtype, seed=0)
    dense = torch.nn.Embedding.from_pretrained(
        torch.tensor(table[ALL]).double(), False, sparse=True
    )
    peer = torch.optim.SparseAdam(dense.parameters(), optimizer.lr, optimizer.betas, optimizer.eps)
    for keys, grad, distinct, _ in batches(width):
        table.update(keys, grad)
        peer.zero_grad()
        dense(torch.tensor(keys)).backward(torch.tensor(grad))
        dense.weight.data[distinct] *= 1 - optimizer.lr * getattr(optimizer, "weight_decay", 0)
        peer.step()
    assert_allclose(table[ALL], dense.weight.detach(), error, error)
    for name in "exp_avg", "exp_avg_sq":
        assert_allclose(table.state(ALL)[name], peer.state[dense.weight][name], error, error)


@precisions
@widths
def test_rowwise_adagrad_matches_its_formula(new_embedding, dtype, error, width):
    optimizer = RowwiseAdagrad(0.2, eps=0.01, initial_accumulator_value=0.5, weight_decay=0.1)
    table = new_embedding(width, optimizer=optimizer, dtype=dtype, seed=0)
    w, total = table[ALL].astype(float), np.full(ROWS, 0.5)
    for keys, grad, at, g in batches(width):
        table.update(keys, grad)
        g = g + 0.1 * w[at]
        total[at] += (g**2).mean(axis=1)
        w[at] -= 0.2 * g / (np.sqrt(total[at, None]) + 0.01)
    assert_allclose(table[ALL], w, error, error)
    assert_allclose(table.state(ALL)["sum"], total, error)


@precisions
@widths
@pytest.mark.parametrize("init", [st.init.Constant(0), st.init.Normal(0, 0.1)])
def test_ftrl_matches_the_paper(new_embedding, dtype, error, width, init):
    lr, beta, l1, l2 = 0.3, 0.7, 0.8, 0.2
    optimizer = FTRL(lr, beta=beta, l1=l1, l2=l2)
    table = new_embedding(width, optimizer=optimizer, dtype=dtype, init=init, seed=0)
    w, n = table[ALL].astype(float), np.zeros((ROWS, width))
    z = -w * (beta / lr + l2) - np.sign(w) * l1  # the z that gives the first value
    for keys, grad, at, g in batches(width):
        table.update(keys, grad)
        z[at] += g - (np.sqrt(n[at] + g**2) - np.sqrt(n[at])) / lr * w[at]
        n[at] += g**2
        w = np.where(abs(z) <= l1, 0, (np.sign(z) * l1 - z) / ((beta + np.sqrt(n)) / lr + l2))
    assert_allclose(table[ALL], w, error, error)
    assert 0 < np.count_nonzero(table[ALL]) == np.count_nonzero(w) < w.size


@pytest.mark.parametrize("optimizer", [FTRL(l1=0.5, l2=0.5), FTRL(beta=0), FTRL(0), Adagrad(eps=0)])
def test_a_zero_gradient_leaves_pretrained_rows(new_embedding, optimizer):
    table = new_embedding(3, optimizer=optimizer)
    table[[1, 2]] = rows = [[0.5, -2, 0], [1e-3, 7, -1]]
    table.update([1, 2], np.zeros((2, 3)))
    assert_allclose(table[[1, 2]], rows, atol=1e-6)


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (SGD(2), [5, 3, 1, -3]),
        (Adagrad(2, eps=2, initial_accumulator_value=2), [5, 4.464102, 4.101021, 3.718491]),
    ],
)
def test_paddles_worked_steps(new_embedding, optimizer, expected):
    table = new_embedding(4, optimizer=optimizer, init=st.init.Constant(5))
    table.update(0, [0, 1, 2, 4])
    assert_allclose(table[0], expected, atol=1e-6)


@each_optimizer
def test_a_repeated_key_is_updated_once_with_its_sum(new_embedding, optimizer):
    twice, once = (new_embedding(1, optimizer=optimizer, seed=1) for _ in range(2))
    twice.update([5, 5], [[3], [4]])
    once.update([5], [[7]])
    assert twice[5] == once[5] != new_embedding(1, seed=1)[5]


@each_optimizer
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_gradient_that_is_not_finite_changes_nothing(new_embedding, optimizer, dtype, bad):
    table = train(new_embedding(5, optimizer=optimizer, dtype=dtype), 2)
    before, grad = contents(table), np.ones((5000, 5))
    grad[4321, 3] = bad
    with pytest.raises(FloatingPointError, match="key 4321 "):
        table.update(np.arange(5000), grad)
    with pytest.raises(FloatingPointError, match="key 4321 "):
        table.update_pooled(np.arange(5000)[:, None], np.ones((5000, 5)), weights=grad[:, 3:4])
    assert contents(table) == before


@pytest.mark.parametrize(
    ("optimizer", "dtype", "row", "grad"),
    [
        (SGD(1), "float32", 0, [3e38, 3e38]),  # the sum
        (SGD(1), "float32", 0, [1e300]),  # the cast
        (SGD(1), "float32", 3e38, [-1e38]),  # the row
        (SGD(1), "float16", 65_000, [-1000]),
        (SGD(1), "bfloat16", 3.3e38, [-1e37]),
        (SGD(1e30), "float32", 0, [1e10]),
        (SGD(1, weight_decay=1e10), "float32", 1e30, [0]),
        (Adam(1000), "float16", 65_000, [-1]),
        (Adagrad(), "float32", 0, [1e20]),  # the state
        (Adagrad(), "float64", 0, [1e160]),
        (RowwiseAdagrad(), "float32", 0, [1e20]),
        (Adam(), "float32", 0, [1e20]),
        (FTRL(), "float32", 0, [1e20]),
    ],
)
def test_an_overflow_changes_nothing(new_embedding, optimizer, dtype, row, grad):
    table = new_embedding((), optimizer=optimizer, dtype=dtype)
    table[77] = row
    before = contents(table)
    with pytest.raises(FloatingPointError, match="key 77 "):
        table.update([1] + [77] * len(grad), [1, *grad])
    assert contents(table) == before


@pytest.mark.parametrize(
    ("optimizer", "dtype", "grad"),
    [(SGD(1), "float16", 900), (SGD(1, momentum=2), "float32", 1e20), (Adagrad(), "float32", 3e18)],
)
def test_an_overflow_that_builds_up_is_caught_just_in_time(new_embedding, optimizer, dtype, grad):
    table = new_embedding((), optimizer=optimizer, dtype=dtype)
    with pytest.raises(FloatingPointError):
        for _ in range(100):
            table.update(1, grad)
    held = np.abs([table[1], *table.state(1).values()])
    assert np.finfo(dtype).max / 4 < held.max() < np.inf


def test_a_wrong_gradient_or_no_optimizer_is_refused(new_embedding):
    table = new_embedding(2)
    with pytest.raises(RuntimeError, match="no optimizer"):
        table.update([1], [[1, 1]])
    table.optimizer = SGD()
    with pytest.raises(ValueError, match=r"\(2, 2\), got \(2,\)"):
        table.update([1, 2], [1, 1])
    with pytest.raises(TypeError, match="complex"):
        table.update(1, [1j, 1])
    table.update([], [])
    assert (len(table), table.step) == (0, 1)


def test_the_table_has_its_own_optimizer_whose_rate_may_change(new_embedding):
    given = SGD(1)
    table = new_embedding(1, optimizer=given, init=st.init.Constant(0))
    given.lr = 100
    table.update(1, [1])
    table.optimizer.lr = 0.25
    table.update(1, [1])
    assert table[1] == -1.25
    with pytest.raises(ValueError, match="assign a new optimizer"):
        table.optimizer.momentum = 0.9


def test_only_another_kind_of_optimizer_starts_afresh(new_embedding):
    table = new_embedding(1, optimizer=Adagrad(initial_accumulator_value=1))
    table.update(1, [2])
    table[1] = 0
    table.optimizer = Adagrad(0.5, initial_accumulator_value=3)
    assert table.state([1, 2])["sum"].tolist() == [[5], [3]]
    table.optimizer = RowwiseAdagrad(initial_accumulator_value=7)
    assert table.state([1])["sum"].tolist() == [7]
    table.optimizer = Adam(0.5)
    table.update(1, [2])
    assert_allclose(table[1], -0.5, 1e-5)  # as only Adam's first step does


@each_optimizer
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_copy_trains_on_to_the_same_bits(new_embedding, optimizer, dtype):
    def new(**more):
        return new_embedding(6, optimizer=optimizer, dtype=dtype, seed=3, padding_key=0, **more)

    expected, halfway = contents(train(new(capacity=100_000), 6)), train(new(), 3)
    for twin in halfway.copy(), pickle.loads(pickle.dumps(halfway)), halfway:
        assert contents(train(twin, range(3, 6))) == expected


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("start", [1, -100, 2e-6])
def test_updates_below_the_last_digit_add_up_on_average(new_embedding, dtype, start):
    table = new_embedding(500, optimizer=SGD(1), dtype=dtype, init=st.init.Constant(start), seed=0)
    first = table[0][0]
    for _ in range(200):
        table.update(ALL, np.full((ROWS, 500), first * 5e-5))
    assert table[ALL].mean(dtype=float) == pytest.approx(first * 0.99, rel=5e-4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_exact_where_it_can_be(new_embedding, dtype):
    rows = np.arange(2**16, dtype=np.uint16).view(dtype)
    rows = rows[np.isfinite(rows.astype(np.float32))].reshape(-1, 4)
    table, keys = new_embedding(4, optimizer=SGD(1), dtype=dtype), np.arange(len(rows))
    table[keys] = rows
    table.update(keys, np.zeros(rows.shape))
    table.add(keys, 0)
    assert_array_equal(table[keys], rows.astype(np.float32))
