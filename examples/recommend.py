"""Train a recommender on a ratings file, with no vocabulary pass.

The model is biased matrix factorisation. The first three columns are the user, the item and the
rating; ids may be numbers or text. Every tenth line is held out. With no file, it makes up ratings.
"""

import argparse
import sys
import time
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from tqdm import tqdm

import sparsetable as st


class Ratings(NamedTuple):
    keys: NDArray[np.int64]  # (user, item) for each rating
    scores: NDArray[np.float32]
    ids: Any = None  # what the keys were hashed from; `at` leaves them out

    def at(self, index: Any) -> "Ratings":
        return Ratings(self.keys[index], self.scores[index])

    def split(self) -> "tuple[Ratings, Ratings]":
        """For training, and held out."""
        held_out = np.arange(len(self.scores)) % 10 == 9
        return self.at(~held_out), self.at(held_out)


def to_keys(ids: Any) -> NDArray[np.int64]:
    # The salts let users and items share a table: user 7 and item 7 get different rows.
    return np.asarray(st.hash_keys(ids, salt=["user", "item"]))


def read_ratings(
    path: str, sep: str = ",", header: bool = False, encoding: str = "utf-8"
) -> Ratings:
    """Raises ValueError, naming the line, for anything that is not a rating."""
    frame = pd.read_csv(
        path,
        sep=sep,
        header=None,
        names=range(3),
        usecols=range(3),
        dtype=str,
        keep_default_na=False,  # "NA" may be somebody's id
        skip_blank_lines=False,  # so that the index counts lines
        encoding=encoding,
        engine="c" if len(sep) == 1 else "python",
    )
    frame = frame.fillna("").apply(lambda column: column.str.strip())
    frame = frame[(frame != "").any(axis=1)].iloc[int(header) :]
    scores = pd.to_numeric(frame[2], errors="coerce").to_numpy(np.float32)
    if (bad := ~np.isfinite(scores) | (frame[0] == "") | (frame[1] == "")).any():
        line = bad.idxmax()
        raise ValueError(
            f"line {line + 1} is not a user, an item and a rating: {frame.loc[line].tolist()}. "
            "Pass --header if it names the columns, or --sep for another separator."
        )
    if len(frame) < 10:
        raise ValueError(f"it has {len(frame)} ratings, and holding out every tenth needs 10")
    return Ratings(to_keys(frame[[0, 1]]), scores, frame[[0, 1]].to_numpy())


def generate_ratings(count: int = 500_000, users: int = 20_000, items: int = 4_000) -> Ratings:
    rng = np.random.default_rng(0)
    user, item = rng.integers(0, users, count), (items * rng.random(count) ** 2).astype(int)
    tastes, traits = rng.normal(0, 0.6, (users, 4))[user], rng.normal(0, 0.6, (items, 4))[item]
    scores = 3 + tastes[:, 0] + traits[:, 0] + (tastes * traits)[:, 1:].sum(axis=1)
    scores += rng.normal(0, 0.3, count)
    ids = np.stack([user, item], axis=1)
    return Ratings(to_keys(ids), scores.astype(np.float32), ids)


class Model:
    """A row is a bias and then the factors. Ratings are standardised, so their scale is free."""

    def __init__(self, table: st.EmbeddingTable, train: Ratings) -> None:
        self.table = table
        self.mean, self.spread = float(train.scores.mean()), float(train.scores.std()) or 1.0

    @staticmethod
    def score(rows: NDArray[np.float32]) -> Any:
        user, item = rows[:, 0], rows[:, 1]
        return user[:, 0] + item[:, 0] + np.einsum("ij,ij->i", user[:, 1:], item[:, 1:])

    def learn(self, batch: Ratings) -> None:
        rows = self.table.lookup(batch.keys)
        error = self.score(rows) - (batch.scores - self.mean) / self.spread
        grad = rows[:, ::-1].copy()  # each side's factors get the other's
        grad[:, :, 0] = 1
        grad *= error[:, None, None]
        self.table.update(batch.keys, grad)

    def rmse(self, ratings: Ratings) -> float:
        predicted = self.mean + self.spread * self.score(self.table.lookup(ratings.keys))
        return rmse(predicted, ratings)


def rmse(predicted: Any, ratings: Ratings) -> float:
    return float(np.sqrt(np.mean(np.square(predicted - ratings.scores), dtype=np.float64)))


def table_settings(factors: int = 16, lr: float = 0.2) -> dict[str, Any]:
    optimizer = st.optim.Adagrad(lr, initial_accumulator_value=1.0, weight_decay=0.3)
    return {"dim": 1 + factors, "optimizer": optimizer, "init": st.init.Normal(std=0.03), "seed": 0}


def plot(curve: list[float], baseline: float, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(curve, marker="o", label="matrix factorisation")
    axes.axhline(baseline, color="grey", linestyle="--", label="predicting the mean")
    axes.set(xlabel="epoch", ylabel="held-out RMSE")
    axes.legend()
    figure.savefig(path, dpi=150)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def file_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", help="user, item, rating on each line")
    parser.add_argument("--sep", default=",", help=r"the separator, such as ';', '::' or '\t'")
    parser.add_argument("--header", action="store_true", help="the first line names the columns")
    parser.add_argument("--encoding", default="utf-8")


def load_ratings(options: argparse.Namespace) -> Ratings:
    if options.file is None:
        print("No ratings file was given, so these ratings are generated.")
        return generate_ratings()
    try:
        return read_ratings(options.file, options.sep, options.header, options.encoding)
    except UnicodeError as error:
        sys.exit(f"{options.file} is not {options.encoding}; name its --encoding ({error})")
    except pd.errors.ParserError as error:
        sys.exit(f"{options.file} does not split into 3 columns at --sep {options.sep!r} ({error})")
    except (OSError, LookupError, ValueError) as error:
        sys.exit(f"cannot use {options.file}: {error}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    file_options(parser)
    parser.add_argument("--factors", type=positive, default=16)
    parser.add_argument("--epochs", type=positive, default=8)
    parser.add_argument("--batch", type=positive, default=4096)
    parser.add_argument("--lr", type=float, default=0.2)
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--plot", metavar="PNG", help="save the learning curve here")
    options = parser.parse_args()

    train, test = load_ratings(options).split()
    table = st.EmbeddingTable(**table_settings(options.factors, options.lr), dtype=options.dtype)
    model, rng, seconds = Model(table, train), np.random.default_rng(0), 0.0
    baseline, curve = rmse(model.mean, test), [model.rmse(test)]
    print(f"{len(train.scores):,} ratings to train on, {len(test.scores):,} held out")
    for epoch in range(1, options.epochs + 1):
        shuffled, began = train.at(rng.permutation(len(train.scores))), time.perf_counter()
        starts = range(0, len(train.scores), options.batch)
        for start in tqdm(starts, f"epoch {epoch}", leave=False, delay=0.5, disable=None):
            model.learn(shuffled.at(slice(start, start + options.batch)))
        seconds += time.perf_counter() - began
        curve.append(model.rmse(test))
        print(f"epoch {epoch:2}  held-out RMSE {curve[-1]:.3f}")

    print(f"RMSE {curve[-1]:.3f}, against {baseline:.3f} for predicting the mean")
    for dtype in "qint8", "qint4":
        print(f"served as {dtype}: {Model(table.astype(dtype), train).rmse(test):.3f}")
    speed = options.epochs * len(train.scores) / seconds
    print(f"{len(table):,} rows, {table.nbytes / 2**20:.1f} MiB, {speed:,.0f} ratings a second")
    if options.plot:
        plot(curve, baseline, options.plot)
        print(f"The learning curve is in {options.plot}")


if __name__ == "__main__":
    main()
