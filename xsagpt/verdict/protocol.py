"""From a request to the runs on text: the settings of both arms, and a sweep for each text."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_type_hints

from xsagpt.checks.miniature import VOCABULARY
from xsagpt.configurator import Settings
from xsagpt.corpus.sources import locate
from xsagpt.model import ATTENTION
from xsagpt.runs import identity
from xsagpt.runs.record import locate_weights
from xsagpt.settings.arguments import (
    PRESETS,
    build,
    declared_options,
    find_config,
    merge,
    read_config,
)
from xsagpt.source import code, comparable, syntax
from xsagpt.study import ladder
from xsagpt.study.cell import Cell
from xsagpt.study.grid import KINDS, folder_name
from xsagpt.study.sweeps import Sweep, SweepOptions
from xsagpt.system.console import SettingError, waiting
from xsagpt.system.files import digest
from xsagpt.tasks.alphabet import holds_ids
from xsagpt.training import costs
from xsagpt.verdict.key_shift import ignores_key_shift
from xsagpt.verdict.options import RECIPES, Request, read_arm, with_options

AXIS = "attn_mode"  # of its sweeps, whose labels are the two arms as they were typed
RECIPE = "recipe"  # another axis
FRESH = 10_000  # the seeds that confirm a winner come after this
WIDTHS = (48, 64, 96)
TOKENS_PER_PARAMETER = 20  # Chinchilla's rule, here for the non-embedding parameters
MOST_PASSES = 4  # over a text. After that a model gains more by memorising than by learning
BYTES_PER_TOKEN = 2.5  # of python-1k
OF_ONE_TEXT = (
    *("dataset", "dataset_revision", "text_column", "document_separator", "named_splits"),
    *("val_fraction", "val_datasets"),
)
# Arms that differ in one of these parts or settings are unlikely to share their best learning rate.
OF_LEARNING = {
    *("muon", "adamw", "schedule", "optimizer", "decay_lr", "decay_fraction", "lr_decay_iters"),
    *("warmup_iters", "min_lr", "weight_decay", "beta1", "beta2", "muon_momentum", "grad_clip"),
    *("embedding_lr_scale", "head_lr_scale", "lr_width", "tokens_per_step"),
}


@dataclass
class Plan:
    """For one recipe. Every idea that is tried with the same data and code has the same `root`."""

    request: Request
    root: Path
    texts: list[Sweep]  # the user's own comes first
    remarks: list[str]  # on where it departs from what was asked; they go into the notes
    name: str  # of its data and settings, with which the name of `root` begins
    sizes: dict[str, Any]  # what --hours has chosen

    @property
    def cells(self) -> list[Cell]:
        return [cell for sweep in self.texts for cell in sweep.cells]

    @property
    def report_folder(self) -> Path:
        arms = {
            "arm": self.request.mode,
            "against": self.request.commit[:7] or self.request.names[1],
        }
        alone = {RECIPE: self.request.recipe} if self.request.options.recipe else {}
        return self.root / "reports" / folder_name(arms | alone)


def largest_pair(cells: list[Cell]) -> list[Cell]:
    """Of one text's cells: the baseline and the arm in the first seed, at the largest size.
    An edit's plan has one arm, which is then both."""
    place = cells[0].labels["seed"], cells[-1].labels.get("width")
    found = [cell for cell in cells if (cell.labels["seed"], cell.labels.get("width")) == place]
    return [found[0], found[-1]]


def length_for_size(given: dict[str, Any], chosen: set[str]) -> dict[str, int]:
    """The presets of the paper's sizes all train on 105B tokens, and a verdict takes many runs. So
    their length follows the size here. `chosen` are the settings that the user has set."""
    steps = given["max_iters"]
    if "max_iters" not in chosen:
        shape = ("n_layer", "n_embd", "n_head", "head_dim", "block_size", "batch_size")
        batch = ("tokens_per_step", "gradient_accumulation_steps")
        s = build(Settings, {name: given[name] for name in (*shape, *batch) if name in given})
        parameters = costs.size_of(costs.skeleton(s)).non_embedding  # the same for every idea
        steps = min(steps, math.ceil(TOKENS_PER_PARAMETER * parameters / s.step_tokens))
    fitted = {
        "max_iters": steps,
        "warmup_iters": min(given["warmup_iters"], steps // 30),
        "eval_interval": min(given["eval_interval"], max(1, steps // 8)),
    }
    return {name: value for name, value in fitted.items() if name not in chosen}


def shared_settings(files: list[str], flags: dict[str, Any], recipe: str) -> dict[str, Any]:
    """What both arms have."""
    own = [layer for name in files for layer in read_config(find_config(name))]
    size = read_config(find_config("study/verdict_size"))
    layers = [*size, *own, *read_config(find_config(RECIPES[recipe]))]
    of_a_sweep = [*get_type_hints(SweepOptions), "out_dir"]
    layers = [(at, {k: v for k, v in layer.items() if k not in of_a_sweep}) for at, layer in layers]
    given = merge([*layers, ("", flags)], KINDS)
    (_, of_the_paper), *_ = read_config(PRESETS / "base/recipe.py")
    chosen = set[str]()  # the settings whose last word is the user's
    for _, layer in [*own, ("", flags)]:
        chosen = chosen - layer.keys() if layer == of_the_paper else chosen | layer.keys()
    if given.get("languages") and "final_eval_tokens" not in chosen:
        raise SettingError("verdict judges language models. For translation, use sweep.py.")
    if any(layer == of_the_paper for _, layer in own):
        given |= length_for_size(given, chosen)
    if "final_eval_tokens" not in chosen:  # never less text for the verdict than for the curves
        per_batch = given["batch_size"] * given["block_size"]
        for_curves = given.get("eval_tokens") or given.get("eval_iters", 0) * per_batch
        given["final_eval_tokens"] = max(given["final_eval_tokens"], for_curves)
    chose_tokenizer = "tokenizer" in flags or any("tokenizer" in layer for _, layer in own)
    if given["dataset"].startswith("skill:"):
        raise SettingError("verdict needs text. To compare ideas on one skill, use sweep.py.")
    if not chose_tokenizer and holds_ids(given["dataset"]):
        given["tokenizer"] = "gpt2-4k"  # python-1k cannot be had from GPT-2's ids
    return given


def rung(width: int, block_size: int) -> dict[str, int]:
    """A size of the ladder, with no head narrower than 64."""
    size = ladder.sizes([width], block_size)[width]
    if size["head_dim"] < 64:
        size |= {"n_head": 2 * math.ceil(size["n_head"] * size["head_dim"] / 128), "head_dim": 64}
    return size


def is_too_short(dataset: str, tokens: int) -> bool:
    """By the size of its files. A data set on the hub is taken to be long enough."""
    files = locate(dataset)
    if not isinstance(files, list):
        return False
    return tokens > MOST_PASSES * sum(path.stat().st_size for path in files) / BYTES_PER_TOKEN


def learning_of(arm: str) -> dict[str, Any]:
    """What an arm changes in the optimiser and the schedule."""
    own = read_arm(arm)
    ideas = ATTENTION.classes_of(Settings(attn_mode=own["attn_mode"], idea=own.get("idea")))
    found: dict[str, Any] = {name: own[name] for name in own.keys() & OF_LEARNING}
    for name, idea in ideas:
        if idea.part_kind in OF_LEARNING:
            found[name] = [own.get(option) for option in declared_options("sa", name)]
    return found


def values_to_tune(request: Request, given: dict[str, Any]) -> dict[str, Any]:
    """The learning rate, if that is asked for or if the arms learn in different ways."""
    o, arms = request.options, (request.mode, request.options.against)
    ours, theirs = map(learning_of, arms)
    differ = ours != theirs or bool(ours and request.commit)
    has_own_rate = any("learning_rate" in read_arm(arm) for arm in arms)
    asked = o.tune_seeds is not None or "learning_rate" in request.flags
    if o.tune is not None or not (asked or (differ and not has_own_rate)):
        return o.tune or {}
    if given["learning_rate"] <= 0:
        raise SettingError(f"learning_rate={given['learning_rate']} must be positive")
    return {"learning_rate": [given["learning_rate"] * factor for factor in (0.5, 1, 2)]}


def axes_of(request: Request, given: dict[str, Any], fixed: set[str]) -> dict[str, Any]:
    """All but the seed. `fixed` are the settings that flags or tuning give to both arms."""
    o, axes = request.options, dict[str, Any]()
    if request.mode == o.against and not request.commit:
        raise SettingError(
            f"{o.against} is the baseline. Name another mode, or give --against. "
            "To judge an edit of the code, give --against=HEAD."
        )
    if o.ladder or o.widths:
        if shape := request.flags.keys() & {"n_embd", "n_layer", "n_head", "head_dim"}:
            raise SettingError(
                f"{min(shape)} is set by the ladder. Choose its sizes with --widths."
            )
        widths = sorted(o.widths or WIDTHS)
        widths = widths[-1:] if request.confirming else widths
        axes["width"] = {width: rung(width, given["block_size"]) for width in widths}
    axes[RECIPE] = {request.recipe: {}}  # only a label: its settings lie under the user's
    axes[AXIS] = {name: read_arm(name) for name in (o.against, request.mode)}
    for arm in axes[AXIS].values():
        if "idea" in arm and given.get("idea"):  # a config file has one for both arms
            arm["idea"] = f"{given['idea']}+{arm['idea']}"
    of_one_arm = {name for arm in axes[AXIS].values() for name in arm}
    if twice := of_one_arm & {*fixed, "seed"}:
        raise SettingError(f"{min(twice)} is given for one arm, but also tuned or set for both")
    if of_both := of_one_arm & {"out_dir", "dry_run"}:
        raise SettingError(f"{min(of_both)} cannot be given for one arm. Give --{min(of_both)}.")
    return axes


def second_text(request: Request, s: Settings) -> tuple[str | None, list[str]]:
    """Its name, if there is one; and any remark on why there is none."""
    asked = request.options.second_dataset
    if asked == "off":
        return None, []
    if asked and locate_weights(asked) == locate_weights(s.dataset):
        raise SettingError(f"second_dataset={asked} is the first text. Give another, or off.")
    usual = "stdlib-prose" if s.dataset == "stdlib" else "stdlib"
    if not asked and is_too_short(usual, s.max_iters * s.step_tokens):
        return None, [f"{usual} is too short to be a second text here: give --second_dataset"]
    return asked or usual, []


def code_digest(request: Request) -> str:
    """Of what all ideas share. The settings' defaults decide a run too."""
    declared = syntax.meaning(code.source_of(Settings))
    return digest([comparable.shared_code(), declared, request.version])[:8]


def with_texts(request: Request, sizes: dict[str, Any]) -> Plan:
    o = request.options
    under = {name: shared_settings(request.files, sizes | request.flags, name) for name in RECIPES}
    given = under[request.recipe]
    tune, flags = values_to_tune(request, given), dict(request.flags)
    if tune and not o.tune:
        flags.pop("learning_rate", None)  # it is the middle of the range instead
    axes = axes_of(request, given, {*flags, *tune})

    def sweep(dataset: str | None, folder: Path, seeds: range) -> Sweep:
        """With a `dataset`, what the user has said of the first text is left out."""
        left_out = OF_ONE_TEXT if dataset else ()
        shared, fixed = ({k: own[k] for k in own if k not in left_out} for own in (given, flags))
        shared["dataset"] = dataset or given["dataset"]
        tune_seeds = SweepOptions.tune_seeds[:1] if o.tune_seeds is None else o.tune_seeds
        options = {"grid": axes | {"seed": seeds}, "tune": tune, "tune_seeds": tune_seeds}
        return Sweep([("", shared), ("", fixed | options | {"out_dir": str(folder)})])

    data = locate_weights(given["dataset"])  # one spelling for a path
    free = dict.fromkeys(Settings.with_role("free"))
    matters = [each | free | {"dataset": data} for each in under.values()]
    key = [matters, repr(o.tune or bool(tune)), list(axes)]
    name = re.sub(r"[^\w.]+", "_", Path(data).name)[:40]
    seeds = range(1 + FRESH * request.confirming, 1 + FRESH * request.confirming + request.seeds)
    alone = sweep(None, Path(o.out_dir, name), seeds[:1])
    second, remarks = second_text(request, largest_pair(alone.cells)[0].settings)
    name += f"-{digest([key, locate_weights(second)] if second else key)[:8]}"

    # Each version of the code has a folder, so that going back to it trains nothing.
    out_dir = Path(o.out_dir).expanduser()
    root = out_dir / f"{name}-{code_digest(request)}"
    if identity.reusing() and not (request.commit or root.exists()):
        root = max(out_dir.glob(f"{name}*"), key=lambda path: path.stat().st_mtime, default=root)
    if not second:
        return Plan(request, root, [sweep(None, root, seeds)], remarks, name, sizes)
    # The texts share the seeds, so that no two pairs start from the same weights.
    texts = [sweep(None, root / "text-1", seeds[::2]), sweep(second, root / "text-2", seeds[1::2])]
    return Plan(request, root, texts, remarks, name, sizes)


def without_key_shift(plan: Plan) -> Plan:
    """If one arm has no use for it."""
    pair = largest_pair(plan.texts[0].cells)
    if plan.request.commit or not all(cell.settings.key_shift for cell in pair):
        return plan
    configs = {cell.labels[AXIS]: cell.settings.model_config(VOCABULARY) for cell in pair}
    if not (arm := next((arm for arm in configs if ignores_key_shift(configs[arm])), None)):
        return plan
    plan = with_texts(plan.request, plan.sizes | {"key_shift": False})
    if any(cell.settings.key_shift for cell in plan.cells):
        raise SettingError(f"{arm} does not use key_shift, so it cannot be asked for")
    plan.remarks.append(f"neither arm has key_shift, since {arm} does not use it")
    return plan


@waiting("planning")
def plans(request: Request, sizes: dict[str, Any] | None = None) -> list[Plan]:
    """One for each recipe under which the arms differ. `sizes` are what --hours has chosen."""
    request, found = with_options(request)._replace(skills=request.options.side_runs), []
    for recipe in [request.options.recipe] if request.options.recipe else RECIPES:
        plan = with_texts(request._replace(recipe=recipe), sizes or {})
        for cell in plan.cells:
            refuse_useless(cell.settings)
        baseline, arm = largest_pair(plan.texts[0].cells)
        refuse_other_length(baseline, arm)
        differ = replace(arm.settings, out_dir=baseline.settings.out_dir) != baseline.settings
        if differ or request.commit:
            found.append(without_key_shift(plan))
    if not found:
        raise SettingError(
            f"{request.mode} is the baseline: the recipe gives both arms those settings"
        )
    return found


def changed(plan: Plan, **changes: Any) -> Plan:
    """With these fields of its request changed, and its folders read anew."""
    return replace(with_texts(plan.request._replace(**changes), plan.sizes), remarks=plan.remarks)


def refuse_useless(s: Settings) -> None:
    """Settings that train.py takes, but with which no verdict could come of the runs."""
    if not s.max_iters:
        raise SettingError("max_iters=0 trains nothing: a verdict needs one step or more")
    if s.init_from == "resume":
        raise SettingError("init_from=resume cannot start the runs. The same command continues.")
    if not s.split_repeats:
        raise SettingError("split_repeats must be True: the verdict needs the loss on new tokens")
    if not s.model_check:
        raise SettingError("model_check must be True: a leak would look like a gain")


def refuse_other_length(baseline: Cell, arm: Cell) -> None:
    ours, theirs, name = arm.settings, baseline.settings, arm.labels[AXIS]
    own, other = (s.max_iters * s.step_tokens for s in (ours, theirs))
    if own != other:
        steps, rest = divmod(other, ours.step_tokens)
        remedy = f"Give it max_iters={steps}." if not rest else "Give both arms the same number."
        raise SettingError(
            f"{name} would read {own:,} tokens, and the baseline {other:,}. {remedy}"
        )
