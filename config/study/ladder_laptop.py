# Does the margin survive scale? Three sizes, each tuned. Give --dataset for your text.
from xsagpt.study.ladder import sizes

extends = ["laptop.py", "../base/modern.py"]
final_eval_tokens = 262_144
grid = {
    "attn_mode": ["sa", "xsa"],
    "width": sizes([48, 64, 96], block_size=256),
    "seed": [1, 2, 3, 4],
}
tune = {"learning_rate": [0.005, 0.01, 0.02]}
out_dir = "out/ladder_laptop"
