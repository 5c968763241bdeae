"""What a verdict is against: what --against names, or else the winners kept so far, or else sa."""

import os
from dataclasses import replace

from xsagpt.model import ATTENTION
from xsagpt.runs.record import locate_weights
from xsagpt.system.console import SettingError
from xsagpt.verdict import commits, ledger
from xsagpt.verdict.options import Request, read_arm, split_arm, with_options

AS_AN_IDEA = "idea:"


def stacked(below: str, above: str) -> str:
    """gate,window=16 and leaky.py -> gate+leaky.py,window=16"""
    names, settings = dict[str, str](), dict[str, str]()
    for mode, own in map(split_arm, (below, above)):
        for name in ATTENTION.split(mode):
            names.setdefault(locate_weights(name) if ".py" in name else name, name)
        settings |= own
    names.pop("sa", None)
    return ",".join(["+".join(names.values()) or "sa", *(f"{k}={v}" for k, v in settings.items())])


def commit_named(against: str) -> str:
    """Its hash; or nothing, if that is an idea's name."""
    commit, why_not = commits.find(against)
    try:
        read_arm(against)
    except SettingError as error:
        if commit:
            return commit
        raise SettingError(
            f"against={against} is no commit: {why_not}. As an idea: {error}"
        ) from None
    if commit:
        raise SettingError(
            f"against={against} is both an idea and a name in git. "
            f"Give --against={AS_AN_IDEA}{against} or --against={commit[:7]}."
        )
    return ""


def kept(request: Request) -> str:
    """A winner's own command is judged as it was before, and not against itself."""
    chain, o = ledger.winners(request), request.options
    for number, line in enumerate(chain):
        if not request.commit and line["arm"] == against(request, line["baseline"], True).mode:
            chain = chain[:number]
            break
    if chain and not request.commit:
        arm = chain[-1]["arm"]
        try:
            trouble = "has been edited" * (ledger.ideas_digest(arm) != chain[-1]["ideas"])
        except SettingError as error:
            trouble = f"cannot be loaded ({error})"
        if trouble:
            raise SettingError(
                f"the baseline is {arm}, which was kept, but it {trouble}. Judge the edited "
                f"idea again, or give --against, or delete its line in {ledger.path_in(o.out_dir)}."
            )
    return chain[-1]["arm"] if chain else "sa"


def against(request: Request, baseline: str, stack: bool = False) -> Request:
    mode = stacked(baseline, request.mode or "sa") if stack and baseline != "sa" else request.mode
    return request._replace(mode=mode or "sa", options=replace(request.options, against=baseline))


def chosen(request: Request) -> tuple[Request, str]:
    """The request with both arms spelled out, and a sentence that says what the baseline is."""
    asked = request.options.against
    commit = (
        commit_named(asked) if request.against_given and not asked.startswith(AS_AN_IDEA) else ""
    )
    if commit:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise SettingError("an edit is judged with one run on each GPU: start without torchrun")
        request = request._replace(commit=commit)
        both = with_options(against(request, "sa" if request.mode else kept(request), stack=True))
        said = f"The baseline is commit {commit[:7]} ({asked}). Both arms are {both.mode}."
        return against(both, both.mode), said
    if not request.mode:
        raise SettingError(
            "name the idea to judge: xsagpt verdict gate, or MODE=gate for make. "
            "To judge an edit of the code, give --against=HEAD."
        )
    if request.against_given:
        asked = asked.removeprefix(AS_AN_IDEA)
        return against(request, asked), f"The baseline is {asked}."
    request = with_options(request)  # before it is stacked, so that its own options win
    baseline = kept(request)
    why = f", which was kept earlier. {request.mode} is stacked on it; --against=sa judges it alone"
    request = request._replace(tried=request.mode)
    return against(
        request, baseline, stack=True
    ), f"The baseline is {baseline}{why * (baseline != 'sa')}."
