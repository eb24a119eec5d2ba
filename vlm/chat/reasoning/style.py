"""How a checkpoint thinks, and so what a request's options do to its prompt and how its reply will begin."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from vlm.chat.messages import Message
from vlm.chat.reasoning.options import EFFORTS, VARIABLES, ThinkingOptions
from vlm.chat.reasoning.syntax import Syntax
from vlm.errors import RequestError

_EFFORT_BUDGETS = {"minimal": 128, "low": 1024}  # for a model that is not told its effort
# A model that does not think accepts these: they ask for no more than OpenAI's default, which clients send unasked.
_MODEST_EFFORTS = ("minimal", "low", "medium")


class ThinkingPlan(NamedTuple):
    """A reply that may begin with reasoning."""

    syntax: Syntax
    opened: bool  # by the prompt
    expected: bool = True  # otherwise the model is not known to think, and a forced reply leaves it no room to
    continued: bool = False  # the prompt holds some of the reasoning
    budget: int | None = None


@dataclass(frozen=True)
class ThinkingStyle:
    syntax: Syntax | None = None
    known: bool = False  # that the model thinks; its template may only be able to show reasoning in the history
    has_switch: bool = False  # whether its prompt follows enable_thinking
    efforts: Sequence[str] = ()  # the values of reasoning_effort that its prompt follows
    on_by_default: bool = True

    @classmethod
    def probed(
        cls, syntax: Syntax | None, named: bool, source: str, prompt: Callable[[dict[str, Any]], str | None]
    ) -> "ThinkingStyle":
        """A template's style. `prompt` renders a first question with some variables, or fails and gives None."""
        reads_switch, reads_effort = "enable_thinking" in source, "reasoning_effort" in source
        if not (syntax or reads_switch or reads_effort):
            return cls()
        usual = prompt({})
        on, off = (prompt({"enable_thinking": value}) if reads_switch else usual for value in (True, False))
        by_effort = {
            effort: text for effort in EFFORTS if reads_effort and (text := prompt({"reasoning_effort": effort}))
        }
        efforts = tuple(by_effort) if len(set(by_effort.values())) > 1 else ()
        shown = syntax is not None and syntax.opener.strip() in (usual or "")
        known = named or shown or on != off or bool(efforts)
        is_off = usual == off if on != off else bool(efforts) and usual == by_effort.get("none")
        return cls(syntax, known, on != off, efforts, not is_off)

    def variables(
        self, options: ThinkingOptions, messages: Sequence[Message], given: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The template's variables, with the options in the form that it reads. Refuses what the model cannot do."""
        variables, (on, effort, param) = dict(given), options
        if on is None:
            return variables
        # Variables are the template's own business, and clients send enable_thinking to any model.
        if on and param != VARIABLES and effort not in (None, *_MODEST_EFFORTS) and not self._thinks(messages):
            raise RequestError.about(param, "asks for thinking, but this model is not known to think")
        if self.has_switch:
            variables["enable_thinking"] = on
        if self.efforts and not (effort and param == VARIABLES):
            variables.pop("reasoning_effort", None)
            if level := self._level(options, given.get("reasoning_effort")):
                variables["reasoning_effort"] = level
        return variables

    def _level(self, options: ThinkingOptions, usual: object) -> str | None:
        """The effort to tell the model of, or None for its default."""
        if not options.on:
            return "none" if "none" in self.efforts else None
        if options.effort in self.efforts:
            return options.effort
        if options.effort not in (None, "medium"):
            raise RequestError.about(options.param, f"must be one of {', '.join(self.efforts)} for this model")
        levels = [level for level in self.efforts if level != "none"]
        if usual in levels:
            return str(usual)
        if self.on_by_default or self.has_switch or not levels:
            return None
        return "high" if "high" in levels else levels[-1]

    def plan(
        self, prompt: str, options: ThinkingOptions, messages: Sequence[Message]
    ) -> tuple[str, ThinkingPlan | None]:
        """For a prompt that opens the assistant's turn: the prompt to use, and how the reply may think."""
        if (syntax := self.syntax) is None or (ending := prompt.rstrip()).endswith(syntax.closer):
            return prompt, None
        opened = ending.endswith(opener := syntax.opener.rstrip())
        thinks = self._thinks(messages)
        if options.on is False and (opened or (thinks and not self.has_switch and "none" not in self.efforts)):
            return (ending.removesuffix(opener) if opened else prompt) + syntax.opening + syntax.closing, None
        on = self.on_by_default if options.on is None else options.on
        return prompt, ThinkingPlan(syntax, opened, opened or (on and thinks), budget=self._budget(options))

    def continuing(self, options: ThinkingOptions) -> ThinkingPlan | None:
        """For a prompt that ends in the middle of the reasoning."""
        return self.syntax and ThinkingPlan(self.syntax, True, continued=True, budget=self._budget(options))

    def _thinks(self, messages: Sequence[Message]) -> bool:
        return self.known or (self.syntax is not None and any(message.thoughts for message in messages))

    def _budget(self, options: ThinkingOptions) -> int | None:
        return None if self.efforts else _EFFORT_BUDGETS.get(options.effort or "")
