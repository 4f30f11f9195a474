"""The limits that hold for a config file of any format, and the errors that the parsers share."""

import re

MAX_BYTES = 256 << 10
MAX_DEPTH = 16
MAX_VALUES = 20_000
TOO_DEEP = f"it nests deeper than the limit of {MAX_DEPTH} levels."
TOO_MANY = f"it holds more than the limit of {MAX_VALUES:,} values."


def syntax_error(language: str, text: str, line: int, reason: str) -> ValueError:
    lines = text.split("\n")
    source = lines[min(line, len(lines)) - 1].strip()
    shown = "".join(c if c.isprintable() else " " for c in source[:100])
    hint = " Use straight quotes." if re.search("[\u2018\u2019\u201c\u201d]", source) else ""
    return ValueError(f"line {line} is not valid {language}: {reason}.{hint}\n    {shown}".rstrip())
