"""Text that a terminal shows and does not obey. Names, paths and peers' messages may hold anything."""


def escaped(text: str) -> str:
    """`text` on one line, with each control character or lone surrogate written as its escape."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def escaped_lines(text: str) -> str:
    """Like `escaped`, for a message that may have several lines."""
    return "\n".join(map(escaped, text.split("\n")))
