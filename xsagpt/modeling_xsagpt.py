"""model.py behind transformers' interface. An export holds a copy of both files."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from .model import GPT, GPTConfig, LayerCache

Memory = dict[int, tuple[Tensor, list[LayerCache]]]  # length -> (rows of that length, their cache)


class XsagptConfig(PretrainedConfig):
    model_type = "xsagpt"


class XsagptForCausalLM(PreTrainedModel, GenerationMixin):
    """The network knows nothing of padding: rows are stripped of it, and run by length."""

    config_class = XsagptConfig
    base_model_prefix = "gpt"
    _tied_weights_keys: ClassVar = {"gpt.lm_head.weight": "gpt.transformer.wte.weight"}

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.gpt = GPT(GPTConfig(**config.model))
        for module in self.gpt.modules():  # transformers leaves an unsaved buffer uninitialised
            module._non_persistent_buffers_set.clear()
        self.post_init()

    def _init_weights(self, module: torch.nn.Module) -> None:
        """GPT initialises itself."""

    def get_input_embeddings(self) -> torch.nn.Module:
        return self.gpt.transformer.wte

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        memory: Memory | None = None,
        **_: Any,
    ) -> Any:
        """With `memory`, which `generate` gives, only the last position's logits are returned."""
        real = (
            torch.ones_like(input_ids).bool() if attention_mask is None else attention_mask.bool()
        )
        lengths, earlier = real.sum(1), dict(memory or {})
        shape = (len(real), real.size(1) if memory is None else 1, self.gpt.config.n_embd)
        hidden = self.gpt.lm_head.weight.new_zeros(shape)
        if memory is not None:
            memory.clear()
        for n in lengths[lengths > 0].unique().tolist():
            rows = lengths == n
            places = real & rows[:, None]
            idx = input_ids[places].view(-1, n)
            if memory is None:
                hidden[places] = self.gpt.hidden(idx).flatten(0, 1)
            else:
                hidden[rows] = self.advance(idx, earlier, memory)[:, -1:]
        logits, loss = self.gpt.logits(hidden), None
        if labels is not None:
            targets = labels[:, 1:].masked_fill(~(real[:, 1:] & real[:, :-1]), -100)
            loss = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), targets.flatten())
        return CausalLMOutput(loss=loss, logits=logits)

    def advance(self, idx: Tensor, earlier: Memory, memory: Memory) -> Tensor:
        """Each row goes on from the cached row that it extends, wherever a beam search put it."""
        n, block_size = idx.size(1), self.gpt.config.block_size
        if n > block_size:
            return self.gpt.hidden(idx[:, -block_size:])
        cache, new = self.gpt.new_cache(), idx
        if n - 1 in earlier:
            before, kept = earlier[n - 1]
            found, parents = (idx[:, None, :-1] == before).all(-1).max(1)
            if found.all():
                cache, new = kept, idx[:, -1:]
                for layer in cache if not idx[:, :-1].equal(before) else ():
                    layer.buffers = {name: t[parents] for name, t in layer.buffers.items()}
        memory[n] = idx, cache
        return self.gpt.hidden(new, cache)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return super().generate(*args, **kwargs | {"use_cache": False, "memory": {}})

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        memory: Memory | None = None,
        **_: Any,
    ) -> dict[str, Any]:
        return {"input_ids": input_ids, "attention_mask": attention_mask, "memory": memory}
