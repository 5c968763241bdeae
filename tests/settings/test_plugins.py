"""Translation plugs itself in, and the trainer stands without it."""

import json
import sys

import pytest

from tests import runs
from xsagpt.configurator import Settings
from xsagpt.settings.plugins import build_settings
from xsagpt.system.console import SettingError, UserError
from xsagpt.translation.settings import TranslationSettings


def test_a_plug_ins_setting_chooses_it_and_is_converted():
    s = build_settings({"languages": "en,de", "label_smoothing": "0.1"})
    assert type(s) is TranslationSettings
    assert (s.model_config().languages, s.label_smoothing) == (("en", "de"), 0.1)
    assert "label_smoothing" in s.with_role("recipe")


def test_its_settings_at_their_defaults_leave_a_language_model():
    given = {"languages": [], "attn_place": "encoder", "label_smoothing": 0.0, "n_layer": 3}
    assert build_settings(given) == Settings(n_layer=3)


@pytest.mark.parametrize("given", [{"label_smoothing": "0.1"}, {"attn_place": "cross"}])
def test_its_other_settings_need_the_languages(given):
    with pytest.raises(SettingError, match="needs `languages`"):
        build_settings(given)


def test_a_run_does_not_go_on_as_another_kind():
    before = runs.snapshot(runs.train(max_iters=1))
    with pytest.raises(UserError, match="languages is None there"):
        runs.train(languages="en,de", tokenizer="bpe-330", shuffle_mb=64, model_check=False)
    assert runs.snapshot("out") == before


def test_a_run_on_text_loads_nothing_of_the_lab():
    script = "import json, sys; from xsagpt import train; train.main(sys.argv[1:]); "
    script += "print(json.dumps(list(sys.modules)), file=open('loaded.json', 'w'))"
    runs.execute([sys.executable, "-c", script, *runs.flags(max_iters=1)])
    with open("loaded.json") as file:
        loaded = {name.split(".")[1] for name in json.load(file) if name.startswith("xsagpt.")}
    assert "training" in loaded
    assert not loaded & {"translation", "study", "verdict", "measure", "benchmark", "eval"}
