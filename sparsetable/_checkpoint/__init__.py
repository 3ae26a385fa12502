"""The checkpoint folder, for a table in one part or many. Its format: docs/checkpoint-format.md.

A part is a `Table` with some of the keys, in any process that sees the folder. `tables.save` and
`tables.load` are the case of one part.

To save, one caller holds the folder's lock and commits once, while the parts write side by side:

    with Saving(path, lineage, incremental=..., state=..., overwrite=...) as saving:
        order = saving.order  # it pickles, as a Part does
        if not all(can_follow(table, order) for table in tables):
            order = order.in_full()
        parts = [write_part(table, order, number) for number, table in enumerate(tables)]
        saving.commit(order, settings, as_metadata(metadata), parts)
    for table in tables:
        settle(table, order)

The caller keeps one `Lineage` for life, and keeps writers out from `can_follow` to `write_part`.
`settings` are those of the whole table. What else a part needs back goes in its `notes`.

To load, the caller reads one manifest, and each part streams it all and keeps its own keys:

    def read(manifest):  # it pickles; called again if a save removed its files meanwhile
        tables = [configured(EmbeddingTable, manifest) for _ in range(count)]
        for number, table in enumerate(tables):
            read_into(table, manifest, keep=lambda keys: route(keys) == number)
        lineage.origins.add(manifest.id)
        return tables

    tables = with_newest(path, read)

Parts that were loaded can append deltas, however many wrote the earlier saves.
"""

from sparsetable._checkpoint.folder import Lineage, Order, Saving
from sparsetable._checkpoint.manifest import CheckpointError, Manifest, Part, as_metadata
from sparsetable._checkpoint.parts import Table, can_follow, settle, write_part
from sparsetable._checkpoint.reading import configured, read_into, with_newest

__all__ = [
    "CheckpointError",
    "Lineage",
    "Manifest",
    "Order",
    "Part",
    "Saving",
    "Table",
    "as_metadata",
    "can_follow",
    "configured",
    "read_into",
    "settle",
    "with_newest",
    "write_part",
]
