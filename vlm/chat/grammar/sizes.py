"""Limits on the size of what becomes a grammar. They are checked before any work that grows with it."""

from typing import NamedTuple

MAX_CHARACTERS = 100_000  # of one schema, regex, grammar or list of choices


class Size(NamedTuple):
    values: int
    characters: int  # of its keys, strings and numbers


def size_of(value: object, most_values: int) -> Size:
    """The size of a JSON value. Counting stops once there are more than `most_values`."""
    values, characters, unvisited = 1, 0, [value]
    while unvisited:
        item = unvisited.pop()
        if isinstance(item, dict | list | tuple):
            if (values := values + len(item)) > most_values:
                break
            unvisited += [*item, *item.values()] if isinstance(item, dict) else item
        elif isinstance(item, str):
            characters += len(item)
        elif isinstance(item, int):
            characters += item.bit_length() * 3 // 10
    return Size(values, characters)


def check_size(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"it has {len(text)} characters, and the limit is {MAX_CHARACTERS}")


def check_size_of_value(value: object) -> None:
    """Refuse a value that is plainly too large, without writing it out."""
    if sum(size_of(value, MAX_CHARACTERS)) > MAX_CHARACTERS:
        raise ValueError(f"it has too many characters: the limit is {MAX_CHARACTERS}")
