import importlib
import warnings

import pytest
import torch
import triton

from ep_kernels import runtime


def warnings_of_import(monkeypatch, torch_version, triton_version):
    monkeypatch.setattr(torch, "__version__", torch_version)
    monkeypatch.setattr(triton, "__version__", triton_version)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        importlib.reload(runtime)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("versions", [("2.11.0+cu130", "3.6.0"), ("2.12.1", "3.7.1"), ("2.16.1", "3.9.0+git1a2b")])
def test_supported_releases_are_silent(monkeypatch, versions):
    assert warnings_of_import(monkeypatch, *versions) == []


def test_later_releases_get_one_warning(monkeypatch):
    (message,) = warnings_of_import(monkeypatch, "2.110.0a0", "3.10.0")
    assert "up to 2.16, but this is torch 2.110.0a0" in message and "this is triton 3.10.0" in message
