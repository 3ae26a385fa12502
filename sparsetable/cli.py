"""The `sparsetable` command."""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import Any

import sparsetable as st
from sparsetable._checkpoint.files import shown
from sparsetable.io._convert import Options, convert
from sparsetable.io._plot import plot

_EXPECTED = (
    st.CheckpointError,
    ImportError,
    MemoryError,
    OSError,
    OverflowError,
    TypeError,
    ValueError,
)


def _text(name: str, value: Any) -> str:
    if name in ("rows", "bytes", "step"):
        return f"{value:,}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _info(options: argparse.Namespace) -> str:
    info = st.io.info(options.path)
    if options.plot is not None:
        plot(options.path, options.table, options.plot)
    elif options.table is not None:
        raise ValueError("--table chooses what --plot draws; give that too")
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
    return f"{shown(options.path)} is whole: {_size(st.io.verify(options.path))}"


def _compact(options: argparse.Namespace) -> str:
    st.io.compact(options.path)
    return f"{shown(options.path)} is one full save: {_size(st.io.info(options.path))}"


def _convert(options: argparse.Namespace) -> str:
    names = "table", "key", "value", "height", "overwrite"
    done = convert(options.source, options.target, Options(*(getattr(options, n) for n in names)))
    return f"wrote {done.section.rows:,} rows to {shown(options.target)}{done.remark}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sparsetable", description="Work on checkpoints.")
    parser.add_argument("--version", action="version", version=f"sparsetable {st.__version__}")
    commands = parser.add_subparsers(required=True, title="commands")

    def add(run: Any, help: str, **paths: str) -> argparse.ArgumentParser:
        command = commands.add_parser(run.__name__.lstrip("_"), help=help, description=help)
        command.set_defaults(run=run)
        for name, meaning in (paths or {"path": "the checkpoint's folder or URL"}).items():
            command.add_argument(name, help=meaning)
        return command

    info = add(_info, "show what a checkpoint holds, without reading its rows")
    info.add_argument("--json", action="store_true", help="print one JSON object")
    info.add_argument("--plot", metavar="PNG", help="read the rows, and draw norms, ages, counts")
    info.add_argument("--table", help="draw only this table of a collection or a model")
    add(_verify, "read every file and check its checksum")
    add(_compact, "rewrite deltas and shards as one full save, which can be mapped")
    convert = add(
        _convert,
        "copy keys and rows between a checkpoint, Parquet and PaddlePaddle's SelectedRows file",
        source="a checkpoint, a Parquet file or a folder of them, or Paddle's file",
        target="a name that ends in .parquet; any other is Paddle's file if the source is a "
        "checkpoint, and a checkpoint if it is not",
    )
    convert.add_argument("--table", help="which table of a collection or a model")
    convert.add_argument("--key", help="Parquet's column of keys")
    convert.add_argument("--value", help="its column of vectors, or a pattern such as 'dim_*'")
    convert.add_argument("--height", type=int, help="the height for Paddle's file")
    convert.add_argument("--overwrite", action="store_true", help="replace what is at the target")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    options = _parser().parse_args(arguments)
    try:
        print(options.run(options))
    except _EXPECTED as error:
        message = str(error).replace("overwrite=True", "--overwrite")
        print(f"sparsetable: {message}", file=sys.stderr)
        return 1
    return 0
