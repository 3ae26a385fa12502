"""TFRA's side of its contests. It runs in a venv of its own, and does not import sparsetable.

Each line of input is a call's name and the .npz file with its arguments. It answers with the
seconds that each repeat took, and leaves the last batch's rows in the same file.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow_recommenders_addons import dynamic_embedding as de


class Peer:
    def __init__(self, width: int, name: str) -> None:
        layer = de.keras.layers.Embedding(width, initializer=tf.zeros_initializer(), name=name)
        adagrad = tf.keras.optimizers.legacy.Adagrad(
            0.01, initial_accumulator_value=0, epsilon=1e-8
        )
        optimizer = de.DynamicEmbeddingOptimizer(adagrad)

        def upsert(keys: Any, rows: Any) -> None:
            self.table.upsert(keys, rows)

        def step(keys: Any, grad: Any) -> None:
            with tf.GradientTape() as tape:
                rows = layer(keys)
            variables = layer.trainable_variables
            optimizer.apply_gradients(
                zip(tape.gradient(rows, variables, grad), variables, strict=True)
            )

        self.table = layer.params
        self.calls: dict[str, Callable[[Any, Any], Any]] = {
            "set": tf.function(upsert),
            "lookup": tf.function(lambda keys, rows: self.table.lookup(keys)),
            "step": tf.function(step),
        }


def main() -> None:
    tf.config.threading.set_intra_op_parallelism_threads(int(sys.argv[1]))
    for number, line in enumerate(sys.stdin):
        call, is_new, path = json.loads(line)
        with np.load(path) as given:
            batches, rows = list(map(tf.constant, given["batches"])), tf.constant(given["rows"])
        if is_new:
            peer = Peer(rows.shape[1], f"table{number}")
            peer.calls["set"].get_concrete_function(batches[0], rows)  # tracing is not timed
        times = []
        for keys in batches:
            start = time.perf_counter()
            peer.calls[call](keys, rows)
            times.append(time.perf_counter() - start)
        np.savez(path, rows=peer.table.lookup(batches[-1]).numpy())
        print("seconds", json.dumps(times), flush=True)


if __name__ == "__main__":
    main()
