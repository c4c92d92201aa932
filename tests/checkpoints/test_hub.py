"""Hub ids, through the real client and a small server on this machine."""

import hashlib
import http.server
import json
import threading

import huggingface_hub.constants
import huggingface_hub.hf_api
import pytest
from safetensors.torch import save_file

import ep_comm
from ep_comm.cli.doctor_model import examine_model
from tests.checkpoints import writers
from tests.checkpoints.test_cut_files import cut
from tests.checkpoints.writers import assert_reassemble, shard_by_expert, write

COMMITS = {"main": "a" * 40, "v2": "b" * 40}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        if self.path.startswith("/api/models/owner/model/tree/"):
            files = (self.server.root / self.path.partition("?")[0].rpartition("/")[2]).iterdir()
            listed = [{"type": "file", "path": file.name, "size": 0, "oid": ""} for file in files]
            return self.answer(200, {}, json.dumps(listed).encode())
        revision, _, name = self.path.removeprefix("/owner/model/resolve/").partition("/")
        commit = COMMITS.get(revision, revision)
        file = self.server.root / commit / name
        data = file.read_bytes() if file.is_file() else b""
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest()}
        status = 200 if file.is_file() else 404
        if status == 404 and name.startswith("adapter"):
            headers = {}  # as a mirror answers
        elif status == 404:
            headers["X-Error-Code"] = "EntryNotFound" if file.parent.is_dir() else "RevisionNotFound"
        elif wanted := self.headers["Range"]:
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            status, data = 206, data[first : last + 1]
        elif self.command == "GET":
            self.server.downloads.append((revision, name, self.headers["Authorization"]))
        self.answer(status, headers, data)

    def answer(self, status, headers, data):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.downloads, server.models = tmp_path, [], {}
        for experts, (revision, commit) in zip((4, 6), COMMITS.items(), strict=True):
            model = write(tmp_path / commit, writers.unquantized(), hidden=32, inner=48, experts=experts)
            server.models[revision] = model.save(shard_by_expert)
        url, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "default-cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_rank_downloads_only_its_shards_from_one_commit_and_then_works_offline(hub, tmp_path):
    options = {"revision": "v2", "token": "made-up", "cache_dir": tmp_path / "cache"}
    expected = [real[5:] for real in hub.models["v2"].real]
    assert_reassemble([ep_comm.load_experts("owner/model", experts=[5], device="cpu", **options)], expected)
    files = ["config.json", "model.safetensors.index.json", "expert-5.safetensors"]
    assert hub.downloads == [(COMMITS["v2"] if n else "v2", file, "Bearer made-up") for n, file in enumerate(files)]

    options["local_files_only"] = True
    assert_reassemble([ep_comm.load_experts("owner/model", experts=[5], device="cpu", **options)], expected)
    with pytest.raises(ep_comm.CheckpointError, match="expert-4.safetensors is not cached"):
        ep_comm.load_experts("owner/model", experts=[4], device="cpu", **options)
    assert len(hub.downloads) == 3 and not (tmp_path / "default-cache").exists()


def test_revisions_and_subfolders(hub):
    from_model = ep_comm.Config.from_model
    assert from_model("owner/model").num_experts == 4
    assert from_model("owner/model", revision="v2").num_experts == from_model("owner/model@v2").num_experts == 6
    inner = write(hub.models["main"].folder / "small", writers.unquantized(), hidden=16, inner=16)
    for model in ("owner/model", hub.models["main"].folder):
        assert_reassemble([ep_comm.load_experts(model, device="cpu", subfolder="small")], inner.real)
    with pytest.raises(ep_comm.CheckpointError, match="the hub refused"):
        from_model("owner/model", revision="v3")
    with pytest.raises(ep_comm.ArgumentError, match="names another"):
        from_model("owner/model@v2", revision="main")
    with pytest.raises(TypeError, match="revison"):
        ep_comm.load_experts("owner/model", revison="v2")


def test_doctor_downloads_no_weights(hub):
    report = examine_model("owner/model", "v2", ranks=4, tp=1, max_tokens=8)
    assert report.ok and report.data["memory"]["experts_bytes"] == 2 * 3 * 32 * 48 * 2, json.dumps(report.data)
    assert [name for _, name, _ in hub.downloads] == ["config.json", "model.safetensors.index.json"]


def test_doctor_sees_a_damaged_file_on_the_hub(hub):
    with (hub.models["main"].folder / "expert-1.safetensors").open("ab") as file:
        file.write(b"\r\n")
    assert "damaged" in examine_model("owner/model", None, ranks=1, tp=1, max_tokens=8).data["problems"][0]


def test_a_model_that_the_hub_holds_twice_is_refused_without_downloading_its_shards(hub):
    model = hub.models["main"]
    save_file(model.tensors, model.folder / "model.safetensors")
    with pytest.raises(ep_comm.CheckpointError, match="both model.safetensors and expert-0"):
        ep_comm.load_experts("owner/model", device="cpu")
    assert not any(name.startswith("expert-") for _, name, _ in hub.downloads)
    for shard in model.folder.glob("expert-*"):
        shard.unlink()
    assert_reassemble([ep_comm.load_experts("owner/model", device="cpu")], model.real)


def test_of_cut_files_a_rank_downloads_only_its_slices(hub):
    checkpoint = cut(hub.root / COMMITS["main"], writers.unquantized(), 2, 16)
    weights = ep_comm.load_experts("owner/model", tp_rank=1, tp_size=2, device="cpu")
    assert_reassemble(
        [weights], [real.chunk(2, axis)[1] for real, axis in zip(checkpoint.real, (1, 1, 2), strict=True)]
    )
    assert {name[-18:-12] for _, name, _ in hub.downloads[1:]} == {"TP-001"}
