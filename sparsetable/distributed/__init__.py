"""Tables larger than one machine, sharded on Ray.

From the top down: `table` makes, finds, copies and ends a table. `_handle` has its everyday calls,
over the store in `_store`, which divides each batch by `_routing`. `_session` and `_shard` are the
two ends of the protocol in `_messages`, which keeps the shards in step. `_part` is a shard's rows,
which `_checkpoints` saves and restores. `_calls`, `_parcel`, `_actors` and `_cluster` face Ray.
"""

from importlib.util import find_spec

if find_spec("ray") is None:
    raise ModuleNotFoundError(
        "sparsetable.distributed needs Ray; run: pip install 'sparsetable[ray]'", name="ray"
    )

from sparsetable.distributed._messages import PartialWriteError, ShardLostError
from sparsetable.distributed.table import ShardedTable

__all__ = ["PartialWriteError", "ShardLostError", "ShardedTable"]
