extends = "base/2p7b.py"
attn_mode = "diff"
out_dir = "out/diff_2p7b"
