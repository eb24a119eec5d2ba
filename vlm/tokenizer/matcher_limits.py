"""How much work llguidance may do for one grammar. The process that checks grammars and the engine must agree."""

from typing import Any

# For each limit: llguidance's default, what a character of the grammar earns, and the most. The defaults suit a few
# hundred tools or properties. The two step limits bound one mask, at about 70 ms and 50 ms by llguidance's own figures.
_LIMITS = {
    "initial_lexer_fuel": (1_000_000, 100, 100_000_000),
    "max_items_in_row": (2_000, 1, 10_000),
    "step_lexer_fuel": (200_000, 10, 1_000_000),
    "step_max_items": (50_000, 25, 1_000_000),
}


def matcher_limits(grammar: str) -> dict[str, Any]:
    """Arguments of `LLParserLimits`. They grow with the grammar, so a short but costly one is still cut off early."""
    return {name: min(max(least, rate * len(grammar)), most) for name, (least, rate, most) in _LIMITS.items()}
