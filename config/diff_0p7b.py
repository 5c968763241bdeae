extends = "base/0p7b.py"
attn_mode = "diff"
out_dir = "out/diff_0p7b"
