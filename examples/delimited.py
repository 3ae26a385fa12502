"""Reads a CSV file, or one like it, for the other examples."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pandas as pd

SEPARATORS = ",", ";", "\t", "::"
SEP_HELP = f"the separator, if it is none of {SEPARATORS}"
NO_TITLE = "Remove any title above the table."


def reader(path: str, sep: str | None, encoding: str, columns: int) -> Callable[..., pd.DataFrame]:
    """`read_csv` for a file of at least that many columns, at what splits its first line most."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError("it is a folder, or a pipe, which could not be read twice")

    def read(sep: str, **options: Any) -> pd.DataFrame:
        engine = "c" if len(sep) == 1 else "python"
        return pd.read_csv(path, sep=sep, encoding=encoding, engine=engine, dtype=str, **options)

    widths = {each: read(each, nrows=0).shape[1] for each in ([sep] if sep else SEPARATORS)}
    best = max(widths, key=widths.__getitem__)
    if widths[best] < columns:
        raise ValueError(
            f"its first line, split at {' or '.join(map(repr, widths))}, has fewer than {columns} "
            f"columns. {NO_TITLE} For another separator, pass --sep."
        )
    return partial(read, best)


def tidy(cells: pd.DataFrame) -> pd.DataFrame:
    """Without blank lines, and with one spelling for text that looks the same."""
    cells = cells.fillna("").apply(lambda column: column.str.normalize("NFKC").str.strip())
    # A column of integers that once had a blank comes out of pandas as 7.0.
    cells = cells.apply(lambda column: column.str.replace(r"^(-?\d+)\.0$", r"\1", regex=True))
    return cells[(cells != "").any(axis=1)]


@contextmanager
def exit_if_unusable(path: str, encoding: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        sys.exit(f"{path} is not {encoding}; name its --encoding ({error})")
    except pd.errors.EmptyDataError:
        sys.exit(f"{path} is empty")
    except pd.errors.ParserError as error:
        sys.exit(f"{path} is not a table from its first line on ({str(error).strip()}). {NO_TITLE}")
    except (OSError, LookupError, ValueError) as error:
        sys.exit(f"cannot use {path}: {error}")
