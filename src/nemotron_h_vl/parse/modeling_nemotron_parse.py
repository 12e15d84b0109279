"""Nemotron 3.5 Parse: a page's visual rows, then the prompt, through one causal decoder."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import initialization as init
from transformers.modeling_outputs import CausalLMOutputWithPast

from nemotron_h_vl.hf.compat import CACHE_NAME
from nemotron_h_vl.hf.distributed import is_distributed
from nemotron_h_vl.hf.modules import option_or
from nemotron_h_vl.hf.strict_loading import StrictPreTrainedModel
from nemotron_h_vl.layers.batch_layout import BatchLayout
from nemotron_h_vl.layers.cache import given_cache, until_result_is_given
from nemotron_h_vl.layers.head import logits_and_loss, mean_loss, next_token_targets
from nemotron_h_vl.layers.stack import Runner, run_eagerly
from nemotron_h_vl.ops.cross_entropy import IGNORED_LABEL, summed_loss_without_logits
from nemotron_h_vl.parse.configuration_nemotron_parse import NemotronParseConfig
from nemotron_h_vl.parse.decoder import ParseCache, ParseDecoder
from nemotron_h_vl.parse.encoder import ParseEncoder, Projection
from nemotron_h_vl.parse.generation import PUBLISHED_SETTINGS, ParseGenerationMixin


class RadioMBartPrefixForCausalLM(ParseGenerationMixin, StrictPreTrainedModel):
    config: NemotronParseConfig
    input_modalities = ("image", "text")  # type: ignore[assignment]
    _tied_weights_keys: ClassVar[dict[str, str]] = {"lm_head.weight": "decoder.embed_tokens.weight"}  # type: ignore[misc]
    _supports_sdpa = True
    _supports_flash_attn = True
    supports_gradient_checkpointing = True
    _not_quantized = ("encoder", "lm_head")
    accepts_loss_kwargs = True  # makes Trainer pass num_items_in_batch

    def __init__(self, config: NemotronParseConfig) -> None:
        super().__init__(config)
        self.loss_type = "ForCausalLM"  # tells Trainer that labels are shifted, when it counts them
        self.encoder = ParseEncoder(config)
        self.decoder = ParseDecoder(config.decoder, config.num_extra_heads)
        self.lm_head = nn.Linear(config.decoder.d_model, config.decoder.vocab_size, bias=False)
        self.generation_config.update(**PUBLISHED_SETTINGS)
        self.post_init()  # type: ignore[no-untyped-call]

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
        _page_rows: Tensor | None = None,
        _page_mask: Tensor | None = None,
        _runner: Runner = run_eagerly,
    ) -> CausalLMOutputWithPast | tuple[Any, ...]:
        """Run the processor's output, or more text after a cache.

        `attention_mask`, `labels` and the outputs cover the text alone. In training, `labels` skip the logits by
        default. `mtp_loss_weight` adds that share of the draft head's loss. `_page_rows` and `_page_mask` stand for
        the pixels, as `embed_pages` gives them.
        """
        config = self.config
        if output_attentions or config.output_attentions:
            raise ValueError("Parse does not return attention weights. Leave out output_attentions.")
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass input_ids or inputs_embeds: give the processor a prompt as text=.")
        if mtp_loss_weight and (mtp_loss_weight < 0 or labels is None or not config.num_extra_heads):
            raise ValueError("mtp_loss_weight needs a value above 0, labels, and a checkpoint that has the draft head.")
        cache = self._choose_cache(given_cache(ParseCache, past_key_values, cache), use_cache)
        text = self.get_input_embeddings()(input_ids) if inputs_embeds is None else inputs_embeds
        text_layout = BatchLayout.of(text, attention_mask, cache)
        targets = None if labels is None else next_token_targets(labels, text_layout)

        embeds = text
        layout = text_layout
        if cache is None or not cache.get_seq_length():
            if _page_rows is None or _page_mask is None:
                _page_rows, _page_mask = self.embed_pages(text_layout, pixel_values, image_sizes, content_sizes)
            embeds = torch.cat([_page_rows.to(text), text], dim=1)
            layout = text_layout.after_prefix(_page_mask.to(text.device))
        elif pixel_values is not None:
            raise ValueError("The cache already holds the page. Leave out pixel_values.")
        every_layer = option_or(output_hidden_states, config.output_hidden_states)
        with until_result_is_given(cache):
            states = self.decoder(embeds, layout, cache, every_layer, _runner)
            logits, loss = logits_and_loss(self.lm_head, states[-1], targets, logits_to_keep, skip_logits)

        if targets is not None and loss is not None:
            if mtp_loss_weight or is_distributed(self.decoder.extra_heads):  # DDP waits for every gradient
                loss = loss + mtp_loss_weight * self._draft_loss(states[-1], text, targets, text_layout)
            loss = mean_loss(loss, targets, num_items_in_batch)
        extras: dict[str, Any] = {"hidden_states": tuple(states) if every_layer else None, CACHE_NAME: cache}
        output = CausalLMOutputWithPast(loss=loss, logits=logits, **extras)
        return output if option_or(return_dict, config.return_dict) else output.to_tuple()

    def embed_pages(
        self, text: BatchLayout, pixel_values: Tensor | None, image_sizes: Tensor | None, content_sizes: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The visual rows (batch, most rows, width), padded with zeros, and which of them count (batch, most rows)."""
        if pixel_values is None:
            raise ValueError("Each prompt needs a page. Pass the processor's output for images=.")
        if image_sizes is not None and len(image_sizes) != text.batch:
            raise ValueError(f"There are {text.batch} prompt(s) and {len(image_sizes)} page(s). Each takes one.")
        pages = self.encoder(pixel_values, image_sizes, content_sizes)
        longest = max(len(page) + length for page, length in zip(pages, text.unmasked_lengths(), strict=True))
        limit = self.config.max_sequence_length
        if longest > limit:
            raise ValueError(
                f"A page and its text take {longest:,} positions, and the model's context is {limit:,}. Shorten the "
                "text, or raise config.max_sequence_length."
            )
        masks = [page.new_ones(len(page), dtype=torch.bool) for page in pages]
        return pad_sequence(pages, batch_first=True), pad_sequence(masks, batch_first=True)

    def _choose_cache(self, given: ParseCache | None, use_cache: bool | None) -> ParseCache | None:
        if self.training and torch.is_grad_enabled() and (given is not None or use_cache):
            raise ValueError("Training cannot use a cache. Call model.eval(), or pass use_cache=False.")
        if given is None and option_or(use_cache, self.config.decoder.use_cache and not self.training):
            return self.new_cache()
        return given

    def _draft_loss(self, hidden: Tensor, embeds: Tensor, targets: Tensor, layout: BatchLayout) -> Tensor:
        """A state and the token after it predict what that token's own state predicts."""
        if layout.unmasked is not None:
            follows_unmasked = F.pad(layout.unmasked[:, :-1] & layout.unmasked[:, 1:], (1, 0))
            targets = targets.where(follows_unmasked.to(targets.device), IGNORED_LABEL)
        guesses = self.decoder.look_ahead(hidden[:, :-1], embeds[:, 1:])
        return summed_loss_without_logits(self.lm_head, guesses, targets[:, 1:])

    def get_input_embeddings(self) -> nn.Module:
        return self.decoder.embed_tokens

    def set_input_embeddings(self, embeddings: Any) -> None:
        self.decoder.embed_tokens = embeddings

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear | Projection):
            init.normal_(module.weight, std=self.config.decoder.init_std)
            if module.bias is not None:
                init.zeros_(module.bias)
        else:
            super()._init_weights(module)  # type: ignore[no-untyped-call]


NemotronParseForConditionalGeneration = RadioMBartPrefixForCausalLM  # the name in the published auto_map
