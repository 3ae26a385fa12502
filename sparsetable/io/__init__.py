"""Reading and writing files: checkpoints, Parquet and PaddlePaddle's SelectedRows."""

from sparsetable.io.checkpoints import compact, info, load, verify
from sparsetable.io.paddle import read_paddle, write_paddle

__all__ = ["compact", "info", "load", "read_paddle", "verify", "write_paddle"]
