from xsagpt.optim import BATCH_NUMBERS  # noqa: F401
