"""A real API server, with the operators' own schemas, accepts all that `weft deploy` prints."""

import os

import pytest
import yaml
from test_deploy import RDMA, TRAIN, cluster  # noqa: F401 (the last is a fixture)

JOB = ["--image", "example.com/weft:1", "--nodes", 2, "--queue", "weft"]
SETUP = ["--hardware", "gpu,gaudi,qat,sgx,dsa", "--plugin-release", "0.34.0", "--canary"]
SETUP += ["--gaudi-registry", "example.com", "--gaudi-release", "1.22.0-740"]
SETUP += ["--driver-image", "example.com/i915", "--roce", "eth1=10.10.0.0/24", "--openshift-ai"]
WITHOUT_SCHEMA = {"AcceleratorProfile", "ClusterPolicy", "NetworkAttachmentDefinition"}


@pytest.fixture(scope="module")
def operators(cluster):  # noqa: F811
    if "WEFT_CRDS" not in os.environ:
        pytest.skip("set WEFT_CRDS to a folder of the operators' custom resource definitions")
    for action in ["create"], ["wait", "--for=condition=Established"]:
        done = cluster.run(*action, "-f", os.environ["WEFT_CRDS"])
        assert done.returncode == 0, done.stderr
    for name in "openshift-nfd", "openshift-kmm":
        cluster.make_namespace(name, "privileged")
    return cluster


@pytest.mark.parametrize(
    "options",
    [
        ["openshift", *JOB, *RDMA, "--device", "sycl", "--", *TRAIN],
        ["trainjob", *JOB, *RDMA, "--platform", "openshift", "--", *TRAIN],
        ["kserve", *JOB, "--", "serve", "--model", "/models/a"],
        ["queue", "--namespace", "tight", "--quota", "cpu=64,memory=1Ti,nvidia.com/gpu=16"],
        ["node-setup", "--platform", "openshift", *SETUP],
        ["node-setup", "--platform", "openshift", "--runtime", "cri-o", "--hardware", "qat"],
    ],
    ids=["mpijob", "trainjob", "kserve", "queue", "nodes", "runtime"],
)
def test_every_object_is_accepted(weft, operators, options):
    printed = weft.run("deploy", *options)
    assert printed.returncode == 0, printed.stderr
    known = [
        d
        for d in printed.stdout.split("\n---\n")
        if yaml.safe_load(d)["kind"] not in WITHOUT_SCHEMA
    ]
    assert known
    strictly = ["apply", "--dry-run=server", "--validate=strict", "-f", "-"]
    done = operators.run(*strictly, text="\n---\n".join(known))
    assert done.returncode == 0, done.stderr
