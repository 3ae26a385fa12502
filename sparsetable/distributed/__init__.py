"""Tables larger than one machine, sharded on Ray.

`table` makes, finds and ends a table, whose protocol is in `sparsetable._shards`. `_actors` carries
that over Ray, with `_parcel`, `_cluster` and `_ray_private`.
"""

from importlib.util import find_spec

if find_spec("ray") is None:
    raise ModuleNotFoundError(
        "sparsetable.distributed needs Ray; run: pip install 'sparsetable[ray]'", name="ray"
    )

from sparsetable._shards.messages import PartialWriteError, ShardLostError
from sparsetable.distributed.table import ShardedTable

__all__ = ["PartialWriteError", "ShardLostError", "ShardedTable"]
