extends = "base/1p4b.py"
attn_mode = "diff"
out_dir = "out/diff_1p4b"
