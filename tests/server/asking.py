"""Requests for the shared server."""

import base64
import io

from tests.support.photos import photo

WEATHER_SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 30},
        "unit": {"type": "string", "enum": ["celsius", "fahrenheit"]},
    },
    "required": ["city", "unit"],
    "additionalProperties": False,
}
WEATHER_CALL = {
    "tools": [{"type": "function", "function": {"name": "get_current_weather", "parameters": WEATHER_SCHEMA}}],
    "tool_choice": {"type": "function", "function": {"name": "get_current_weather"}},
}
# Fills the context 128 times, one after another: a request behind this one times out unless it is aborted.
ENDLESS = {"n": 128, "max_tokens": None, "extra_body": {"ignore_eos": True}}


def png(name):
    encoded = io.BytesIO()
    photo(name).save(encoded, "PNG")
    return encoded.getvalue()


def question(text, *images):
    urls = ["data:image/png;base64," + base64.b64encode(image).decode() for image in images]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def ask(client, messages=None, **fields):
    fields = {"model": "tiny", "max_tokens": 8} | fields
    return client.chat.completions.create(messages=messages or question("Hello"), **fields)
