from translation.check import *  # noqa: F403
