"""Text comes back from its tokens, wherever it is cut."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.runs import all_tokens, documents
from xsagpt.tokens import tokenizer as tokenizers
from xsagpt.tokens.tokenizer import Tokenizer

TEXTS = documents(40)
BOOK = "\n\n".join(TEXTS)


@pytest.mark.parametrize("name", tokenizers.VOCAB_SIZES)
def test_any_text_comes_back(name, vocabulary):
    tokenizer = Tokenizer(name)

    @given(st.text())
    def round_trip(text):
        ids = tokenizer.encode(text + "<|endoftext|>")
        assert tokenizer.decode(ids) == text + "<|endoftext|>"
        assert ids.max() < tokenizer.eot

    round_trip()
    for text in (" " * 10**6 + "a", "ab" * 10**5):
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_gpt2_ids_and_cuts_that_change_no_token(vocabulary, monkeypatch):
    tokenizer = Tokenizer("gpt2")
    assert tokenizer.encode("Hello world\n").tolist() == [15496, 995, 198]
    whole = tokenizer.encoding.encode_ordinary(BOOK)
    Path("book.txt").write_text(BOOK)
    assert all_tokens("book.txt", tokenizer="gpt2") == [50256, *whole]
    monkeypatch.setattr(tokenizers, "PIECE", 20)
    assert tokenizer.encode(BOOK).tolist() == whole
