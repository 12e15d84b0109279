"""Which configurations the scan's tuners are left with. test_mamba_backends.py compiles and runs the real kernels."""

import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

from nemotron_h_vl.ops import scan_configs

H100 = 232448
RTX_4090 = 101376
T4 = 65536
STATE = "_chunk_state_fwd_kernel"


def make_tuner(names):
    """As Triton's, with two candidates."""
    configs = [SimpleNamespace(kwargs=dict.fromkeys(names, size), num_warps=8, num_stages=3) for size in (1, 2)]
    return SimpleNamespace(configs=configs, cache_results=False)


@pytest.fixture
def kernels(monkeypatch):
    """The only module of a made-up mamba-ssm."""
    module = SimpleNamespace(_chunk_state_bwd_db_kernel=make_tuner(["BLOCK_SIZE_M"]))
    for name, values in scan_configs.PINNED.items():
        setattr(module, name, make_tuner([key for key in values if key.startswith("BLOCK")]))
    monkeypatch.setattr(scan_configs, "KERNEL_PACKAGE", "made_up_mamba_ssm.")
    monkeypatch.setitem(sys.modules, "made_up_mamba_ssm.kernels", module)
    monkeypatch.delenv("NEMOTRON_H_VL_AUTOTUNE", raising=False)
    return vars(module)


@pytest.fixture
def configure_on(monkeypatch):
    """Configures twice, as two prefills do, on GPUs with this much shared memory. Returns the warnings."""

    def configure(*sizes):
        cards = [SimpleNamespace(shared_memory_per_block_optin=size) for size in sizes]
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: cards[index])
        with warnings.catch_warnings(record=True, action="always") as caught:
            scan_configs.configure_scan()
            scan_configs.configure_scan()
        return [str(warning.message) for warning in caught]

    scan_configs.configure_scan.cache_clear()
    yield configure
    scan_configs.configure_scan.cache_clear()


def still_tuned(kernels):
    return {name for name, tuner in kernels.items() if len(tuner.configs) > 1}


@pytest.mark.parametrize(
    ("cards", "tile_width", "warps"), [([H100], 128, 4), ([RTX_4090], 64, 2), ([H100, RTX_4090], 64, 2)]
)
def test_forward_kernels_are_pinned_for_the_smallest_card(kernels, configure_on, cards, tile_width, warps):
    assert configure_on(*cards) == []
    assert still_tuned(kernels) == {"_chunk_state_bwd_db_kernel"}
    (config,) = kernels[STATE].configs
    assert config.kwargs == {"BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": tile_width, "BLOCK_SIZE_K": 32}
    assert (config.num_warps, config.num_stages) == (warps, 4)


def test_a_card_that_is_too_small_tunes_once_on_a_machine_and_says_so(kernels, configure_on):
    (message,) = configure_on(T4)
    assert "no fixed configuration for this GPU" in message
    assert still_tuned(kernels) == set(kernels)
    assert kernels[STATE].cache_results


def test_tuning_on_request_keeps_its_results(kernels, configure_on, monkeypatch):
    monkeypatch.setenv("NEMOTRON_H_VL_AUTOTUNE", "1")
    assert configure_on(H100) == []
    assert still_tuned(kernels) == set(kernels)
    assert all(kernels[name].cache_results for name in scan_configs.PINNED)


def test_a_request_to_tune_in_deterministic_mode_is_not_ignored_in_silence(kernels, configure_on, monkeypatch):
    monkeypatch.setenv("NEMOTRON_H_VL_AUTOTUNE", "1")
    for tuner in kernels.values():
        del tuner.configs[1:]
    (message,) = configure_on(H100)
    assert "deterministic mode" in message


def test_another_value_of_the_variable_is_refused(kernels, configure_on, monkeypatch):
    monkeypatch.setenv("NEMOTRON_H_VL_AUTOTUNE", "yes")
    with pytest.raises(ValueError, match="'yes'; it must be 0 or 1"):
        configure_on(H100)


def test_kernels_that_a_release_lacks_or_has_changed_are_named_once(kernels, configure_on):
    del kernels["_bmm_chunk_fwd_kernel"]
    kernels[STATE] = make_tuner(["TILE"])
    (message,) = configure_on(H100)
    assert f"{STATE}, _bmm_chunk_fwd_kernel" in message
    assert still_tuned(kernels) == {STATE, "_chunk_state_bwd_db_kernel"}
