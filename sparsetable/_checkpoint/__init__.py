"""The checkpoint folder, whose format is in docs/checkpoint-format.md. It sees only backends.

`history` saves, loads and refreshes one backend. It is built on `saving`, which makes a save one
transaction, and on `writing` and `reading`, which turn snapshots into files and back. `manifest`
and `npy` are the two kinds of file, and `folder` and `remote` have every call to a file system.
`bundle` saves several tables and other files in one commit.
"""

from sparsetable._checkpoint.manifest import CheckpointError

__all__ = ["CheckpointError"]
