"""BLEU of translation runs, through sacreBLEU. Each is compared with the first.

python eval/bleu.py out/multi30k --json=bleu.json
python eval/bleu.py out/sa out/local --split=validation
python eval/bleu.py out/multi30k_claims
"""

import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal

if not __package__:  # run by path: use this clone, not an installed copy
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

import numpy as np
import torch
from sacrebleu.metrics import BLEU
from sacrebleu.significance import PairedTest

from xsagpt.corpus.index import pin_revision
from xsagpt.measure.runner import Runner, keep_with_run, print_rows
from xsagpt.study import arms as sweeps
from xsagpt.system import cli
from xsagpt.system.console import UserError, progress, table, waiting
from xsagpt.system.files import digest, save_json
from xsagpt.translation.model import END, PAD, START
from xsagpt.translation.pairs import Bitext, Pair
from xsagpt.translation.saved import SavedTranslator, SearchOptions
from xsagpt.translation.settings import TranslationSettings
from xsagpt.translation.task import Translation
from xsagpt.weights.load import SavedModel

ORDERS = range(1, 9)  # of the n-grams
Result = dict[str, Any]
Tokenize = Literal["13a", "intl", "char", "none", "zh", "ja-mecab", "ko-mecab"]
# sacreBLEU knows the languages that have a tokenizer of their own by two letters only.
TWO_LETTERS = {"zho": "zh", "cmn": "zh", "yue": "zh", "jpn": "ja", "kor": "ko"}
UNSPACED = re.compile(r"[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]")  # Thai to Burmese, Khmer, CJK


@dataclass(kw_only=True)
class BleuOptions(SearchOptions):
    split: Literal["test", "validation"] = "test"  # tune on validation alone
    dataset: str | None = None  # as in training; None: that of the first run given
    limit: int | None = None  # only the first so many pairs of each set
    tokenize: Tokenize | None = None  # how sacreBLEU splits words; None: by the target language
    json: str | None = None  # write every number and translation to this file


def read_sets(sources: dict[str, SavedModel], s: BleuOptions) -> tuple[dict[str, list[Pair]], str]:
    """Every pair of each set of the split, however long, and the target's language."""
    (first, source), *_ = sources.items()
    shared = ["languages", "val_fraction"] if s.split == "validation" else ["languages"]
    for label, other in sources.items():
        if not other.record:
            raise UserError(f"{label} has no config.json to say what it was trained on")
        for name in shared:
            if other.record["settings"][name] != source.record["settings"][name]:
                raise UserError(f"{first} and {label} do not have the same {name}")
    own = {key: source.record["settings"][key] for key in ("dataset", "languages", "val_fraction")}
    data = TranslationSettings(**own, cache_dir=source.cache_dir)
    revision = source.record["data"]["revision"]
    if s.dataset not in (None, data.dataset):
        data = replace(data, dataset=str(s.dataset))
        revision = pin_revision(data) if Translation.locate(data) else None
    sets = Bitext(data, revision).sets("val" if s.split == "validation" else "test")
    found = {name: list(islice(pairs, s.limit)) for name, pairs in sets.items()}
    for name, pairs in found.items():
        if not any(target for _, target in pairs):
            raise UserError(f"{name} in {data.dataset} has no translations to score by")
        while not any(pairs[-1]):  # blank lines at the end of both files
            pairs.pop()
    return found, data.languages[1]


def open_metric(language: str, pairs: list[Pair], s: BleuOptions, **options: Any) -> BLEU:
    """The language chooses how words are split; its region, as in zh_CN, does not. Another
    language that is written without spaces, as Thai is, is split into characters."""
    code, tokenize = re.split("[-_]", language.lower())[0], s.tokenize
    code, text = TWO_LETTERS.get(code, code), "".join(target for _, target in pairs)
    if code not in TWO_LETTERS.values() and 2 * len(UNSPACED.findall(text)) > len(text):
        tokenize = tokenize or "char"
    try:
        return BLEU(tokenize=tokenize, trg_lang=code, **options)
    except RuntimeError as error:  # MeCab is not installed
        raise UserError(f"{' '.join(str(error).split())} Or give --tokenize=char.") from None


@torch.no_grad()
def windows(translator: SavedTranslator, pairs: list[Pair]) -> dict[str, list[float]]:
    """Layer -> each head's mean window, in tokens, as `local` reads the reference translations."""
    model, room = translator.model, translator.model.config.block_size - 1
    config, found = model.config, defaultdict(list)
    local = {
        str(i % config.n_layer): layer  # counted within its side
        for i, block in enumerate(model.transformer.h)
        for layer in block.children()
        if hasattr(layer, "local_centre")
    }
    latest: dict[str, Any] = {}

    def watch(name: str, window: Any) -> Any:
        return lambda *arguments: latest.setdefault(name, window(*arguments))

    for name, layer in local.items():
        layer.window = watch(name, layer.window)
    sources, targets = (translator.bpe.encode(list(side)) for side in zip(*pairs, strict=True))
    for numbers in translator.by_length(sources) if local else ():
        source = translator.padded([[*sources[n][:room], END] for n in numbers])
        target = translator.padded([[START, *targets[n][:room]] for n in numbers])
        model.decode(target, model.encode(source))
        real = (source if config.attn_place == "encoder" else target) != PAD
        for name in local:
            _, width = latest.pop(name)  # (B, H, T)
            found[name].append(width.mT[real])
    return {name: torch.cat(widths).mean(0).tolist() for name, widths in found.items()}


def measure(
    source: SavedModel, pairs: list[Pair], what: str, language: str, s: BleuOptions
) -> Result:
    translator, metric = SavedTranslator(source, s), open_metric(language, pairs, s)
    hypotheses = translator.translate(texts := [text for text, _ in pairs])
    references = [[reference for _, reference in pairs]]
    score = metric.corpus_score(hypotheses, references)
    longer = open_metric(language, pairs, s, max_ngram_order=ORDERS[-1], smooth_method="none")
    result = {
        "bleu": score.score,
        "signature": str(metric.get_signature()),
        "length_ratio": score.ratio,
        "precisions": longer.corpus_score(hypotheses, references).precisions,
        "too_long": len(translator.too_long(texts)),
        "windows": windows(translator, pairs),
        "seed": source.record["settings"]["seed"],
        "hypotheses": hypotheses,
    }
    search = {"beam": s.beam, "length_penalty": s.length_penalty}
    source.conditions |= search | {"pairs": digest(pairs), "signature": result["signature"]}
    keep_with_run(source, "bleu", result | {"scores": {f"BLEU ({what})": score.score}})
    return result


@waiting("resampling")
def bootstrap(results: dict[str, Result], pairs: list[Pair], metric: BLEU) -> None:
    """Adds sacreBLEU's interval to each result, and its paired test against the first."""
    systems = [(label, result["hypotheses"]) for label, result in results.items()]
    references = [[reference for _, reference in pairs]]
    tested: Any = PairedTest(systems, {"BLEU": metric}, references, test_type="bs")()[1]["BLEU"]
    for i, (result, test) in enumerate(zip(results.values(), tested, strict=True)):
        same = i > 0 and result["hypotheses"] == systems[0][1]  # sacreBLEU gives those p = 0.001
        result |= {"half_width": float(test.ci), "p": 1.0 if same else test.p_value}


def gains(own: list[Result], baseline: list[Result]) -> np.ndarray:
    """(pairs of runs, BLEU and then each precision). A sweep's runs are paired by seed."""
    alone = len(own) == len(baseline) == 1
    paired = [(a, b) for a in own for b in baseline if alone or a["seed"] == b["seed"]]
    numbers = [[[r["bleu"], *r["precisions"]] for r in pair] for pair in paired]
    return -np.diff(np.reshape(numbers, (-1, 2, 1 + len(ORDERS))), axis=1)[:, 0]


def show(results: dict[str, Result], arms: sweeps.Arms) -> None:
    groups = {arm: [results[name] for name in names] for arm, names in arms.items()}
    groups = groups or {label: [result] for label, result in results.items()}
    (first, baseline), *others = groups.items()
    scores, orders, widths = [], [], []
    for name, own in groups.items():
        gain = gains(own, baseline) if name != first else np.empty((0, 1))
        shown = [sweeps.with_interval(list(column), 2) if len(gain) else "" for column in gain.T]
        bleu = sweeps.with_interval([r["bleu"] for r in own], 2)
        ratio = f"{np.mean([r['length_ratio'] for r in own]):.3f}"
        row = {"model": name, "BLEU": bleu, "length / reference's": ratio, "gain": shown[0]}
        if not arms:
            row["BLEU"] += f" ± {own[0]['half_width']:.2f}"
            row["p"] = "" if name == first else f"{own[0]['p']:.3f}"
        scores.append(row)
        precisions = np.mean([r["precisions"] for r in own], axis=0)
        orders.append([name, *(shown[1:] if name != first else [f"{p:.2f}" for p in precisions])])
        for layer in own[0]["windows"]:
            heads = np.mean([r["windows"][layer] for r in own], axis=0)
            mean = sweeps.with_interval([float(np.mean(r["windows"][layer])) for r in own], 1)
            widths.append([name, layer, mean, " ".join(f"{width:.1f}" for width in heads)])
    print_rows(scores)
    print(sweeps.footnote(arms) if arms else BOOTSTRAP_NOTE)
    for label, result in results.items():
        if result["too_long"]:
            print(f"{label} read only the start of {result['too_long']} source(s) past block_size.")
    print(f"\nn-gram precision in %{', and the gains on the first row' if others else ''}:")
    print(table(["model", *ORDERS], orders))
    if widths:
        print(f"\n{table(['model', 'layer', 'window in tokens', 'by head'], widths)}")


BOOTSTRAP_NOTE = (
    "± and p come from a paired bootstrap over the sentences. They leave out the luck of the seed, "
    "so judge an idea on a sweep."
)


def main(argv: Sequence[str]) -> None:
    run = Runner(BleuOptions, argv, __doc__, sweeps=True, translators=True)
    s, arms, scored = run.s, run.arms, dict[str, Result]()
    sets, language = read_sets(run.sources, s)
    for name, pairs in sets.items():
        metric = open_metric(language, pairs, s)
        what = f"{len(pairs):,} {s.split} pairs, beam {s.beam}"
        what += f", tokenize {s.tokenize}" if s.tokenize else ""
        what = f"{name}: {what}" if len(sets) > 1 else what
        sources = progress(run.sources.items(), what)
        results = {label: measure(own, pairs, what, language, s) for label, own in sources}
        if not arms:
            bootstrap(results, pairs, metric)
        scored[name] = next(iter(results.values())) | {"set": name, "what": what, "models": results}
    first = next(iter(scored.values()))
    several = {"sets": scored} if len(sets) > 1 else {}
    save_json(s.json, first | {"split": s.split, "arms": arms} | several)
    for name, found in scored.items():
        if several:
            print(f"\n## {name}\n")
        show(found["models"], arms)
        print(f"\n{found['what']}. {found['signature']}")


if __name__ == "__main__":
    cli.run(main)
