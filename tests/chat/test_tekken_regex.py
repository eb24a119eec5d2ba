"""A tokenizer.json of Tekken's real vocabulary, with the regex that Mistral Small 3.1 was published with."""

import json
from importlib.resources import files
from types import SimpleNamespace

import pytest
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import TikTokenConverter, bytes_to_unicode

from vlm.chat.loading import load_chat, load_transformers_tokenizer
from vlm.checkpoint.spec import ModelSpec
from vlm.models.registry import filled_config
from vlm.tokenizer import hf_files
from vlm.verify.reference_prompts import ReferencePrompts

TEXT = "'The' eBay NaOH it's THEY'RE 1234567 a/b.\n/c हिन्दी ภาษาไทย cafe\u0301 猫🙂  two\r\n\n"
WRONG = TikTokenConverter().pattern


def byte_level(vocab, merges):
    backend = Tokenizer(models.BPE(vocab, merges, ignore_merges=True))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(WRONG), "isolated"), to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


@pytest.fixture(scope="module")
def tekken():
    """mistral-common's ids for the text, and a tokenizer.json with the merges that the text can reach."""
    oracle = Tekkenizer.from_file(str(files("mistral_common") / "data" / "tekken_240911.json"))
    letters, data = bytes_to_unicode(), TEXT.encode()
    pieces = {id_: oracle.id_to_byte_piece(id_) for id_ in range(1000, oracle.n_words)}
    names = {id_: piece.decode("latin-1").translate(letters) for id_, piece in pieces.items()}
    vocab = {f"<{id_}>": id_ for id_ in range(1000)} | {name: id_ for id_, name in names.items()}
    splits = ((n[:at], n[at:]) for id_, n in names.items() if pieces[id_] in data for at in range(1, len(n)))
    backend = byte_level(vocab, [split for split in splits if set(split) <= vocab.keys()])
    return oracle.encode(TEXT, bos=False, eos=False), backend


def checkpoint(folder, backend, model_type, **settings):
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizerFast"} | settings))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return ModelSpec(str(folder), filled_config({"model_type": model_type}), {}, "float32", 1, [], {})


def test_prompts_get_tokenizer_and_verify_give_tekkens_ids(tekken, tmp_path, monkeypatch):
    expected, backend = tekken
    assert backend.encode(TEXT).ids != expected
    spec = checkpoint(tmp_path, backend, "mistral3")
    assert load_transformers_tokenizer(spec).encode(TEXT) == expected
    reference = ReferencePrompts(str(tmp_path), SimpleNamespace(model_type="mistral3"), "{{ messages[0].content }}")
    assert reference.inputs([{"role": "user", "content": TEXT}]).token_ids == expected
    monkeypatch.setattr(hf_files, "auto_tokenizer", lambda *_: pytest.fail("it went through transformers"))
    assert load_chat(spec, None, None, None)[0].encode(TEXT) == expected


def test_a_checkpoint_may_keep_its_regex(tekken, tmp_path):
    _, backend = tekken
    spec = checkpoint(tmp_path, backend, "mistral3", fix_mistral_regex=False)
    assert load_chat(spec, None, None, None)[0].encode(TEXT) == backend.encode(TEXT).ids


def test_another_vocabulary_keeps_that_regex(tmp_path):
    backend = byte_level({"1": 0, "2": 1, "12": 2}, [("1", "2")])  # it is right for Llama 3
    assert load_chat(checkpoint(tmp_path, backend, "mistral3"), None, None, None)[0].encode("12") == [2]
