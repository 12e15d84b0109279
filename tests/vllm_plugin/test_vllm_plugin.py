"""The plugin, against a stand-in for vLLM's hooks and metadata. tests/with_vllm runs it in the real engine."""

import logging
import sys
import tomllib
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from support import ROOT, run_python

from nemotron_h_vl.vllm_plugin import register

HOOKS, ARCHITECTURE = "vllm.model_executor.models.config", "NemotronH_Nano_VL_V2"
PARSE, PROPOSER = "RadioMBartPrefixForCausalLM", "ParseAuxMTPModel"
# The first two are from the metadata of vLLM 0.36.0.
REQUIRED = ("transformers<5.28.0,>=5.18.0", "huggingface_hub>=2.6.0", 'transformers>=9; extra == "future"', "numpy>9")


class NoHook:
    @staticmethod
    def verify_and_update_config(config):
        pass


class Stock(NoHook):
    @staticmethod
    def verify_and_update_model_config(model_config):
        model_config.stock_ran = True


@pytest.fixture
def install(tmp_path, monkeypatch, caplog):
    """Puts packages' metadata on the path, and returns vLLM's table of hooks."""

    def install(vllm="0.36.0", transformers="5.27.1", huggingface_hub="2.8.0", models=(PARSE, PROPOSER)):
        for name, version in {"vllm": vllm, "transformers": transformers, "huggingface_hub": huggingface_hub}.items():
            lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {line}" for line in REQUIRED)]
            (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
            (folder / "METADATA").write_text("\n".join(lines))
        monkeypatch.syspath_prepend(tmp_path)
        hooks = SimpleNamespace(MODELS_CONFIG_MAP={ARCHITECTURE: Stock, "Other": Stock}, VerifyAndUpdateConfig=NoHook)
        if not vllm.startswith("0.33"):
            hooks.register_model_config = Mock(side_effect=hooks.MODELS_CONFIG_MAP.__setitem__)
        monkeypatch.setitem(sys.modules, HOOKS, hooks)
        registry = SimpleNamespace(ModelRegistry=SimpleNamespace(get_supported_archs=lambda: models))
        monkeypatch.setitem(sys.modules, "vllm.model_executor.models", registry)
        monkeypatch.setitem(sys.modules, "vllm.config", SimpleNamespace(SpeculativeConfig=dict))
        return hooks.MODELS_CONFIG_MAP

    monkeypatch.delenv("NEMOTRON_H_VL_NO_DEFAULTS", raising=False)
    caplog.set_level(logging.INFO, "vllm")
    return install


def start(table, options=None, rate=None, saved=(6, 0.7)):
    """The tile options and the rate of an engine that was given these, for a checkpoint with those in `saved`."""
    config = SimpleNamespace(
        multimodal_config=SimpleNamespace(mm_processor_kwargs=options, video_pruning_rate=rate),
        hf_image_processor_config={"max_num_tiles": saved[0]} if saved else {},
        hf_config=SimpleNamespace(video_pruning_rate=saved[1]) if saved else SimpleNamespace(),
    )
    table[ARCHITECTURE].verify_and_update_model_config(config)
    assert config.stock_ran
    return tuple(vars(config.multimodal_config).values())


@pytest.mark.parametrize("version", ["0.33.0", "0.35.0", "0.36.0", "0.36.1.dev7+gabc.cpu"])
def test_defaults_are_set_and_logged_once_and_the_engines_values_win(install, caplog, version):
    table = install(version)
    register()
    hook, for_parse = table[ARCHITECTURE], table[PARSE]
    register()
    assert table == {ARCHITECTURE: hook, PARSE: for_parse, "Other": Stock}
    assert version == "0.33.0" or sys.modules[HOOKS].register_model_config.call_count == 2
    assert start(table, {"max_num_tiles": 3}, 0.0) == ({"max_num_tiles": 3}, 0.0)
    assert start(table, saved=None) == (None, None)
    hook.verify_and_update_model_config(SimpleNamespace(multimodal_config=None))
    assert not caplog.messages
    assert start(table) == ({"max_num_tiles": 6}, 0.7)
    assert ["max_num_tiles=6 and video_pruning_rate=0.7" in message for message in caplog.messages] == [True]
    assert start(table, {"other": 1}, saved=(6, 0.0)) == ({"other": 1, "max_num_tiles": 6}, None)


@pytest.mark.parametrize(("value", "is_off"), [("1", True), ("0", False), ("", False)])
def test_the_opt_out(install, monkeypatch, value, is_off):
    table = install()
    monkeypatch.setenv("NEMOTRON_H_VL_NO_DEFAULTS", value)
    register()
    assert (table[ARCHITECTURE] is Stock) == (PARSE not in table) == is_off


@pytest.mark.parametrize(("heads", "chosen"), [(1, None), (0, None), (1, "the user's")])
def test_parse_decodes_speculatively_if_it_has_the_head_and_the_user_chose_nothing(install, caplog, heads, chosen):
    table, model = install(), SimpleNamespace(hf_config=SimpleNamespace(num_extra_heads=heads))
    register()
    config = SimpleNamespace(model_config=model, parallel_config="parallel", speculative_config=chosen)
    table[PARSE].verify_and_update_config(config)
    mtp = {"method": "mtp", "num_speculative_tokens": 1, "target_model_config": model}
    assert config.speculative_config == (chosen or (mtp | {"target_parallel_config": "parallel"} if heads else None))
    assert ("draft head" in caplog.text) == bool(heads and not chosen)


def test_parse_does_not_decode_speculatively_on_the_older_model_runner(install, caplog):
    table, model = install(), SimpleNamespace(hf_config=SimpleNamespace(num_extra_heads=1))
    register()
    config = SimpleNamespace(
        model_config=model, parallel_config=None, speculative_config=None, use_v2_model_runner=False
    )
    table[PARSE].verify_and_update_config(config)
    assert (config.speculative_config, "Model Runner V2" in caplog.text) == (None, True)


def test_a_vllm_without_the_proposer_is_named_and_nano_keeps_its_defaults(install, caplog):
    table = install(models=[PARSE])
    register()
    assert PARSE not in table
    assert f"it has no {PROPOSER}" in caplog.text
    assert start(table) == ({"max_num_tiles": 6}, 0.7)


@pytest.mark.parametrize(
    ("versions", "named"),
    [
        ({"vllm": "0.32.1"}, [("vllm is 0.32.1", ">=0.33")]),
        ({"transformers": "5.17.0"}, [("transformers is 5.17.0", ">=5.18.0")]),
        ({"transformers": "5.16.2"}, [("transformers is 5.16.2", ">=5.17")]),
        (
            {"transformers": "5.28.0", "huggingface_hub": "1.33.0"},
            [("transformers is 5.28.0", "<5.28.0"), ("huggingface-hub is 1.33.0", ">=2.6.0")],
        ),
    ],
)
def test_each_mismatch_is_named_and_nothing_is_raised(install, caplog, versions, named):
    table = install(**versions)
    register()
    for message, parts in zip(caplog.messages, named, strict=True):
        assert all(part in message for part in parts)
    assert (table[ARCHITECTURE] is Stock) == ("vllm" in versions)


def test_a_later_vllm_without_the_hook_keeps_working(install, caplog):
    install("0.99.0").pop(ARCHITECTURE)
    register()
    assert "no defaults are set" in caplog.text


def test_the_entry_point_imports_neither_torch_nor_the_model(install, tmp_path):
    install()
    (entry,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"][
        "vllm.general_plugins"
    ].values()
    code = f"""
import pkgutil, sys, types
class Stock: verify_and_update_model_config = None
table = {{{ARCHITECTURE!r}: Stock}}
sys.modules[{HOOKS!r}] = types.SimpleNamespace(MODELS_CONFIG_MAP=table)
pkgutil.resolve_name({entry!r})()
print(Stock in table.values(), [name for name in sys.modules if "torch" in name or "modeling" in name])
"""
    assert run_python("-c", code, cwd=tmp_path).stdout == "False []\n"
