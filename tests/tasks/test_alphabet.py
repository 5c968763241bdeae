"""Which tokenizer a file of ids is read with."""

import pickle
import random
from pathlib import Path

import numpy as np
import pytest

from tests.runs import column, train
from xsagpt.system.console import UserError
from xsagpt.weights.nanogpt import character_tokenizer


def test_bare_ids_need_their_tokenizer_named():
    np.uint16(random.Random(0).choices(range(257), k=2000)).tofile("ids.bin")
    with pytest.raises(UserError, match="ids.bin holds bare ids.*--tokenizer=gpt2"):
        train(dataset="ids.bin", tokenizer=None)
    assert column(train(dataset="ids.bin", max_iters=1), "loss")


def test_a_meta_pkl_with_no_alphabet_says_what_to_set():
    Path("meta.pkl").write_bytes(pickle.dumps({"vocab_size": 65}))
    with pytest.raises(UserError, match="meta.pkl holds vocab_size, but no table.*Set tokenizer"):
        character_tokenizer(".")


def test_weights_are_not_trained_on_the_ids_of_another_alphabet():
    for name, alphabet in (("one", "abc"), ("other", "cba")):
        Path(name).mkdir()
        Path(name, "meta.pkl").write_bytes(pickle.dumps({"itos": dict(enumerate(alphabet))}))
        np.uint16([0, 1, 2] * 200).tofile(f"{name}/train.bin")
    train("characters", dataset="one", tokenizer=None, max_iters=0)
    train("bytes", max_iters=0)
    for weights, tokenizer in (("characters", "'abc'"), ("bytes", "is bytes")):
        with pytest.raises(UserError, match=f"other stand for .*'cba'.*{tokenizer}"):
            train(init_from=weights, dataset="other", tokenizer=None)
