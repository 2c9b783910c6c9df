"""What `weft deploy` prints, and what a real API server makes of it."""

import json
import re
from urllib.parse import unquote

import pytest
import tomllib
import yaml
from api_server import PROGRAMS, start_cluster, wait_until
from conftest import ROOT

LLAMA = ROOT / "bench/workloads/llama3.1-8b"
TINY = ROOT / "examples/tiny-model"
TRAIN = ["train", "--model", TINY, "--data", "/data/a.jsonl", "--out", "/runs/My Run"]
AWKWARD = [
    *['it\'s "quoted"', "two\nlines\r\n---\n#SBATCH -x", "$(HOME) $$(HOME) $$ $HOME", "`id`; *"],
    *[
        "on",
        "Null",
        "0x1f",
        "1_000",
        "12:30",
        "2001-01-01",
        ".inf",
        "=",
        "<<",
        "-",
        "---",
        "x" * 5000,
    ],
    *["no", "0755", "1e3", "~", "a: b #c", "[a,b]", "{x}", " ", "", "é😀\u2028\x85\x7f\t\\n"],
]
RDMA = ["--rdma", "rdma/roce=2", "--network", "roce-a,ops/roce-b@rdma_9"]


@pytest.fixture(scope="module")
def deploy(weft):
    def run(platform, *options, train=TRAIN):
        command = ["deploy", platform, "--image", "example.com/weft:1", *options, "--", *train]
        done = weft.run(*command, env={"HF_HUB_OFFLINE": "1"})
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def by_kind(text):
    return {item["kind"]: item for item in yaml.safe_load_all(text)}


def pods_of(objects):
    if "Job" in objects:
        return [objects["Job"]["spec"]["template"]]
    if "TrainingRuntime" in objects:
        (nodes,) = objects["TrainingRuntime"]["spec"]["template"]["spec"]["replicatedJobs"]
        return [nodes["template"]["spec"]["template"]]
    return [each["template"] for each in objects["MPIJob"]["spec"]["mpiReplicaSpecs"].values()]


def container_of(objects):
    return pods_of(objects)[-1]["spec"]["containers"][0]


def expand(text):
    """As the kubelet does to a command or a variable."""
    return re.sub(r"\$\$|\$\(\w+\)", lambda found: "$" if found[0] == "$$" else "EXPANDED", text)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if not (PROGRAMS / "kube-apiserver").exists():
        pytest.skip("there is no kube-apiserver; ./run install-kubernetes brings one")
    with start_cluster(tmp_path_factory.mktemp("cluster")) as started:
        started.make_namespace("tight", "restricted")
        started.make_namespace("loose", "privileged")
        yield started


def try_out(cluster, text, namespace="tight"):
    """Offers the built-in kinds as they were printed, and each template as a pod."""
    documents = [
        d for d in text.split("\n---\n") if not re.search(r"kind: (MPIJ|SecurityCon|Train)", d)
    ]
    for i, template in enumerate(pods_of(by_kind(text))):
        template["metadata"]["name"] = f"pod-{i}"
        documents.append(json.dumps({"apiVersion": "v1", "kind": "Pod", **template}))
    strictly = ["--dry-run=server", "--validate=strict", "--warnings-as-errors", "-n", namespace]
    return cluster.run("create", *strictly, "-f", "-", text="\n---\n".join(documents))


@pytest.mark.parametrize(
    "options",
    [
        ["kubernetes", "--nodes", 2, "--gpus-per-node", 8, "--efa", 32, "--secret", "tokens"],
        ["kubernetes", "--nodes", 2, "--gpus-per-node", 0, "--ranks-per-node", 2, "--user", 77],
        ["kubernetes", *RDMA, "--no-ipc-lock", "--volume", "a:/runs", "--volume", "a:/data:ro"],
        [
            "openshift",
            "--nodes",
            3,
            "--pull-secret",
            "key",
            "--node-selector",
            "pool=true,a.b/C_d=",
        ],
        ["openshift", "--nodes", 2, "--gpu-resource", "gpu.intel.com/xe", "--namespace", "tight"],
        ["trainjob", "--nodes", 2, "--device", "sycl", "--queue", "a"],
    ],
)
def test_a_restricted_namespace_accepts(cluster, deploy, options):
    done = try_out(cluster, deploy(*options))
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("command", ["doctor", "probe --out /runs/a.ini", "bench collectives"])
def test_a_check_has_a_pod_on_each_node_and_is_not_retried(cluster, deploy, command):
    text = deploy("kubernetes", "--nodes", 4, "--gpus-per-node", 8, train=command.split())
    done = try_out(cluster, text)
    assert done.returncode == 0, done.stderr
    job, arguments = by_kind(text)["Job"]["spec"], container_of(by_kind(text))["args"]
    assert job.get("backoffLimit", job.get("backoffLimitPerIndex")) == 0
    assert "podAntiAffinity" in job["template"]["spec"]["affinity"]
    assert ("--ranks" in arguments) == (command != "doctor") and "--resume" not in arguments


def test_a_service_takes_its_key_from_the_secret(weft, deploy):
    serve = ["serve", "--model", "/models/a"]
    (service,) = by_kind(deploy("kserve", train=serve)).values()
    (container,) = service["spec"]["predictor"]["containers"]
    key = {"secretKeyRef": {"name": "weft", "key": "WEFT_API_KEY", "optional": False}}
    assert {"name": "WEFT_API_KEY", "valueFrom": key} in container["env"]
    assert container["args"][-4:] == ["--host", "0.0.0.0", "--port", "8080"]
    assert "only for that" in weft.refusal("deploy", "kubernetes", "--image", "i", "--", *serve)


def test_a_job_may_read_only_the_hub(deploy):
    text = deploy(
        "kubernetes", train=["train", "--model", "a/b", "--data", "hf:a/b", "--out", "/r/a"]
    )
    assert "weft-out" in text and "weft-data" not in text


def test_the_server_is_strict(cluster, deploy):
    text = deploy("kubernetes").replace("backoffLimit", "backOffLimit")
    assert "unknown field" in try_out(cluster, text).stderr


@pytest.mark.parametrize("platform", ["kubernetes", "openshift"])
def test_ipc_lock_is_all_that_rdma_adds(cluster, deploy, platform):
    text = deploy(platform, "--nodes", 2, *RDMA)
    assert "RDMA pins the memory" in text
    assert try_out(cluster, text, "loose").returncode == 0
    reasons = re.findall(
        r'"restricted:latest": (\S+ \S+) \((.*)\)$', try_out(cluster, text).stderr, re.M
    )
    assert set(reasons) == {
        (
            "unrestricted capabilities",
            'container "weft" must not include "IPC_LOCK" in securityContext.capabilities.add',
        )
    }


def test_the_controller_names_the_pods_and_gives_up_only_on_bad_input(cluster, deploy):
    awkward = [f"--eval-data={word}" for word in AWKWARD if word]
    text = deploy("kubernetes", "--nodes", 3, "--name", "real", train=[*TRAIN, *awkward])
    cluster("apply", "--validate=strict", "-n", "tight", "-f", "-", text=text)
    pods = wait_until(
        lambda: len(found := cluster("get", "pods", "-n", "tight")["items"]) == 3 and found
    )
    objects = by_kind(text)
    (container,) = pods[0]["spec"]["containers"]
    assert set(awkward) <= set(map(expand, container["args"]))
    variables = {each["name"]: each.get("value") for each in container["env"]}
    assert "JOB_COMPLETION_INDEX" in variables
    assert variables["MASTER_ADDR"] == "{hostname}.{subdomain}".format(**pods[0]["spec"])
    assert objects["Service"]["metadata"]["name"] == pods[0]["spec"]["subdomain"]
    own = objects["NetworkPolicy"]["spec"]["podSelector"]
    assert objects["NetworkPolicy"]["spec"]["ingress"] == [{"from": [{"podSelector": own}]}]
    assert own["matchLabels"] == objects["Service"]["spec"]["selector"]
    assert own["matchLabels"].items() <= pods[0]["metadata"]["labels"].items()

    def end(pod, status, *conditions):
        """Reports what a kubelet would, and waits for the controller to take it in."""
        ended = {"name": "weft", "state": {"terminated": {"exitCode": status}}}
        news = {"phase": "Failed", "containerStatuses": [ended], "conditions": conditions}
        name = ["pod", pod["metadata"]["name"], "-n", "tight"]
        cluster("patch", *name, "--subresource=status", "-p", json.dumps({"status": news}))
        wait_until(lambda: not cluster("get", *name)["metadata"].get("finalizers"))

    def job():
        return cluster("get", "job", "real", "-n", "tight")["status"]

    end(pods[0], 1, {"type": "DisruptionTarget", "status": "True"})
    end(pods[1], 1)
    wait_until(lambda: job().get("failed"))
    assert job()["failed"] == 1 and "conditions" not in job()
    end(pods[2], 2)
    assert wait_until(lambda: job().get("conditions"))[0]["reason"] == "PodFailurePolicy"


def test_the_constraint_is_bound_to_the_job_alone(deploy):
    objects = by_kind(deploy("openshift", "--nodes", 2, *RDMA))
    constraint, (pod,) = objects["SecurityContextConstraints"], pods_of(objects)
    allowed = {key: value for key, value in constraint.items() if key.startswith("allow") and value}
    assert allowed == {"allowedCapabilities": ["IPC_LOCK"]}
    assert not {"users", "groups"} & constraint.keys()
    assert objects["Role"]["rules"][0]["resourceNames"] == [constraint["metadata"]["name"]]
    assert objects["RoleBinding"]["subjects"][0]["name"] == pod["spec"]["serviceAccountName"]
    assert "runAsUser" not in pod["spec"]["securityContext"]
    assert pod["metadata"]["annotations"] == {
        "k8s.v1.cni.cncf.io/networks": "roce-a,ops/roce-b@rdma_9"
    }
    assert container_of(objects)["resources"]["limits"]["rdma/roce"] == 2
    assert "SecurityContextConstraints" not in deploy("openshift", "--nodes", 2, "--efa", 4)


@pytest.mark.parametrize(
    ("options", "kind", "device", "gpus"),
    [
        (["--gpus-per-node", 4], "Job", "cuda", {"nvidia.com/gpu": 4}),
        (["--gpus-per-node", 0], "MPIJob", "cpu", {}),
        (["--device", "sycl", "--gpus-per-node", 2], "MPIJob", "sycl", {"gpu.intel.com/i915": 2}),
    ],
)
def test_the_device_decides_the_kind(deploy, options, kind, device, gpus):
    objects = by_kind(deploy("kubernetes", "--nodes", 2, *options))
    assert objects[kind]["metadata"]["name"] == "weft-my-run"
    assert f"--device {device} --resume" in " ".join(
        pods_of(objects)[0]["spec"]["containers"][0]["args"]
    )
    limits = container_of(objects)["resources"]["limits"]
    assert {name: count for name, count in limits.items() if "/" in name} == gpus
    assert json.loads(deploy("kubernetes", "--nodes", 2, *options, "--json"))["items"] == list(
        objects.values()
    )


def test_an_mpi_job_says_that_rdma_needs_the_runtime_setting(deploy):
    def warns(*options):
        return "Warning: an MPIJob" in deploy("openshift", "--nodes", 2, *RDMA, *options)

    assert warns("--device", "sycl")
    assert not warns() and not warns("--device", "sycl", "--no-ipc-lock")


def test_runs_get_names_of_their_own(deploy):
    sweep = "llama-3.1-8b-instruct-lora-16-lr-1e-4-seed-"
    names = [
        by_kind(deploy("kubernetes", train=[*TRAIN, "--out", out]))["Job"]["metadata"]["name"]
        for out in (sweep + "1", sweep + "2", "模型", "测试", f"/runs/{sweep}1/")
    ]
    assert len(set(names)) == 4 and names[0] == names[-1]
    assert re.fullmatch(r"weft-llama-3-1-8b-instruct-lora-16-[0-9a-f]{4}", names[0])
    assert re.fullmatch(r"weft-[0-9a-f]{4}", names[2])


def test_files_beside_the_data_and_the_run_need_volumes(weft):
    machine = next((ROOT / "share/weft/machines").glob("dgx-h100*"))
    more = ["--machine", machine, "--timeline", "/runs/a.json", "--dump", "/tmp/dump"]
    done = weft.run("deploy", "kubernetes", "--image", "i", "--", *TRAIN, *more)
    assert done.returncode == 0 and f'no --volume holds "{machine}"' in done.stderr


def test_arguments_and_variables_stay_text(deploy):
    train = [*TRAIN, *[part for word in AWKWARD for part in ("--chat-template", word)]]
    variables = [f"--env=V{i}={word}" for i, word in enumerate(AWKWARD)]
    container = container_of(by_kind(deploy("kubernetes", *variables, train=train)))
    assert list(map(expand, container["args"]))[: len(train)] == list(map(str, train))
    assert [expand(each["value"]) for each in container["env"][-len(AWKWARD) :]] == AWKWARD


@pytest.mark.parametrize("platform", ["kubernetes", "slurm"])
def test_a_secret_is_never_written(weft, platform):
    secret = "hf_" + "s3cret" * 6
    names = ["HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "db_password"]
    words = [f"{name}=s3cret" for name in names] + [secret, f"MINE={secret}"]
    for word in [*words, "HF_ENDPOINT=https://me:s3cret@hub.example"]:
        done = weft.run("deploy", platform, "--image", "i", "--env", word, "--", *TRAIN)
        assert done.returncode == 2 and "s3cret" not in done.stdout + done.stderr


def test_a_secret_is_passed_by_its_name(deploy):
    variables = ["--env", "WANDB_API_KEY", "TOKENIZERS_PARALLELISM=false", "NCCL_IB_PKEY=1"]
    key, *plain = container_of(by_kind(deploy("kubernetes", *variables)))["env"][::-1][:3]
    source = {"name": "weft", "key": "WANDB_API_KEY", "optional": False}
    assert key == {"name": "WANDB_API_KEY", "valueFrom": {"secretKeyRef": source}}
    assert [each["value"] for each in plain] == ["1", "false"]
    assert '"${WANDB_API_KEY:?' in deploy("slurm", *variables, train=[*TRAIN, "--out", "run"])


def test_a_config_file_travels_as_options(deploy, tmp_path):
    (tmp_path / "a.yaml").write_text("lr: 3e-4\nout: /ignored\n")
    text = deploy("kubernetes", train=[*TRAIN, "--config", tmp_path / "a.yaml"])
    assert container_of(by_kind(text))["args"][len(TRAIN) :][:2] == ["--lr=3e-4", "--device"]


@pytest.mark.parametrize(
    ("data", "out", "mounts"),
    [
        ("/data/a/*.jsonl", "/runs/1", {"/runs": False, "/data/a": True}),
        ("/data", "/out", {"/out": False, "/data": True}),
        ("a.jsonl", "runs/1", {"/work": False}),
        ("/pvc/a.jsonl", "/pvc/run", {"/pvc": False}),
    ],
)
def test_data_and_checkpoints_get_volumes(deploy, data, out, mounts):
    text = deploy("kubernetes", train=[*TRAIN[:3], "--data", data, "--out", out])
    found = {m["mountPath"]: "readOnly" in m for m in container_of(by_kind(text))["volumeMounts"]}
    assert found == {"/tmp": False, "/dev/shm": False, **mounts}


def test_memory_follows_the_plan(deploy):
    def request(*options, model=LLAMA):
        train = [*TRAIN, "--model", model, "--batch", 1, *options]
        objects = by_kind(deploy("kubernetes", "--nodes", 2, "--gpus-per-node", 8, train=train))
        return int(container_of(objects)["resources"]["requests"]["memory"].removesuffix("Gi"))

    # A parameter has a weight, a gradient and two moments in fp32, and a weight in bf16.
    state, overhead = 8.03e9 * 18 / 2**30, 8 * 3
    assert request() - overhead == pytest.approx(8 * state, rel=0.01)
    assert state / 2 < request("--layout", "zero=3") - overhead < state
    assert request("--layout", "auto") == 8 * 32
    assert request("--layout", "auto", "--machine", "dgx-h100", model=TINY) == overhead + 1
    assert request(model="/only/in/the/pod") == 8 * 32


@pytest.mark.parametrize(
    ("options", "train", "words"),
    [
        (["--device", "gaudi"], [], "weft plan"),
        ([], ["--device", "hpu"], "weft plan"),
        ([], ["--layout", "auto", "--machine", "gaudi3"], "weft plan"),
        (["--gpu-resource", "habana.ai/gaudi"], [], "weft plan"),
        ([], ["--learning-rate", 1], "--learning-rate"),
        ([], ["--lr", "fast"], "--lr"),
        ([], ["--keep-best"], "--eval-data"),
        (["--nodes", 3], ["--layout", "tp=2"], "3"),
        ([], ["--overwrite"], "resumes"),
        ([], ["--ranks", 2], "--gpus-per-node"),
        ([], ["--device", "cuda:1"], ":N"),
        (["--gpu-resource", "gpu.intel.com/xe"], ["--precision", "fp8"], "Use bf16"),
        (["--gpus-per-node", 2], ["--device", "cpu"], "--gpus-per-node 2"),
        (["--volume", "a:/runs:ro"], [], "lose its checkpoints"),
        (["--volume", "a:/usr/local"], [], "hide"),
        (["--volume", "/runs"], [], "CLAIM:/PATH"),
        (["--name", "a\nkind: Pod"], [], "lower-case"),
        (["--rdma", "rdma/a=many"], [], "COUNT"),
        (["--rdma", "rdma/a/b"], [], '--rdma "a/b"'),
        (["--network", "a/b/c"], [], '--network "b/c"'),
        (["--network", "roce.1"], [], '--network "roce.1"'),
        (["--network", "a@sixteen-letters1"], [], "1 to 15"),
        (["--node-selector", "a b=c"], [], '--node-selector "a b"'),
        (["--node-selector", "a=H100 80GB"], [], '--node-selector "H100 80GB"'),
        ([], ["--timeline", "a.json"], '"/work/a.json" is on no writable'),
        ([], ["--dump", "/data/dump"], '"/data/dump" is on no writable'),
        (["--env", "A B=1"], [], "name"),
        ([], ["--chat-template", "\udcff"], "UTF-8"),
        ([], ["--global-batch", 8], "goes with --layout auto"),
        ([], ["--out", TINY], "model's own folder"),
    ],
)
def test_a_mistake_is_refused_at_once(weft, options, train, words):
    command = ["deploy", "kubernetes", "--image", "i", *options, "--", *TRAIN, *train]
    assert words in weft.refusal(*command)


@pytest.mark.parametrize(
    ("image", "tagged"),
    [
        ("example.com:5000/i915", "example.com:5000/i915:${KERNEL_FULL_VERSION}"),
        ("example.com/i915:2", "example.com/i915:2-${KERNEL_FULL_VERSION}"),
        ("example.com/i915:$KERNEL_FULL_VERSION", "example.com/i915:$KERNEL_FULL_VERSION"),
    ],
)
def test_each_part_of_the_node_setup_waits_for_the_one_before(weft, image, tagged):
    rule, module, plugin = weft("deploy", "node-setup", "--driver-image", image)["items"]
    loader = module["spec"]["moduleLoader"]["container"]
    assert loader["kernelMappings"] == [{"regexp": "^.+$", "containerImage": tagged}]
    assert module["spec"]["selector"] == rule["spec"]["rules"][0]["labels"]
    ready = "kmm.node.kubernetes.io/{namespace}.{name}.ready".format(**module["metadata"])
    assert plugin["spec"]["nodeSelector"] == {**module["spec"]["selector"], ready: ""}


def test_the_node_setup_keeps_the_rules_of_the_operators_webhooks(weft):
    command = ["deploy", "node-setup", "--driver-image", "i915", "--namespace"]
    _, module, plugin = weft(*command, "n" * 26)["items"]
    assert len("{name}{namespace}".format(**module["metadata"])) == 40
    assert "1 to 26" in weft.refusal(*command, "n" * 27)
    assert plugin["spec"].items() >= {("sharedDevNum", 1), ("preferredAllocationPolicy", "none")}


def test_the_runtime_setting(weft):
    def setting(runtime):
        return tomllib.loads(weft("deploy", "node-setup", "--runtime", runtime)["setting"])

    name = "device_ownership_from_security_context"
    assert setting("containerd") == {"plugins": {"io.containerd.cri.v1.runtime": {name: True}}}
    assert setting("containerd-1") == {"plugins": {"io.containerd.grpc.v1.cri": {name: True}}}
    assert setting("cri-o")["crio"]["runtime"][name] is True
    (config,) = weft("deploy", "node-setup", "--platform", "openshift", "--runtime", "cri-o")[
        "items"
    ]
    source = config["spec"]["config"]["storage"]["files"][0]["contents"]["source"]
    assert tomllib.loads(unquote(source.removeprefix("data:,"))) == setting("cri-o")
