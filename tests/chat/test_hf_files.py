"""Tokenizers that are read without transformers give its named tokens, rendered prompts and ids."""

import json
import random
import subprocess
import sys
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer

from tests.chat.speakers import HERMES, LLAMA, MISTRAL_LIST, MISTRAL_MARKERS, TOOLS
from vlm import ConfigError
from vlm.chat.loading import load_chat
from vlm.chat.messages import parse_messages
from vlm.chat.templates.renderer import Chat
from vlm.chat.tools.definitions import parse_offer
from vlm.checkpoint.spec import ModelSpec
from vlm.models.registry import TEXT_FAMILIES, VISION_FAMILIES, filled_config
from vlm.tokenizer import hf_files

FAMILIES = TEXT_FAMILIES | VISION_FAMILIES
AWKWARD = [
    *("Hello", " Hello", "  two  spaces ", "\n\nlines\r\n\n", "\ttab", "it's THEY'RE", "a/b\n/c...", "CamelCase"),
    *(
        "cafe\u0301 q\u0301q A\u030a \u212b \ufb01",
        "🙂👩‍👩‍👧 猫",
        "1234567 3.14159 a1b22",
        "▁\u00a0\u200b\x00",
        "<",
        "<s",
    ),
]
_WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s+"
# Trims, and has whitespace that only transformers' Jinja settings remove.
_TURNS = """{{ bos_token }}
    {% for m in messages %}
        {% if m.role == 'user' %}
[INST] {{ m.content | trim }} [/INST]
        {%- else %}{{ m['content'] | trim }}{{ eos_token }}{% endif %}
    {% endfor %}
    {% if add_generation_prompt %}>{% endif %}
"""


@cache
def _trained(kind):
    """A tokenizer.json whose stored steps differ from those that transformers' classes put in their place."""
    if kind == "sentencepiece":
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
        backend.train_from_iterator(AWKWARD[:8] * 2, trainers.BpeTrainer(vocab_size=120, show_progress=False))
        model = json.loads(backend.to_str())["model"]
        pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
        ids, merges = {piece: id_ for id_, piece in enumerate(pieces)}, list(map(tuple, model["merges"]))
        backend = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
        return backend.to_str()
    backend = Tokenizer(models.BPE())
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = to_bytes, decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=to_bytes.alphabet(), show_progress=False)
    backend.train_from_iterator(AWKWARD * 2, trainer)  # unsplit, so that merges cross every pre-tokenizer's cuts
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_WORDS), "isolated"), to_bytes])
    stored = json.loads(backend.to_str())
    stored["model"]["vocab"]["Ġspaces"] = len(stored["model"]["vocab"])  # only ignore_merges reaches it
    stored["model"]["ignore_merges"] = True
    return json.dumps(stored)


@dataclass(frozen=True)
class Form:
    """The tokenizer files of one checkpoint, on a tiny vocabulary."""

    model_type: str
    kind: str
    tokens: tuple  # tokenizer.json's added tokens; a string is a special one
    settings: dict  # tokenizer_config.json
    files: dict = field(default_factory=dict)
    first: str | None = None  # what the post-processor puts before a text
    lists_tokens: bool = True  # as added_tokens_decoder
    relisted: dict = field(default_factory=dict)  # flags that differ there from tokenizer.json's
    padding: str | None = None
    config: dict = field(default_factory=dict)  # what the family cannot do without

    def having(self, **settings):
        return replace(self, settings=self.settings | settings)

    def save(self, folder):
        backend = Tokenizer.from_str(_trained(self.kind))
        backend.add_tokens([AddedToken(t, special=True) if isinstance(t, str) else t for t in self.tokens])
        if self.first:
            first = [(self.first, backend.token_to_id(self.first))]
            backend.post_processor = processors.TemplateProcessing(f"{self.first} $A", special_tokens=first)
        if self.padding:
            backend.enable_padding(pad_token=self.padding, length=64)
            backend.enable_truncation(4)
        added = {token.pop("id"): token for token in json.loads(backend.to_str())["added_tokens"]}
        added = {id_: token | self.relisted.get(token["content"], {}) for id_, token in added.items()}
        files = {
            "config.json": {"model_type": self.model_type} | self.config,
            "tokenizer.json": backend.to_str(),
            "tokenizer_config.json": self.settings | ({"added_tokens_decoder": added} if self.lists_tokens else {}),
        }
        for name, content in (files | self.files).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if content is not None:
                (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return folder


def _plain(*texts, **flags):
    return tuple(AddedToken(text, normalized=False, **flags) for text in texts)


_SENTENCEPIECE = ("<unk>", "<s>", "</s>")
_NAMED = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_AS_OBJECTS = {key: {"content": text, "normalized": False} for key, text in _NAMED.items()}
_LLAMA_CLASS = _NAMED | {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "add_eos_token": False}
_MISTRAL = (*_SENTENCEPIECE, "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]")
_CHATML = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_SMOL = {"tokenizer_class": "GPT2Tokenizer", "bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}

LLAMA_2 = Form(
    "llama",
    "sentencepiece",
    _SENTENCEPIECE,
    _LLAMA_CLASS
    | {key: {"__type": "AddedToken"} | token for key, token in _AS_OBJECTS.items()}
    | {"legacy": False, "pad_token": None, "chat_template": _TURNS},
    {"special_tokens_map.json": _AS_OBJECTS},
    first="<s>",
    lists_tokens=False,
)
SMOLLM_2 = Form("llama", "bytes", _CHATML, _SMOL | {"add_prefix_space": False, "chat_template": _TURNS})
QWEN_3 = Form(
    "qwen3_vl",
    "bytes",
    (*_CHATML, "<|image_pad|>", *_plain("<tool_call>", "</tool_call>", "<think>")),
    {
        "tokenizer_class": "Qwen2Tokenizer",
        "add_bos_token": False,
        "add_prefix_space": False,
        "additional_special_tokens": ["<|im_start|>", "<|image_pad|>"],
        "bos_token": None,
        "eos_token": "<|im_end|>",
        "split_special_tokens": False,
        "unk_token": None,
        "chat_template": HERMES,
    },
)
GEMMA = Form(
    "gemma3",
    "sentencepiece",
    ("<unk>", "<pad>", "<eos>", "<bos>", "<start_of_image>", *_plain("<mask>", "\n\n", "▁▁", "<b>")),
    {"tokenizer_class": "GemmaTokenizer", "add_bos_token": True, "chat_template": _TURNS}
    | {"boi_token": "<start_of_image>", "extra_special_tokens": {"boi_token": "<start_of_image>"}},
    first="<bos>",
)
PUBLISHED = {
    "llama-2": LLAMA_2,
    "llama-3": Form(
        "llama",
        "bytes",
        ("<|begin_of_text|>", "<|start_header_id|>", "<|eot_id|>", "<|python_tag|>"),
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<|begin_of_text|>",
            "eos_token": "<|eot_id|>",
            "chat_template": "{{ bos_token }}" + LLAMA,
        },
        first="<|begin_of_text|>",
    ),
    "smollm-2": SMOLLM_2,
    "smolvlm": Form(
        "idefics3",
        "bytes",
        (*_CHATML, "<image>", "<end_of_utterance>"),
        _SMOL
        | {"eos_token": "<end_of_utterance>", "image_token": "<image>", "chat_template": _TURNS}
        | {"extra_special_tokens": {"end_of_utterance_token": "<end_of_utterance>"}},
        {"special_tokens_map.json": {"eos_token": "<|im_end|>"}, "added_tokens.json": {"<image>": 999}},
    ),
    "smolvlm-2": Form("smolvlm", "bytes", (*_CHATML, "<image>"), _SMOL | {"chat_template": _TURNS}),
    "mistral": Form(
        "mistral",
        "sentencepiece",
        _MISTRAL,
        _LLAMA_CLASS | {"legacy": False, "add_prefix_space": True, "chat_template": MISTRAL_LIST},
        first="<s>",
    ),
    "mixtral": Form(
        "mixtral",
        "sentencepiece",
        _SENTENCEPIECE,
        _LLAMA_CLASS | {"legacy": True, "additional_special_tokens": [], "chat_template": _TURNS},
        first="<s>",
    ),
    "pixtral": Form(
        "llava",
        "bytes",
        _MISTRAL,
        _NAMED | {"tokenizer_class": "PreTrainedTokenizerFast", "add_bos_token": True, "chat_template": _TURNS},
    ),
    "mistral-3": Form(
        "mistral3",
        "bytes",
        _MISTRAL,
        _LLAMA_CLASS
        | {"tokenizer_class": "LlamaTokenizerFast", "legacy": True, "chat_template": _TURNS}
        | {"additional_special_tokens": _MISTRAL, "extra_special_tokens": {}},
        first="<s>",
    ),
    "ministral-3": Form(
        "ministral3",
        "bytes",
        (*_MISTRAL, "[ARGS]", "<pad>"),
        _NAMED | {"tokenizer_class": "TokenizersBackend", "pad_token": "<pad>", "extra_special_tokens": _MISTRAL},
        {
            "chat_template.jinja": MISTRAL_MARKERS,
            "special_tokens_map.json": _AS_OBJECTS | {"additional_special_tokens": _MISTRAL},
        },
        first="<s>",
        lists_tokens=False,
    ),
    "phi-3": Form(
        "phi3",
        "sentencepiece",
        ("<unk>", "<s>", *_plain("</s>", rstrip=True), "<|endoftext|>", *_plain("<|end|>", rstrip=True, special=True)),
        _LLAMA_CLASS | {"add_bos_token": False, "eos_token": "<|endoftext|>", "legacy": False, "chat_template": _TURNS},
        {"added_tokens.json": {"<|end|>": 999}},
    ),
    "gemma-3": GEMMA,
    "gemma-4": replace(GEMMA, model_type="gemma4_text", lists_tokens=False).having(extra_special_tokens=["<mask>"]),
    "qwen3-vl": QWEN_3,
    "lighton-ocr": replace(QWEN_3, model_type="lighton_ocr").having(image_token="<|image_pad|>"),
    **{kind: replace(QWEN_3, model_type=kind) for kind in FAMILIES if kind.startswith("qwen") and kind != "qwen3_vl"},
    **{kind: replace(GEMMA, model_type=kind) for kind in ("gemma3_text", "gemma4_unified_text")},
    **{kind: replace(GEMMA, model_type=kind, config={"vision_config": {}}) for kind in ("gemma4", "gemma4_unified")},
}
_OTHER = "other " + _TURNS
_BY_NAME = [{"name": "tool_use", "template": _OTHER}, {"name": "default", "template": _TURNS}]
VARIANTS = {
    "legacy": LLAMA_2.having(legacy=True),
    "no-prefix-space": LLAMA_2.having(add_prefix_space=False),
    "add-eos": LLAMA_2.having(add_bos_token=False, add_eos_token=True),
    "no-post-processor": replace(LLAMA_2, first=None),
    "token-map-wins": replace(LLAMA_2, files={"special_tokens_map.json": {"eos_token": "<unk>", "pad_token": "<s>"}}),
    "byte-level-llama": replace(LLAMA_2, kind="bytes"),
    "class-defaults": replace(LLAMA_2, settings={"tokenizer_class": "LlamaTokenizerFast"}, files={}),
    "no-class": replace(LLAMA_2, settings={}),
    "relisted": replace(PUBLISHED["phi-3"], relisted={"<s>": {"rstrip": True, "special": False}}),
    "named-but-plain": replace(SMOLLM_2, tokens=_plain(*_CHATML)),
    "named-but-plain-as-stored": PUBLISHED["phi-3"].having(eos_token="</s>"),
    "padded": replace(PUBLISHED["pixtral"], padding="<unk>"),
    "gpt2-padded": replace(SMOLLM_2, padding="<|im_end|>"),
    "gpt2-prefix-space": SMOLLM_2.having(add_prefix_space=True),
    "gpt2-for-phi": replace(SMOLLM_2, model_type="phi3"),
    "qwen-prefix-space": QWEN_3.having(add_prefix_space=True),
    "qwen-by-default": replace(QWEN_3, settings={}),
    "qwen2-distilled": replace(QWEN_3, model_type="qwen2").having(tokenizer_class="LlamaTokenizerFast"),
    "qwen3.5-by-default": replace(QWEN_3, model_type="qwen3_5_text", settings={}),
    "qwen-for-llama": replace(QWEN_3, model_type="llama"),
    "qwen-as-stored": QWEN_3.having(tokenizer_class="PreTrainedTokenizerFast"),
    "template-list": SMOLLM_2.having(chat_template=_BY_NAME),
    "template-file": replace(SMOLLM_2, files={"chat_template.jinja": _OTHER}),
    "template-folder": replace(SMOLLM_2, files={"additional_chat_templates/default.jinja": _OTHER}),
    "no-default-template": replace(SMOLLM_2, files={"additional_chat_templates/tool_use.jinja": _OTHER}),
}
UNREPRODUCED = {
    "other-class": SMOLLM_2.having(tokenizer_class="GPTNeoXTokenizer"),
    "other-model": replace(SMOLLM_2, model_type="qwen2_moe"),
    "class-in-config": replace(
        LLAMA_2, settings={}, files={"config.json": {"model_type": "llama", "tokenizer_class": "LlamaTokenizer"}}
    ),
    "own-code": replace(LLAMA_2, model_type="mistral").having(auto_map={"AutoTokenizer": ["own.Tokenizer", None]}),
    "unlisted-named": SMOLLM_2.having(pad_token="<pad>"),
    "unlisted-extra": SMOLLM_2.having(additional_special_tokens=["<new>"]),
    "added-tokens-file": replace(LLAMA_2, files={"added_tokens.json": {"<new>": 999}}),
    "named-in-token-map": replace(LLAMA_2, files={"special_tokens_map.json": {"image_token": "<unk>"}}),
    "qwen-stripping": replace(QWEN_3, relisted={"<|im_end|>": {"rstrip": True}}),
    "needs-converting": replace(
        SMOLLM_2,
        files={
            "tokenizer.json": None,
            "vocab.json": {char: id_ for id_, char in enumerate([*pre_tokenizers.ByteLevel.alphabet(), "ll"])},
            "merges.txt": "l l\n",
        },
    ),
}

_CALL = {"id": "abcDEF123", "type": "function", "function": {"name": "get", "arguments": {"é": "<1>"}}}
_WITH_A_CALL = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "abcDEF123", "content": " 12"},
]


def load(folder):
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] in FAMILIES:
        config = filled_config(config)
    return load_chat(ModelSpec(str(folder), config, {}, "float32", 1, [], {}), None, None, None)


def assert_equals_transformers(folder):
    tokenizer, renderer = load(folder)
    reference = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    added = reference.added_tokens_decoder
    assert tokenizer.named_tokens == reference.special_tokens_map
    assert tokenizer.added_tokens == {token.content: id_ for id_, token in added.items()}
    assert tokenizer.control_ids == {id_ for id_, token in added.items() if token.special}
    assert tokenizer.longest_token == max(map(len, reference.get_vocab()))

    rng, names = random.Random(0), sorted(tokenizer.added_tokens)
    mixed = ["".join(rng.choice(rng.choice([AWKWARD, names, [" "]])) for _ in range(6)) for _ in range(100)]
    for text in [*AWKWARD, *mixed]:
        for special in (False, True):
            assert tokenizer.encode(text, special) == reference.encode(text, add_special_tokens=special), text

    templates = reference.chat_template
    template = templates.get("default") if isinstance(templates, dict) else templates
    if template is None:
        assert renderer is None
        return
    turns = [{"role": role, "content": rng.choice(AWKWARD) + " ".join(AWKWARD)} for role in ("user", "assistant") * 2]
    chats = [(turns[:3], None, False), (turns, None, True)] + [(_WITH_A_CALL, TOOLS, False)] * ("tools" in template)
    for messages, tools, continues in chats:
        chat = Chat(parse_messages(messages), parse_offer(tools, None, None), {}, not continues, continues)
        text = renderer.render(chat).text
        ending = {"add_generation_prompt": not continues, "continue_final_message": continues}
        expected = reference.apply_chat_template(messages, tools, chat_template=template, tokenize=False, **ending)
        assert tokenizer.unescape(text) == expected
        assert tokenizer.encode(text) == reference.encode(expected, add_special_tokens=False)


@pytest.fixture
def no_fallback(monkeypatch):
    monkeypatch.setattr(hf_files, "auto_tokenizer", lambda *_: pytest.fail("it went through transformers"))


def test_every_family_has_a_published_form():
    assert {form.model_type for form in PUBLISHED.values()} == FAMILIES.keys()


@pytest.mark.parametrize("name", PUBLISHED | VARIANTS)
def test_a_known_form_equals_transformers_without_it(tmp_path, no_fallback, name):
    assert_equals_transformers((PUBLISHED | VARIANTS)[name].save(tmp_path))


@pytest.mark.parametrize("name", UNREPRODUCED)
def test_any_other_form_equals_transformers_too(tmp_path, name):
    assert_equals_transformers(UNREPRODUCED[name].save(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        "HuggingFaceTB/SmolVLM-500M-Instruct",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "ibm-granite/granite-docling-258M",
    ],
)
def test_a_real_tokenizer_equals_transformers_without_it(no_fallback, model):
    folder = snapshot_download(model, allow_patterns=["config.json", "*token*.json", "chat_template.*"])
    assert_equals_transformers(Path(folder))


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_broken_file_is_a_config_error(tmp_path, name):
    with pytest.raises(ConfigError, match="cannot load the tokenizer in"):
        load(replace(SMOLLM_2, files={name: "{"}).save(tmp_path))


_RENDER_EACH = """
import json, sys
from vlm.chat.loading import load_chat
from vlm.chat.messages import parse_messages
from vlm.chat.templates.renderer import Chat
from vlm.chat.tools.definitions import parse_offer
from vlm.checkpoint.spec import ModelSpec

chat = Chat(parse_messages([{"role": "user", "content": "Hi"}]), parse_offer(None, None, None), {}, True, False)
for folder in sys.argv[1:]:
    spec = ModelSpec(folder, json.load(open(folder + "/config.json")), {}, "float32", 1, [], {})
    tokenizer, renderer = load_chat(spec, None, None, None)
    assert tokenizer.encode(renderer.render(chat).text)
print(sorted({"torch", "transformers"} & sys.modules.keys()))
"""


def test_published_forms_import_neither_transformers_nor_torch(tmp_path):
    folders = [form.save(tmp_path / name) for name, form in PUBLISHED.items()]
    assert subprocess.check_output([sys.executable, "-c", _RENDER_EACH, *folders], text=True) == "[]\n"
