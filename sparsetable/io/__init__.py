"""Reading and writing files: checkpoints, and PaddlePaddle's SelectedRows."""

from sparsetable.io.paddle import read_paddle, write_paddle

__all__ = ["read_paddle", "write_paddle"]
