# A first comparison, on the modern recipe.
extends = ["../demo.py", "../base/modern.py"]
final_eval_tokens = 65_536
grid = {"attn_mode": ["sa", "xsa"], "seed": [1, 2, 3]}
out_dir = "out/demo_modern"
