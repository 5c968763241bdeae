"""An edit as an idea: the working tree against a commit, each trained from its own code."""

import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from xsagpt.model import ATTENTION
from xsagpt.net.modes import copy_name
from xsagpt.source import code, syntax, tree
from xsagpt.study.comparison import Comparison
from xsagpt.study.pairing import CHOOSE_BATCHES, pair_up
from xsagpt.study.results import Run
from xsagpt.study.sweeps import SweepOptions
from xsagpt.system.console import UserError
from xsagpt.system.files import digest
from xsagpt.training.stopping import caught_signals
from xsagpt.verdict import commits, folder, judging, protocol, side, side_runs
from xsagpt.verdict.options import Request
from xsagpt.verdict.protocol import AXIS, OF_ONE_TEXT, Plan
from xsagpt.verdict.side import Answer, Order

# An edited preset or default may not change these.
SAME = {*CHOOSE_BATCHES, *OF_ONE_TEXT, "max_iters", "final_eval_tokens", "init_from"} - {"data"}


class Edit:
    def __init__(self, request: Request, place: Path) -> None:
        """`place` is an empty folder, for the commit's code."""
        self.place, clone = place, place / "clone"
        self.name = request.names[1]
        commits.unpack(request.commit, clone)
        used = ATTENTION.files_of(protocol.plans(request)[0].cells[0].settings)
        old, new = commits.with_ideas(clone, used), code.RUNNING | code.copies(used)
        commits.refuse_unfit(old, new, self.name)
        tree.write(old | {"COMMIT": request.commit.encode()}, place)

        ideas = {f"{copy_name(typed)}.py": typed for typed in used}
        changed = commits.edited(old, new)
        spare = commits.unused_additions(old, new, changed)
        self.files = [name for name in changed if name not in ideas and name not in spare]
        self.diff = commits.diff(old, new, self.files)
        for name in ideas.keys() & changed:  # a user's file need not lie among the code
            if not any(code.RUNNING.get(file) == new[name] for file in self.files):
                self.files.append(typed := ideas[name])
                self.diff += "\n" + commits.diff({typed: old[name]}, {typed: new[name]}, [typed])

        # Two versions of an idea would share a folder, which goes by the rest of the code.
        own = [
            [syntax.meaning(f[name]) for name in sorted(ideas) if name in changed]
            for f in (new, old)
        ]
        ours, theirs = (digest(each) if each else "" for each in own)
        tried = f"edit of {', '.join(self.files[:3])}{', …' * (len(self.files) > 3)}"
        configs = [str(commits.as_in(clone, f)) if Path(f).is_file() else f for f in request.files]
        if "optim.py" in self.files and request.options.tune_seeds is None:
            tuning = replace(request.options, tune_seeds=SweepOptions.tune_seeds[:1])
            request = request._replace(options=tuning)
        self.request = request._replace(version=ours, watched=True, tried=tried)
        self.at_commit = {"version": theirs, "watched": False, "files": configs}

    def by_the_commit(self, order: Order) -> Answer:
        order = order._replace(request=order.request._replace(**self.at_commit))  # type: ignore[arg-type]
        (path := self.place / "order").write_bytes(pickle.dumps(order))
        command = [sys.executable, "-P", "-m", side.__name__, str(path)]
        with subprocess.Popen(command, env=tree.environment(self.place)) as process:
            before = {
                n: signal.signal(n, lambda n, _: process.send_signal(n)) for n in caught_signals()
            }
            status = process.wait()
        for number, handler in before.items():
            signal.signal(number, handler)
        if status - 128 in before or -status in before:
            raise KeyboardInterrupt
        if status:
            raise UserError(
                f"{self.name} fails as shown above. If it is too old, give a later one."
            )
        if isinstance(answer := pickle.loads(path.read_bytes()), judging.Stopped):
            raise answer
        if isinstance(answer, Exception):
            raise UserError(f"under the code of {self.name}: {answer}")
        return answer

    def check(self, plan: Plan) -> None:
        """Before any run: both networks are sound, the arms differ, and not in their data."""
        order = Order(plan.request, plan.sizes)
        ours = side.carry_out(order)
        theirs = self.by_the_commit(order) if self.files else ours
        if ours.root == theirs.root:
            unused = f" It does not use the edit in {', '.join(self.files)}." * bool(self.files)
            hint = " For an edited idea, name it: xsagpt verdict IDEA --against=HEAD." * bool(
                unused
            )
            raise UserError(
                f"there is no difference from {self.name} in how {plan.request.mode} is trained."
                f"{unused}{hint}"
            )
        for own, other in zip(ours.settings, theirs.settings, strict=False):
            if name := min((n for n in SAME if own.get(n) != other.get(n)), default=""):
                raise UserError(
                    f"the edit makes {name}={own.get(name)}, and {self.name} has "
                    f"{other.get(name)}. Both arms must read and be scored on the same tokens: "
                    f"undo that, or give both --{name}."
                )

    def compared(self, plan: Plan) -> list[Comparison]:
        """Trains what is missing."""
        arm, baseline = plan.request.names
        sides, answers = {baseline: self.by_the_commit, arm: side.carry_out}, dict[str, Answer]()

        def tries(name: str) -> dict[str, side_runs.Tries]:
            made = answers[name].tries if name in answers else {}
            return {skill: [run.last["val_accuracy"] for run in made[skill]] for skill in made}

        # The baseline comes again, if the edit's tries at a skill have earned it a longer one.
        for name, other in ((baseline, arm), (arm, baseline), (baseline, arm)):
            own, others = tries(name), tries(other)
            if name not in answers or any(side_runs.needs_another(own[k], others[k]) for k in own):
                answers[name] = sides[name](Order(plan.request, plan.sizes, others))
        for name, answer in answers.items():
            for run in answer.runs:
                run.labels = run.labels | {AXIS: name}

        def tried(start: Run, skill: str, number: int) -> Run | None:
            return next(iter(answers[start.labels[AXIS]].tries.get(skill, [])[number:]), None)

        comparisons = pair_up([*answers[baseline].runs, *answers[arm].runs], AXIS, baseline)
        c = comparisons[-1]
        if not c.withheld and (plan.request.skills or folder.needs_skills(c)):
            folder.add_skills(c, tried)
        folder.decide(comparisons)
        return comparisons


@contextmanager
def opened(request: Request) -> Iterator[Edit | None]:
    with tempfile.TemporaryDirectory(prefix="xsagpt-commit-") as place:
        yield Edit(request, Path(place)) if request.commit else None
