extends = "base/124m.py"
attn_mode = "sa"
out_dir = "out/sa_124m"
