"""The YAML file of `--config`: a mapping from the names of flags to their values."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import yaml

from vlm.cli import values
from vlm.errors import ConfigError
from vlm.user_files import user_path


class Setting(NamedTuple):
    line: int
    name: str
    """A flag without its dashes. Nested mappings give dotted names."""
    texts: list[str]
    """Values stay as typed, for the flag to interpret: YAML would read the revision 1.10 as 1.1."""


def read_settings(path: str) -> list[Setting]:
    try:
        data = user_path(path).read_bytes()
        root = yaml.compose(data, yaml.SafeLoader)
    except OSError as error:
        raise ConfigError(f"cannot read the config file {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        odd_spaces = b"\t" in data or "\N{NO-BREAK SPACE}".encode() in data
        hint = "; use plain spaces in place of the file's tabs or no-break spaces" if odd_spaces else ""
        raise ConfigError(f"{path}{line}: not valid YAML: {error.problem}{hint}") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    if root is None or _is_null(root):
        return []
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path} must hold lines such as 'max-model-len: 4096'")
    try:
        return list(_settings(path, root, prefix=""))
    except RecursionError:
        raise ConfigError(f"{path} holds a mapping that contains itself") from None


def _settings(path: str, mapping: yaml.MappingNode, prefix: str) -> Iterator[Setting]:
    lines: dict[str, int] = {}
    for key, node in mapping.value:
        line = key.start_mark.line + 1
        name = prefix + str(key.value).strip().removeprefix("--")
        if (spelling := name.replace("_", "-")) in lines:
            raise ConfigError(f"{path}, line {line}: {name} is already set on line {lines[spelling]}")
        lines[spelling] = line
        if isinstance(node, yaml.MappingNode):
            yield from _settings(path, node, prefix=f"{name}.")
        elif not _is_null(node) or ("." in name and node.value):  # in JSON, a null that is spelled out is a value
            items = node.value if isinstance(node, yaml.SequenceNode) else [node]
            if not all(isinstance(item, yaml.ScalarNode) for item in items):
                raise ConfigError(f"{path}, line {line}: the list under {name} must hold plain values")
            yield Setting(line, name, [json.dumps(_json(node))] if "." in name else [item.value for item in items])


def _json(node: yaml.Node) -> Any:
    """The value of a key in a JSON flag. No flag gives it a type, so YAML's rules decide."""
    if isinstance(node, yaml.SequenceNode):
        return list(map(_json, node.value))
    if isinstance(node, yaml.ScalarNode) and node.style:
        return node.value
    if node.tag == "tag:yaml.org,2002:float":
        with suppress(ValueError):
            return float(node.value)
    if node.tag == "tag:yaml.org,2002:bool":
        return node.value.lower() in ("true", "yes", "on")
    return None if _is_null(node) else values.json_or_text(node.value)


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"
