"""Tables larger than one machine, sharded on Ray.

From the top down: `table` is the front end, over the store in `_store`, which divides each batch
by `_routing`. `_session` and `_shard` are the two ends of the protocol in `_messages`, which keeps
the shards in step. `_part` is a shard's rows, which `_checkpoints` saves and restores.
`_actors` and `_cluster` deal with Ray.
"""

from importlib.util import find_spec

if find_spec("ray") is None:
    raise ModuleNotFoundError(
        "sparsetable.distributed needs Ray; run: pip install 'sparsetable[ray]'", name="ray"
    )

from sparsetable.distributed._messages import ShardLostError
from sparsetable.distributed.table import ShardedTable

__all__ = ["ShardLostError", "ShardedTable"]
