"""YAML without its traps: no alias bombs, no silent duplicates, and `010`, `1:30` and `no` stay text."""

import math
import re
from typing import Any, ClassVar

import yaml

from gradhooks.config.limits import MAX_DEPTH, MAX_VALUES, TOO_DEEP, TOO_MANY, syntax_error

_AS_LAYOUT = {"\t": " ", "\xa0": " "}
_AS_TEXT = dict.fromkeys("\x85\u2028\u2029", "\ufffd")  # PyYAML would take these for line ends


class _BlankLoader(yaml.SafeLoader):
    """Takes a tab or a no-break space for a space, but leaves quoted and block scalars as they are written.

    The scanner finds its way with `peek` and copies text with `prefix`, so the document is never rewritten.
    """

    def __init__(self, text: str) -> None:
        super().__init__(text)
        indents = re.findall(r"^([ \xa0]+)[^\s#]", text, re.MULTILINE)
        self._tab = min(map(len, indents), default=4)  # among lines indented by spaces, a tab is one level
        self._text_from: float = math.inf  # the column where layout ends and a scalar's own text begins

    def peek(self, index: int = 0) -> str:
        char = self.buffer[self.pointer + index]
        return (_AS_LAYOUT if self.column < self._text_from else _AS_TEXT).get(char, char)

    def prefix(self, length: int = 1) -> str:
        text = self.buffer[self.pointer : self.pointer + length]
        return text.translate(str.maketrans(_AS_LAYOUT)) if self.column < self._text_from else text

    def forward(self, length: int = 1) -> None:
        for char in self.buffer[self.pointer : self.pointer + length]:
            self.pointer += 1
            self.index += 1
            if self.column >= self._text_from and char in _AS_TEXT:
                self.column += 1
            elif char in "\r\n\x85\u2028\u2029":
                self.line, self.column = self.line + 1, 0
            else:
                self.column += self._tab - self.column % self._tab if char == "\t" else 1

    def fetch_more_tokens(self) -> None:
        self._text_from = math.inf
        super().fetch_more_tokens()

    def scan_flow_scalar(self, style: str) -> Any:
        self._text_from = 0
        return super().scan_flow_scalar(style)

    def scan_block_scalar_indentation(self) -> tuple[list[str], int, Any]:
        """Past the parent's column, a tab or a no-break space indents only a line that it began to indent."""
        parent = max(self.indent, 0)
        breaks, indent, indenting = [], 0, {" "}
        while (char := self.buffer[self.pointer]) in {"\n", *indenting} or (
            char in _AS_LAYOUT and self.column <= parent
        ):
            self.forward()
            if char == "\n":
                breaks.append(char)
                indenting = {" "}
            else:
                indenting.add(char)
                indent = max(indent, self.column)
        self._text_from = max(indent, parent + 1)
        return breaks, indent, self.get_mark()

    def scan_block_scalar_breaks(self, indent: int) -> Any:
        self._text_from = indent
        found = super().scan_block_scalar_breaks(indent)
        self.column = min(self.column, indent)  # a tab may reach past it
        return found


class _Loader(_BlankLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem="this key is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return node


class _Dumper(yaml.SafeDumper):
    """Quotes any text that either PyYAML or `_Loader` would take for something else."""


for _tag, _pattern in {
    "null": r"~|null|",
    "bool": r"true|false",
    "int": r"[-+]?(0|[1-9][0-9]*)",
    "float": r"[-+]?(0|[1-9][0-9]*)(\.[0-9]*(e[-+]?[0-9]+)?|e[-+]?[0-9]+)",
    "merge": r"<<",
}.items():
    for _class in (_Loader, _Dumper):
        _class.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$", re.I), None)


def format_yaml(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False)


def parse_yaml(text: str) -> Any:
    """The data of one YAML document, or a `ValueError` that names the line."""
    try:
        _check_expansion(text)
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "; put a pattern that starts with * in quotes" if "alias" in str(error) else ""
        raise syntax_error("YAML", text, line, f"{error.problem}{hint}") from None
    except (yaml.YAMLError, LookupError, AttributeError) as error:  # the last two: a tag that does not fit
        raise ValueError(f"it is not valid YAML: {str(error).splitlines()[0]}.") from None
    if len(documents) > 1:
        raise ValueError("it holds several YAML documents. Remove the --- between them.")
    return documents[0] if documents else None


def _check_expansion(text: str) -> None:
    """Count the values as if every alias were written out, before anything is built."""
    count = 0
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = count - start
        elif isinstance(event, yaml.AliasEvent):
            count += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            count += 1
        if len(opened) > MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        if count > 2 * MAX_VALUES:  # keys are counted too
            raise ValueError(TOO_MANY)
