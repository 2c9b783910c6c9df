"""The jobs that `weft deploy` prints, started by hand: they train, save when told, and resume."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from api_server import free_port, wait_until
from conftest import BUILD, ROOT
from test_deploy import AWKWARD, TRAIN, by_kind, expand, pods_of

USER = 1000710000  # As OpenShift deals them out. It has no name.
OUT = 'it\'s "$(HOME)" `id`\n$$'


class Site:
    """An image and a volume, as folders that a user who isn't root can reach."""

    def __init__(self, folder, weft):
        self.folder, self.weft, self.started = folder, weft, []
        self.length = 10**6  # In steps: however fast it trains, a signal finds it running.
        self.work = self.own_folder("work")
        self.out = self.work / OUT
        shutil.copytree(BUILD / "bin", folder / "bin")
        shutil.copytree(BUILD / "lib/weft", folder / "lib/weft")
        shutil.copytree(ROOT / "examples/tiny-model", folder / "model")
        shutil.copy(ROOT / "examples/chats.jsonl", folder)
        subprocess.run(["chmod", "-R", "a+rX", folder], check=True)

    def own_folder(self, name):
        (self.folder / name).mkdir(exist_ok=True)
        if os.getuid() == 0:
            os.chown(self.folder / name, USER, USER)
        return self.folder / name

    def deploy(self, *options):
        train = ["train", "--model", self.folder / "model", "--from-scratch", "--out", self.out]
        train += ["--data", self.folder / "chats.jsonl", "--steps", self.length, "--batch", 1]
        train += ["--seq", 128, "--precision", "fp32", "--threads", 1, "--save-every", 0]
        train += ["--schedule", "constant"]  # So that the length changes no step.
        done = self.weft.run("deploy", *options, "--", *train)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def start(self, name, command, **variables):
        variables = {"PATH": f"{self.folder}/bin:/usr/local/bin:/usr/bin:/bin", **variables}
        variables |= {n: v for n, v in os.environ.items() if n.startswith(("LD_LIB", "CUDA_"))}
        variables["HOME"] = variables["TMPDIR"] = self.own_folder(name)
        user = {"user": USER, "group": USER, "extra_groups": []} if os.getuid() == 0 else {}
        with (self.folder / "log").open("a") as log:
            process = subprocess.Popen(
                command,
                env={name: str(value) for name, value in variables.items()},
                cwd=self.work,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **user,
            )
        self.started.append(process)
        return process

    def start_pod(self, name, pod, *more, **variables):
        """`variables` are what the cluster adds, and what stands in for its DNS."""
        (container,) = pod["spec"]["containers"]
        own = {v["name"]: expand(v.get("value", "secret")) for v in container.get("env", [])}
        command = map(expand, container["command"] + container["args"])
        return self.start(name, [*command, *more], **own | variables)

    def log(self):
        return (self.folder / "log").read_text()

    def steps(self):
        file = self.out / "metrics.jsonl"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [json.loads(line) for line in lines]

    def wait_for_training(self, process):
        enough = len(self.steps()) + 3
        wait_until(lambda: len(self.steps()) >= enough or process.poll() is not None)
        assert process.poll() is None, self.log()

    def assert_saved(self, *processes):
        assert {process.wait(120) for process in processes} == {1}, self.log()
        last = self.steps()[-1]["step"]
        assert last < self.length and (self.out / f"checkpoints/step-{last:08}").is_dir(), (
            self.log()
        )
        return self.steps()

    def assert_resumes(self, before, start):
        """`start` deploys the job again, which now has an end, and gives its processes."""
        self.length = len(before) + 60
        assert {process.wait(300) for process in start()} == {0}, self.log()
        steps = self.steps()
        assert f"resuming after step {len(before)}\n" in self.log()
        assert steps[: len(before)] == before
        assert [line["step"] for line in steps] == list(range(1, self.length + 1))
        assert "dp=2" in self.log() and steps[-1]["loss"] < steps[0]["loss"] - 1
        assert (self.out / "model.safetensors").stat().st_uid != 0

    def kill(self):
        for process in self.started:
            if process.poll() is not None:
                continue
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()


@pytest.fixture
def site(weft):
    with tempfile.TemporaryDirectory() as folder:
        made = Site(Path(folder), weft)
        yield made
        made.kill()


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
def test_the_job_trains_as_two_ranks_and_resumes(site, device):
    """On CUDA, two pods with a rank each. Several pods on cpu would be an MPIJob."""
    shape = ["--nodes", 2] if device == "cuda" else ["--ranks-per-node", 2]

    def start():
        objects = by_kind(site.deploy("kubernetes", "--image", "weft", "--device", device, *shape))
        (pod,) = pods_of(objects)
        meet = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        return [
            site.start_pod(f"pod-{index}", pod, JOB_COMPLETION_INDEX=index, **meet)
            for index in range(objects["Job"]["spec"]["completions"])
        ]

    for stopped in (-1, 0):
        pods = start()
        site.wait_for_training(pods[0])
        pods[stopped].terminate()
        before = site.assert_saved(*pods)
    site.assert_resumes(before, start)


def test_the_mpi_job_trains_through_ssh_and_resumes(site):
    """Each worker's sshd has a loopback address of its own."""
    if not Path("/usr/sbin/sshd").exists():
        pytest.skip("there is no sshd")
    keys, hosts = site.own_folder("keys"), ["127.0.0.2", "127.0.0.3"]
    subprocess.run(["ssh-keygen", "-q", "-t", "ecdsa", "-N", "", "-f", keys / "id_rsa"], check=True)
    (keys / "id_rsa").chmod(0o644)
    shutil.copy(keys / "id_rsa.pub", keys / "authorized_keys")
    (keys / "hostfile").write_text("".join(f"{host} slots=1\n" for host in hosts))
    ssh = {"WEFT_SSH_KEYS": keys, "WEFT_SSH_PORT": free_port()}
    local = {f"OMPI_MCA_{layer}_tcp_if_include": "lo" for layer in ("oob", "btl")}
    local |= {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,tcp"}
    meet = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}

    def pods():
        shape = ["--nodes", 2, "--gpus-per-node", 0]
        return pods_of(by_kind(site.deploy("openshift", "--image", "weft", *shape)))

    def serve(host):
        return site.start_pod(host, pods()[1], f"-oListenAddress={host}", **ssh, **meet)

    def launch():
        hostfile = {"OMPI_MCA_orte_default_hostfile": keys / "hostfile"}
        return site.start_pod("launcher", pods()[0], **ssh, **local, **hostfile)

    workers, mpirun = [serve(host) for host in hosts], launch()
    site.wait_for_training(mpirun)
    workers[1].terminate()
    workers[1].wait(120)
    site.assert_saved(mpirun)

    mpirun = launch()  # It waits for the worker.
    serve(hosts[1])
    site.wait_for_training(mpirun)
    mpirun.terminate()
    site.assert_resumes(site.assert_saved(mpirun), lambda: [launch()])


# Slurm's programs, for one node. The ranks are those of mpirun, as under --mpi=pmix. They stand
# still while they are signalled, or one could end the job before the other's signal is sent.
SLURM = {
    "srun": """while [[ $1 == --* ]]; do shift; done
               rm -f "$HOME"/task-*
               exec mpirun --oversubscribe --bind-to none --mca pml ob1 --mca btl self,vader \
                 --mca plm isolated --mca ras ^slurm --mca oob_tcp_if_include lo -n 2 \
                 sh -c 'echo $$ >"$HOME/task-$$"; exec "$@"' task "$@" """,
    "scancel": """[[ $2 == "$SLURM_JOB_ID" ]] && tasks=$(cat "$HOME"/task-*) &&
                  for name in STOP "${1#--signal=}" CONT; do kill -s "$name" $tasks; done""",
    "scontrol": """echo "$@" >>"$HOME/requests" """,
}


def test_the_batch_script_saves_at_the_time_limit_and_requeues(site):
    def write_program(name, text):
        (site.folder / "bin" / name).write_text(text)
        (site.folder / "bin" / name).chmod(0o755)

    for name, text in SLURM.items():
        write_program(name, f"#!/bin/bash\n{text}")
    requests = site.folder / "node/requests"

    def start():
        script = site.deploy("slurm", "--ranks-per-node", 2, "--time", "1-0", "--grace", 90)
        assert {"#SBATCH --signal=B:USR1@90", "#SBATCH --requeue"} <= set(script.splitlines())
        write_program("job", script)
        return site.start("node", ["job"], SLURM_JOB_ID=7)

    job = start()
    site.wait_for_training(job)
    job.send_signal(signal.SIGUSR1)
    site.assert_saved(job)
    assert requests.read_text() == "requeue 7\n"

    job = start()  # A user's scancel signals the script and the ranks.
    site.wait_for_training(job)
    job.terminate()
    assert site.start("node", ["scancel", "--signal=TERM", "7"], SLURM_JOB_ID=7).wait(120) == 0
    site.assert_resumes(site.assert_saved(job), lambda: [start()])
    assert requests.read_text() == "requeue 7\n"


def given_to_srun(script, folder):
    """The words and the environment."""
    show = "import json, os, sys; print(json.dumps([sys.argv, dict(os.environ)]))"
    (folder / "srun").write_text(f"#!{sys.executable}\n{show}")
    (folder / "srun").chmod(0o755)
    variables = {"PATH": f"{folder}:/usr/bin:/bin"}
    return json.loads(subprocess.check_output(["bash", "-c", script], env=variables, cwd=folder))


def test_the_batch_script_keeps_arguments_and_variables_as_text(weft, tmp_path):
    train = [*TRAIN, *[part for word in AWKWARD for part in ("--chat-template", word)]]
    variables = [f"--env=V{i}={word}" for i, word in enumerate(AWKWARD)]
    script = weft.run("deploy", "slurm", "--nodes", 2, *variables, "--", *train).stdout
    assert "\r" not in script and "\n#SBATCH -x" not in script
    words, environment = given_to_srun(script, tmp_path)
    assert words[2:] == ["weft", *map(str, train), "--device", "cuda", "--resume"]
    assert [environment[f"V{i}"] for i in range(len(AWKWARD))] == AWKWARD
    assert len(environment["WEFT_JOB_TOKEN"]) == 32


def test_a_container_writes_its_checkpoints_to_the_host(weft, tmp_path):
    def command(image, out):
        return ["deploy", "slurm", "--image", image, "--", *TRAIN, "--out", out]

    def words(image, out):
        return given_to_srun(weft.run(*command(image, out)).stdout, tmp_path)[0]

    def mounts(out):
        return next(word for word in words("weft", out) if word.startswith("--container-mounts="))

    out, here = tmp_path / "runs/$(it's)", f"--container-mounts={tmp_path}:{tmp_path}"
    assert mounts(out) == f"{here},{out}:{out}" and out.is_dir()
    assert mounts("runs/a, b") == here
    assert words("a.sif", out)[2:8] == ["apptainer", "exec", "--nv", "--bind", str(out), "a.sif"]
    for unfit in ("/runs/a,b", "/runs/a b", "a/../../b"):
        assert "can't be mounted" in weft.refusal(*command("weft", unfit))


@pytest.mark.parametrize("time", ["5", "0:06:00", "soon", "1:2:3:4", "1-", ""])
def test_a_time_limit_must_leave_room(weft, time):
    assert "--time" in weft.refusal("deploy", "slurm", "--time", time, "--", *TRAIN)


def test_doctor_names_the_setting_for_a_device_that_it_may_not_open(site):
    """In a /dev of its own, where an ordinary file stands for the device."""
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode != 0:
        pytest.skip("this user can't make a mount namespace")
    script = f"""mount -t tmpfs none /dev && mkdir /dev/dri && : >/dev/dri/renderD128
                 chgrp 109 /dev/dri/renderD128 && chmod $0 /dev/dri/renderD128
                 exec setpriv --reuid {USER} --regid {USER} --clear-groups "$@" doctor --json"""

    def check(mode, **variables):
        command = ["unshare", "--mount", "sh", "-ec", script, mode, site.folder / "bin/weft"]
        said = subprocess.check_output(command, env={"PATH": os.environ["PATH"], **variables})
        return next(each for each in json.loads(said)["checks"] if each["name"] == "/dev")

    in_pod = check("660", KUBERNETES_SERVICE_HOST="127.0.0.1")
    assert not in_pod["ok"] and "may not open /dev/dri/renderD128" in in_pod["detail"]
    assert "device_ownership_from_security_context" in in_pod["detail"]
    assert "--group-add 109" in check("660")["detail"]
    assert check("666")["ok"]
