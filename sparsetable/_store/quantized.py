"""Arrays of rows on the host, to and from the form that their layout stores."""

from sparsetable._store.base import Array, Layout, matrix
from sparsetable._store.cpu.runtime import kernels


def encoded(layout: Layout, rows: Array, keys: Array) -> Array:
    """Rows of `layout.dtype` as they are stored. `keys` are for the error."""
    if layout.quantization is None:
        return rows
    coded, is_finite = kernels.quantize(matrix(rows), layout.quantization.bits)
    if not is_finite.all():
        raise ValueError(
            f"the row of key {keys[is_finite.argmin()]} is not finite, so it cannot be "
            f"{layout.quantization}. Set or erase that row first."
        )
    return coded


def decoded(layout: Layout, stored: Array) -> Array:
    """Stored rows as `layout.dtype`."""
    if layout.quantization is None:
        return stored
    rows = kernels.dequantize(stored, layout.quantization.bits, layout.width)
    return rows.reshape(len(rows), *layout.shape)
