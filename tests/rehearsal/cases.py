"""The runs that are rehearsed. Compiling takes most of the time, so each tries several things."""

from typing import NamedTuple

from xsagpt.model import ATTENTION


class Case(NamedTuple):
    name: str
    card: str  # a key of CARDS
    ranks: int
    arguments: list[str]  # for train.py
    must_fail_with: str = ""  # words of the error, if a mistake was planted
    nanogpt: str = ""  # a checkout, whose step is taken in place of train.py


def case(name, card, ranks, arguments, must_fail_with=""):
    """The check of the network runs on the CPU, and has tests of its own."""
    return Case(name, card, ranks, [*arguments.split(), "--model_check=False"], must_fail_with)


def cases():
    two_micro_steps = "--tokens_per_step=32768"
    # The README's command, and with it the baseline and the presets' layouts in docs/cluster.md.
    chosen = [
        Case("xsa_1p4b", "h100", 8, ["config/xsa_1p4b.py"]),
        case("local_0p7b", "a100", 8, "local_0p7b --batch_size=2"),
        case("diff_2p7b, documents", "h100", 8, "diff_2p7b --batch_size=4 --document_mask=True"),
        case("sa_1p4b, modern", "a100", 8, "sa_1p4b base/modern --parallel=fsdp --batch_size=4"),
        case(
            "124m, modern, xsa+gate, window",
            "4090",
            1,
            "sa_124m base/modern --attn_mode=xsa+gate --window=256 --tokens_per_step=65536",
        ),
        case(
            "124m, forget, deterministic, recomputed",
            "4090",
            1,
            f"sa_124m --attn_mode=forget --deterministic=True --activation_checkpointing=True "
            f"--batch_size=16 {two_micro_steps}",
        ),
        case("a verdict's run", "t4", 1, "study/verdict_size base/shifted --attn_mode=xsa"),
        case("the verdict, local", "t4", 1, "study/verdict_size base/shifted --attn_mode=local"),
    ]
    # Each mode in a third of 1p4b's layers. All have the same shapes, and so share many kernels.
    shape = f"sa_1p4b --n_layer=8 --batch_size=8 {two_micro_steps}"
    modes = [case(f"mode: {mode}", "h100", 1, f"{shape} --attn_mode={mode}") for mode in ATTENTION]
    # The ideas of other parts, in three stacks.
    shape = "sa_124m base/modern --dataset=stdlib --n_layer=2 --batch_size=8"
    stack = "embedding_again+unet+value_embeddings+smear+moe+z_loss+normuon+cautious+sqrt_decay"
    others = "leaky+second_target+momentum_warmup+qkv_apart"
    ideas = [
        case("ideas: nine", "h100", 2, f"{shape} {two_micro_steps} --idea={stack}"),
        case("ideas: fast", "h100", 2, f"{shape.replace('modern', 'fast')} {two_micro_steps}"),
        case("ideas: four", "h100", 1, f"{shape} {two_micro_steps} --idea={others}"),
    ]
    return chosen + modes + ideas + planted()


def beside_nanogpt(checkout):
    """At the shape that docs/performance.md times: eight micro-steps of 16 sequences."""
    shape = "--dataset=stdlib --tokens_per_step=131072 --larger_batch_size=None"
    return [
        case("nanoGPT", "h100", 1, f"sa_124m {shape}")._replace(nanogpt=str(checkout)),
        case("sa_124m", "h100", 1, f"sa_124m {shape}"),
        case("sa_124m, modern", "h100", 1, f"sa_124m base/modern {shape}"),
    ]


def planted():
    """So that we know the rehearsal can fail."""
    idea = "demo --attn_mode=tests/rehearsal/mistakes.py"
    too_large = "sa_2p7b --dataset=stdlib --memory_check=False --compile=False"
    return [
        case("planted: CPU tensor", "t4", 1, f"{idea}:LeftOnTheCpu --compile=False", "same device"),
        case("planted: memory", "t4", 1, f"{idea}:HiddenMemory --compile=False", "estimates only"),
        case("planted: kernel", "4090", 1, f"{idea}:TwoLookUps", "multiple indexing operations"),
        case("planted: too large", "t4", 1, too_large, "CUDA out of memory"),
    ]
