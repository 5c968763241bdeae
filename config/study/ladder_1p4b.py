# The same rule up to the shape of 1p4b, on FineWeb, at 20 tokens for each parameter.
from xsagpt.study.ladder import sizes

extends = ["../base/recipe.py", "../base/modern.py"]
grid = {
    "attn_mode": ["sa", "xsa"],
    "width": sizes([256, 512, 768, 1024, 1536, 2048], block_size=2048, tokens_per_parameter=20),
    "seed": [1, 2, 3],
}
tune = {"learning_rate": [0.005, 0.01, 0.02]}
always_save_checkpoint = False
out_dir = "out/ladder_1p4b"
