"""The store of a table that is larger than its device: a cache, over a log of records."""
