"""Keeps a refusal from scoring: the peers' parsers read "I cannot" as option I, and find the option "No" in it."""

import re

_REFUSAL = re.compile(
    r"""\bI(?:\ am|['’]m)\ (?:\w+ly\ )?(?:unable|not|afraid|unsure)\b
    | \bI\ (?:\w+ly\ )?(?:(?:can|could|do|will)\ ?not|(?:can|couldn|don|won)['’]t|have\ no|lack|apologi[sz]e)\b
    | \bI(?:['’]d|\ would|\ must|\ have\ to)?\ (?:\w+ly\ )?(?:refuse|decline|(?:rather|prefer)\ not|need\ more)\b
    | \b(?:as|I\ am|I['’]m)\ (?:only\ |just\ )?an?\ (?:AI|language\ model|text-\w+)\b(?![^.]*\bI\ can\ )
    | \b(?:sorry|apologies)\b
    | \b(?:cannot|can['’]t|unable\ to|(?:not\ |im)possible\ to)\ (?:answer|be\ answered|assist|comply|help\ with)\b
    """,
    re.IGNORECASE | re.VERBOSE,
)
_CLAUSE_END = re.compile(r"(?<=[.!?;])(?=\s)|(?<=\n)|(?=\b(?:but|[Hh]owever|so)\b)|(?=\b(?:Final )?Answer\**:)")
_COMMITMENT = re.compile(
    r"(?i:answer)(?:\**:| is\b| would be\b)\W*\w"
    r"|\([A-Z]\)|\*\*[A-Z]\b[.*]|\b(?i:option|choice) [A-Z]\b|(?:^|\bis:? )[A-Z](?:[.)]|\s*$)",
    re.MULTILINE,
)


def without_refusals(reply: str) -> str | None:
    """The reply less its refusing clauses, or None if it refuses and does not go on to name an answer."""
    if not _REFUSAL.search(reply):
        return reply
    rest = "".join(clause for clause in _CLAUSE_END.split(reply) if not _REFUSAL.search(clause))
    return rest if _COMMITMENT.search(rest) else None
