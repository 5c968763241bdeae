"""Which task a run's settings mean, and its data."""

from xsagpt.configurator import Settings
from xsagpt.corpus.index import pin_revision
from xsagpt.parallel.world import World
from xsagpt.runs.record import Record
from xsagpt.runs.resume import refuse
from xsagpt.settings.plugins import plugin_of
from xsagpt.system.console import UserError
from xsagpt.tasks.task import Source, Task
from xsagpt.tasks.text import Text


def task_of(s: Settings) -> type[Task]:
    if plugin := plugin_of(s):
        return plugin.task
    if s.dataset.startswith("skill:"):
        from xsagpt.tasks.skills import Skill

        return Skill
    return Text


def open_data(s: Settings, record: Record | None, world: World) -> Source:
    """At the revision that the run began with. Other content than it began with is refused."""
    task, revision = task_of(s), None
    hub = world.together(lambda: task.locate(s))
    if record:
        old, data = record["settings"], record["data"]
        if data["hub"] != ([hub.repo, hub.config] if hub else None):
            raise refuse(s, [f"dataset is {old['dataset']} there and {s.dataset} now"])
        if s.dataset_revision in (None, old["dataset_revision"]):
            revision = data["revision"]
    if hub and not revision:
        revision = world.on_first(lambda: pin_revision(s))
    source = task.source(s, revision, record["data"] if record else None, world)
    if len(set(world.gather(source.fingerprint))) > 1:
        raise UserError(f"dataset={s.dataset} does not have the same content on every node")
    if record and source.fingerprint != data["fingerprint"]:
        then = named(old["dataset"], data["revision"] or data["fingerprint"], old["text_column"])
        now = named(s.dataset, revision or source.fingerprint, s.text_column)
        raise refuse(s, [f"dataset is {then} there and {now} now"])
    return source


def named(dataset: str, content: str, column: str | None) -> str:
    return f"{dataset} (content {content[:12]}{f', text_column={column}' if column else ''})"
