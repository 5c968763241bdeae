from translation.model import *  # noqa: F403
