extends = "base/2p7b.py"
attn_mode = "sa"
out_dir = "out/sa_2p7b"
