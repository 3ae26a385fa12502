"""Train the ratings model of recommend.py with two trainers, on a table in two shards.

Each trainer is a process that connects to the table by name, and takes its part of every batch.
A step waits for both. Unless RAY_ADDRESS names a cluster, Ray is started here, on loopback only.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from recommend import Model, Ratings, file_options, load_ratings, positive, rmse, table_settings

from sparsetable.distributed import ShardedTable

NAME = "ratings"


def run_trainer(address: str, number: int, train: Ratings, options: argparse.Namespace) -> None:
    with ShardedTable.connect(NAME, address=address, trainer_id=number) as table:
        model, rng = Model(table, train), np.random.default_rng(0)  # so all shuffle alike
        for epoch in range(1, options.epochs + 1):
            order = rng.permutation(len(train.scores))
            for batch in np.split(order, range(options.batch, len(order), options.batch)):
                # Its part of a last batch may be empty. It is sent anyway: the others wait for it.
                model.learn(train.at(batch[number :: options.trainers]))
            if number == 0:
                print(f"epoch {epoch:2}  step {table.step:,}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    file_options(parser)
    parser.add_argument("--shards", type=positive, default=2)
    parser.add_argument("--trainers", type=positive, default=2)
    parser.add_argument("--epochs", type=positive, default=10)
    parser.add_argument("--batch", type=positive, default=4096, help="for all trainers together")
    options = parser.parse_args()

    train, test = load_ratings(options).split()
    with (
        ShardedTable(
            **table_settings(), name=NAME, shards=options.shards, trainers=options.trainers
        ) as table,
        # Ray does not work after a fork.
        ProcessPoolExecutor(options.trainers, multiprocessing.get_context("spawn")) as pool,
    ):
        trainers = [
            pool.submit(run_trainer, table.address, number, train, options)
            for number in range(options.trainers)
        ]
        for trainer in trainers:
            trainer.result()
        model = Model(table, train)
        baseline = rmse(model.mean, test)
        print(f"RMSE {model.rmse(test):.3f}, against {baseline:.3f} for predicting the mean")
        print(f"{len(table):,} rows on {table.shards} shards, {table.nbytes / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
