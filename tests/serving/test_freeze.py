import copy
import pickle
from textwrap import dedent

import numpy as np
import pytest

import sparsetable as st
from asv_benchmarks.workload import Jagged
from tests.helpers import EDGE_KEYS, FLOAT_DTYPES, run_python
from tests.serving.common import LEVELS, random_table

torch = pytest.importorskip("torch")
stt = pytest.importorskip("sparsetable.torch")

MODES = ["sum", "mean", "max"]
KEYS = np.array([*random_table(1).keys()[:40], *EDGE_KEYS, -1, -1, 5, 2**63 - 2, 1 - 2**63])


def table(width, dtype=None, **settings):
    return random_table(width, missing="zeros", **settings).astype(dtype)


def bags(samples, seed=0):
    """Flat keys, offsets with the last, and weights. Some bags are empty, the last too."""
    rng = np.random.default_rng([seed, samples])
    offsets = np.cumsum([0, *rng.integers(0, 4, samples - 1), 0])
    keys, weights = rng.choice(KEYS, offsets[-1]), rng.random(offsets[-1], np.float32)
    return tuple(map(torch.from_numpy, (keys, offsets, weights)))


def square(samples, length=3):
    return torch.from_numpy(np.resize(np.roll(KEYS, samples), (samples, length)))


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("dtype", [*FLOAT_DTYPES, *LEVELS])
@pytest.mark.parametrize("width", [1, 7, (2, 3)], ids=str)
def test_a_lookup_has_the_same_bits(dtype, width):
    layer = stt.Embedding(table=table(width, dtype))
    keys = torch.from_numpy(np.concatenate([layer.table.keys(), KEYS]))
    plain = stt.freeze(layer)
    for input in keys, keys[0], keys[:0], square(4), torch.tensor([1, 5], dtype=torch.int32):
        torch.testing.assert_close(plain(input), layer(input), rtol=0, atol=0)
    converted = stt.freeze(stt.Embedding(table=table(width)), dtype=dtype)
    assert converted(keys).equal(layer(keys).float())


@pytest.mark.parametrize(
    "keys",
    [[], [0], np.arange(3000) << 40, np.arange(-99, 100) * 101],
    ids=["none", "one", "round", "in one bucket"],
)
def test_any_keys_are_found_and_no_others(keys):
    keys = np.array(keys, np.int64)
    layer = stt.Embedding.from_pretrained(
        keys, np.arange(1.0, len(keys) + 1)[:, None], missing="zeros"
    )
    asked = torch.from_numpy(np.concatenate([keys, keys + 101, keys - 1, EDGE_KEYS]))
    assert stt.freeze(layer)(asked).equal(layer(asked))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [None, "qint4"])
@pytest.mark.parametrize("padding_key", [None, -1])
@pytest.mark.parametrize("has_last", [False, True])
def test_bags_are_pooled_as_before(mode, dtype, padding_key, has_last):
    rows = table(5, dtype, padding_key=padding_key)
    layer = stt.EmbeddingBag(table=rows, mode=mode, include_last_offset=has_last)
    plain, (keys, offsets, weights) = stt.freeze(layer), bags(60)
    starts, nested = offsets[: None if has_last else -1], torch.nested.nested_tensor_from_jagged
    calls = [(keys, starts), (square(30),), (square(2, 0),), (nested(keys, offsets),)]
    calls += [(torch.full((1, 2), -1),), (square(4).view(2, 2, 3),)]
    if mode != "max":
        calls += [(keys, starts, weights), (square(3), None, torch.arange(9.0).view(3, 3) // 4)]
    for arguments in calls:
        assert_close(plain(*arguments), layer(*arguments))


def collection():
    tables = {"item": table(6, "qint8"), "tag": table(5, "qint4", padding_key=-1), "city": table(3)}
    features = {"item": "item", "tags": st.Feature("tag", "max"), "city": "city"}
    features |= {"history": st.Feature("item", "mean")}
    return stt.EmbeddingBagCollection(tables, features)


def test_a_collection_takes_its_batches_as_before():
    layer, (keys, offsets, weights) = collection(), bags(20)
    plain, names = stt.freeze(layer), ["extra", "history", "city", "tags", "item"]
    one = {"item": square(20)[:, 0], "tags": (keys, offsets), "city": square(20)}
    one["history"] = keys, offsets, weights
    for batch in one, square(9, 4), Jagged(names, keys, offsets):
        assert_close(plain(batch), layer(batch))
    assert_close(plain.split(plain(one)), layer.split(layer(one)))
    assert plain.embedding_dim == layer.embedding_dim
    with pytest.raises(TypeError, match="dict of tensors"):
        plain(square(9, 3))


class Model(torch.nn.Module):
    """Every kind of layer, of row and of bag."""

    def __init__(self):
        super().__init__()
        self.features = collection()
        self.sequence = stt.Embedding(table=self.features.tables["item"])
        self.bag = stt.EmbeddingBag(table=table(4, "float16", padding_key=-1), mode="max")
        self.head = torch.nn.Linear(30, 2)

    def forward(self, square, keys, offsets, weights):
        batch = {"item": square[:, 0], "tags": (keys, offsets), "city": square}
        pooled = self.features(batch | {"history": (keys, offsets, weights)})
        rows = torch.cat([pooled, self.sequence(square[:, 1]), self.bag(square)], 1)
        return torch.cat([rows, self.head(rows / 100)], 1)


def inputs(samples):
    return square(samples), *bags(samples)


def test_the_copy_is_torchs_own_and_shares_nothing_with_the_model():
    model = Model()
    model.bag.register_forward_hook(lambda module, arguments, result: 2 * result)
    plain, expected = stt.freeze(torch.compile(model)), model(*inputs(9))
    assert {type(module) for module in plain.modules()} == {Model, torch.nn.Module, torch.nn.Linear}
    assert [name for name, _ in plain.named_parameters()] == ["head.weight", "head.bias"]
    assert plain.sequence.table is plain.features.table_item.table
    model.bag.table.clear(), model.head.reset_parameters()
    for each in plain, copy.deepcopy(plain), torch.compile(plain, backend="eager", fullgraph=True):
        assert_close(each(*inputs(9)), expected)
    assert plain.double().bag(square(2)).dtype == torch.float64


def test_spilled_and_mapped_tables_freeze_too(tmp_path):
    (rows := table(3)).save(tmp_path / "a")
    keys = torch.from_numpy(rows.keys())
    for options in {"mmap": True}, {"cache_rows": 20, "spill": tmp_path / "spill"}:
        layer = stt.Embedding(table=st.load(tmp_path / "a", **options))
        layer(keys[::30])
        np.testing.assert_array_equal(stt.freeze(layer)(keys), rows[keys])


def test_unseen_keys_must_be_agreed_to_read_as_zeros():
    model = torch.nn.ModuleDict({"users": stt.Embedding(4)})
    with pytest.raises(ValueError, match=r"'users' has missing='init'.*missing=\"zeros\""):
        stt.freeze(model)
    with pytest.raises(ValueError, match='must be "zeros"'):
        stt.freeze(model, missing="init")
    assert not stt.freeze(model, missing="zeros")["users"](torch.tensor([3])).any()


def test_what_a_user_added_to_a_layer_is_kept():
    layer, keys = stt.Embedding(table=table(4)), torch.from_numpy(KEYS)
    layer.scale, layer.bias = 2, torch.nn.Parameter(torch.arange(4.0))
    layer.register_buffer("mask", torch.tensor([1, 0, 1, 1]))
    layer.register_forward_hook(lambda own, _, rows: (rows * own.scale + own.bias) * own.mask)
    plain = stt.freeze(layer)
    assert torch.equal(plain(keys), layer(keys)) and plain.bias is not layer.bias
    assert {"bias", "mask"} < plain.state_dict().keys()


def test_what_it_cannot_copy_or_read_raises():
    class Doubled(stt.Embedding):
        def forward(self, input):
            return 2 * super().forward(input)

    with pytest.raises(TypeError, match="Doubled overrides"):
        stt.freeze(Doubled(4, missing="zeros"))
    model = torch.nn.Sequential(stt.EmbeddingBag(2, missing="zeros"))
    with pytest.raises(TypeError, match=r"integers, got torch\.float32"):
        stt.freeze(model)(torch.ones(2, 2))
    with pytest.raises(ValueError, match="flat keys with offsets"):
        stt.freeze(model)(torch.tensor([1]))
    model[0].table[77] = np.nan
    with pytest.raises(ValueError, match=r"'0'.*key 77 is not finite"):
        stt.freeze(model, dtype="qint8")


@pytest.mark.parametrize("first", ["tags", "city"])
def test_exporting_a_live_collection_names_freeze(first):
    keys, offsets, _ = bags(4)
    batch = {"tags": (keys, offsets), "city": square(4), "item": square(4), "history": square(4)}
    with pytest.raises(RuntimeError, match=r"sparsetable\.torch\.freeze"):
        torch.export.export(collection(), ({first: batch[first], **batch},))


# Without the compiler's trial runs, which take most of the time where nothing is cached.
QUICK = {"aot_inductor.precompile_headers": False, "cpp.vec_isa_ok": True}
QUICK |= {"aot_inductor.compile_wrapper_opt_level": "O0"}
SERVERS = {
    "pickle": "serve = lambda *inputs: torch.load(path, weights_only=False)(inputs[0])",
    # Its guards want two bags or more where offsets have the last, as for nn.EmbeddingBag.
    "export": "serve = torch.export.load(path).module(check_guards=False)",
    "AOTInductor": """
        import torch._inductor.codecache
        serve = torch._inductor.aoti_load_package(path)
    """,
    "ONNX": """
        import onnxruntime
        session = onnxruntime.InferenceSession(path)
        names = [each.name for each in session.get_inputs()]
        def serve(*inputs):
            feeds = {name: each.numpy() for name, each in zip(names, inputs)}
            return torch.from_numpy(session.run(None, feeds)[0])
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("server", SERVERS)
def test_it_serves_any_batch_in_a_process_without_sparsetable(server, tmp_path):
    model, path = Model().eval(), str(tmp_path / "model.pt2")
    batches = [inputs(samples) for samples in (1, 2, 7, 3000)]
    if server == "pickle":
        model = torch.nn.Sequential(model.bag, torch.nn.Tanh())
        torch.save(pickle.loads(pickle.dumps(stt.freeze(model))), path)
        batches = [batch[:1] for batch in batches]
    else:
        samples, keys = torch.export.Dim("samples"), torch.export.Dim("keys")
        shapes = {0: samples}, {0: keys}, {0: samples + 1}, {0: keys}
        program = torch.export.export(stt.freeze(model), inputs(5), dynamic_shapes=shapes)
    if server == "export":
        torch.export.save(program, path)
    elif server == "AOTInductor":
        torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=QUICK)
    elif server == "ONNX":
        pytest.importorskip("onnxruntime"), pytest.importorskip("onnxscript")
        torch.onnx.export(program, f=(path := str(tmp_path / "model.onnx")), verbose=False)
    torch.save(batches, tmp_path / "batches")
    run_python(f"""
        import sys, torch
        sys.modules["sparsetable"], path = None, {path!r}
        exec({dedent(SERVERS[server])!r})
        results = [serve(*batch) for batch in torch.load({str(tmp_path / "batches")!r})]
        torch.save(results, {str(tmp_path / "results")!r})
    """)
    assert_close(torch.load(tmp_path / "results"), [model(*batch) for batch in batches])
