"""A commit where savers cannot take turns, as in an object store: the first to finish wins.

A saver writes its manifest as a bid, waits until there is no other bid or removes those that stay,
checks that the manifest is still the one that it started from, and moves its bid there. Of two
savers, at least one sees the other's bid. So the other has either moved it already, which the check
finds, or has nothing left to move.

The winner removes only files that were there before its commit. Their savers started from an older
manifest, and so cannot commit any more, however long anybody is stalled.
"""

import secrets
import time
from contextlib import suppress

from sparsetable._checkpoint.folder import Folder, write_whole
from sparsetable._checkpoint.manifest import MANIFEST, OUR_NAME, CheckpointError
from sparsetable._store.signals import handle_signals

BID = "commit.tmp"
SETTLE = 2.0  # seconds for the store to end a copy of a bid that it began before the bid's removal


class OvertakenError(CheckpointError):
    """Another saver committed to the folder first, or was about to. Its argument is the folder."""

    def __str__(self) -> str:
        return (
            f"another process saved to {self.args[0]} meanwhile, so this one changed nothing "
            "there. Try again, or give each its own folder."
        )


def manifest_bytes(folder: Folder) -> bytes:
    try:
        return folder.read(MANIFEST)
    except FileNotFoundError:
        return b""


def withdraw(folder: Folder, bids: list[str]) -> None:
    """Afterwards, each has either become the manifest or never will."""
    for bid in bids:
        with suppress(FileNotFoundError):
            folder.remove(bid)
    if bids:
        time.sleep(SETTLE)


def place(folder: Folder, bid: str, manifest: bytes, started_from: bytes) -> list[str]:
    """Write a bid, and see that no other can be committed. Returns the names that were there."""
    deadline = time.monotonic() + 2 * SETTLE  # a live saver's bid has gone by then
    while True:
        write_whole(folder, bid, manifest)
        names = folder.names()
        if manifest_bytes(folder) != started_from:
            raise OvertakenError(folder)
        others = [n for n in names if n.endswith(BID) and n != bid and OUR_NAME.fullmatch(n)]
        if not others:
            return names
        if time.monotonic() >= deadline:
            withdraw(folder, others)
        else:  # step aside, for a random time so that two savers do not meet again
            with suppress(FileNotFoundError):
                folder.remove(bid)
            time.sleep(SETTLE * secrets.randbelow(100) / 200)
        handle_signals()
