"""YAML without its traps: no alias bombs, no silent duplicates, and `010`, `1:30` and `no` stay text."""

import re
from typing import Any, ClassVar

import yaml

from gradhooks.config.files import MAX_DEPTH, MAX_VALUES, TOO_DEEP, TOO_MANY, syntax_error


class _Loader(yaml.SafeLoader):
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
    indents = re.findall(r"^([ \t]+)[^\s#]", text, re.MULTILINE)
    spaces = [len(indent) for indent in indents if "\t" not in indent]
    text = text.expandtabs(min(spaces, default=4))  # among lines indented by spaces, a tab is one level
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
