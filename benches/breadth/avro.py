"""Writes Avro container files of flat records."""

import itertools
import json
import zlib
from pathlib import Path

import duckdb

SYNC = b"foldline-breadth"
BLOCK = 2_000
TYPES = {"VARCHAR": "string", "BIGINT": "long", "TIMESTAMP": {"type": "long", "logicalType": "timestamp-micros"}}


def encoded(value: int | str | bytes) -> bytes:
    if not isinstance(value, int):
        content = value.encode() if isinstance(value, str) else value
        return encoded(len(content)) + content
    rest, digits = value << 1 ^ value >> 63, bytearray()
    while rest > 127:
        digits.append(rest & 127 | 128)
        rest >>= 7
    digits.append(rest)
    return bytes(digits)


def write(rows: duckdb.DuckDBPyRelation, file: Path) -> None:
    kinds = dict(zip(rows.columns, map(str, rows.types), strict=True))
    fields = [{"name": name, "type": TYPES[kind]} for name, kind in kinds.items()]
    schema = json.dumps({"type": "record", "name": "Event", "fields": fields})
    header: list[int | str] = [2, "avro.schema", schema, "avro.codec", "deflate", 0]
    plain = rows.project(
        ", ".join(f"epoch_us({name})" if kind == "TIMESTAMP" else name for name, kind in kinds.items())
    )
    with file.open("wb") as out:
        out.write(b"Obj\x01" + b"".join(map(encoded, header)) + SYNC)
        for block in itertools.batched(plain.fetchall(), BLOCK, strict=False):
            content = b"".join([encoded(value) for row in block for value in row])
            out.write(encoded(len(block)) + encoded(zlib.compress(content, 1, wbits=-15)) + SYNC)
