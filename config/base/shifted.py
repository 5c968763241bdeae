# The modern recipe, changed so that a small model uses its context as a large one does.
# It is the baseline of `make verdict`. docs/verdict.md gives the reasons.
extends = "modern.py"
key_shift = True  # one layer can then copy from the context, which small models never learn unaided
bigram_rows = 0  # in a small model that table does the work that is attention's in a large one
learning_rate = 0.014
