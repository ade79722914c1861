"""Parse YAML into plain values, and record the location of each.

PyYAML implements YAML 1.1, where `no` is false, `010` is 8 and `1e-3` is a string. So only its syntax tree is used:
scalars stay strings until a typed field converts them, and under `params` and `tune` they follow YAML 1.2.
"""

import re
from typing import Any

import yaml

from stackrun import limits
from stackrun.errors import InputError, get_first_line

KeyPath = tuple[str | int, ...]
Locations = dict[KeyPath, str]

_KEYWORDS = {"true": True, "false": False, "none": None, ".inf": float("inf"), "-.inf": -float("inf")}
_INTEGER = re.compile(r"[-+]?\d+(_\d+)*")
_FLOAT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_TAG_PREFIX = "tag:yaml.org,2002:"


class Document:
    """Reads YAML from one source, and records each value's location in `locations`."""

    def __init__(self, source: str, locations: Locations, has_line_numbers: bool = True) -> None:
        self.source, self.locations, self.has_line_numbers = source, locations, has_line_numbers
        self.values_left = limits.CONFIG_VALUES

    def read(self, text: str | bytes, path: KeyPath = ()) -> Any:
        try:
            root = yaml.compose(text, yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            raise InputError(
                f"{self._format_location(error.problem_mark)}: not valid YAML: {_explain_syntax_error(error, text)}"
            ) from None
        except yaml.YAMLError as error:
            cause = get_first_line(error)
            raise InputError(f"{self.source}: cannot be read as text ({cause}). Save it as UTF-8.") from None
        except RecursionError:
            raise self._make_depth_error() from None
        self.locations[path] = self._format_location(root and root.start_mark)
        return None if root is None else self._read_node(root, path)

    def _format_location(self, mark: Any) -> str:
        return f"{self.source}, line {mark.line + 1}" if mark and self.has_line_numbers else self.source

    def _make_depth_error(self) -> InputError:
        return InputError(f"{self.source}: nesting is deeper than the limit of {limits.CONFIG_DEPTH} levels.")

    def _check_limits(self, depth: int) -> None:
        self.values_left -= 1
        if depth > limits.CONFIG_DEPTH:
            raise self._make_depth_error()
        if self.values_left < 0:
            raise InputError(f"{self.source}: aliases expand past the limit of {limits.CONFIG_VALUES:,} values.")

    def _read_node(self, node: yaml.Node, path: KeyPath) -> Any:
        self._check_limits(len(path))
        if not node.tag.startswith(_TAG_PREFIX) or "python/" in node.tag:
            raise InputError(f"{self._format_location(node.start_mark)}: the YAML tag {node.tag!r} is not supported.")
        if isinstance(node, yaml.SequenceNode):
            self.locations.update(
                {(*path, index): self._format_location(item.start_mark) for index, item in enumerate(node.value)}
            )
            return [self._read_node(item, (*path, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            pairs = self._read_mapping(node, len(path))
            self.locations.update(
                {(*path, name): self._format_location(key.start_mark) for name, (key, _) in pairs.items()}
            )
            return {name: self._read_node(value, (*path, name)) for name, (_, value) in pairs.items()}
        if node.tag == _TAG_PREFIX + "null":
            return None
        is_plain = isinstance(node, yaml.ScalarNode) and node.style is None
        return _parse_scalar(node.value) if is_plain and {"params", "tune"} & set(path) else node.value

    def _read_mapping(self, node: yaml.Node, depth: int) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """Return a mapping's key and value nodes by key, with `<<` merges applied."""
        if not isinstance(node, yaml.MappingNode):
            raise InputError(f"{self._format_location(node.start_mark)}: `<<` takes a mapping or a list of mappings.")
        explicit: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            self._check_limits(depth)
            location = self._format_location(key.start_mark)
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{location}: a key must be a name, not a list or a mapping.")
            if key.tag == _TAG_PREFIX + "merge":
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    merged = self._read_mapping(source, depth + 1) | merged
            elif key.value in explicit:
                first_line_number = explicit[key.value][0].start_mark.line + 1
                raise InputError(
                    f"{location}: the key {key.value!r} is given twice, first on line {first_line_number}."
                )
            else:
                explicit[key.value] = (key, value)
        return merged | explicit


def _explain_syntax_error(error: yaml.MarkedYAMLError, text: str | bytes) -> str:
    if isinstance(text, bytes) and ":\xa0".encode() in text:
        return "a no-break space follows a colon. Type a plain space there."
    if "'\\t'" in str(error.problem):
        return "a tab is used to indent. Use spaces."
    context = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
    return f"{error.problem}{context}."


def _parse_scalar(text: str) -> Any:
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else _KEYWORDS.get(text.lower(), text)


class _Dumper(yaml.SafeDumper):
    """Quotes the strings that `_parse_scalar` would convert to another type."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar(_TAG_PREFIX + "str", data, style=None if _parse_scalar(data) == data else "'")

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_str)


def to_yaml(value: Any, inline: bool = False, width: int = 110) -> str:
    flow = True if inline else None
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=flow, width=width)
