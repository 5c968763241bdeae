# The verdict's plain transformer: the strong recipe, without what stands in for published ideas.
extends = "shifted.py"
value_residual = False  # it does some of what XSA does
bigram_rows = 0  # the table does some of what an MLP does
n_sink = 0  # a sink does some of what a gate does
