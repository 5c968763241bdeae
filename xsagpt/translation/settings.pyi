from translation.settings import *  # noqa: F403
