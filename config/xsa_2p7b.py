extends = "base/2p7b.py"
attn_mode = "xsa"
out_dir = "out/xsa_2p7b"
