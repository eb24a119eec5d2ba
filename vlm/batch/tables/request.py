"""What every row of a table asks: the prompt template, the sampling settings and the reply's schema."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from vlm.batch.tables.table import find_column
from vlm.chat.grammar.structured import text_rule
from vlm.errors import ConfigError, RequestError
from vlm.sampling_params import SamplingParams, StructuredOutputsParams
from vlm.user_files import read_text

Schema = Mapping[str, Any] | str | Path | type
Sampling = SamplingParams | Mapping[str, Any]
# A model's generation config may have its own defaults for these.
_MODEL_MAY_SET = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
_TOKEN = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
_HINT = "; write {{ and }} for literal braces"
_KEYWORDS = {"type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref", "pattern"}
_JSON_HINTS = {
    "[“”\xa0]": "use straight quotes and plain spaces",
    r",\s*[}\]]": "remove the comma before a closing bracket",
    r"(?m)(^|\s)(//|/\*|# )": "JSON has no comments",
}
_EXAMPLE = '{"type": "object", "properties": {"animal": {"type": "string"}}, "required": ["animal"]}'


class Template:
    """A prompt in which `{name}` stands for a row's cell. A `Path` is read from that file."""

    def __init__(self, text: str | Path, what: str) -> None:
        self.text = read_text(text).strip() if isinstance(text, Path) else text
        if not isinstance(self.text, str) or not self.text.strip():
            raise ConfigError(f"the {what} must be text, and not empty")
        self._what = what
        self.names = [match[1] for match in _TOKEN.finditer(self.text) if match[1] is not None]

    def bind(self, columns: Sequence[str]) -> list[str | int]:
        """Literal text, and the numbers of the columns that go between."""
        pieces: list[str | int] = []
        end = 0
        for match in _TOKEN.finditer(self.text):
            pieces.append(self.text[end : match.start()])
            end = match.end()
            if match[1] is not None:
                pieces.append(find_column(match[1], columns, f"the {self._what}", _HINT))
            elif len(match[0]) == 2:
                pieces.append(match[0][0])
            else:
                raise ConfigError(f"the {self._what} has a lone {match[0]} at character {end}{_HINT}")
        return [*pieces, self.text[end:]]


def request_fields(sampling: Sampling | None, schema: Schema | None) -> dict[str, Any]:
    """The fields of the request body that are the same for every row."""
    if isinstance(sampling, SamplingParams):
        given = msgspec.structs.asdict(sampling)
    elif isinstance(sampling, Mapping | None):
        given = {"temperature": 0.0, **(sampling or {})}
    else:
        raise ConfigError(f"sampling_params must be SamplingParams or a dict, not {type(sampling).__name__}")
    try:
        params = SamplingParams(**given)
        constraint = params.structured_outputs
        if schema is not None:
            if constraint is not None:
                raise ConfigError("give a schema or structured_outputs in sampling_params, not both")
            constraint = StructuredOutputsParams(json=_load_schema(schema))
        elif constraint is not None and constraint.json is not None:
            constraint = msgspec.structs.replace(constraint, json=_load_schema(constraint.json))
        if constraint is not None:
            text_rule(constraint)  # refuse a bad one now, rather than once for each row
        values = msgspec.structs.asdict(params)
        values["structured_outputs"] = constraint
        params = SamplingParams(**values)  # built anew, so that the constraint is checked against the rest
        fields = msgspec.json.decode(msgspec.json.encode(params))
    except RequestError as error:
        raise ConfigError(str(error)) from None
    except (TypeError, UnicodeError) as error:
        raise ConfigError(f"sampling_params: {error}") from None
    for name in ("n", "logprobs", "prompt_logprobs"):
        if name in fields:
            raise ConfigError(f"a table has one reply for each row and no room for {name}; use a JSONL input")
    if "prediction" in fields:
        if not isinstance(params.prediction, str):
            raise ConfigError("a table's prediction must be text, not token ids")
        fields["prediction"] = {"type": "content", "content": params.prediction}
    # A value that was asked for is sent even if it is the usual one, or the model's own default would replace it.
    return {name: getattr(params, name) for name in _MODEL_MAY_SET if name in given} | fields


def _load_schema(schema: Schema) -> dict[str, Any]:
    """From a mapping, JSON text, the path of a file, or a Pydantic class."""
    value: Any = schema
    where = "the schema"
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        try:
            value = schema.model_json_schema()
        except Exception as error:  # Pydantic's own, or those of the class's hooks
            raise ConfigError(f"{schema.__name__} has no JSON schema: {error}") from error
    elif isinstance(schema, str | Path):
        if isinstance(schema, Path) or not schema.lstrip().startswith(("{", "[")):
            value, where = read_text(Path(schema)), f"the schema file {schema}"
        value = _parse_json(value, where)
    for wrapper in ("json_schema", "schema"):  # as copied from a request's response_format
        if isinstance(value, Mapping) and "properties" not in value and isinstance(value.get(wrapper), Mapping):
            value = value[wrapper]
    if not isinstance(value, Mapping) or not _KEYWORDS & value.keys():
        raise ConfigError(f"{where} is not a JSON schema, such as {_EXAMPLE}")
    return dict(value)


def _parse_json(text: str, where: str) -> Any:
    text = re.sub(r"(?m)^```\w*[ \t]*$", "", text)  # as pasted from a chat or a web page
    if not text.strip():
        raise ConfigError(f"{where} is empty")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        hint = next((f"; {advice}" for pattern, advice in _JSON_HINTS.items() if re.search(pattern, text)), "")
        raise ConfigError(f"{where} is not valid JSON: {error}{hint}") from None
    except (RecursionError, ValueError):
        raise ConfigError(f"{where} is nested too deeply, or holds a number that is too long") from None
