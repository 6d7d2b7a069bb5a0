"""What `convert` does to files. test_pairs.py has the unpatched releases load the copies."""

import contextlib
import hashlib
import io
import json
import resource
import signal
import subprocess
import sys
import tracemalloc

import pytest
import torch

from benchmarks import checkpoint_convert
from mcompat.distcp.convert import convert
from mcompat.distcp.stored import COMMON_KEY, Checkpoint
from tests.checkpoints import job, published
from tests.support.processes import patched, stock


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def test_a_chain_of_conversions_keeps_every_bit(command, source, tmp_path):
    (source / "tokenizer").mkdir()
    (source / "tokenizer" / "vocabulary.txt").write_text("a b c")
    before, folder = contents(source), source
    for version in ("0.21", "0.15.3", "0.19", "0.11", "0.16"):
        code, text = command("convert", folder, folder := tmp_path / version, "--to", version)
        assert code == 0
        assert "100% of" in text
    assert contents(source) == before
    assert (folder / "tokenizer" / "vocabulary.txt").read_text() == "a b c"
    args = torch.load(folder / "common.pt", weights_only=False)["args"]
    assert (args.seed, args.order.tolist(), args.order.dtype) == (7, [5], "uint32")
    loaded = patched(job.resumed, job.Job(bf16=True), folder)["before"]
    assert published.digest(loaded) == json.loads((source.parent / "expected.json").read_text())["digest"]


def test_embedded_common_state_is_what_torch_would_read(command, source, tmp_path):
    command("convert", source, tmp_path / "copy", "--to", "0.19")
    assert not (tmp_path / "copy" / "common.pt").exists()
    (common,) = torch.load(io.BytesIO(Checkpoint(tmp_path / "copy").objects[COMMON_KEY].read()), weights_only=False)
    assert common["iteration"] == 2
    assert common["content_metadata"] == {"distrib_optim_sharding_type": "fully_reshardable"}


def test_buckets_going_back_need_their_gradient_type(command, tmp_path):
    source = published.unpack("0.15.3-buckets", tmp_path)[0]
    assert command("convert", source, tmp_path / "new", "--to", "0.20")[0] == 0
    code, text = command("convert", tmp_path / "new", tmp_path / "old", "--to", "0.19")
    assert code == 1
    assert "--grad-dtype" in text
    assert command("convert", tmp_path / "new", tmp_path / "old", "--to", "0.19", "--grad-dtype", "float32")[0] == 0
    assert Checkpoint(tmp_path / "old").tensors.keys() == Checkpoint(source).tensors.keys()
    assert Checkpoint(tmp_path / "new").tensors.keys() != Checkpoint(source).tensors.keys()


@pytest.mark.core(">=0.16,<0.19")
def test_groups_that_the_target_cannot_express_are_refused(command, tmp_path):
    patched(job.uninterrupted, job.Job(decoupled_lr=3e-3), tmp_path / "source")
    for version, message in (
        ("0.13", "max_lr=0.003 has a schedule of its own"),
        ("0.17", "only in their learning rate"),
    ):
        code, text = command("convert", tmp_path / "source", tmp_path / version, "--to", version)
        assert code == 1
        assert message in text


@pytest.mark.core(">=0.14")
def test_a_chain_saved_without_prefixes_loads_with_them(command, tmp_path):
    chained = job.Job(layout="ep2", moe=True, distributed=False)
    bare = job.Job(layout="ep2", moe=True, distributed=False, metadata=(("chained_optim_avoid_prefix", True),))
    expected = patched(job.uninterrupted, bare, tmp_path / "source", ranks=2)[0]
    job.assert_same_run(patched(job.resumed, chained, tmp_path / "source", ranks=2)[0], expected)
    assert command("convert", tmp_path / "source", tmp_path / "copy", "--to", "0.13")[0] == 0
    job.assert_same_state(stock(job.loaded_by_stock, chained, tmp_path / "copy", ranks=2)[0], expected["before"])


def test_the_integrity_manifest_is_checked_and_renewed(command, source, tmp_path):
    def hashes(folder):
        files = (path for path in folder.iterdir() if path.name != "integrity.json")
        return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}

    (source / "integrity.json").write_text(json.dumps({"algorithm": "sha256", "files": hashes(source)}))
    assert command("convert", source, tmp_path / "copy", "--to", "0.21")[0] == 0
    assert json.loads((tmp_path / "copy" / "integrity.json").read_text())["files"] == hashes(tmp_path / "copy")
    with open(source / "__0_0.distcp", "ab") as file:
        file.write(b"!")
    code, text = command("convert", source, tmp_path / "second", "--to", "0.21")
    assert code == 2
    assert "__0_0.distcp does not match its checksum" in text


@pytest.mark.parametrize("kind", ["folder", "file", "dangling link", "the source"])
def test_an_existing_destination_is_refused(command, source, tmp_path, kind):
    copy = source if kind == "the source" else tmp_path / "copy"
    {"folder": copy.mkdir, "file": copy.touch, "dangling link": lambda: copy.symlink_to("nowhere")}.get(kind, int)()
    before = contents(tmp_path)
    code, text = command("convert", source, copy, "--to", "0.21")
    assert code == 2
    assert "already exists" in text
    assert contents(tmp_path) == before


def test_a_destination_inside_the_source_is_refused(command, source):
    code, text = command("convert", source, source / "a" / "copy", "--to", "0.21")
    assert code == 2
    assert "the source is never written to" in text
    assert not (source / "a").exists()


@pytest.mark.parametrize("version", ["0.10", "0.22", "latest", ""])
def test_an_unknown_release_is_refused(command, source, tmp_path, version):
    code, text = command("convert", source, tmp_path / "copy", "--to", version)
    assert code == 2
    assert "name one from 0.11 to 0.21" in text


def test_a_write_that_fails_leaves_nothing(source, tmp_path):
    result = subprocess.run(
        [sys.executable, "-m", "mcompat", "checkpoint", "convert", source, tmp_path / "out" / "copy", "--to", "0.21"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000)),  # as on a disk that fills
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert "copy was not written" in result.stderr
    assert list((tmp_path / "out").iterdir()) == []


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_conversion_that_is_stopped_leaves_no_destination(command, source, tmp_path, number):
    arguments = ["checkpoint", "convert", str(source), str(tmp_path / "out" / "copy"), "--to", "0.21"]
    program = f"""
import os, signal, sys
from mcompat.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
class Log:
    isatty = flush = lambda self: False
    def write(self, text):
        if "50%" in text:
            os.kill(os.getpid(), {int(number)})
sys.stderr = Log()
sys.exit(main({arguments!r}))
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode in (-number, 128 + number)
    left = [path.name for path in (tmp_path / "out").iterdir()]
    assert len(left) == (number == signal.SIGKILL)
    assert "copy" not in left
    assert command(*arguments[1:])[0] == 0
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["copy"]


def test_memory_does_not_grow_with_a_tensor(tmp_path):
    checkpoint_convert.make(tmp_path / "source", parameters=1, rows=2048, columns=2048)
    tracemalloc.start()
    convert(tmp_path / "source", tmp_path / "copy", "0.21", lambda total: contextlib.nullcontext(lambda count: None))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2048 * 2048 * 4 / 8
    assert Checkpoint(tmp_path / "copy").tensors["optimizer.state.param.layer0.weight"].shape == (2048, 2048)


@pytest.mark.parametrize(
    ("name", "target", "message"),
    [
        ("0.16.1-te-remainders-as-floats", "0.21", "remainders of the main weights"),
        ("0.14.0-te-remainders", "0.16", "remainders of the main weights"),
        ("0.18.2-te-fp8", "0.16", "safe_load_from_bytes"),
    ],
)
def test_what_the_unpatched_target_would_misread_is_refused(command, tmp_path, name, target, message):
    code, text = command("convert", published.unpack(name, tmp_path)[0], tmp_path / "copy", "--to", target)
    assert code == 1
    assert message in text


def test_attention_gets_the_extra_state_that_0_14_asks_for(command, tmp_path):
    def attention(folder):
        return {key: extent for key, extent in Checkpoint(folder).objects.items() if "core_attention" in key}

    source = published.unpack("0.16.1-te-experts", tmp_path / "new")[0]
    assert command("convert", source, tmp_path / "copy", "--to", "0.14")[0] == 0
    added = attention(tmp_path / "copy")
    assert added.keys() == attention(published.unpack("0.14.0-te-remainders", tmp_path / "old")[0]).keys() != set()
    assert [torch.load(io.BytesIO(extent.read())) for extent in added.values()] == [[None]] * 2
