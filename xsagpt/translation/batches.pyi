from translation.batches import *  # noqa: F403
