extends = "base/2p7b.py"
attn_mode = "local"
out_dir = "out/local_2p7b"
