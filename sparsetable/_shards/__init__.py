"""A table on shards, for any number of handles. It knows the shards only as a `Transport`.

From the top down: `backend` divides each batch among the shards. `session` and `shard` are the two
ends of the protocol in `messages`, which keeps the shards in step, and `calls` notices their loss.
`rows` is a shard's rows, which `checkpoints` saves and restores.
"""
