"""Nemotron 3.5 Parse: a page's visual rows, then the prompt, through one causal decoder."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import initialization as init
from transformers.modeling_outputs import CausalLMOutputWithPast

from nemotron_h_vl.hf.compat import CACHE_NAME
from nemotron_h_vl.hf.distributed import in_lockstep
from nemotron_h_vl.hf.strict_loading import StrictPreTrainedModel
from nemotron_h_vl.layers.cache import given_cache
from nemotron_h_vl.layers.head import logits_and_loss, mean_loss
from nemotron_h_vl.layers.padding import live_positions
from nemotron_h_vl.ops.cross_entropy import IGNORED_LABEL, next_token_targets, summed_loss_without_logits
from nemotron_h_vl.parse.configuration_nemotron_parse import NemotronParseConfig
from nemotron_h_vl.parse.decoder import ParseCache, ParseDecoder
from nemotron_h_vl.parse.encoder import ParseEncoder, Projection
from nemotron_h_vl.parse.generation import ParseGenerationMixin
from nemotron_h_vl.parse.speculative import Drafter

# The published generation_config.json, for a model that has none.
DECODING = {"max_new_tokens": 9000, "repetition_penalty": 1.1, "forced_eos_token_id": 2}


class RadioMBartPrefixForCausalLM(StrictPreTrainedModel, ParseGenerationMixin):
    config: NemotronParseConfig
    input_modalities = ("image", "text")  # type: ignore[assignment]
    _tied_weights_keys: ClassVar[dict[str, str]] = {"lm_head.weight": "decoder.embed_tokens.weight"}  # type: ignore[misc]
    _supports_sdpa = _supports_flash_attn = supports_gradient_checkpointing = True
    _not_quantized = ("encoder", "lm_head")
    accepts_loss_kwargs = True  # makes Trainer pass num_items_in_batch

    def __init__(self, config: NemotronParseConfig) -> None:
        super().__init__(config)
        self.loss_type = "ForCausalLM"  # tells Trainer that labels are shifted, when it counts them
        self.encoder = ParseEncoder(config)
        self.decoder = ParseDecoder(config.decoder, config.num_extra_heads)
        self.lm_head = nn.Linear(config.decoder.d_model, config.decoder.vocab_size, bias=False)
        self.generation_config.update(**DECODING)
        self.post_init()  # type: ignore[no-untyped-call]

    def adjust_generation_fn(self, *args: Any, **kwargs: Any) -> None:
        """Without a generation_config.json, transformers would end each page after 20 tokens."""
        super().adjust_generation_fn(*args, **kwargs)  # type: ignore[misc]
        settings = self.generation_config
        if settings._from_model_config and not (settings.max_new_tokens or settings.max_length):
            settings.update(**DECODING, defaults_only=True)

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear | Projection):
            init.normal_(module.weight, std=self.config.decoder.init_std)
            if module.bias is not None:
                init.zeros_(module.bias)
        else:
            super()._init_weights(module)  # type: ignore[no-untyped-call]

    def get_input_embeddings(self) -> nn.Module:
        return self.decoder.embed_tokens

    def set_input_embeddings(self, embeddings: Any) -> None:
        self.decoder.embed_tokens = embeddings

    def _embed_pages(
        self, live: Tensor, pixel_values: Tensor | None, image_sizes: Tensor | None, content_sizes: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """For prompts whose live positions are (batch, length): the visual rows, zero-filled, and which are live."""
        if pixel_values is None:
            raise ValueError("Each prompt needs a page. Pass the processor's output for images=.")
        if image_sizes is not None and len(image_sizes) != len(live):
            raise ValueError(f"There are {len(live)} prompt(s) and {len(image_sizes)} page(s). Each takes one.")
        pages = self.encoder(pixel_values, image_sizes, content_sizes)
        rows, counts = pad_sequence(pages, batch_first=True), live.new_tensor(list(map(len, pages)), dtype=torch.long)
        if (longest := int((counts + live.sum(dim=1)).max())) > (limit := self.config.max_sequence_length):
            raise ValueError(
                f"A page and its text take {longest:,} positions, and the model's context is {limit:,}. Shorten the "
                "text, or raise config.max_sequence_length."
            )
        return rows, torch.arange(rows.shape[1], device=live.device) < counts[:, None]

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        image_sizes: Tensor | None = None,
        content_sizes: Tensor | None = None,
        past_key_values: ParseCache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        cache: ParseCache | None = None,
        mtp_loss_weight: float = 0.0,
        num_items_in_batch: Tensor | int | None = None,
        skip_logits: bool | None = None,
        _rows: Tensor | None = None,
        _live_rows: Tensor | None = None,
        _drafter: Drafter | None = None,
    ) -> Any:
        """Run the processor's output, or more text after a cache; returns a `CausalLMOutputWithPast`.

        `attention_mask`, `labels` and the outputs cover the text alone. In training, `labels` skip the logits by
        default. `mtp_loss_weight` adds that share of the draft head's loss. The last three arguments are `generate`'s.
        """
        config = self.config
        if output_attentions or config.output_attentions:
            raise ValueError("Parse does not return attention weights. Leave out output_attentions.")
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass input_ids or inputs_embeds: give the processor a prompt as text=.")
        if mtp_loss_weight and (mtp_loss_weight < 0 or labels is None or not config.num_extra_heads):
            raise ValueError("mtp_loss_weight needs a value above 0, labels, and a checkpoint that has the draft head.")
        every_layer = bool(config.output_hidden_states if output_hidden_states is None else output_hidden_states)
        cache = self._choose_cache(given_cache(past_key_values, cache, "ParseCache"), use_cache)
        embeds = self.get_input_embeddings()(input_ids) if inputs_embeds is None else inputs_embeds
        (batch, length, _), past = embeds.shape, 0 if cache is None else cache.get_seq_length()
        live = live_positions(attention_mask, batch, past, length)

        logits = loss = None
        if past and pixel_values is not None:
            raise ValueError("The cache already holds the page. Leave out pixel_values.")
        if past and _drafter is not None:
            *states, logits = _drafter.step(self, input_ids, embeds, cache, every_layer)
        elif past:
            states = self.decoder(embeds, live, length, cache, every_layer)
        else:
            text = embeds.new_ones(batch, length, dtype=torch.bool) if live is None else live.to(embeds.device)
            if _rows is None or _live_rows is None:
                _rows, _live_rows = self._embed_pages(text, pixel_values, image_sizes, content_sizes)
            both = torch.cat([_live_rows.to(text.device), text], dim=1)
            sequence = torch.cat([_rows.to(embeds), embeds], dim=1)
            states = self.decoder(sequence, None if both.all() else both, length, cache, every_layer)
        if _drafter is not None:
            _drafter.hidden = states[-1][:, -1:]

        if logits is None:
            targets = None if labels is None else next_token_targets(labels, attention_mask, None)
            logits, loss = logits_and_loss(self.lm_head, states[-1], targets, logits_to_keep, skip_logits)
            if targets is not None and loss is not None:
                if mtp_loss_weight or in_lockstep(self.decoder.extra_heads):  # DDP waits for every gradient
                    loss = loss + mtp_loss_weight * self._draft_loss(states[-1], embeds, targets, live)
                loss = mean_loss(loss, targets, num_items_in_batch)
        extras: Any = {"hidden_states": tuple(states) if every_layer else None, CACHE_NAME: cache}
        result = CausalLMOutputWithPast(loss=loss, logits=logits, **extras)
        return result if (config.return_dict if return_dict is None else return_dict) else result.to_tuple()

    def _choose_cache(self, given: ParseCache | None, use_cache: bool | None) -> Any:
        if self.training and torch.is_grad_enabled() and (given is not None or use_cache):
            raise ValueError("Training cannot use a cache. Call model.eval(), or pass use_cache=False.")
        if use_cache is None:
            use_cache = self.config.decoder.use_cache and not self.training
        return ParseCache(len(self.decoder.layers)) if given is None and use_cache else given

    def _draft_loss(self, hidden: Tensor, embeds: Tensor, targets: Tensor, live: Tensor | None) -> Tensor:
        """A state and the token after it predict what that token's own state predicts."""
        if live is not None:
            pairs = F.pad(live[:, :-1] & live[:, 1:], (1, 0)).to(targets.device)
            targets = targets.where(pairs, IGNORED_LABEL)
        guesses = self.decoder.look_ahead(hidden[:, :-1], embeds[:, 1:])
        return summed_loss_without_logits(self.lm_head, guesses, targets[:, 1:])


NemotronParseForConditionalGeneration = RadioMBartPrefixForCausalLM  # the name in the published auto_map
