"""A checkpoint's rows as a stream, with no table made of them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from sparsetable._backend.conversion import converted
from sparsetable._backend.folding import folded
from sparsetable._backend.snapshot import Section
from sparsetable._checkpoint.manifest import Manifest
from sparsetable._checkpoint.progress import progress
from sparsetable._checkpoint.reading import Files
from sparsetable._store.base import Chunk, row_bytes


def choose_table(manifest: Manifest, name: str | None) -> Manifest:
    if not manifest.is_bundle:
        if name is not None:
            raise ValueError(f"{manifest.folder} holds one table; leave out --table")
        return manifest
    if name is None and len(manifest.tables) == 1:
        (name,) = manifest.tables
    if name not in manifest.tables:
        names = list(manifest.tables)
        raise ValueError(f"{manifest.folder} holds the tables {names}; name one with --table")
    return manifest.tables[name]


@contextmanager
def newest_rows(table: Manifest) -> Iterator[Section]:
    """Quantized ones are decoded. Only the keys of the deltas are in memory."""
    with Files(table, table.saves, None) as files:
        saves = [replace(s, sections={"rows": s.sections["rows"]}) for s in files.snapshots()]
        yield converted(folded(saves), saves[0].config.dtype).sections["rows"]


def with_progress(section: Section, label: str) -> Section:
    """Each pass over it shows a bar."""

    def chunks(names: Sequence[str]) -> Iterator[Chunk]:
        nbytes = section.rows * sum(row_bytes(section.columns[name]) for name in names)
        with progress(label, nbytes) as advance:
            for chunk in section.chunks(names):
                yield chunk
                advance(sum(chunk[name].nbytes for name in names))

    return replace(section, chunks=chunks, read_into=None)
