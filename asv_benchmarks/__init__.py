"""Benchmarks for asv. SPARSETABLE_BENCH picks their size: smoke, quick or full."""
