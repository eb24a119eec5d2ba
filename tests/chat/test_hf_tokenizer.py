import random

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from vlm.tokenizer.hf import HFTokenizer


def sentencepiece(prepend_scheme):
    """Its merges can reach the control token `<s>` from ordinary text."""
    pieces = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab<s>", "▁a", "ab", "<s"]
    merges = [("▁", "a"), ("a", "b"), ("<", "s"), ("<s", ">")]
    backend = Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme, split=False)
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens(["<unk>", "<s>", AddedToken("<|end|>", rstrip=True, normalized=False)])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("prepend_scheme", ["first", "always", "never"])
def test_prefix_spaces_and_merges_equal_transformers(prepend_scheme):
    reference, tokenizer = (
        sentencepiece(prepend_scheme),
        HFTokenizer(sentencepiece(prepend_scheme).backend_tokenizer, {}),
    )
    rng = random.Random(0)
    for _ in range(300):
        pieces = rng.choices(["a", "b", " ", "\n", "猫", "7", "<", "<s", "<s>", "<|end|>"], k=8)
        escaped = "".join(piece if piece.endswith(">") else tokenizer.escape(piece) for piece in pieces)
        ids = tokenizer.encode(escaped)
        assert ids == reference.encode("".join(pieces))
        assert b"".join(map(tokenizer.token_bytes, ids)).decode() == reference.decode(ids)


def test_merges_cannot_make_a_control_token():
    tokenizer = HFTokenizer(sentencepiece("never").backend_tokenizer, {})
    ids = tokenizer.encode(tokenizer.escape("a<s>b"))
    assert not tokenizer.control_ids & set(ids)
    assert b"".join(map(tokenizer.token_bytes, ids)) == b"a<s>b"
