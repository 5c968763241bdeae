extends = "base/124m.py"
attn_mode = "local"
out_dir = "out/local_124m"
