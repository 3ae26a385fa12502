"""The `sparsetable` command."""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import Any

import sparsetable as st
from sparsetable._checkpoint.folder import PathLike, local_path


def _text(name: str, value: Any) -> str:
    if name in ("rows", "bytes", "step"):
        return f"{value:,}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _info(options: argparse.Namespace) -> str:
    info = st.io.info(options.path)
    if options.json:
        return json.dumps(info)
    tables = info.pop("tables", {})
    lines = [f"{name:16}{_text(name, value)}" for name, value in info.items()]
    for name, table in tables.items():
        kind = f"{'x'.join(map(str, table['shape'])) or 1} of {table['dtype']}"
        lines.append(f"{'table':16}{name}: {_size(table)}, each {kind}; {table['deltas']} deltas")
    return "\n".join(lines)


def _size(info: dict[str, Any]) -> str:
    return f"{info['rows']:,} rows in {info['bytes']:,} bytes"


def _verify(options: argparse.Namespace) -> str:
    return f"{options.path} is whole: {_size(st.io.verify(options.path))}"


def _compact(options: argparse.Namespace) -> str:
    st.io.compact(options.path)
    return f"{options.path} is one full save: {_size(st.io.info(options.path))}"


def _convert(options: argparse.Namespace) -> str:
    source, target = local_path(options.source), local_path(options.target)
    if source.is_dir():
        if target.exists() and not options.overwrite:
            raise FileExistsError(f"{target} exists. Replace it with --overwrite.")
        table = _load_table(source, options.table)
        st.io.write_paddle(table.to_selected_rows(_height(table, options.height)), target)
    else:
        rows = st.io.read_paddle(source)
        table, height = st.SparseTable.from_selected_rows(rows), options.height or rows.height
        table.save(target, metadata={"paddle_height": height}, overwrite=options.overwrite)
    return f"wrote {len(table):,} rows to {options.target}"


def _load_table(path: PathLike, name: str | None) -> Any:
    names = list(st.io.info(path).get("tables", ()))
    if names and name not in names:
        raise ValueError(f"{path} holds the tables {names}; name one with --table")
    if name is not None and not names:
        raise ValueError(f"{path} holds one table; leave out --table")
    return st.load(path) if name is None else st.load(path)[name]


def _height(table: st.SparseTable, given: int | None) -> int | None:
    if given is None and isinstance(table.metadata, dict):
        return table.metadata.get("paddle_height")
    return given


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sparsetable", description="Work on checkpoints.")
    parser.add_argument("--version", action="version", version=f"sparsetable {st.__version__}")
    commands = parser.add_subparsers(required=True, title="commands")

    def add(run: Any, help: str, **paths: str) -> argparse.ArgumentParser:
        command = commands.add_parser(run.__name__.lstrip("_"), help=help, description=help)
        command.set_defaults(run=run)
        for name, meaning in (paths or {"path": "the checkpoint's folder"}).items():
            command.add_argument(name, help=meaning)
        return command

    info = add(_info, "show what a checkpoint holds, without reading its rows")
    info.add_argument("--json", action="store_true", help="print one JSON object")
    add(_verify, "read every file and check its checksum")
    add(_compact, "rewrite deltas and shards as one full save, which can be mapped")
    convert = add(
        _convert,
        "turn a checkpoint's keys and rows into PaddlePaddle's SelectedRows file, or back",
        source="a checkpoint's folder, or Paddle's file",
        target="the file, or the folder, to write",
    )
    convert.add_argument("--table", help="which table of a collection's checkpoint")
    convert.add_argument("--height", type=int, help="the height for Paddle's file")
    convert.add_argument("--overwrite", action="store_true", help="replace what is at the target")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    options = _parser().parse_args(arguments)
    try:
        print(options.run(options))
    except (st.CheckpointError, MemoryError, OSError, TypeError, ValueError) as error:
        message = str(error).replace("overwrite=True", "--overwrite")
        print(f"sparsetable: {message}", file=sys.stderr)
        return 1
    return 0
