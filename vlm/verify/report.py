"""What was measured, and how it is shown."""

from dataclasses import dataclass, field
from typing import Any

STAGES = ("prompt ids", "pixels", "image embeddings", "logits")
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Gap:
    size: float  # infinite where shapes differ or a value is not finite
    detail: str


@dataclass(frozen=True)
class Stage:
    name: str
    status: str  # ok, differs or skipped
    detail: str
    difference: float | None = None
    tolerance: float | None = None


@dataclass
class Report:
    model: str
    reference: str
    stages: list[Stage] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def first_difference(self) -> str | None:
        return next((stage.name for stage in self.stages if stage.status == "differs"), None)

    def add(self, name: str, gaps: dict[str, Gap], tolerance: float) -> None:
        """A stage is as good as its worst prompt."""
        if not gaps:
            self.stages.append(Stage(name, "skipped", "no prompt has an image"))
            return
        case, gap = max(gaps.items(), key=lambda item: item[1].size)
        status = "ok" if gap.size <= tolerance else "differs"
        self.stages.append(Stage(name, status, f"{case}: {gap.detail}" if gap.size else "equal", gap.size, tolerance))

    def skip_the_rest(self) -> None:
        self.stages += [Stage(name, "skipped", "its inputs differ") for name in STAGES[len(self.stages) :]]

    def text(self) -> str:
        lines = [*self.notes, f"{'Stage':<18}{'Difference':>10}{'Tolerance':>11}  {'Result':<9}Worst prompt"]
        for stage in self.stages:
            difference, tolerance = ("-" if n is None else f"{n:.3g}" for n in (stage.difference, stage.tolerance))
            lines.append(f"{stage.name:<18}{difference:>10}{tolerance:>11}  {stage.status:<9}{stage.detail}")
        return "\n".join(lines)

    def as_json(self) -> dict[str, Any]:
        # JSON has no infinity.
        stages = [vars(s) | ({"difference": None} if s.difference == float("inf") else {}) for s in self.stages]
        outcome = {"first_difference": self.first_difference, "stages": stages}
        return {"format_version": _FORMAT_VERSION} | vars(self) | outcome
