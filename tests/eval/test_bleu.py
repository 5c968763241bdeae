"""How BLEU splits words."""

import pytest
import sacrebleu

from xsagpt.eval import bleu

CHINESE = "三八五九三八。", "三八五九三七。"
THAI = "สวัสดีตอนเช้าทุกท่าน", "สวัสดีตอนเช้าทุกคน"


@pytest.mark.parametrize(
    ("language", "flag", "texts", "used"),
    [
        *((code, None, CHINESE, "zh") for code in ("zh", "zh_CN", "ZH-tw", "zho_Hans")),
        ("zh_CN", "char", CHINESE, "char"),
        ("pt_BR", None, ("o gato dorme na cama hoje", "o gato dorme na cama agora"), "13a"),
        *((code, None, THAI, "char") for code in ("th", "tha_Thai", "target")),
        ("th", "13a", THAI, "13a"),
    ],
)
def test_words_are_split_as_suits_the_language(language, flag, texts, used):
    written, reference = texts
    metric = bleu.open_metric(language, [("", reference)], bleu.BleuOptions(tokenize=flag))
    expected = sacrebleu.corpus_bleu([written], [[reference]], tokenize=used).score
    assert metric.corpus_score([written], [[reference]]).score == expected
    assert f"tok:{used}" in str(metric.get_signature())
    assert (expected > 50) == (flag != "13a")
