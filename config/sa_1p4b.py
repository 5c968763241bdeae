extends = "base/1p4b.py"
attn_mode = "sa"
out_dir = "out/sa_1p4b"
