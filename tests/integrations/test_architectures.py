"""Every MoE architecture of the installed transformers, against the stock model."""

import copy

import pytest
import torch

import ep_comm
from ep_comm.diff.reference import reference_layer
from ep_comm.integrations.transformers import expert_parallel, load_without_experts
from tests.checkpoints.writers import relative_error, routed_tokens
from tests.integrations.architectures import EXPERTS, HIDDEN, build, logits, moe_folders

pytestmark = pytest.mark.slow

# Their experts are no stack of feed-forward networks in a decoder.
REFUSED = dict.fromkeys(("doge", "nllb_moe", "switch_transformers", "vitpose_backbone"), "has no experts that ep_comm")
# Its vision tower has experts too, of other sizes.
REFUSED |= {"dots3_note": r"has Shape\(.*, but .* has Shape"}
FOLDERS = moe_folders()
# The checkpoint holds a set of experts for each modality, and `load_experts` reads the one for text.
TEXT_EXPERTS_ONLY = "ernie4_5_vl_moe"


def assert_matches(model, expected, **settings):
    with expert_parallel(model, **settings) as parallel:
        assert relative_error(logits(model), expected) < 2e-5
        assert parallel.comm.expert_load.sum() > 0


@pytest.mark.parametrize("folder", [folder for folder in FOLDERS if folder not in REFUSED])
def test_it_matches_the_stock_model_in_memory_and_from_its_files(folder, tmp_path):
    try:
        expected = logits(stock := build(folder))
    except Exception as error:
        # Nothing of ours has run yet, and most releases of transformers bring a model that needs sizes of its own.
        pytest.skip(f"{folder} needs an entry in QUIRKS: {error!r}")
    assert_matches(copy.deepcopy(stock), expected)
    for original_names in (True, False):
        saved = tmp_path / str(original_names)
        stock.save_pretrained(saved, save_original_format=original_names, max_shard_size="1MB")
        config = ep_comm.Config.from_model(saved)
        assert (config.hidden_size, config.num_experts) == (HIDDEN, EXPERTS)
        if folder != TEXT_EXPERTS_ONLY:
            assert_matches(load_without_experts(saved), expected, checkpoint=saved)
            continue
        theirs, tokens = stock.model.language_model.layers[1].mlp.text_moe.experts, routed_tokens(9, HIDDEN, EXPERTS)
        with torch.no_grad():
            assert relative_error(reference_layer(*tokens, ep_comm.load_experts(saved, 1)), theirs(*tokens)) < 1e-6


@pytest.mark.parametrize("folder", [folder for folder in FOLDERS if folder in REFUSED])
def test_the_others_are_refused(folder):
    with pytest.raises(ep_comm.ArgumentError, match=REFUSED[folder]):
        expert_parallel(build(folder))
