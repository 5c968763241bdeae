extends = "base/124m.py"
attn_mode = "diff"
out_dir = "out/diff_124m"
