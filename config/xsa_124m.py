extends = "base/124m.py"
attn_mode = "xsa"
out_dir = "out/xsa_124m"
