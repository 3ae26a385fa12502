import inspect

import numpy as np
import pytest
import torch

import sparsetable as st
from sparsetable import init, optim


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (optim.SGD, torch.optim.SGD),
        (optim.Adagrad, torch.optim.Adagrad),
        (optim.Adam, torch.optim.SparseAdam),
        (optim.AdamW, torch.optim.AdamW),
    ],
)
def test_names_and_defaults_are_torchs(ours, theirs):
    defaults = inspect.signature(theirs).parameters
    for name, parameter in inspect.signature(ours).parameters.items():
        assert parameter.default == defaults[name].default


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: optim.SGD(-1), ValueError, "lr"),
        (lambda: optim.SGD("0.1"), TypeError, "lr"),
        (lambda: optim.SGD(nesterov=True), ValueError, "momentum"),
        (lambda: optim.Adagrad(eps=np.nan), ValueError, "eps"),
        (lambda: optim.Adam(betas=(0.9, 1)), ValueError, "betas"),
        (lambda: optim.Adam(betas=0.9), ValueError, "betas"),
        (lambda: optim.Adam(eps=0), ValueError, "eps"),
        (lambda: optim.FTRL(l1=-1), ValueError, "l1"),
        (lambda: setattr(optim.SGD(), "lr", np.inf), ValueError, "lr"),
        (lambda: setattr(optim.SGD(), "learning_rate", 1), AttributeError, "learning_rate"),
        (lambda: init.Normal(std=-1), ValueError, "std"),
        (lambda: init.Uniform(1, 0), ValueError, "high"),
        (lambda: init.Constant(np.nan), ValueError, "value"),
        (lambda: st.EmbeddingTable(1, init=0.1), TypeError, "init"),
        (
            lambda: st.EmbeddingTable(1, init=init.Constant(1e5), dtype="float16"),
            ValueError,
            "hold",
        ),
        (lambda: st.EmbeddingTable(1, init=init.Uniform(-1e308, 1e308)), ValueError, "hold"),
        (lambda: st.EmbeddingTable(1, dtype="int32"), TypeError, "dtype"),
        (lambda: st.EmbeddingTable(1, seed=1.5), TypeError, "seed"),
        (lambda: st.EmbeddingTable(1, padding_key="pad"), TypeError, "padding_key"),
        (lambda: st.EmbeddingTable(1, evict="fifo"), ValueError, "evict"),
        (lambda: st.EmbeddingTable(1).expire(older_than=-1), ValueError, "older_than"),
    ],
)
def test_senseless_settings_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()
