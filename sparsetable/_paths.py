"""Whether a user's path is on this machine or is a URL."""

import os
import re
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Url:
    """As much of a Path as messages need. It is shown without its password."""

    text: str

    def __str__(self) -> str:
        return re.sub(r"(://[^/:@]*):[^/]*@", r"\1:***@", self.text)

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.text}/{name}")

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        return Url(self.text.rpartition("/")[0])


def as_url(path: str | os.PathLike[str]) -> str | None:
    """None for a path on this machine."""
    match = re.fullmatch(r"([A-Za-z][\w+.-]+(?:::[\w+.-]+)*)://?(.*)", os.fspath(path))
    if match is None or match[1] in ("file", "local"):
        return None
    return f"{match[1]}://{match[2]}"  # a Path drops one slash


def local_path(path: str | os.PathLike[str]) -> Path:
    """The file that a user means, whatever the working folder is later."""
    if url := as_url(path):
        raise ValueError(f"{Url(url)} is a URL, and this must be a path on this machine")
    text = re.sub(r"^(file|local):(//|(?=/))", "", os.fspath(path))
    return Path(os.path.expanduser(text)).absolute()
