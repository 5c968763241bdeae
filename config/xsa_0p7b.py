extends = "base/0p7b.py"
attn_mode = "xsa"
out_dir = "out/xsa_0p7b"
