from translation.task import *  # noqa: F403
