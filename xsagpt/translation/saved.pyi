from translation.saved import *  # noqa: F403
