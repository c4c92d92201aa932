import dataclasses
import json
import subprocess
import sys
import types

import pytest
import torch
from typer.testing import CliRunner

import ep_comm
from ep_comm.cli import app
from ep_comm.cli.bench.command import _bench
from ep_comm.cli.bench.round_trip import OurExchange, RoundTrip, WrongAnswer, make_tokens
from ep_comm.cli.bench.timing import Team

QUICK = ("--device", "cpu", "--repeats", "1", "--tokens", "3")


def run(*arguments):
    return CliRunner().invoke(app, ["bench", *arguments])


def test_times_every_transport_and_says_that_the_cpu_interprets():
    result = run(*QUICK, "--virtual")
    assert result.exit_code == 0, result.output
    lines = [line.split() for line in result.stdout.splitlines()]
    times = {words[0]: float(words[2].replace(",", "")) for words in lines if words[1:2] == ["none"]}
    assert tuple(times) == ep_comm.TRANSPORTS
    assert min(times.values()) > 0
    assert "2 virtual ranks" in result.stdout
    assert "interpreter" in result.stdout


def test_json_from_processes_counts_the_rows_sent():
    formats = ["none", "nvfp4_swizzled", *ep_comm.FORMATS[12:]]
    options = ("--ranks", "3", "--experts", "3", "--top-k", "3", "--transports", "all_to_all")
    result = run(*QUICK, *options, "--formats", ",".join(formats), "--json")
    data = json.loads(result.stdout)
    assert (result.exit_code, data["ok"], data["mode"], data["ranks"]) == (0, True, "cpu", 3)
    assert [row["format"] for row in data["results"]] == formats
    for row in data["results"]:
        # Each of 9 tokens picks an expert on each rank.
        assert (row["rows_sent"], row["remote_rows_sent"]) == (27, 18)
        assert 0 < row["fastest_us"] <= row["median_us"] <= row["slowest_us"]
        assert 0 < row["error"] < 2**-7


@pytest.mark.parametrize("flags", [(), ("--exact", "--unweighted", "--alignment", "4")])
def test_times_each_layout(flags):
    options = ("--transports", "all_to_all", "--formats", "fp8_block_column_major", "--layout", "rows,sorted,masked")
    result = run(*QUICK, "--virtual", *options, *flags, "--json")
    rows = json.loads(result.stdout)["results"]
    assert result.exit_code == 0 and [row["layout"] for row in rows] == ["rows", "sorted", "masked"]
    assert (rows[1]["exact"], rows[1]["weighted"]) == (bool(flags), not flags)
    assert len({row["rows_sent"] for row in rows}) == 1 and all(0 < row["error"] < 2**-7 for row in rows)


def test_takes_its_shape_from_a_model(tmp_path):
    model = {"hidden_size": 96, "num_local_experts": 6, "num_experts_per_tok": 3, "dtype": "float16"}
    (tmp_path / "config.json").write_text(json.dumps(model | {"model_type": "mixtral", "intermediate_size": 8}))
    result = run(*QUICK, "--virtual", "--transports", "naive", "--model", str(tmp_path), "--top-k", "2", "--json")
    assert json.loads(result.stdout)["shape"] == {"hidden_size": 96, "num_experts": 6, "top_k": 2, "dtype": "float16"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--tokens", "0"), "--tokens takes positive integers"),
        (("--tokens", "1,x"), "--tokens takes positive integers"),
        (("--formats", "fp7"), "can't be 'fp7'"),
        (("--transports", "one-sided"), "can't be 'one-sided'"),
        (("--top-k", "9"), "9 different experts out of 8"),
        (("--hidden", "0"), "hidden_size is 0"),
        (("--hidden", "33", "--formats", "nvfp4"), "must be even"),
        (("--ranks", "0"), "0 ranks"),
    ],
)
def test_bad_options_name_their_cause(arguments, cause):
    result = run("--device", "cpu", "--virtual", "--json", *arguments)
    assert result.exit_code == 2
    assert cause in json.loads(result.stdout)["error"]["message"]


def test_refuses_processes_that_share_a_gpu():
    world = types.SimpleNamespace(mode="shared_gpu", description="2 ranks sharing one GPU")
    with pytest.raises(ep_comm.ArgumentError, match="take turns.*--virtual"):
        _bench(world, None)


def test_a_wrong_output_gets_no_time(monkeypatch):
    combine = OurExchange.combine
    monkeypatch.setattr(OurExchange, "combine", lambda self, partial, out: combine(self, partial * 1.02, out))
    result = run(*QUICK, "--virtual", "--transports", "all_to_all", "--json")
    data = json.loads(result.stdout)
    assert (result.exit_code, data["ok"]) == (1, False)
    assert "wrong" in data["results"][0]["failed"]
    assert "median_us" not in data["results"][0]


class RowMajorScales(OurExchange):
    def dispatch(self, tokens):
        batch = super().dispatch(tokens._replace(format="mxfp8"))
        rows = batch.activations
        flat = torch.nn.functional.pad(rows.scales, (0, 0, 0, -len(rows.scales) % 128)).flatten()
        return dataclasses.replace(batch, activations=ep_comm.Quantized(tokens.format, rows.values, flat))


class RightOnlyOnce(OurExchange):
    checked = False

    def combine(self, partial, out):
        super().combine(partial, torch.empty_like(out) if self.checked else out)
        self.checked = True


@pytest.mark.parametrize("faulty", [RowMajorScales, RightOnlyOnce])
def test_the_check_catches_planted_faults(faulty):
    config, team = ep_comm.Config(256, 8, 2, 4), Team(2, torch.device("cpu"), virtual=True)
    with team.connect(config, "all_to_all") as (comms, driver):
        exchanges = {rank: faulty(comm) for rank, comm in comms.items()}
        trip = RoundTrip(config, team, driver, exchanges, make_tokens(config, team, 4, "mxfp8_swizzled"))
        with pytest.raises(WrongAnswer):
            trip.measure(rounds=1, repeats=1)


@pytest.mark.gpu
def test_times_virtual_ranks_on_a_gpu():
    options = "--virtual --ranks 2 --hidden 1024 --experts 8 --top-k 2 --tokens 4 --repeats 1 --json"
    command = [sys.executable, "-m", "ep_comm", "bench", *options.split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    methods = {row["transport"]: row["method"] for row in json.loads(done.stdout)["results"]}
    in_graphs = dict.fromkeys(("one_sided", "two_sided"), "CUDA graphs")
    assert methods == dict.fromkeys(ep_comm.TRANSPORTS, "eager calls") | in_graphs
