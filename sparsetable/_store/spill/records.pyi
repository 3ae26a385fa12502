from sparsetable._store.base import Array

CHECKSUM_BYTES: int

def pack(columns: list[Array], address: int, out: Array) -> None: ...
def unpack(
    data: Array,
    starts: Array,
    size: int,
    addresses: Array,
    targets: Array,
    columns: list[Array],
    is_whole: Array,
) -> None: ...
