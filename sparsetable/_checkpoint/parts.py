"""Saves whose parts the shards or ranks of a table write and read side by side."""

from dataclasses import replace

from sparsetable._backend.routing import Routing
from sparsetable._backend.snapshot import Snapshot
from sparsetable._checkpoint.manifest import CheckpointError, Manifest, Part, Save, blaming
from sparsetable._checkpoint.reading import Files, settings_of
from sparsetable._checkpoint.saving import Order
from sparsetable._checkpoint.writing import write_part


def write_own(
    snapshot: Snapshot, order: Order, routing: Routing, shard: int, table: int = 0
) -> Part:
    """One shard's part. `table` is the table's number in a bundle."""
    if not order.folder.exists():
        raise CheckpointError(
            f"shard {shard} does not see {order.folder}, so nothing was saved. "
            "Save to a file system that all the machines share."
        )
    notes = {"routing": routing.description(), "counters": snapshot.counters.tallies()}
    number = table * routing.shards + shard
    return write_part(snapshot, order, number, notes=notes, index=routing.shards == 1)


def has_routing(saves: list[Save], routing: Routing) -> bool:
    notes = (part.notes or {} for save in saves for part in save.parts)
    return all(each.get("routing") == routing.description() for each in notes)


def share_of(manifest: Manifest, routing: Routing, shard: int) -> list[Save]:
    """Deal the parts out among the shards. With the same routing, each gets those that it wrote."""
    saves = [Save(save.id, save.parts[shard :: routing.shards]) for save in manifest.saves]
    return [save for save in saves if save.parts]


def files_for(manifest: Manifest, routing: Routing, shard: int) -> Files:
    """The fewest that have all of a shard's keys."""
    is_alike = has_routing(manifest.saves, routing)
    saves = share_of(manifest, routing, shard) if is_alike else manifest.saves
    return Files(manifest, saves, "loading")


def snapshots_of(files: Files, manifest: Manifest, routing: Routing) -> list[Snapshot]:
    """With each shard's counters, if shards like these made the newest save."""
    *earlier, last = files.snapshots()
    if has_routing(manifest.saves[-1:], routing):
        counters, parts = settings_of(manifest)[1], manifest.saves[-1].parts
        with blaming(manifest.path):
            each = [counters._replace(**part.notes["counters"]) for part in parts]
        last = replace(last, part_counters=each)
    return [*earlier, last]
