"""Reads a YAML settings file. Its keys are the flags' names, with hyphens or underscores."""

from pathlib import Path
from typing import Any

import yaml
from yaml.reader import ReaderError

from chiasm.settings import checked
from chiasm_engine.errors import StartupError


def read_settings_file(path: Path) -> dict[str, Any]:
    try:
        # Given bytes, the loader follows a byte-order mark.
        loader = yaml.SafeLoader(data := path.read_bytes())
        return _read_entries(loader, path)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise StartupError(f"{path}, line {line}: {error.problem}") from error
    except ReaderError as error:
        # Its position counts characters if the text could be decoded, and bytes if not.
        if error.encoding == "unicode":
            encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8"
            before, cause = data.decode(encoding)[: error.position], "it holds a control character"
        else:
            before = data[: error.position].decode(error.encoding, "replace")
            cause = "it is not UTF-8 or UTF-16 text"
        line = before.count("\n") + 1
        raise StartupError(f"{path}, line {line}: {cause}") from error


def _read_entries(loader: yaml.SafeLoader, path: Path) -> dict[str, Any]:
    if (root := loader.get_single_node()) is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise StartupError(f"{path} must hold lines of the form `setting: value`")
    values: dict[str, Any] = {}
    for key, node in root.value:
        name = str(key.value).replace("-", "_")
        try:
            if name in values:
                raise StartupError("it is set twice")
            values[name] = _value(name, node, loader)
        except (StartupError, ValueError) as error:
            line = key.start_mark.line + 1
            raise StartupError(f"{path}, line {line}: {key.value!r}: {error}") from error
    return values


def _value(name: str, node: yaml.Node, loader: yaml.SafeLoader) -> Any:
    # YAML would turn a revision such as 1.10 or 0123 into another number, so the setting's own
    # type decides what such text means.
    guessed = node.tag.endswith((":int", ":float", ":timestamp"))
    return checked(name, node.value if guessed else loader.construct_object(node, deep=True))
