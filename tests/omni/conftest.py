"""In this folder, `published`, `model` and `processor` are Nano Omni's."""

import copy

import pytest
from support import omni_checkpoints
from transformers import AutoModel, AutoProcessor

import nemotron_h_vl
from nemotron_h_vl.hf.private import unregister
from nemotron_h_vl.multimodal.configuration_multimodal import MODEL_AUTO_CLASSES


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    return omni_checkpoints.write_published(tmp_path_factory.mktemp("omni"), omni_checkpoints.nano_omni_config())


@pytest.fixture(scope="session")
def loaded(published):
    return AutoModel.from_pretrained(published), AutoProcessor.from_pretrained(published)


@pytest.fixture
def model(loaded):
    """Shared between tests. One that changes it takes `own_model`."""
    return loaded[0]


@pytest.fixture
def own_model(model):
    return copy.deepcopy(model)


@pytest.fixture
def processor(loaded):
    return loaded[1]


@pytest.fixture(scope="session")
def super_folder(tmp_path_factory):
    return omni_checkpoints.write_published(tmp_path_factory.mktemp("super"), omni_checkpoints.super_vl_config())


@pytest.fixture
def super_vl(super_folder):
    """Its folder. Afterwards, transformers has its own classes for that `model_type` again."""
    nemotron_h_vl.register(super_vl=True)
    yield super_folder
    unregister(nemotron_h_vl.NemotronH_Omni_Reasoning_V3_Config, MODEL_AUTO_CLASSES)
