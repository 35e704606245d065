"""YAML text to plain values and back, within limits on size and depth."""

import io
import re
import sys
from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.representer import SafeRepresenter
from ruamel.yaml.resolver import VersionedResolver

from torchrec_ext.errors import UserError

MAX_BYTES = 2**22
MAX_DEPTH = 32
MAX_NODE_COUNT = 500_000

_TAG_PREFIX = "tag:yaml.org,2002:"
# The decimal numbers on which YAML 1.1 and 1.2 agree.
_NUMBER = re.compile(
    r"[-+]?(0|[1-9][0-9]*)(\.[0-9]*([eE][-+][0-9]+)?)?|\.[0-9]+|[-+]?\.inf|\.nan", re.IGNORECASE
)


class _Resolver(VersionedResolver):
    """Leaves dates and scalars such as ``010`` and ``1e5`` as strings.

    Pydantic converts them where the field is a number or a date, and a text field keeps its exact
    value. Runs and exports that were written in YAML 1.1, which doesn't quote the string ``1e5``,
    keep their meaning too.
    """

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        name = str(tag).removeprefix(_TAG_PREFIX)
        if name in ("int", "float", "timestamp", "value") and not _NUMBER.fullmatch(value):
            return self.DEFAULT_SCALAR_TAG
        return tag


class _Representer(SafeRepresenter):
    """Writes scalars on one line each, in a form that `_Resolver` gives the same type."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> ScalarNode:
        style = None if data.isprintable() and not data.startswith((":", "?")) else '"'
        return self.represent_scalar(f"{_TAG_PREFIX}str", data, style)

    def represent_float(self, data: float) -> ScalarNode:
        node = super().represent_float(data)
        node.value = re.sub(r"^(-?\d+)e", r"\1.0e", node.value)
        return node


_Representer.add_representer(str, _Representer.represent_str)
_Representer.add_representer(float, _Representer.represent_float)


def parse_yaml(text: str | bytes, source: object) -> Any:
    """Parses one YAML 1.2 document. Errors are `UserError`s that start with ``source``."""
    if len(text) > MAX_BYTES:
        raise UserError(f"{source} exceeds the limit of {MAX_BYTES:,} bytes for YAML")
    # The parser is slow, so the punctuation that separates values is counted first.
    data = text.encode(errors="replace") if isinstance(text, str) else text
    if max(data.count(b","), data.count(b"- "), 2 * data.count(b": ")) > MAX_NODE_COUNT:
        raise _make_size_error(source)
    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver, yaml.max_depth = _Resolver, MAX_DEPTH
    try:
        root = yaml.compose(text)
        if root is None:
            return None
        for node in _iterate_nodes(root, source):
            _check_unique_keys(node)
        return yaml.constructor.construct_document(root)
    except UserError:
        raise
    except MaxDepthExceededError:
        raise _make_depth_error(source) from None
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError) as error:
        # ruamel.yaml raises the built-in ones for explicit tags and directives, as in `!!int a`.
        raise UserError(f"{source} is not valid YAML: {_describe_error(error)}") from None


def format_yaml(value: Any, *, inline: bool = False) -> str:
    """Returns YAML that `parse_yaml` reads as ``value``, on a single line if ``inline``."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer, yaml.default_flow_style, yaml.width = _Representer, inline, sys.maxsize
    yaml.representer.sort_base_mapping_type_on_output = False
    stream = io.StringIO()
    # A scalar at the top level would get a document end marker.
    yaml.dump({"key": value} if inline else value, stream)
    text = stream.getvalue()
    return text.removeprefix("{key: ").removesuffix("}\n") if inline else text


def _iterate_nodes(root: Node, source: object) -> Iterator[Node]:
    """Yields the nodes breadth first, with aliases expanded, and enforces the limits on them."""
    nodes, node_count = [root], 1
    for _ in range(MAX_DEPTH):
        children: list[Node] = []
        for node in nodes:
            yield node
            if isinstance(node, MappingNode):
                children.extend(child for pair in node.value for child in pair)
            elif not isinstance(node, ScalarNode):
                children.extend(node.value)
            if node_count + len(children) > MAX_NODE_COUNT:
                raise _make_size_error(source)
        nodes, node_count = children, node_count + len(children)
    if nodes:
        raise _make_depth_error(source)


def _check_unique_keys(node: Node) -> None:
    # ruamel.yaml's own check skips a mapping that has a merge key.
    names = set()
    for key, _ in node.value if isinstance(node, MappingNode) else ():
        if isinstance(key, ScalarNode):
            if key.value in names:
                problem = f"duplicate key {key.value!r}"
                raise MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            names.add(key.value)


def _make_size_error(source: object) -> UserError:
    return UserError(
        f"{source} exceeds the limit of {MAX_NODE_COUNT:,} YAML values, "
        "counting each use of an alias"
    )


def _make_depth_error(source: object) -> UserError:
    return UserError(f"{source} exceeds the limit of {MAX_DEPTH} levels of YAML nesting")


def _describe_error(error: Exception) -> str:
    if isinstance(error, MarkedYAMLError) and error.problem_mark:
        mark = error.problem_mark
        return f"line {mark.line + 1}, column {mark.column + 1}: {error.problem}"
    return " ".join(str(error).split())
