"""model.py behind transformers' interface. An export holds a copy of this file too."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from ..model import ATTENTION, GPT, GPTConfig, LayerCache
from ..net.initial import unsaved

Memory = dict[int, tuple[Tensor, list[LayerCache]]]  # length -> (its rows, their cache)
# Arguments that would change the result, and that the network has no way to follow.
UNSUPPORTED = (
    *("output_hidden_states", "output_attentions", "past_key_values"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx"),
)
NEED_IDS = ("document_mask", "bigram_rows")  # settings that rule out inputs_embeds


def refuse_unsupported(arguments: dict[str, Any]) -> None:
    for name in UNSUPPORTED:
        if arguments.get(name) is not None and arguments[name] is not False:
            raise ValueError(f"an xsagpt model does not support {name}")


def check_positions(position_ids: Tensor, real: Tensor) -> None:
    """They must count each row's tokens from 0, with or without its padding."""
    counted, columns = real.cumsum(1) - 1, torch.arange(real.size(1), device=real.device)
    if not any(((position_ids == usual) | ~real).all() for usual in (counted, columns)):
        raise ValueError(
            "an xsagpt model does not support position_ids that restart or skip, as those of a "
            "packed batch do. Give each sequence a row of its own."
        )


class XsagptConfig(PretrainedConfig):
    model_type = "xsagpt"


class XsagptForCausalLM(PreTrainedModel, GenerationMixin):
    """The network knows nothing of padding: rows are stripped of it, and run by length."""

    config_class = XsagptConfig
    base_model_prefix = "gpt"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.gpt = GPT(GPTConfig(**config.model))
        # transformers gives no value to a tensor that is not in the state_dict.
        for name, tensor in unsaved(self.gpt).items():
            owner, _, leaf = name.rpartition(".")
            delattr(self.gpt.get_submodule(owner), leaf)
            self.gpt.get_submodule(owner).register_buffer(leaf, tensor)
        for module in self.gpt.modules():
            module._non_persistent_buffers_set.clear()
        first_names = {p: name for name, p in self.named_parameters()}
        every_name = self.named_parameters(remove_duplicate=False)
        self._tied_weights_keys = {n: first_names[p] for n, p in every_name if n != first_names[p]}
        self.post_init()

    def _init_weights(self, module: torch.nn.Module) -> None:
        """GPT initialises itself."""

    def get_input_embeddings(self) -> torch.nn.Module:
        return self.gpt.transformer.wte

    def get_output_embeddings(self) -> torch.nn.Module:
        return self.gpt.lm_head

    def resize_token_embeddings(self, new_num_tokens: int | None = None, *_: Any, **__: Any) -> Any:
        if new_num_tokens not in (None, self.gpt.config.vocab_size):
            raise ValueError(
                f"resize_token_embeddings(new_num_tokens={new_num_tokens}): an xsagpt model "
                f"keeps its {self.gpt.config.vocab_size} tokens"
            )
        return self.get_input_embeddings()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        memory: Memory | None = None,
        position_ids: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        inputs_embeds: Tensor | None = None,
        **more: Any,
    ) -> Any:
        """With `memory`, which `generate` gives, only the last position's logits are returned."""
        refuse_unsupported({name: getattr(self.config, name, None) for name in UNSUPPORTED} | more)
        inputs = self.one_input(input_ids, inputs_embeds)
        real = inputs.new_ones(inputs.shape[:2]) if attention_mask is None else attention_mask
        if (real := real.bool()).shape != inputs.shape[:2]:
            raise ValueError("an xsagpt model needs any attention_mask as (B, T)")
        if position_ids is not None:
            check_positions(position_ids, real)
        lengths, earlier = real.sum(1), dict(memory or {})
        shape = (len(real), real.size(1) if memory is None else 1, self.gpt.config.n_embd)
        hidden = self.gpt.lm_head.weight.new_zeros(shape)
        if memory is not None:
            memory.clear()
        for n in lengths[lengths > 0].unique().tolist():
            rows = lengths == n
            places = real & rows[:, None]
            part = inputs[places].unflatten(0, (-1, n))
            if memory is None:
                hidden[places] = self.hidden(part).flatten(0, 1)
            else:
                hidden[rows] = self.advance(part, earlier, memory)[:, -1:]
        logits, loss = self.gpt.logits(hidden), None
        if labels is not None:
            targets = more.get("shift_labels")
            if targets is None:
                targets = F.pad(labels.masked_fill(~real, -100)[:, 1:], (0, 1), value=-100)
            targets = targets.masked_fill(~real, -100).flatten()
            loss = F.cross_entropy(logits.flatten(0, 1).float(), targets, reduction="sum")
            # Under accumulation the Trainer counts the targets of all its micro-batches.
            loss = loss / (
                (targets >= 0).sum() if num_items_in_batch is None else num_items_in_batch
            )
        kept = more.get("logits_to_keep", 0)
        logits = logits[:, slice(-kept, None) if isinstance(kept, int) else kept]
        output = CausalLMOutput(loss=loss, logits=logits)
        return output.to_tuple() if more.get("return_dict") is False else output

    def one_input(self, ids: Tensor | None, vectors: Tensor | None) -> Tensor:
        """Ids (B, T), or the vectors (B, T, C) that take the place of their embeddings."""
        config = self.gpt.config
        if ids is not None and vectors is None:
            return ids
        if ids is not None or vectors is None:
            raise ValueError("an xsagpt model needs either input_ids or inputs_embeds")
        needing = [name for name in NEED_IDS if getattr(config, name)]
        ideas = ATTENTION.files_of(config).values()
        if type(self.gpt) is not GPT or any(b".tokens" in idea.__source__ for idea in ideas):
            needing.append("idea")
        if needing:
            raise ValueError(f"this model takes no inputs_embeds: its {needing[0]} needs the ids")
        return vectors

    def hidden(self, inputs: Tensor, cache: list[LayerCache] | None = None) -> Tensor:
        if inputs.dim() == 2:
            if (last := int(inputs.max())) >= self.gpt.config.vocab_size:
                raise ValueError(f"input_ids holds {last}, an id that this model does not have")
            return self.gpt.hidden(inputs, cache)
        # The network is given ids of no meaning, and what it looks up for them is replaced.
        with self.get_input_embeddings().register_forward_hook(lambda *_: inputs):
            return self.gpt.hidden(inputs.new_zeros(inputs.shape[:2], dtype=torch.long), cache)

    def advance(self, inputs: Tensor, earlier: Memory, memory: Memory) -> Tensor:
        """Each row goes on from the cached row that it extends, wherever a beam search put it."""
        n, block_size = inputs.size(1), self.gpt.config.block_size
        if n > block_size:
            return self.hidden(inputs[:, -block_size:])
        cache, new = self.gpt.new_cache(), inputs
        if n - 1 in earlier:
            before, kept = earlier[n - 1]
            found, parents = (inputs[:, None, :-1] == before).flatten(2).all(-1).max(1)
            if found.all():
                cache, new = kept, inputs[:, -1:]
                for layer in cache if not inputs[:, :-1].equal(before) else ():
                    layer.buffers = {name: t[parents] for name, t in layer.buffers.items()}
        memory[n] = inputs, cache
        return self.hidden(new, cache)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        asked = vars(kwargs.get("generation_config") or self.generation_config)
        refuse_unsupported(asked | kwargs)
        ids = args[0] if args else kwargs.get("inputs", kwargs.get("input_ids"))
        if kwargs.get("inputs_embeds") is not None:
            self.one_input(ids, kwargs["inputs_embeds"])
        return super().generate(*args, **kwargs | {"use_cache": False, "memory": {}})

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        memory: Memory | None = None,
        inputs_embeds: Tensor | None = None,
        **_: Any,
    ) -> dict[str, Any]:
        inputs = {"input_ids": input_ids}
        if inputs_embeds is not None:  # the prompt, and input_ids are what has been added to it
            added = self.get_input_embeddings()(input_ids)
            inputs = {"inputs_embeds": torch.cat([inputs_embeds, added], dim=1)}
        return inputs | {"attention_mask": attention_mask, "memory": memory}
