from optim import *  # noqa: F403
