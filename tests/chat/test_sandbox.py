"""Templates render as they do in transformers, and are refused where it refuses them."""

import pytest
from jinja2.exceptions import SecurityError, TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from vlm.chat.templates.sandbox import compile_template, render_template

MESSAGES = [{"role": "user", "content": " é <b> "}, {"role": "assistant", "content": "Sure, "}]
EACH = "{% for m in messages %}BODY|{% endfor %}"
TEXTS = "{% for p in m.content %}{{ p.text }}{% endfor %}"


def reference(source, messages, variables, continues=False):
    return render_jinja_template([messages], chat_template=source, continue_final_message=continues, **variables)[0][0]


@pytest.mark.parametrize(
    "source",
    [
        "  {% if true %}\r\n  a\n  {% endif %}\n  {# note #}\n{{ 'b' }}\n\n",
        "{{ messages[0].content }}{{ missing }}{{ missing is defined }}{{ thinking }}",
        "{{ tools }} {{ documents }} {{ add_generation_prompt }} {{ continue_final_message is defined }}",
        "{{ messages | tojson }}{{ messages | tojson(indent=2, sort_keys=true) }}",
        "{{ messages | tojson(true) }}{{ messages | tojson(separators=(',', ':')) }}",
        "{% for n in range(5) %}{{ n }}{% if n < 2 %}{% continue %}{% endif %}{% break %}{% endfor %}",
        EACH.replace("BODY", "{%- generation %}\n{% set x = 1 %}{{ m.content }}{% endgeneration %}{{ x }}"),
        "{% set ns = namespace({'a': 1}, self=2) %}{% set ns.a = ns.a + ns.self %}{{ ns.a }}",
        "{{ dict([('a', 1)], b=2) }}{{ dict.fromkeys('ab') }}{{ dict.fromkeys('c', 1) }}{{ dict.update is defined }}",
        "{{ strftime_now('%Y') }}{{ strftime_now(format='%%') }}",
    ],
)
def test_a_template_renders_as_in_transformers(source):
    assert render_template(source, MESSAGES, {"thinking": False}) == reference(source, MESSAGES, {"thinking": False})


@pytest.mark.parametrize(
    ("source", "variables", "error"),
    [
        ("{{ raise_exception('no') }}", {}, TemplateError),
        ("{{ messages.append(1) }}", {}, SecurityError),
        ("{{ messages.__class__.__mro__ }}", {}, SecurityError),
        ("{{ namespace(_a=1) }}", {}, SecurityError),
        ("{% set ns = namespace() %}{% set ns._a = 1 %}", {}, SecurityError),
        ("{{ documents }}", {"documents": ["text"]}, TypeError),
    ],
)
def test_what_transformers_refuses_is_refused(source, variables, error):
    for render in (reference, render_template):
        with pytest.raises(error):
            render(source, MESSAGES, variables)


@pytest.mark.parametrize(
    ("body", "content"),
    [
        ("{{ m.content }}", "Sure, "),
        ("{{ m.content | trim }} ", " Sure, "),
        ("{{ m.content | trim }}", " Sure, "),
        ("{{ m.content }}{{ m.content }}", "12"),
        ("{{ m.content }}", ""),
        (TEXTS, [{"type": "text", "text": "a"}, {"type": "text", "text": "b\n"}, {"type": "image"}]),
    ],
)
def test_a_final_message_is_continued_as_in_transformers(body, content):
    source, messages = EACH.replace("BODY", body), [MESSAGES[0], {"role": "assistant", "content": content}]
    assert render_template(source, messages, {}, True) == reference(source, messages, {}, True)


@pytest.mark.parametrize(
    ("body", "content"),
    [("{{ m.content[:2] }}", "Sure"), ("{{ m.content | upper }}", "Sure"), (TEXTS, [{"type": "image"}])],
)
def test_a_final_message_that_is_not_shown_cannot_be_continued(body, content):
    for render in (reference, render_template):
        with pytest.raises(ValueError, match="continue_final_message"):
            render(EACH.replace("BODY", body), [{"role": "assistant", "content": content}], {}, True)


def test_a_template_is_compiled_once():
    assert compile_template(EACH) is compile_template(EACH)
