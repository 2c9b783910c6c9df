"""Starting ranks, their messages and their memory, and how a job ends when one is lost."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
from conftest import ROOT

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
COLLECTIVES = ["all_reduce", "all_gather", "reduce_scatter", "alltoall", "sendrecv"]
PING = ["bench", "collectives", "--device", "cpu", "-b", 8, "-e", 8]
PATIENCE = 60


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Started:
    """A command in the background."""

    def __init__(self, command, log, env):
        self.log = log
        self.family = []
        with log.open("w") as file:
            self.process = subprocess.Popen(
                list(map(str, command)),
                env={**os.environ, **{name: str(value) for name, value in env.items()}},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=file,
            )

    def ranks(self):
        self.family = psutil.Process(self.process.pid).children(recursive=True)
        found = [p for p in self.family if p.name() == "weft"]
        return sorted(found, key=lambda p: int(p.environ()["OMPI_COMM_WORLD_RANK"]))

    def errors(self):
        return [line for line in self.log.read_text().splitlines() if line.startswith("weft: ")]

    def failure(self, status):
        assert self.process.wait(PATIENCE) == status, self.log.read_text()
        (message,) = self.errors()
        return message

    def succeeds(self):
        assert self.process.wait(PATIENCE) == 0, self.log.read_text()

    def kill(self):
        if self.process.poll() is None:
            self.family += psutil.Process(self.process.pid).children(recursive=True)
        for process in [*self.family, self.process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


@pytest.fixture
def start(tmp_path):
    started = []

    def run(command, **env):
        started.append(Started(command, tmp_path / f"{len(started)}.log", env))
        return started[-1]

    yield run
    for each in started:
        each.kill()


def write_config(folder, width, layers):
    config = {"model_type": "llama", "vocab_size": 300, "max_position_embeddings": 64}
    config |= {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({**config, "num_attention_heads": 4}))
    return folder


@pytest.fixture
def training(weft, shard, tmp_path):
    model = write_config(tmp_path / "model", 32, 2)

    def command(*options, out="out"):
        return weft.command(
            *["train", "--model", model, "--from-scratch", "--data", shard, "--seq", 16],
            *["--device", "cpu", "--precision", "fp32", "--threads", 1, "--schedule", "constant"],
            *["--out", tmp_path / out, *options],
        )

    return command


def losses(out):
    return [json.loads(line)["loss"] for line in (out / "metrics.jsonl").read_text().splitlines()]


def checkpoints(out):
    return sorted(int(path.name[5:]) for path in out.glob("checkpoints/step-*[0-9]"))


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_collectives_give_the_right_values(weft, device, collective):
    """The largest size is cut into several pieces, the last of them short."""
    for dtype, ranks in ("float", 2), ("bfloat16", 3):
        options = ["-b", 13, "-e", "13M", "-f", 1024, "-n", 1, "-w", 0, "-d", dtype]
        options += ["--device", device, "--ranks", ranks, "--collective", collective]
        result = weft("bench", "collectives", *options, timeout=180)
        timings = [row[form] for row in result["rows"] for form in row if form.endswith("place")]
        assert len(result["rows"]) == 3
        assert {timing["wrong"] for timing in timings} == {0}


def test_the_table_has_the_columns_of_nccl_tests(weft):
    command = [*MPIRUN, "-n", "2", *weft.command(*PING, "-e", 16, "-f", 2, "-g", 1)]
    lines = subprocess.check_output(command, text=True, timeout=PATIENCE).splitlines()
    heading = "# size count type redop root" + 2 * " time algbw busbw #wrong"
    assert lines[2].split() == heading.split()
    rows = [line.split() for line in lines if not line.startswith("#")]
    assert [row[:4] for row in rows] == [["8", "2", "float", "sum"], ["16", "4", "float", "sum"]]
    assert "# Out of bounds values : 0 OK" in lines


def test_memory_falls_as_zero_promises(weft, tmp_path):
    """By the kernel's count. An fp32 weight, its gradient and its two moments take 4 bytes each."""
    width, layers, ranks = 256, 24, 4
    block = 13 * width * width * 4
    model = write_config(tmp_path / "model", width, layers)
    # Through a small process, since a child's peak starts at the size of its parent.
    probe = (
        "import resource, subprocess, sys; subprocess.check_output(sys.argv[1:]);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)"
    )
    command = ["bench", "train", "--model", model, "--device", "cpu", "--precision", "fp32"]
    command += ["--batch", 1, "--seq", 8, "--steps", 1, "--warmup", 0, "--ranks", ranks]
    peaks = [
        int(subprocess.check_output([sys.executable, "-c", probe, *each], timeout=180))
        for each in (weft.command(*command, "--layout", f"zero={zero}") for zero in range(4))
    ]
    print("MiB of a rank at each stage:", [round(peak / 2**20) for peak in peaks])
    for peak, sharded in zip(peaks[1:], (2, 3, 4), strict=True):
        promised = sharded * layers * block * (1 - 1 / ranks)
        # Two blocks' weights and two's gradients are whole at a time, and MPI takes two for a sum.
        assert peaks[0] - peak >= promised - 6 * block


def test_a_signal_leaves_a_checkpoint(start, training, tmp_path):
    job = start(training("--ranks", 2, "--steps", 10**6))
    metrics = tmp_path / "out" / "metrics.jsonl"
    wait_until(lambda: metrics.exists() and metrics.stat().st_size > 0)
    job.process.terminate()
    message = job.failure(1)
    (step,) = checkpoints(tmp_path / "out")
    assert message.startswith(f"weft: stopped by a signal, with a checkpoint of step {step}.")


@pytest.mark.parametrize(
    ("blow", "words"), [(signal.SIGKILL, "has died"), (signal.SIGSTOP, "has been silent for 3 s")]
)
def test_a_lost_rank_on_one_machine(start, training, tmp_path, blow, words):
    job = start(training("--ranks", 3, "--steps", 10**6, "--save-every", 5, "--rank-timeout", 3))
    wait_until(lambda: checkpoints(tmp_path / "out"))
    ranks = job.ranks()
    ranks[2].send_signal(blow)
    assert job.failure(1).startswith(f"weft: rank 2 on {socket.gethostname()} {words}")
    wait_until(lambda: all(map(has_ended, ranks)))


@pytest.mark.parametrize(
    ("option", "message"),
    [
        (["--lr", 1], "weft: rank 1 differs from rank 0 in --lr"),
        (["--layout", "tp=2"], "weft: rank 1 differs from rank 0 in --layout"),
        (["--model", "/no/such/model"], "weft: rank 1 on "),
    ],
)
def test_one_rank_with_another_command(start, training, option, message):
    job = start([*MPIRUN, "-n", 1, *training(), ":", "-n", 1, *training(*option)])
    assert job.failure(2).startswith(message)


def test_ranks_that_see_other_checkpoints(start, training, tmp_path):
    """As with an --out on each node's own disk."""
    first = training("--steps", 2, "--resume")
    assert subprocess.run(first, capture_output=True).returncode == 0
    other = training("--steps", 2, "--resume", "--out", tmp_path / "elsewhere")
    job = start([*MPIRUN, "-n", 1, *first, ":", "-n", 1, *other])
    assert "differs from rank 0 in the checkpoints that it finds" in job.failure(2)


def test_a_slow_rank_is_waited_for(start, training, tmp_path):
    """Rank 0 can't write its result until the pipe is read."""
    command = training("--ranks", 2, "--steps", 1, "--rank-timeout", 2)
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    held = os.open(pipe, os.O_RDWR | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(held, bytes(4096))
    job = start([*MPIRUN, "-n", 2, "sh", "-c", f'exec "$@" >{pipe}', "sh", *command])
    wait_until(lambda: "wrote the model" in job.log.read_text())
    time.sleep(4)
    assert job.process.poll() is None
    os.read(held, 1 << 20)
    assert job.process.wait(PATIENCE) == 0
    os.close(held)


def test_a_rank_that_is_stuck_is_named(start, training, tmp_path):
    """Rank 1 opens data that nobody ever writes."""
    os.mkfifo(tmp_path / "stuck")
    command = training("--steps", 1, "--stall-timeout", 3)
    job = start([*MPIRUN, "-n", 1, *command, ":", "-n", 1, *command, "--data", tmp_path / "stuck"])
    message = job.failure(1)
    assert "no rank has made progress for 3 s" in message
    assert f"The others wait for rank 1 on {socket.gethostname()}" in message


def test_training_is_not_taken_for_a_stall(start, training, tmp_path):
    job = start(training("--ranks", 2, "--steps", 10**6, "--stall-timeout", 3))
    wait_until((tmp_path / "out/metrics.jsonl").exists)
    time.sleep(5)
    assert job.process.poll() is None, job.log.read_text()


@pytest.fixture
def port():
    """Bound, so that nothing but the test's own rank 0 can take it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.fixture
def rank(weft, start, port):
    def run(index, *options, size=2, **env):
        place = {"RANK": index, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        return start(weft.command(*PING, *options), **place, **env)

    return run


def listeners(started):
    connections = psutil.Process(started.process.pid).net_connections()
    return [tuple(c.laddr) for c in connections if c.status == psutil.CONN_LISTEN]


def test_the_rendezvous_outlives_strangers(rank, port, oneccl):
    first = rank(0, WEFT_JOB_TOKEN="right")
    wait_until(lambda: listeners(first))
    assert listeners(first) == [("127.0.0.1", port)]
    with socket.create_connection(("127.0.0.1", port)):  # Says nothing.
        for words in b"GET / HTTP/1.1\r\n\r\n", b"x" * 20_000, b"weft-1 -1 2 host right\n":
            with socket.create_connection(("127.0.0.1", port), PATIENCE) as stray:
                stray.sendall(words)
                with contextlib.suppress(ConnectionResetError):
                    assert stray.recv(1) == b""
        assert "WEFT_JOB_TOKEN is not the job's" in rank(1, WEFT_JOB_TOKEN="wrong").failure(2)
        rank(1, WEFT_JOB_TOKEN="right")
        first.succeeds()


def test_rank_0_may_start_late(rank, oneccl):
    early = rank(1)
    time.sleep(1)
    rank(0).succeeds()
    early.succeeds()


def test_oneccl_leaves_the_result_alone(weft, rank, port, oneccl):
    rank(1, "--find-slow")
    place = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    result = json.loads(weft.run(*PING, "--find-slow", "--json", env=place).stdout)
    assert result["wrong"] == 0 and "slow" in result


def test_ranks_with_no_transport_are_told_the_ways(rank, tmp_path):
    first, _ = (rank(index, WEFT_MODULE_PATH=tmp_path) for index in range(2))
    assert "need mpirun, srun --mpi=pmix or oneCCL" in first.failure(2)


def test_a_scheduler_is_told_to_retry_a_missing_gpu(weft):
    if not (weft.program.parents[1] / "lib/weft/libweft-cuda.so").exists():
        pytest.skip("weft was built without CUDA")
    command = ["bench", "train", "--model", ROOT / "examples/tiny-model", "--device", "cuda:63"]
    weft.refusal(*command)
    weft.refusal(*command, status=1, env={"JOB_COMPLETION_INDEX": "0", "NNODES": "1"})


def test_a_rank_that_never_starts(rank):
    assert "rank 1 did not reach rank 0" in rank(1, "--start-timeout", 1).failure(1)
    assert "rank 1 did not arrive" in rank(0, "--start-timeout", 1).failure(1)


def test_ranks_that_count_differently(rank):
    for each in rank(0), rank(1, size=3):
        assert "counts 3 ranks in the job, and rank 0 counts 2" in each.failure(2)


@pytest.mark.parametrize(
    "variables",
    [
        "TORCHELASTIC_RUN_ID=a RANK={i} WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={below}",
        "PET_NNODES=2 PET_NODE_RANK={i} PET_MASTER_ADDR=127.0.0.1 PET_MASTER_PORT={port}",
        "JOB_COMPLETION_INDEX={i} NNODES=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={port}",
        "SLURM_PROCID={i} SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=127.0.0.[1-2]"
        " MASTER_PORT={port}",
    ],
    ids=["torchrun", "kubeflow", "indexed-job", "srun"],
)
def test_each_launcher(weft, start, port, device, variables, oneccl):
    def run(i):
        words = variables.format(i=i, port=port, below=port - 1).split()
        return start(["env", *words, *weft.command(*PING, "--device", device)])

    for each in run(0), run(1):
        each.succeeds()


class Host:
    """Network, host name and mount namespaces, which last as long as one process."""

    def __init__(self, start, name):
        script = f"hostname {name} && ip link set lo up && exec sleep 600"
        holder = start(["unshare", "--net", "--uts", "--mount", "sh", "-c", script]).process
        wait_until(
            lambda: holder.poll() is not None or psutil.Process(holder.pid).name() == "sleep"
        )
        if holder.poll() is not None:
            pytest.skip("network namespaces can't be made here")
        self.pid = holder.pid
        self.enter = ["nsenter", "--target", str(holder.pid), "--net", "--uts", "--mount"]

    def run(self, script):
        subprocess.run([*self.enter, "sh", "-ec", script], check=True)


@pytest.fixture
def hosts(start):
    a, b = Host(start, "host-a"), Host(start, "host-b")
    a.run(f"ip link add name wire type veth peer name wire netns {b.pid}")
    for number, host in enumerate((a, b), 1):
        host.run(f"ip address add 10.0.0.{number}/24 dev wire; ip link set wire up")
    return a, b


def test_a_name_that_is_known_late(weft, start, hosts, tmp_path, oneccl):
    names = tmp_path / "hosts"
    names.touch()
    jobs = []
    for index, host in enumerate(hosts):
        host.run(f"mount --bind {names} /etc/hosts")
        place = {"JOB_COMPLETION_INDEX": index, "NNODES": 2, "MASTER_ADDR": "job-0.job"}
        jobs.append(start([*host.enter, *weft.command(*PING, "--ranks", 2)], **place))
    time.sleep(1)
    names.write_text("10.0.0.1 job-0.job\n")
    for job in jobs:
        job.succeeds()


@pytest.mark.parametrize("blow", ["kill", "stop", "cut"])
def test_two_hosts_lose_a_rank_and_resume(start, training, hosts, tmp_path, blow):
    a, b = hosts
    remote_shell = tmp_path / "remote-shell"
    remote_shell.write_text(f'#!/bin/sh\nshift\nexec {" ".join(b.enter)} sh -c "$*"\n')
    remote_shell.chmod(0o755)
    mpirun = [*a.enter, *MPIRUN, "--host", "10.0.0.1,10.0.0.2", "--leave-session-attached"]
    settings = {"OMPI_MCA_plm_rsh_agent": remote_shell, "OMPI_MCA_btl": "self,tcp"}
    settings |= {"OMPI_MCA_pml": "ob1", "OMPI_MCA_rtc": "^hwloc"}
    options = ["--layout", "zero=1", "--save-every", 5, "--rank-timeout", 3]
    out = tmp_path / "out"

    job = start([*mpirun, *training(*options, "--steps", 10**6)], **settings)
    wait_until(lambda: checkpoints(out))
    ranks = job.ranks()
    if blow == "cut":
        b.run("ip link set wire down")
    else:
        ranks[1].send_signal(signal.SIGKILL if blow == "kill" else signal.SIGSTOP)
    wait_until(lambda: all(map(has_ended, ranks)))
    b.run("ip link set wire up")
    assert job.process.wait(PATIENCE) != 0
    words = "has died" if blow == "kill" else "has been silent for 3 s"
    assert any(line.startswith(f"weft: rank 1 on host-b {words}") for line in job.errors())

    saved = checkpoints(out)[-1]
    again = start([*mpirun, *training(*options, "--steps", saved + 5, "--resume")], **settings)
    assert again.process.wait(PATIENCE) == 0, again.log.read_text()
    assert f"resuming after step {saved}" in again.log.read_text()
    subprocess.run(training("--steps", saved + 5, "--accum", 2, out="unbroken"), check=True)
    assert losses(out) == pytest.approx(losses(tmp_path / "unbroken"), abs=1e-4)
