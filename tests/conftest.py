import os

import checkpoints
import pytest
import torch
from transformers import AutoProcessor

import nemotron_h_vl

nemotron_h_vl.register()
# For the GPU tests: no autotuning, which takes minutes, and float32 products that are not rounded to TF32.
os.environ.setdefault("MAMBA_DETERMINISTIC", "1")
os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """A tiny checkpoint as NVIDIA publishes it."""
    return checkpoints.write_published(tmp_path_factory.mktemp("published"), checkpoints.make_config())


@pytest.fixture
def model():
    """The model in `published`."""
    return checkpoints.make_model()


@pytest.fixture
def processor(published):
    return AutoProcessor.from_pretrained(published)
