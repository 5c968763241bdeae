# The modern recipe, changed so that a small model uses its context as a large one does.
# It is the strong baseline of `make verdict`. docs/verdict.md gives the reasons.
extends = "modern.py"
key_shift = True  # one layer can then copy from the context, which small models never learn unaided
n_sink = 1  # somewhere for a head to look when it has nothing to say; large models learn their own
learning_rate = 0.014
