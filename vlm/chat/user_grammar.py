"""A client's Lark or GBNF grammar as one rule, which can write text and nothing else."""

import re

_GBNF = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)
_STRINGS_REGEXES_AND_COMMENTS = re.compile(r'"(?:\\.|[^"\\])*+"|(?:#|//)[^\n]*+|/(?:\\.|[^/\\])++/', re.DOTALL)
_REFUSED = {
    r"<": "it names a token with <...>, and may describe only text",
    r"~": "~ is not supported, as it also matches bytes that are not text",
    r"%llguidance(?!\s*\{\s*\})": "%llguidance options are not supported",
    r"\b(?:temperature|max_tokens|stop)\s*=": "the rule attributes temperature, max_tokens and stop are not supported",
}


def grammar_rule(grammar: str) -> str:
    """The right side of a Lark rule, or a ValueError that says why there is none."""
    if _GBNF.search(grammar):
        from llguidance.gbnf_to_lark import gbnf_to_lark

        try:
            grammar = gbnf_to_lark(grammar)
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        except Exception as error:  # the converter raises bare Exceptions
            raise ValueError(f"it is not valid GBNF: {error}") from None
    syntax = _STRINGS_REGEXES_AND_COMMENTS.sub("_", grammar)
    for pattern, cause in _REFUSED.items():
        if re.search(pattern, syntax):
            raise ValueError(cause)
    depth = 0
    for brace in re.findall("[{}]", syntax):
        if (depth := depth + (1 if brace == "{" else -1)) < 0:  # it would close the block below
            raise ValueError("it has a } that closes nothing")
    return f"%lark {{ {grammar}\n}}"
