"""Train a recommender on a ratings file, with no vocabulary pass.

The model is biased matrix factorisation. The first three columns are the user, the item and the
rating, unless a header or --columns says otherwise; ids may be numbers or text. Every tenth line is
held out, and a tenth of the others chooses how long to train. With no file, it makes up ratings.
"""

import argparse
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from delimited import NO_TITLE, SEP_HELP, exit_if_unusable, reader, tidy
from numpy.typing import NDArray
from tqdm import tqdm

import sparsetable as st

ROLES = {  # the names that each column goes by
    "user": r"(u|user|customer|member|reviewer)(id)?",
    "item": r"(i|item|movie|film|product|book|anime|business)(id)?|asin|isbn",
    "rating": r"(book|movie|user)?rating|score|stars|overall",
}
ASK = "Say which is which with --columns USER ITEM RATING, by name or by number from 1."


class Ratings(NamedTuple):
    keys: NDArray[np.int64]  # (user, item) for each rating
    scores: NDArray[np.float32]
    ids: Any = None  # what the keys were hashed from; `at` leaves them out

    def at(self, index: Any) -> "Ratings":
        return Ratings(self.keys[index], self.scores[index])

    def split(self, first: int = 9) -> "tuple[Ratings, Ratings]":
        """For training, and held out."""
        held_out = np.arange(len(self.scores)) % 10 == first
        return self.at(~held_out), self.at(held_out)


def to_keys(ids: Any) -> NDArray[np.int64]:
    # The salts let users and items share a table: user 7 and item 7 get different rows.
    return np.asarray(st.hash_keys(ids, salt=["user", "item"]))


def read_columns(
    path: str, sep: str | None, header: bool, encoding: str, columns: Sequence[str] | None
) -> pd.DataFrame:
    """The user, item and rating as text, by line number. `columns` are names, or numbers from 1."""
    read = reader(path, sep, encoding, columns=3)
    head = read(nrows=1)
    extra = 0 if isinstance(head.index, pd.RangeIndex) else head.index.nlevels
    width = head.shape[1] + extra  # the second line may be longer than the first
    # "NA" may be somebody's id, and blank lines are kept so that the index counts lines.
    cells = read(names=range(width), usecols=range(width), na_filter=False, skip_blank_lines=False)
    cells = tidy(cells).rename(lambda number: number + 1)
    names = [""] * width
    if header:
        names, cells = cells.iloc[0].tolist(), cells.iloc[1:]
        if extra and (cells[width - 1] != "").any():  # R gives its row names no heading
            names = [""] * extra + names[:-extra]
    if columns is not None:
        chosen = [find_column(column, names) for column in columns]
    else:
        chosen = guess_columns(names, cells) if header else [0, 1, 2]
        if not header and width > 3 and len(cells) >= 10 and cells[0].is_unique:
            raise ValueError(f"its first column never repeats, as if it numbered rows. {ASK}")
    frame = cells[chosen].set_axis(list(ROLES), axis=1)
    if not header and len(frame) and not np.isfinite(to_scores(frame[:1])[0]):
        raise ValueError(
            f"line {frame.index[0]} has {frame.iat[0, 2]!r} for a rating. "
            f"Pass --header if it names the columns. {NO_TITLE}"
        )
    return frame


def find_column(column: str, names: list[str]) -> int:
    if column.casefold() in (folded := [name.casefold() for name in names]):
        return folded.index(column.casefold())
    if column.isdecimal() and 1 <= int(column) <= len(names):
        return int(column) - 1
    raise ValueError(f"--columns {column!r} is none of its {len(names)} columns, {names}")


def guess_columns(names: list[str], cells: pd.DataFrame) -> list[int]:
    """By their names, or else by the usual order if the names and the values agree with that."""
    # pandas writes its row numbers under no name, and reads them back under one of its own.
    named = [i for i, name in enumerate(names) if name and not name.startswith("Unnamed: ")]
    plain = {i: re.sub(r"[\W_]|:.*", "", names[i].casefold()) for i in named}
    found = [[i for i in named if re.fullmatch(role, plain[i])] for role in ROLES.values()]
    rest = [i for i in named if not any(i in each for each in found)]
    if len(rest) == 1 == found.count([]) and found[2]:
        found = [each or rest for each in found]
    if all(len(each) == 1 for each in found):
        return [each[0] for each in found]
    usual = named[:3]
    if len(usual) == 3 and all(not f or i in f for i, f in zip(usual, found, strict=True)):
        if re.fullmatch(r"[\d.]+", names[usual[2]]) and [names[i] for i in usual] != list("012"):
            raise ValueError("its first line is a rating, not names; leave out --header")
        users, items, ratings = cells[usual].nunique()
        if found[2] or ratings < min(users, items):
            return usual
    raise ValueError(f"its first line, which must be the header, is {names}. {NO_TITLE} {ASK}")


def to_scores(frame: pd.DataFrame) -> NDArray[np.float32]:
    # A decimal comma, but for 1,234, which may be a thousand.
    text = frame["rating"].str.replace(r"^(-?\d+),(\d\d?|\d{4,})$", r"\1.\2", regex=True)
    return np.asarray(pd.to_numeric(text, errors="coerce"), np.float32)


def to_ratings(frame: pd.DataFrame) -> Ratings:
    scores = to_scores(frame)
    if (is_bad := ~np.isfinite(scores) | (frame == "").any(axis=1)).any():
        line = frame.loc[is_bad.idxmax()]
        fault = f"has the rating {line['rating']!r}, which is not a number such as 3.5"
        fault = f"has no {(line == '').idxmax()}" if (line == "").any() else fault
        raise ValueError(f"line {line.name} {fault}. Mend that line, or remove it.")
    if len(frame) < 10:
        raise ValueError(f"it has {len(frame)} ratings, and holding out every tenth needs 10")
    ids = frame[["user", "item"]]
    return Ratings(to_keys(ids), scores, ids.to_numpy())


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


def new_model(train: Ratings, options: argparse.Namespace) -> Model:
    settings = table_settings(options.factors, options.lr)
    return Model(st.EmbeddingTable(**settings, dtype=options.dtype), train)


def epochs(model: Model, train: Ratings, count: int, batch: int) -> Iterator[int]:
    """Trains, and yields the number of each epoch at its end."""
    rng, starts = np.random.default_rng(0), range(0, len(train.scores), batch)
    for epoch in range(1, count + 1):
        shuffled = train.at(rng.permutation(len(train.scores)))
        for start in tqdm(starts, f"epoch {epoch}", leave=False, delay=0.5, disable=None):
            model.learn(shuffled.at(slice(start, start + batch)))
        yield epoch


def plot(curve: list[float], baseline: float, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(curve, marker="o", label="matrix factorisation")
    axes.axhline(baseline, color="grey", linestyle="--", label="predicting the mean")
    axes.set(xlabel="epoch", ylabel="validation RMSE")
    axes.legend()
    figure.savefig(path, dpi=150)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def file_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", help="user, item, rating on each line")
    parser.add_argument("--sep", help=SEP_HELP)
    parser.add_argument("--header", action="store_true", help="the first line names the columns")
    parser.add_argument(
        "--columns", nargs=3, metavar=("USER", "ITEM", "RATING"), help="names, or numbers from 1"
    )
    parser.add_argument("--encoding", default="utf-8")


def load_ratings(options: argparse.Namespace) -> Ratings:
    if options.file is None:
        print("No ratings file was given, so these ratings are generated.")
        return generate_ratings()
    with exit_if_unusable(options.file, options.encoding):
        given = options.file, options.sep, options.header, options.encoding, options.columns
        return to_ratings(read_columns(*given))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    file_options(parser)
    parser.add_argument("--factors", type=positive, default=16)
    parser.add_argument("--epochs", type=positive, default=8, help="at most")
    parser.add_argument("--batch", type=positive, default=4096)
    parser.add_argument("--lr", type=float, default=0.2)
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--plot", metavar="PNG", help="save the learning curve here")
    options = parser.parse_args()

    train, test = load_ratings(options).split()
    print(f"{len(train.scores):,} ratings to train on, {len(test.scores):,} held out")
    part, validation = train.split(first=0)
    curve = [(trial := new_model(part, options)).rmse(validation)]
    for epoch in epochs(trial, part, options.epochs, options.batch):
        curve.append(trial.rmse(validation))
        print(f"epoch {epoch:2}  validation RMSE {curve[-1]:.3f}")

    best = 1 + int(np.argmin(curve[1:]))
    print(f"Epoch {best} was the best, so the model trains that long on all {len(train.scores):,}")
    model, began = new_model(train, options), time.perf_counter()
    speed = sum(len(train.scores) for _ in epochs(model, train, best, options.batch))
    speed, table = round(speed / (time.perf_counter() - began)), model.table
    print(
        f"RMSE {model.rmse(test):.3f}, against {rmse(model.mean, test):.3f} for predicting the mean"
    )
    for dtype in "qint8", "qint4":
        print(f"served as {dtype}: {Model(table.astype(dtype), train).rmse(test):.3f}")
    print(f"{len(table):,} rows, {table.nbytes / 2**20:.1f} MiB, {speed:,} ratings a second")
    if options.plot:
        plot(curve, rmse(trial.mean, validation), options.plot)
        print(f"The learning curve is in {options.plot}")


if __name__ == "__main__":
    main()
