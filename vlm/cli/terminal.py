"""Makes text from a model or a server safe to print to a terminal."""

# A terminal acts on the C0 and C1 control codes. Without them, the rest of an escape sequence is plain text.
_CONTROL_CODES = dict.fromkeys(code for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t")


def printable(text: str) -> str:
    """`text` without control codes, except newlines and tabs."""
    return text.translate(_CONTROL_CODES)
