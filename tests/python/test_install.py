"""`cmake --install`, moved elsewhere: the program, its completion, and the library's examples."""

import json
import shutil
import signal
import subprocess

import pytest
from conftest import BUILD, ROOT


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    if not (BUILD / "cmake_install.cmake").exists():
        pytest.skip("this is a copy of a build, which can't be installed")
    folder = tmp_path_factory.mktemp("install")
    output("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved here")


@pytest.fixture(scope="module")
def examples(prefix):
    built = prefix.parent / "examples"
    source = prefix / "share/doc/weft/examples"
    output("cmake", "-S", source, "-B", built, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    output("cmake", "--build", built)
    return built


def test_the_program_finds_what_the_built_one_does(prefix, working, tmp_path):
    (tmp_path / "link").symlink_to(prefix / "bin/weft")
    checks = json.loads(output(tmp_path / "link", "doctor", "--json"))["checks"]
    assert {check["name"] for check in checks if check["ok"]} == working
    for folder, origin in (("lib/weft", BUILD), ("share/weft/machines", ROOT)):
        names = [{file.name for file in (top / folder).glob("*")} for top in (prefix, origin)]
        assert names[0] == names[1] != set()


def test_the_prefix_carries_arrow(prefix, working):
    assert "arrow" in working
    loaded = output("ldd", prefix / "lib/weft/libweft-arrow.so")
    assert loaded.count(f"=> {prefix}/lib/weft/lib") == 2
    assert (prefix / "share/doc/weft/arrow/NOTICE.txt").exists()


def test_the_library_exports_the_api_alone(prefix):
    names = output("nm", "-DC", "--defined-only", "-j", prefix / "lib/libweft.so").splitlines()
    api = ("weft::fine_tune(", "weft::blas::Device::", "void weft::blas::detail::gemm_batch<")
    assert [name for name in names if not name.startswith(api)] == []


def test_the_gemm_example_finds_each_module(examples, device):
    assert output(examples / "gemm", device) == "31 302; 64 605\n0 1; 9 100\n"


def test_the_library_fine_tunes_as_the_program_does(weft, examples, tmp_path):
    model, data = ROOT / "examples/tiny-model", ROOT / "examples/chats.jsonl"
    common = ["--device", "cpu", "--steps", "3", "--batch", "1", "--seq", "128", "--threads", "1"]
    base, called, run = (tmp_path / name for name in ("base", "called", "run"))
    weft("train", "--model", model, "--from-scratch", "--data", data, "--out", base, *common)
    said = output(examples / "fine_tune", base, data, called, *common)
    lora = ["--lora", 16, "--lr", 1e-3]
    last = weft("train", "--model", base, "--data", data, "--out", run, *lora, *common)
    assert said == f"loss {last['loss']:.6f} after 3 steps\n"
    assert len({(out / "adapter_model.safetensors").read_bytes() for out in (called, run)}) == 1

    for mistake, words in (
        (["--ranks", "2"], "one device"),
        (["--help"], "--help"),
        ([], "--overwrite"),
    ):
        command = [examples / "fine_tune", base, data, called, *mistake]
        failed = subprocess.run(command, capture_output=True, text=True)
        assert failed.returncode == 1 and words in failed.stderr


def test_the_library_reads_a_config_file_and_saves_on_a_signal(examples, tiny, shard, tmp_path):
    out, config = tmp_path / "out", tmp_path / "job.yaml"
    config.write_text("steps: 1000000\nseq: 8\nbatch: 1\nlr: 9\n")
    more = ["--config", config, "--batch=2", "--device", "cpu", "--threads", "1"]
    command = [examples / "fine_tune", tiny("llama"), shard, out, *more]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any(line.startswith("step 1/1000000") for line in process.stderr)
            process.send_signal(signal.SIGINT)
            said = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 1 and "fine_tune: stopped by a signal" in said
    assert list(out.glob("checkpoints/step-*")) and not list(out.glob("*.safetensors"))
    settings = json.loads((out / "run.json").read_text())
    assert (settings["seq"], settings["batch"], settings["lr"]) == (8, 2, 1e-3)


TWO_JOBS = """#include <weft/fine_tune.h>
int main(int, char** argv) {
  for (const char* out : {"one", "two"})
    weft::fine_tune({.model = argv[1], .data = {"data"}, .out = out, .device = "cpu", .steps = 1,
                     .more = {"--from-scratch", "--batch=1", "--seq=8"}});
}"""


def test_each_job_of_a_program_gets_its_own_warnings(prefix, tmp_path):
    (tmp_path / "data").mkdir()
    for name in ("a.txt", "photo.png"):
        (tmp_path / "data" / name).write_text("Warp and weft. " * 9)
    flags = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lweft"]
    output("g++", "-std=c++20", "-x", "c++", "-", *flags, input=TWO_JOBS, cwd=tmp_path)
    command = [tmp_path / "a.out", ROOT / "examples/tiny-model"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and done.stderr.count("photo.png") == 2, done.stderr


COMPLETIONS = {
    "bash": """source "$0/share/bash-completion/completions/weft"
               COMP_WORDS=("$0/bin/weft" "$@") COMP_CWORD=$#
               _weft "$0/bin/weft"; printf '%s\\n' "${COMPREPLY[@]}" """,
    "zsh": """words=("$0/bin/weft" "$@") CURRENT=$(($# + 1)) file=$0/share/zsh/site-functions/_weft
              compadd() { print -l -- ${(P)2} }; _files() { }; source $file""",
    "fish": """source $argv[1]/share/fish/vendor_completions.d/weft.fish; set -p PATH $argv[1]/bin
               complete -C "weft $argv[2..]" | string match -v '*\\.*' || true""",
}


@pytest.mark.parametrize("shell", COMPLETIONS)
def test_completion(prefix, shell, tmp_path):
    if shutil.which(shell) is None:
        pytest.skip(f"there is no {shell}")

    def offers(line):
        script = [shell, "-c", COMPLETIONS[shell], *(["--"] * (shell == "fish")), prefix]
        return set(output(*script, *line.split(" "), cwd=tmp_path).split())

    assert offers("tr") == {"train"}
    assert offers("deploy k") == {"kubernetes", "kserve"}
    assert offers("train --lora-") == {
        f"--lora-{name}" for name in ("alpha", "dropout", "ranks", "targets")
    }
    assert offers("train --schedule co") == {"constant", "cosine"}
    assert offers("deploy slurm --nodes 2 -- train --warm") == {"--warmup"}
    assert offers("train --model ") == set()
