"""`structured_outputs` as a grammar rule."""

from vlm.errors import RequestError
from vlm.sampling_params import StructuredOutputsParams


def text_rule(constraint: StructuredOutputsParams) -> str:
    """The right side of a Lark rule."""
    raise RequestError("structured_outputs is not supported", "structured_outputs")


def parsed(constraint: StructuredOutputsParams, text: str) -> object:
    """A whole reply as an instance of the Pydantic class that was its schema, if there was one."""
    return None
