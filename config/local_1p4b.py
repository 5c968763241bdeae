extends = "base/1p4b.py"
attn_mode = "local"
out_dir = "out/local_1p4b"
