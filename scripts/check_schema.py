"""Checks configs/pipeline.schema.json against the pipeline files, the manual and the reader: check_schema.py"""

import json
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jsonschema import Draft7Validator
from jsonschema.exceptions import best_match

type Schema = dict[str, Any]

ROOT = Path(__file__).parent.parent
LITERAL = r'"(?:[^"\\]|\\.)*"'
# Where the reader starts to list the keys of a section, and the values of a choice.
KEYS = r"\.section(?=\()|const \w*KEYS: [^=]*=|let (?:keys|common) =|fn \w*keys\([^{]*"
CHOICES = r"\.(?:choice|kind)(?=\()|const (?:METHODS:|NAMED: \[\(&str, (?:Kind|Scope)\))[^=]*=|let formats ="

SMALLEST = """
name = "shop"
sources.log = { type = "log" }
aggregates.order = { from = ["log"], events.Placed = {} }
"""
# Each of these is added to SMALLEST.
ACCEPTED = [
    "",
    'commit_interval = "${INTERVAL:-1s}"',
    'sinks.out = { type = "${KIND}", url = "out" }',
    'sinks.out = { type = "kafka", brokers = ["a:1"], properties.linger.ms = 5 }',
    'sinks.out = { type = "dynamodb", tables = ["order"], priority = "low" }',
    'tables.seen = { sink = "out", table = "order" }',
    'tables.rates = { type = "postgres", url = "${URL}", schema = "public", columns.id = "text" }',
    'aggregates.cart = { from = ["log"], events.Added = {}, children.line = { key.sku = "text", events.Added = {} } }',
    'profiles.live = { sinks.out.url = "s3://lake", aggregates.order.table = "orders", sagas.pay.deadline = "1h" }',
]
REFUSED = [
    'checkpoint = "state"',
    'commit_interval = "1 second"',
    'sources.old = { type = "file", url = "old" }',
    'sources.old = { type = "files", url = "old", topics = ["old"] }',
    'sources.old = { type = "files" }',
    'aggregates.cart = { from = ["log"], events.Added.feilds = {} }',
    'views.all = { sql = "SELECT 1", keys = [] }',
    'sinks.out = { type = "valkey", url = "${URL}", tables = ["order"], schema = "shop" }',
    'service.tokens = [{ actor = "web", token = "${TOKEN}", scopes = ["write"] }]',
    'sagas.pay = { on = "order.Placed", steps = [{ name = "rest", sleep = "1s", retry = {} }] }',
    'reactions.mail = { on = "order.Placed", call = "post", retry.atempts = 3 }',
    'profiles.live.sinks.out.ulr = "s3://lake"',
    "profiles.live.profiles = {}",
]


def pipelines() -> Iterator[tuple[str, str]]:
    """The place and the text of each whole pipeline in the repository."""
    for path in sorted([*ROOT.glob("configs/**/*.toml"), *ROOT.glob("examples/**/*.toml")]):
        if not path.name.endswith(".test.toml") and path.name != "Cargo.toml":
            yield str(path.relative_to(ROOT)), path.read_text()
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]:
        text = path.read_text()
        for block in re.finditer(r"^```toml\n(name =.*?)^```", text, re.MULTILINE | re.DOTALL):
            yield f"{path.relative_to(ROOT)}:{text.count('\n', 0, block.start()) + 1}", block[1]


def check_files(schema: Schema) -> Iterator[str]:
    validator = Draft7Validator(schema)
    for place, text in [*pipelines(), *((repr(line), SMALLEST + line) for line in ACCEPTED)]:
        try:
            if error := best_match(validator.iter_errors(tomllib.loads(text))):
                yield f"{place}: {error.json_path}: {error.message}"
        except tomllib.TOMLDecodeError as malformed:
            yield f"{place}: {malformed}"
    for line in REFUSED:
        if validator.is_valid(tomllib.loads(SMALLEST + line)):
            yield f"the schema accepts {line}"


def construct(code: str) -> str:
    """The arguments or the block that Rust code starts with, or else its first statement."""
    depth = 0
    for token in re.finditer(LITERAL + r"|[][(){};]", code):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if depth == 0 and (token[0] == ";" or code[0] in "({"):
            return code[: token.end()]
    return code


def lists_in_reader(start: str) -> Iterator[tuple[Path, set[str]]]:
    """The literals of each list in the constructs that follow the pattern `start`."""
    reader = ROOT / "plan/src"
    for path in sorted(reader.rglob("*.rs")):
        # These read test files and SQL.
        if path.relative_to(reader).parts[0] in ("authoring", "sql"):
            continue
        code = path.read_text()
        for found in re.finditer(start, code):
            for items in re.findall(r"\[([^][]*)\]", construct(code[found.end() :])):
                if words := {literal.strip('"') for literal in re.findall(LITERAL, items)}:
                    yield path.relative_to(ROOT), words


def parts(value: object) -> Iterator[Schema]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from parts(item)


def keys_of(part: Schema) -> set[str]:
    """Empty unless the part describes a section, which refuses all other keys."""
    if part.get("additionalProperties") is False:
        return set(part["properties"])
    return set(part.get("propertyNames", {}).get("enum", []))


def check_reader(schema: Schema) -> Iterator[str]:
    """Each list in the reader must fit one place in the schema, as most keys have namesakes in other sections."""
    sections = [keys_of(part) for part in parts(schema)]
    choices = [set(part["anyOf"][0].get("enum", [])) for part in parts(schema) if "anyOf" in part]
    for start, known in [(KEYS, sections), (CHOICES, choices)]:
        for path, words in lists_in_reader(start):
            if missing := min((words - own for own in known), key=len):
                yield f"{path}: the schema lacks {sorted(missing)} of {sorted(words)}"

    read = {"profiles"}.union(*(words for _, words in lists_in_reader(KEYS)))
    if unread := set[str]().union(*sections) - read:
        yield f"the reader lists none of {sorted(unread)}"

    for name, section in schema["definitions"].items():
        kinds = [keys_of(kind["then"]) for kind in section.get("allOf", []) if "then" in kind]
        if kinds and (odd := keys_of(section) ^ set[str]().union(*kinds)):
            yield f"{name} and its kinds disagree about {sorted(odd)}"
        if keys_of(section):
            for key, own in section.get("properties", {}).items():
                if "description" not in own:
                    yield f"{name}.{key} has no description"


def main() -> None:
    schema = json.loads((ROOT / "configs/pipeline.schema.json").read_text())
    Draft7Validator.check_schema(schema)
    if problems := [*check_files(schema), *check_reader(schema)]:
        raise SystemExit("\n".join(problems))
    print(f"The schema fits {len(list(pipelines()))} pipelines and the reader.")


if __name__ == "__main__":
    main()
