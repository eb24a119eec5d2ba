"""A choice of pages, written as in a print dialog: `1-3,7`, or `5-` for the fifth to the last."""

import re
from dataclasses import dataclass
from numbers import Integral
from typing import Self

from vlm.errors import RequestError, counted, excerpt

MAX_PAGES = 100_000  # in one file
_MAX_LENGTH = 1024
_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(?:([-–])\s*([0-9]{1,9})?\s*)?")


@dataclass(frozen=True)
class PageSelection:
    ranges: tuple[tuple[int, int | None], ...]  # first and last; None is the file's last

    @classmethod
    def parse(cls, given: object, param: str = "pages") -> Self:
        text = str(given) if isinstance(given, Integral) and abs(int(given)) < 10**9 else given
        if isinstance(text, str):
            if len(text) > _MAX_LENGTH:
                raise RequestError.about(param, f"must be page numbers from 1, in at most {_MAX_LENGTH} characters")
            matches = [_RANGE.fullmatch(part) for part in text.split(",")]
            ranges = [(int(m[1]), int(m[3]) if m[3] else None if m[2] else int(m[1])) for m in matches if m]
            if len(ranges) == len(matches) and all(
                first >= 1 and (last is None or first <= last) for first, last in ranges
            ):
                return cls(tuple(ranges))
        raise RequestError.about(param, f"must be page numbers from 1, such as 3 or '1-3,7', not {excerpt(given)}")

    def within(self, count: int) -> list[int]:
        """The selected pages of a file that has `count`, in the file's order."""
        numbers: list[int] = []
        for first, last in sorted(self.ranges, key=lambda each: each[0]):
            numbers += range(max(first, numbers[-1] + 1 if numbers else 1), min(last or count, count) + 1)
        return numbers

    def __str__(self) -> str:
        return ",".join(str(first) if first == last else f"{first}-{last or ''}" for first, last in self.ranges)


def selected(selection: str | None, count: int) -> list[int]:
    """The pages to show of a file that has `count`. There is at least one."""
    if count > MAX_PAGES:
        raise RequestError(f"the file has more than {MAX_PAGES} pages")
    numbers = PageSelection.parse(selection or "1-").within(count)
    if not numbers:
        raise RequestError(f"pages is {excerpt(selection)}, but the file has {counted(count, 'page')}")
    return numbers
