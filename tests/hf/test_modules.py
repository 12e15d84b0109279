"""Activations by transformers' names, none of which may fetch a kernel from the Hub."""

import pytest
import torch
from support import assert_close, checkpoints, parse_checkpoints
from transformers.activations import ACT2FN

from nemotron_h_vl.hf.modules import make_activation

NAMES = [name for name in ACT2FN if name != "xielu"]  # which looks for a package of its own


@pytest.mark.parametrize("name", NAMES)
def test_an_activation_equals_transformers_and_names_no_hub_kernel(name):
    x = torch.linspace(-6, 6, 101)
    activation = make_activation(name)
    assert_close(activation(x), ACT2FN[name](x), 1e-5)
    assert not hasattr(activation, "kernel_layer_name")


@pytest.mark.parametrize("make_model", [checkpoints.make_model, parse_checkpoints.make_model], ids=["Nano", "Parse"])
def test_no_layer_of_a_model_names_a_hub_kernel(make_model):
    assert [module for module in make_model().modules() if hasattr(module, "kernel_layer_name")] == []
