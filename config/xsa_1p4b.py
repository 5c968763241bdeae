extends = "base/1p4b.py"
attn_mode = "xsa"
out_dir = "out/xsa_1p4b"
