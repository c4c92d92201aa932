import multiprocessing
import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ep_comm
from ep_comm.testing import RankError, assert_close, on_ranks, run_ranks, virtual_ranks
from ep_comm.testing._processes import temporary_folder


@pytest.mark.parametrize("wrong_rank", [2])
@on_ranks(3, device="cpu")
def test_all_ranks_fail_together_with_the_same_table(wrong_rank, tmp_path):
    assert tmp_path.is_dir() and dist.get_world_size() == 3
    expected = torch.ones(4 * dist.get_rank(), 8)
    assert_close(expected.bfloat16(), expected)
    actual = expected.clone()
    if dist.get_rank() == wrong_rank:
        actual[5:7, 3] = 1.5
    with pytest.raises(AssertionError) as failure:
        assert_close(actual, expected, name="the outputs")
    assert str(failure.value).splitlines() == [
        "the outputs are not close on rank 2 of 3",
        "rank  result   bad rows  largest error  first bad rows",
        "0     ok       0/0",
        "1     ok       0/4       0",
        "2     differs  2/8       0.5            5-6",
    ]
    assert_close(actual, expected, atol=0.5)
    with pytest.raises(AssertionError, match="None is not shaped like"):
        assert_close(None if dist.get_rank() == 1 else expected, expected)


@on_ranks(2, device="cpu")
def fails_on_rank_1(pid):
    assert os.getpid() != pid
    if dist.get_rank() == 1:
        raise KeyError("planted")


@on_ranks(1, device="cpu")
def skips():
    pytest.skip("not here")


def test_a_rank_that_fails_or_skips_does_so_for_the_test():
    with pytest.raises(RankError, match=r"(?s)rank 1 failed.*KeyError: 'planted'"):
        fails_on_rank_1(os.getpid())
    with pytest.raises(pytest.skip.Exception, match="not here"):
        skips()
    with pytest.raises(ep_comm.ArgumentError, match="inside a function"):
        on_ranks(2)(lambda: None)


def test_virtual_ranks_fail_together():
    def compare(comm):
        with pytest.raises(AssertionError) as failure:
            assert_close(torch.tensor([2**60 + comm.rank]), torch.tensor([2**60]), group=comm)
        return str(failure.value)

    with virtual_ranks(ep_comm.Config(16, 2, 1), 2, "naive", device="cpu") as ranks:
        first, second = ranks.run(compare)
    assert first == second and "on rank 1 of 2" in first


@pytest.mark.parametrize("format", ["none", "mxfp8", "mxfp4"])
@pytest.mark.parametrize("wrong", [0.0, float("nan")])
def test_a_format_allows_its_noise_but_not_a_wrong_row(format, wrong):
    x = torch.randn(6, 128, generator=torch.Generator().manual_seed(0))
    noisy = ep_comm.quantize(x, format).dequantize().bfloat16()
    assert_close(noisy, x, format=format)
    noisy[4] = wrong
    with pytest.raises(AssertionError, match=r"1/6 .* 4$"):
        assert_close(noisy, x, format=format)


def fork_a_child_that_exits():
    config = ep_comm.Config(16, 2, 1)
    with mock.patch.object(ep_comm.Communicator, "close", side_effect=lambda: os._exit(9)) as close:
        with temporary_folder() as folder, virtual_ranks(config, 1, "naive", device="cpu"):
            if not (child := os.fork()):
                sys.exit(7)
            code, close.side_effect = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), None
            return code, os.path.isdir(folder)


def test_a_forked_child_cleans_nothing_up_and_does_not_answer_for_its_rank():
    assert run_ranks(fork_a_child_that_exits, 1, device="cpu", timeout_s=120) == [(7, True)]


def die_before_a_child():
    if not os.fork():
        multiprocessing.parent_process().join(timeout=90)
        os._exit(0)
    os._exit(3)


def test_a_forked_child_does_not_hide_the_death_of_its_rank():
    with pytest.raises(RankError, match="rank 0 failed: exit code 3"):
        run_ranks(die_before_a_child, 1, device="cpu", timeout_s=60)
