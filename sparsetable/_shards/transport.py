"""All that the protocol needs of what carries its messages and runs its shards."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

from sparsetable._backend.config import Settings
from sparsetable._shards.messages import Caller

Message = tuple[Caller, str, Sequence[Any]]  # the arguments of `Shard.dispatch`


@dataclass(frozen=True)
class Spec:
    """What is fixed for a table's life."""

    id: str
    name: str
    namespace: str
    table_names: list[str]
    epmap: list[str] | None
    height_sections: list[int] | None
    trainers: int | None
    threads: int
    detached: bool
    settings: Settings  # the first ones, which give the rows' shape and dtype
    cache_rows: int | None = None
    spill: str | None = None

    @property
    def tiers(self) -> Settings:
        return {"cache_rows": self.cache_rows, "spill": self.spill}


class NoAnswerError(Exception):
    """None has come yet."""


class DiedError(Exception):
    """The shard that the call went to is gone, with its rows."""


class Transport(Protocol):
    """One handle's way to a table's shards.

    A message may be late, overtake another, or arrive more than once. It is lost only with its
    sender or its shard.
    """

    spec: Spec
    closed: bool

    def now(self) -> float:
        """Seconds, by a clock that never goes back."""

    def why_unusable(self) -> str | None: ...

    def send(self, shard: int, message: Message) -> Any:
        """Start a call, and return what `answer` takes. It may raise DiedError."""

    def answer(self, call: Any, seconds: float) -> Any:
        """What the shard returned or raised; or NoAnswerError after `seconds`, or DiedError."""

    def replaced(self, shard: int) -> bool:
        """Whether another handle has replaced this shard, whose successor is then used."""

    def replace(self, shard: int) -> None:
        """End this shard if it lives, and start an empty one in its place."""

    def sibling(self, spec: Spec) -> Self:
        """Start another table's shards, in the same cluster."""

    def publish(self) -> None:
        """Let other handles find the table."""

    def stop(self) -> None:
        """End every shard."""


def require_usable(transport: Transport) -> None:
    if (reason := transport.why_unusable()) is not None:
        raise RuntimeError(reason)
