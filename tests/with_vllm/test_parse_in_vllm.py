"""Parse against real vLLM, on a folder that this code saved."""

import json
import re
from urllib.request import urlopen

import pytest
import torch
from support import data_url, encoded, parse_checkpoints, picture, says
from support.drawn_pages import write_pdf
from transformers import AutoModel, AutoProcessor
from with_vllm.engines import TRITON

from nemotron_h_vl.cli.logprob_client import read_answer
from nemotron_h_vl.cli.main import main
from nemotron_h_vl.parse.processing_nemotron_parse import DEFAULT_PROMPT

PAGES = {"aligned": picture(1, 128, 96), "shrunk": picture(2, 500, 700), "strip": picture(3, 150, 9)}
OPTED_OUT = {"NEMOTRON_H_VL_NO_DEFAULTS": "1"}
DRAFTS, ACCEPTED = "vllm:spec_decode_num_drafts", "vllm:spec_decode_num_accepted_tokens"


@pytest.fixture(scope="module")
def folder(vllm, tmp_path_factory):
    """Its draft head is fitted to two of the pages, so that some draft tokens are accepted and some are not."""
    folder, config = tmp_path_factory.mktemp("parse"), parse_checkpoints.conformance_config()
    if vllm.version.startswith("0.33."):  # it wants the published encoder's name, but lets `args` shrink that encoder
        sizes = config.encoder.sizes._asdict()
        config.encoder.update(sizes | {"args": config.encoder.args | sizes | {"model": "vit_so400m_patch16_224"}})
    model, processor = parse_checkpoints.make_model(config), parse_checkpoints.make_processor(config)
    inputs = processor(list(PAGES.values())[:2], DEFAULT_PROMPT, return_tensors="pt")
    parse_checkpoints.fit_draft_head(model, inputs, max_new_tokens=12, **parse_checkpoints.PLAIN)
    model.generation_config.update(max_new_tokens=24)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def largest_gap(folder, answers):
    """Holds the prompts and greedy tokens to ours, and returns the largest difference in a top-5 log-probability."""
    model, processor, gaps = AutoModel.from_pretrained(folder), AutoProcessor.from_pretrained(folder), []
    options = {"max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True} | parse_checkpoints.PLAIN
    for name, page in PAGES.items():
        inputs, theirs = processor(page, DEFAULT_PROMPT, return_tensors="pt"), answers[name]
        output = model.generate(**inputs, **options)
        assert theirs["prompt"] == [1] * (len(inputs.pixel_values) // 4 + 1) + inputs.input_ids[0].tolist(), name
        assert theirs["tokens"] == output.sequences[0, -12:].tolist(), name
        for ours, top in zip(torch.cat(output.logits).log_softmax(1), theirs["top"], strict=True):
            gaps += [abs(ours[token].item() - logprob) for token, logprob in top.items()]
    return max(gaps)


@pytest.mark.parametrize("setting", ["stock", "plugin", "opted out", "older runner"])
def test_offline(vllm, folder, plugin, show, setting):
    if setting == "older runner" and not vllm.version.startswith("0.33."):
        pytest.skip("this vLLM has only the newer model runner")
    requests = {
        name: {"prompt": f"<pad>{DEFAULT_PROMPT}", "multi_modal_data": {"image": PAGES[name]}} for name in PAGES
    }
    older = plugin | {"VLLM_USE_V2_MODEL_RUNNER": "0"}
    variables = (
        TRITON | {"stock": {}, "plugin": plugin, "opted out": plugin | OPTED_OUT, "older runner": older}[setting]
    )
    answers = vllm.call(
        "generate", variables, model=str(folder), requests=requests, max_model_len=512, disable_log_stats=False
    )
    drafts, accepted = (answers["metrics"].get(name, 0) for name in (DRAFTS, ACCEPTED))
    show(f"Parse, {setting}: {(gap := largest_gap(folder, answers)):.1e}, {accepted} of {drafts} drafts accepted")
    assert gap < 1e-4
    assert 0 < accepted < drafts if setting == "plugin" else drafts == 0


def as_answer(completion):
    _, prompt, steps = read_answer(completion)
    return {"prompt": prompt, "tokens": [step.token for step in steps], "top": [step.top for step in steps]}


@pytest.mark.parametrize("is_opted_out", [False, True])
def test_served(vllm, folder, plugin, show, tmp_path, is_opted_out):
    parts = [{"type": "image_url", "image_url": {"url": data_url(encoded(page))}} for page in PAGES.values()]
    requests = [{"messages": [says("user", part)], "max_tokens": 12} for part in parts]
    pdf = write_pdf(
        tmp_path / "two.pdf", [(72, 90, f"BT /F 20 Tf 9 40 Td ({word}) Tj ET", "") for word in ("one", "two")]
    )
    parse = ["parse", str(pdf), "--format=json", "--max-new-tokens=12"]
    flags = ("--dtype=float32", "--max-model-len=512", "--generation-config=vllm")
    with vllm.serve(folder, *flags, variables=TRITON | plugin | (OPTED_OUT if is_opted_out else {})) as url:
        completions = vllm.call("ask_through_openai", url=url, requests=requests)
        main([*parse, f"--server={url}", f"--output={tmp_path / 'theirs'}"])
        with urlopen(url.removesuffix("v1") + "metrics") as reply:
            drafts = sum(map(float, re.findall(rf"^{DRAFTS}_total\S* (\S+)", reply.read().decode(), re.MULTILINE)))
    gap = largest_gap(folder, dict(zip(PAGES, map(as_answer, completions), strict=True)))
    show(f"Parse, served{', opted out' * is_opted_out}: {gap:.1e}, {drafts:.0f} drafts")
    assert gap < 1e-4
    assert (drafts == 0) == is_opted_out

    main([*parse, f"--model={folder}", f"--output={tmp_path / 'ours'}"])
    ours, theirs = (json.loads((tmp_path / side / "two.json").read_text())["pages"] for side in ("ours", "theirs"))
    assert ours == theirs
    assert all(page["blocks"] for page in ours)
