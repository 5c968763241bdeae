"""Which network a configuration means. Its task says."""

from xsagpt.model import GPT, GPTConfig
from xsagpt.task import task_of


def translates(config: GPTConfig) -> bool:
    return task_of(config).network is not GPT


def network_for(config: GPTConfig) -> type[GPT]:
    return task_of(config).network


def stand_in_for(config: GPTConfig) -> type[GPT]:
    return task_of(config).stand_in
