extends = "base/0p7b.py"
attn_mode = "local"
out_dir = "out/local_0p7b"
