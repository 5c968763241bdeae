from translation.pairs import *  # noqa: F403
