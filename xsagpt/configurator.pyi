from configurator import *  # noqa: F403
