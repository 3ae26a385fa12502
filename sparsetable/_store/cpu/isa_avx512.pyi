from sparsetable._store.cpu.isa_baseline import *  # noqa: F403
