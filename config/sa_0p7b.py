extends = "base/0p7b.py"
attn_mode = "sa"
out_dir = "out/sa_0p7b"
