"""Phrases for messages, in which the user's own text stays plain text."""


def printable(text: str) -> str:
    """Spells out line breaks, terminal escapes and invisible characters."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def quoted(text: str) -> str:
    return f"'{shortened(text, 40)}'"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def compact(number: float) -> str:
    """A number as people type it: -1e9, not -1e+09."""
    digits, _, exponent = f"{number:g}".partition("e")
    return f"{digits}e{int(exponent)}" if exponent else digits


def size(rows: int, columns: int) -> str:
    return f"{counted(rows, 'row')} of {counted(columns, 'number')}"
