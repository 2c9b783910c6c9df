"""The NICs as doctor shows them, and the plugins as files and under real NCCL on one GPU."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest
from conftest import BUILD

PLUGINS = BUILD / "lib/weft"
LOOPBACK = {"FI_PROVIDER": "tcp", "WEFT_NET_INTERFACES": "=lo"}
RUN_TIME = {"libc", "libm", "libstdc++", "libgcc_s", "libdl", "libpthread", "ld-linux"}
TWO_HOSTS = """version = 1
base = h100
name = two-hosts
[nic]
bandwidth = 25 Gbit/s
latency = 20 us
provider = tcp
"""
TORCH_ALL_REDUCE = """
import os, sys, torch, torch.distributed as dist
rank = int(sys.argv[1])
dist.init_process_group("nccl", init_method="file://" + sys.argv[2], rank=rank, world_size=2)
for count in (1, 1000, 1 << 24):
    values = torch.arange(count, device="cuda") * (rank + 1)
    dist.all_reduce(values)
    assert torch.equal(values, 3 * torch.arange(count, device="cuda"))
if sys.argv[3] == "die":
    if rank == 1:
        os.kill(os.getpid(), 9)
    dist.all_reduce(values)
    values.sum().item()
dist.destroy_process_group()
"""

pytestmark = pytest.mark.skipif(
    not (PLUGINS / "libnccl-net-weft.so").exists(), reason="the build had no libfabric"
)


def nic_checks(weft, **env):
    checks = weft("doctor", env={**LOOPBACK, **env})["checks"]
    return [check for check in checks if check["name"].startswith("nic")]


def test_doctor_shows_a_nic_and_what_it_lacks(weft):
    (check,) = nic_checks(weft)
    assert check["ok"] and check["detail"].startswith("lo through tcp")
    assert "no GPU memory: tcp moves bytes with the processor" in check["detail"]


@pytest.mark.parametrize(
    ("variable", "fix"),
    [
        ("WEFT_LIBFABRIC", "Install libfabric1"),
        ("WEFT_MODULE_PATH", "Install libfabric-dev"),
        ("WEFT_NET_INTERFACES", "matches WEFT_NET_INTERFACES=/absent"),
    ],
)
def test_doctor_says_why_there_is_no_nic(weft, variable, fix):
    (check,) = nic_checks(weft, **{variable: "/absent"})
    assert not check["ok"] and fix in check["detail"]


@pytest.mark.parametrize(("kind", "versions"), [("net", range(8, 12)), ("tuner", range(3, 6))])
def test_a_plugin_exports_only_its_entries_and_needs_only_the_run_time(kind, versions):
    file = PLUGINS / f"libnccl-{kind}-weft.so"
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", "-j", file], text=True)
    assert set(symbols.split()) == {f"nccl{kind.title()}Plugin_v{v}" for v in versions}
    dynamic = subprocess.check_output(["readelf", "-d", file], text=True)
    assert set(re.findall(r"NEEDED.*\[(ld-linux|[^.]+)", dynamic)) <= RUN_TIME


class Nccl:
    """The variables that select both plugins, and what NCCL then logs."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "machine.ini").write_text(TWO_HOSTS)
        self.env = LOOPBACK | {
            "LD_LIBRARY_PATH": f"{PLUGINS}:{os.environ.get('LD_LIBRARY_PATH', '')}",
            "NCCL_NET_PLUGIN": "weft",
            "NCCL_NET": "weft",
            "NCCL_TUNER_PLUGIN": "weft",
            "WEFT_MACHINE": str(folder / "machine.ini"),
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_DEBUG": "INFO",
            "NCCL_DEBUG_SUBSYS": "INIT,NET,TUNING",
            "NCCL_DEBUG_FILE": str(folder / "nccl-%p.log"),
        }

    def log(self):
        text = "".join(file.read_text() for file in self.folder.glob("nccl-*.log"))
        assert "via NET/weft/" in text and "via NET/Socket" not in text
        assert "weft: tuning 2 ranks on 2 nodes of two-hosts" in text
        return text


@pytest.fixture
def nccl(working, tmp_path):
    if not {"cuda:0", "nccl"} <= working:
        pytest.skip("there is no cuda device with NCCL")
    return Nccl(tmp_path)


TWO_ON_ONE_GPU = ["--device", "cuda:0", "--ranks", 2]


@pytest.mark.parametrize(
    "collective", ["all_reduce", "all_gather", "reduce_scatter", "alltoall", "sendrecv"]
)
def test_no_collective_has_a_wrong_value(weft, nccl, collective):
    sizes = ["-b", 8, "-e", "128M", "-f", 8, "-n", 2, "-w", 1]
    result = weft(
        "bench", "collectives", *TWO_ON_ONE_GPU, "--collective", collective, *sizes, env=nccl.env
    )
    assert result["wrong"] == 0
    assert "WARN weft" not in nccl.log()


def test_nccl_takes_the_tuners_choice(weft, nccl):
    weft(
        "bench",
        "collectives",
        *TWO_ON_ONE_GPU,
        "-b",
        8,
        "-e",
        "64M",
        "-f",
        4,
        "-n",
        1,
        "-w",
        0,
        env=nccl.env,
    )
    log = nccl.log()
    chosen = re.findall(r"weft: AllReduce of (\d+) bytes: (\w+ \w+), .* would take (\w+ \w+)", log)
    taken = re.findall(r"AllReduce: (\d+) Bytes -> Algo (\w+) proto (\w+)", log)
    assert any(ours != usual for _, ours, usual in chosen), chosen
    for size, ours, _ in chosen:
        assert {f"{a} {p}".upper() for at, a, p in taken if at == size} == {ours.upper()}


def test_two_ranks_train_as_one_does(weft, nccl, tiny, shard, tmp_path):
    def losses(name, *options, env=None):
        weft(
            *["train", "--model", tiny("llama"), "--data", shard, "--seq", 32, "--batch", 2],
            *["--steps", 4, "--precision", "fp32", "--out", tmp_path / name, *options],
            env=env,
        )
        lines = (tmp_path / name / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line)["loss"] for line in lines]

    one = losses("one", "--device", "cuda:0", "--accum", 2)
    two = losses("two", *TWO_ON_ONE_GPU, "--layout", "zero=3", env=nccl.env)
    assert len(two) == 4 and two == pytest.approx(one, rel=1e-5)  # Only the order of sums differs.
    assert "WARN weft" not in nccl.log()


def run_pytorch(nccl, ending):
    """The exit statuses of two ranks."""
    if not pytest.importorskip("torch").distributed.is_nccl_available():
        pytest.skip("this PyTorch has no NCCL")
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", TORCH_ALL_REDUCE, str(rank), nccl.folder / "store", ending],
            # NCCL lets two ranks share a GPU only if it takes them to be on different hosts.
            env=os.environ | nccl.env | {"NCCL_HOSTID": f"host-{rank}"},
        )
        for rank in range(2)
    ]
    try:
        return [rank.wait(120) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def test_an_unchanged_pytorch_program_sums_through_the_plugins(nccl):
    assert run_pytorch(nccl, "finish") == [0, 0]
    assert "WARN weft" not in nccl.log()


def test_pytorch_learns_that_a_rank_was_killed(nccl):
    # PyTorch would wait a minute for its debugging dumps.
    nccl.env |= {"WEFT_NET_TIMEOUT": "3", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100"}
    survivor, killed = run_pytorch(nccl, "die")
    assert killed == -signal.SIGKILL and survivor not in (0, -signal.SIGSEGV)
    assert "WARN weft: the peer at" in nccl.log()
