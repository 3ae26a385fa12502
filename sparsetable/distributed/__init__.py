"""Tables larger than one machine, sharded on Ray.

From the top down: `table` makes, finds and ends a table. `_backend` divides each batch among the
shards. `_session` and `_shard` are the two ends of the protocol in `_messages`, which keeps the
shards in step. `_rows` is a shard's rows, which `_checkpoints` saves and restores. `_calls`,
`_parcel`, `_actors`, `_cluster` and `_ray_private` face Ray.
"""

from importlib.util import find_spec

if find_spec("ray") is None:
    raise ModuleNotFoundError(
        "sparsetable.distributed needs Ray; run: pip install 'sparsetable[ray]'", name="ray"
    )

from sparsetable.distributed._messages import PartialWriteError, ShardLostError
from sparsetable.distributed.table import ShardedTable

__all__ = ["PartialWriteError", "ShardLostError", "ShardedTable"]
