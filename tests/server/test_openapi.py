"""The document against the real server. FUZZ_EXAMPLES=500 makes a longer run, with fresh random choices."""

import html
import json
import math
import os
import re
import shutil
import subprocess

import httpx
import hypothesis
import jsonschema
import msgspec
import pytest
import schemathesis
from playwright.sync_api import sync_playwright
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from tests.server.asking import WEATHER_CALL, png, question
from vlm import RequestError, SamplingParams
from vlm.protocol.chat import ChatRequest
from vlm.protocol.completions import CompletionRequest
from vlm.protocol.sampling import SAMPLING_FIELDS
from vlm.server.schemas import SCHEMAS, ref

pytestmark = pytest.mark.slow

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 0))
CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]
BOUNDED = [
    *("n", "temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("max_tokens", "min_tokens", "prompt_logprobs", "repeat_penalty", "repeat_last_n", "no_repeat_ngram_size"),
]
WORK = ["/v1/chat/completions", "/v1/completions", "/tokenize", "/detokenize"]
WORK += ["/v1/responses", "/v1/responses/input_tokens", "/v1/messages", "/v1/messages/count_tokens"]


@pytest.fixture(scope="module")
def api(server):
    api = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
    api.validate()
    return api


@pytest.mark.parametrize("path", ["/v1/models", "/health", "/live", "/ready", "/version", "/metrics"])
def test_routes_without_input(api, path):
    api[path]["GET"].Case().call_and_validate(checks=CHECKS)


@pytest.mark.parametrize(("name", "status"), [("tiny", 200), ("other", 404)])
def test_one_model(api, name, status):
    case = api["/v1/models/{model}"]["GET"].Case(path_parameters={"model": name})
    assert case.call_and_validate(checks=CHECKS).status_code == status


def test_a_stored_response(server, api):
    stored = httpx.post(f"{server.url}/v1/responses", json={"input": "Hi", "max_output_tokens": 1}).json()
    operations = api["/v1/responses/{response_id}"]
    for method, status in (("GET", 200), ("DELETE", 200), ("GET", 404), ("DELETE", 404)):
        case = operations[method].Case(path_parameters={"response_id": stored["id"]})
        assert case.call_and_validate(checks=CHECKS).status_code == status


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode), ids=lambda mode: mode.value)
@pytest.mark.parametrize("path", WORK)
def test_schemathesis(api, path, mode):
    @hypothesis.given(api[path]["POST"].as_strategy(generation_mode=mode))
    @hypothesis.settings(
        max_examples=EXAMPLES or 10,
        derandomize=not EXAMPLES,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    def check(case):
        if isinstance(body := case.body, dict):
            # Or most requests would end at the model's name, and the others run for minutes.
            if isinstance(body.get("model"), str):
                body["model"] = "tiny"
            for name in ("max_tokens", "max_completion_tokens", "max_output_tokens", "n"):
                if type(body.get(name)) is int and 2 < body[name] <= (math.inf if "messages" in path else 2048):
                    body[name] = 2
            if body.get(limit := "max_output_tokens" if "responses" in path else "max_tokens") is None:
                body[limit] = 2
        case.call_and_validate(checks=CHECKS, timeout=60)

    check()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("chat", [False, True])
def test_the_fullest_replies_fit_the_document(server, api, chat, stream):
    body = {"max_tokens": 24, "return_token_ids": True, "stream": stream}
    if chat:
        body |= {"messages": question("Hi", png("chelsea")), "logprobs": True, "top_logprobs": 1, **WEATHER_CALL}
    else:
        body |= {"prompt": ["a", "b"], "echo": True, "logprobs": 1}
    usage = {"include_usage": True, "continuous_usage_stats": True}
    body |= {"stream_options": usage} if stream else {"prompt_logprobs": 1}
    response = api[WORK[0 if chat else 1]]["POST"].Case(body=body).call_and_validate(checks=CHECKS)
    assert response.status_code == 200
    if stream:
        schema = ref("ChatChunk" if chat else "Completion") | {"components": {"schemas": SCHEMAS}}
        for event in response.content.split(b"\n\n")[:-2]:
            jsonschema.Draft202012Validator(schema).validate(json.loads(event.removeprefix(b"data: ")))


@pytest.mark.parametrize("request_type", [ChatRequest, CompletionRequest])
def test_every_field_is_documented(request_type):
    fields = {*request_type.__struct_fields__, *SAMPLING_FIELDS} - {"sampling", "constraint_field"}
    assert fields <= SCHEMAS[request_type.__name__]["properties"].keys()


def alternatives(schema):
    return [option for option in schema.get("anyOf", [schema]) if option.get("type") != "null"]


@pytest.mark.parametrize("request_type", [ChatRequest, CompletionRequest])
def test_types_bounds_and_defaults_are_those_of_the_request_types(request_type):
    def kinds(schema):
        return {(each.get("type", "object"), each.get("minimum"), each.get("maximum")) for each in alternatives(schema)}

    name = request_type.__name__
    derived, documented = (
        msgspec.json.schema_components([request_type])[1][name]["properties"],
        SCHEMAS[name]["properties"],
    )
    for field in derived.keys() & documented.keys():
        assert kinds(documented[field]) == kinds(derived[field]), field
        assert (documented[field].get("default") or None) == (derived[field].get("default") or None), field


@pytest.mark.parametrize("field", BOUNDED)
def test_bounds_are_those_of_sampling_params(field):
    schema = alternatives(SCHEMAS["ChatRequest"]["properties"][field])[0]

    def beyond(bound, direction):
        return bound + direction if schema["type"] == "integer" else math.nextafter(bound, direction * math.inf)

    edges = [(schema[key], beyond(schema[key], way)) for key, way in (("minimum", -1), ("maximum", 1)) if key in schema]
    if (bound := schema.get("exclusiveMinimum")) is not None:
        edges.append((beyond(bound, 1), bound))
    assert edges
    for allowed, refused in edges:
        SamplingParams(**{field: allowed})
        with pytest.raises(RequestError, match=field):
            SamplingParams(**{field: refused})


def test_the_page_shows_every_route_and_loads_nothing(server, api):
    page = httpx.get(f"{server.url}/docs").text
    assert all(path in page for path in api.raw_schema["paths"])
    assert set(re.findall(r'href="#(\w+)"', page)) == set(re.findall(r'id="(\w+)"', page))
    assert not re.search(r"<script|<link|src=|://", re.sub(r"(?s)<pre>.*</pre>", "", page))


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_pages_request_runs_as_copied(server):
    page = httpx.get(f"{server.url}/docs").text
    command = html.unescape(re.search(r"(?s)<pre>(.*)</pre>", page)[1])
    assert json.loads(subprocess.check_output(command, shell=True))["usage"]["completion_tokens"] > 0
    assert "Authorization: Bearer" in page


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
def test_the_page_fits_a_phone(server):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-background-networking"])
        page = browser.new_page(viewport={"width": 390, "height": 844})
        page.goto(f"{server.url}/docs")
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
