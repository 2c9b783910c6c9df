"""Weft's batch script under real Slurm: two nodes on loopback, in namespaces of their own."""

import json
import os
import re
import shutil
import subprocess

import psutil
import pytest
from api_server import wait_until
from conftest import ROOT
from test_ranks import Host, start  # noqa: F401 (the second is a fixture)

NODES = ["node1", "node2"]
CONFIG = """ClusterName=test
SlurmctldHost=head(127.0.0.1)
SlurmUser=root
AuthInfo=socket={0}/munge.socket,cred_expire=5
StateSaveLocation={0}/state
SlurmctldPidFile={0}/head.pid
SlurmdPidFile={0}/%n.pid
SlurmdSpoolDir={0}/%n
TmpFS={0}/%n
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=node1 NodeAddr=127.0.0.1 Port=7001 CPUs=4 RealMemory=16000
NodeName=node2 NodeAddr=127.0.0.1 Port=7002 CPUs=4 RealMemory=16000
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1 GraceTime=30
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class Slurm:
    def __init__(self, start, folder, weft):  # noqa: F811
        self.folder, self.weft, self.head = folder, weft, Host(start, "head")
        self.out = folder / "out"
        self.env = {"SLURM_CONF": str(folder / "slurm.conf"), "OMP_WAIT_POLICY": "passive"}
        self.env["PATH"] = f"{weft.program.parent}:{os.environ['PATH']}"
        self.env |= {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,tcp"}
        (folder / "slurm.conf").write_text(CONFIG.format(folder))
        (folder / "hosts").write_text(f"127.0.0.1 localhost head {' '.join(NODES)}\n")
        (folder / "key").write_bytes(os.urandom(128))
        # Names resolve, and MPI connects, only with an address that isn't loopback's.
        self.head.run(
            f"mount --bind {folder}/hosts /etc/hosts; ip link add name one type veth peer name two;"
            "ip address add 10.0.0.1/24 dev one; ip link set one up; ip link set two up"
        )
        files = {"socket": "munge.socket", "key-file": "key", "pid-file": "p", "seed-file": "s"}
        options = [f"--{name}={folder / file}" for name, file in files.items()]
        start([*self.head.enter, "munged", "--foreground", "--force", *options])
        wait_until((folder / "munge.socket").exists)
        start([*self.head.enter, "slurmctld", "-D"], **self.env)
        for node in NODES:
            (folder / node).mkdir()
            daemon = f"hostname {node} && exec slurmd -D -N {node}"
            start([*self.head.enter, "unshare", "--uts", "sh", "-c", daemon], **self.env)
        wait_until(lambda: self("sinfo", "-h", "-p", "usual", "-o", "%t") == "idle")

    def __call__(self, *command, text=None):
        enter = [*self.head.enter, f"--wd={self.folder}"]
        return subprocess.check_output(
            [*enter, *command], input=text, env=os.environ | self.env, text=True
        ).strip()

    def submit(self, data=ROOT / "examples/chats.jsonl"):
        train = ["train", "--model", ROOT / "examples/tiny-model", "--from-scratch", "--batch", 1]
        train += ["--data", data, "--seq", 128, "--steps", 10**6, "--save-every", 0]
        train += ["--threads", 1, "--out", self.out]
        shape = ["--nodes", 2, "--gpus-per-node", 0, "--time", 30, "--grace", 60]
        script = self.weft.run("deploy", "slurm", *shape, "--", *train).stdout
        self.job = self("sbatch", "--parsable", text=script)

    def standing(self):
        fields = dict(re.findall(r"(\w+)=(\S*)", self("scontrol", "show", "job", self.job)))
        return fields["JobState"], int(fields["Restarts"])

    def steps(self):
        file = self.out / "metrics.jsonl"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [json.loads(line)["step"] for line in lines]

    def wait_for_training(self, restarts):
        wait_until(lambda: self.standing() == ("RUNNING", restarts), 180)
        enough = len(self.steps()) + 3
        wait_until(lambda: len(self.steps()) >= enough)

    def log(self):
        return "".join(file.read_text() for file in self.folder.glob("*.log"))


@pytest.fixture
def slurm(start, tmp_path_factory, weft):  # noqa: F811
    if not shutil.which("slurmctld"):
        pytest.skip("there is no Slurm")
    made = Slurm(start, tmp_path_factory.mktemp("slurm"), weft)
    yield made
    made("scancel", "--signal=KILL", "--full", "--me")
    print(made.log()[-3000:])


def test_a_time_limit_a_preemption_and_a_cancel_lose_no_step(slurm):
    slurm.submit()
    slurm.wait_for_training(restarts=0)
    slurm("scontrol", "update", f"JobId={slurm.job}", "TimeLimit=1")
    wait_until(lambda: slurm.standing()[1] == 1)
    slurm("scontrol", "update", f"JobId={slurm.job}", "TimeLimit=30")
    slurm.wait_for_training(restarts=1)
    slurm("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
    slurm.wait_for_training(restarts=2)
    slurm("scancel", slurm.job)
    wait_until(lambda: slurm.standing() == ("CANCELLED", 2))

    steps = slurm.steps()
    saved = re.findall(r"stopped by a signal, with a checkpoint of step (\d+)", slurm.log())
    assert steps == list(range(1, len(steps) + 1))
    assert sorted(set(map(int, saved)))[2:] == [steps[-1]]
    assert set(re.findall(r"resuming after step (\d+)", slurm.log())) == set(saved) - {saved[-1]}


def test_a_lost_rank_is_retried_and_bad_input_is_not(slurm):
    slurm.submit(data=slurm.folder / "absent.jsonl")
    wait_until(lambda: slurm.standing() == ("FAILED", 0))
    slurm.submit()
    slurm.wait_for_training(restarts=0)
    ranks = [p for p in psutil.process_iter() if p.name() == "weft"]
    next(p for p in ranks if str(slurm.out) in p.cmdline()).kill()
    wait_until(lambda: slurm.standing() == ("RUNNING", 1), 180)
