"""Settings from a YAML file of `key: value` lines."""

from collections.abc import Collection, Iterator
from pathlib import Path

import yaml

from nanoaudio.console import InputError
from nanoaudio.textfiles.lines import read_lines
from nanoaudio.textfiles.rows import column_name

_FIX = "write one `key: value` a line"


def _documents(path: Path) -> list[yaml.Node]:
    lines = [line.replace("\xa0", " ").expandtabs(4) for line in read_lines(path)]
    try:
        return [node for node in yaml.compose_all("\n".join(lines), yaml.SafeLoader) if node.value]
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "context_mark", None) or getattr(error, "problem_mark", None)
        line = mark.line + 1 if mark else 1
        problem = getattr(error, "problem", "unreadable")
        raise InputError(f"{path}:{line}: {problem}; {_FIX}") from error


def read_settings(path: Path, lists: Collection[str] = ()) -> Iterator[tuple[str, str, str | None]]:
    """Place, key and value of each setting. Values stay text, and those of the `lists` get a line for each item."""
    seen = set()
    for document in _documents(path):
        if not isinstance(document, yaml.MappingNode):
            raise InputError(f"{path}:{document.start_mark.line + 1}: not a plain setting; {_FIX}")
        for key, value in document.value:
            where = f"{path}:{key.start_mark.line + 1}"
            is_list = isinstance(value, yaml.SequenceNode) and column_name(str(key.value)) in lists
            items = value.value if is_list else [value]
            if not all(isinstance(node, yaml.ScalarNode) for node in (key, *items)):
                raise InputError(f"{where}: not a plain setting; {_FIX}")
            name = column_name(key.value)
            if name in seen:
                raise InputError(f"{where}: {name} is set twice; keep one")
            seen.add(name)
            is_null = value.tag.endswith(":null")
            yield where, name, None if is_null else "\n".join(item.value.strip() for item in items)
