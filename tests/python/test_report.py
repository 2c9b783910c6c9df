"""`weft report` as headless Chromium shows it, and event files as TensorBoard reads them."""

import html
import json
import math
import re
import shutil
import subprocess

import numpy as np
import pytest
from conftest import ROOT

TINY = ROOT / "examples/tiny-model"
MARKUP = "<!--<script>&amp;\"'<img src=x onerror=console.log(1)>"
OFFLINE = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]


def write_metrics(folder, lines, end="\n"):
    folder.mkdir(parents=True)
    (folder / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)) + end)
    return folder


def read_metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture
def report(weft, tmp_path):
    def make(*folders):
        weft("report", *folders, "--out", tmp_path / "report.html")
        return (tmp_path / "report.html").read_text()

    return make


def data_in(page):
    return json.loads(re.search(r'<script id="data".*?>(.*?)</script>', page)[1])


@pytest.fixture
def browse(tmp_path):
    """`browse(page, script)` is what the script returns there. Nothing may reach the console."""
    if shutil.which("chromium") is None:
        pytest.skip("there is no chromium")

    def run(page, script):
        probe = f"""
            const all = (selector) => [...document.querySelectorAll(selector)];
            const texts = (selector) => all(selector).map((element) => element.textContent);
            const press = (name) => all("button").find((b) => b.textContent === name).click();
            const point = (element, type, right) => element.dispatchEvent(new PointerEvent(type,
              {{clientX: element.getBoundingClientRect().left + right}}));
            const found = (() => {{ {script} }})();
            if (/NaN|undefined|Infinity/.test(all("section").map((s) => s.innerHTML))) throw "NaN";
            document.documentElement.textContent = JSON.stringify(found);"""
        (tmp_path / "probed.html").write_text(f"{page}<script>{probe}</script>")
        command = ["chromium", "--headless", "--no-sandbox", "--disable-gpu", *OFFLINE]
        command += [f"--user-data-dir={tmp_path}/profile", "--enable-logging=stderr"]
        command += ["--window-size=1280,900", "--dump-dom", (tmp_path / "probed.html").as_uri()]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
        assert [line for line in done.stderr.splitlines() if ":CONSOLE" in line] == []
        return json.loads(html.unescape(re.search(r"<html.*?>(.*)</html>", done.stdout, re.S)[1]))

    return run


@pytest.fixture
def train(weft):
    def run(out, *options):
        weft(
            *["train", "--model", TINY, "--from-scratch", "--data", ROOT / "examples/chats.jsonl"],
            *["--device", "cpu", "--batch", 1, "--seq", 128, "--eval-split", 0.3, "--threads", 1],
            *["--out", out, *options],
        )
        return out

    return run


def test_files_of_version_1_open(report):
    folder = ROOT / "tests/fixtures/report-version-1"
    data = data_in(report(folder))
    (run,), (plan,) = data["runs"], data["plans"]
    assert (run["steps"], run["settings"]["objective"]) == (2, "sft")
    assert run["profile"]["precision"] == "fp32"
    assert (plan["plans"][0]["layout"], len(plan["passes"])) == ("pp=2", 8)


def test_runs_side_by_side(weft, train, report, browse, tmp_path):
    first = train(tmp_path / MARKUP, "--steps", 4, "--profile")
    said = weft("generate", "--model", first, "--prompt", MARKUP, "--max-tokens", 2)
    samples = [said, {"text": "</script>" + MARKUP}]
    (first / "samples.jsonl").write_text("\n".join(map(json.dumps, samples)))
    second = shutil.copytree(ROOT / "tests/fixtures/run-version-1/run", tmp_path / "run")
    shutil.copy(ROOT / "tests/fixtures/report-version-1/profile.json", second)
    page = report(first, second)
    assert not re.search(r"(src|href)=\"(?!data:)|@import|url\(", page)
    seen = browse(
        page,
        """const curves = () => all(".lines")[0].querySelectorAll(".curve").length;
           const before = curves(), inks = [];
           for (const name of ["Tokens", "Log", "run", "Light", "Dark"]) {
             press(name);
             inks.push(getComputedStyle(document.body).color);
           }
           const [measured, stored] = all(".roofline");
           const tips = [...measured.querySelectorAll("circle")].map((circle) => {
             point(circle, "pointermove", 0);
             return texts("#tip")[0].split(":")[0];
           });
           const roof = [...stored.querySelectorAll("text")].map((text) => text.textContent);
           return {titles: texts("h3"), row: texts("tr:nth-child(2) td"),
                   inks, pre: texts("pre"), p: texts("p"), roof, tips,
                   curves: [before, curves()], images: all("img").length};""",
    )
    charts = ["Loss", "Validation loss", "Learning rate", "Gradient norm", "Tokens a second"]
    assert seen["titles"][:6] == [*charts, "Peak memory, GiB"]
    assert seen["row"][:2] == [MARKUP, "4"]
    assert seen["row"][3] == f"{read_metrics(first)[-1]['loss']:.4f}"
    assert seen["curves"] == [2, 1] and seen["inks"][-2] != seen["inks"][-1]
    assert seen["pre"][1] == samples[1]["text"] and seen["p"][0] == MARKUP and seen["images"] == 0
    # Whether a name finds room beside its circle depends on the times, so that is asked of a file.
    assert "matmul" in seen["tips"] and "matmul" in seen["roof"]


def test_scores_and_replies_of_version_1(report, browse):
    """The run kept its best step, 4 of 6, and its data holds markup."""
    folder = ROOT / "tests/fixtures/scored-run-version-1"
    page = report(folder)
    (run,) = data_in(page)["runs"]
    first, *_, last = run["series"]["eval_length"]["points"]
    assert (first[0], first[2], last[0]) == (0, read_metrics(folder)[0]["start_eval_length"], 6)
    seen = browse(
        page,
        """return {titles: texts("h3"), heads: texts(".replies th"), pre: texts(".replies pre"),
                   images: all("img").length};""",
    )
    assert {"Score: length", "Score: exact"} <= set(seen["titles"]) and seen["images"] == 0
    assert seen["heads"] == ["Prompt", "Expected", "Before: step 0", "After: step 4"]
    lines = map(json.loads, (folder / "eval-samples.jsonl").read_bytes().splitlines())
    replies = {line["step"]: line["completion"] for line in lines if line["prompt"] == MARKUP}
    assert seen["pre"][:4] == [MARKUP, "</script>", replies[0], replies[4]]


def test_a_long_run_keeps_its_spike_and_zooms(report, browse, tmp_path):
    lines = [{"step": i, "loss": 2 + 9 / math.sqrt(i), "tokens": 10} for i in range(1, 100_001)]
    lines[77_776]["loss"] = 50
    page = report(write_metrics(tmp_path / "long", lines))
    assert len(page) < 300_000
    (run,) = data_in(page)["runs"]
    points = np.array(run["series"]["loss"]["points"])
    assert (run["steps"], run["tokens"]) == (100_000, 1_000_000)
    stretches = np.reshape([line["loss"] for line in lines], (len(points), -1))
    expected = [stretches.mean(1), stretches.min(1), stretches.max(1)]
    np.testing.assert_allclose(points[:, 2:].T, expected, rtol=5e-6)  # Six digits are kept.
    whole, zoomed, tip = browse(
        page,
        """const whole = texts(".lines text"), chart = () => all(".lines")[0];
           point(chart(), "pointerdown", 200);
           point(chart(), "pointerup", 300);
           point(chart(), "pointermove", 500);
           return [whole, texts(".lines text"), texts("#tip")[0]];""",
    )
    assert {"50", "100k"} <= set(whole) and not {"50", "100k"} & set(zoomed)
    assert re.fullmatch(r"2\.0\d+ long, step 1\d,\d+", tip)


def test_runs_that_have_little_to_draw(report, browse, tmp_path):
    """One has just begun, one is in the middle of a line, and one has blown up."""
    runs = [
        write_metrics(tmp_path / "a/run", [], end=""),
        write_metrics(tmp_path / "b/run", [{"step": 1, "loss": 0, "lr": 0}], '\n{"step":2,"lo'),
        write_metrics(
            tmp_path / "c",
            [
                {"step": 1, "loss": 3e38, "grad_norm": 0, "constructor": -1},
                {"step": 2, "loss": None, "grad_norm": None, "skipped": True},
            ],
        ),
    ]
    rows = browse(
        report(*runs),
        """press("Log"); press("Tokens");
           return all("tr").map((row) => [...row.cells].slice(0, 3).map((c) => c.textContent));""",
    )
    assert rows[1:] == [["a/run", "0", "–"], ["b/run", "1", "–"], ["c", "2", "1"]]


def test_numbers_that_are_not_finite_are_left_out(report, tmp_path):
    """As Python writes them. In a string they are only text."""
    losses = [2, math.nan, math.inf, 1, -math.inf]
    write_metrics(tmp_path / "a", [{"step": i + 1, "loss": loss} for i, loss in enumerate(losses)])
    sample = {"prompt": "\\", "text": 'NaN "-Infinity" NaN'}
    (tmp_path / "a/samples.jsonl").write_text(json.dumps(sample) + '\n{"text": "unfini')
    (run,) = data_in(report(tmp_path / "a"))["runs"]
    assert (run["steps"], run["skipped"], run["samples"]) == (5, 3, [sample])
    assert run["series"]["loss"]["points"] == [[1, 0, 2], [4, 0, 1]]


def test_plans(weft, report, browse, tmp_path):
    job = ["--model", ROOT / "bench/workloads/gpt2-124m", "--seq", 1024]
    ranked, piped = tmp_path / "ranked", tmp_path / MARKUP
    small = ["--machine", "gaudi2", "--devices", 2, "--global-batch", 4]
    plans = weft("plan", *job, *small, "--out", ranked)["plans"]
    large = ["--machine", "dgx-h100", "--devices", 1024, "--layout", "pp=4", "--accum", 6]
    weft("simulate", *job, *large, "--out", piped)
    layouts, machines, pipeline, tip = browse(
        report(ranked, piped),
        """const pipeline = all(".timeline")[1], words = (svg) =>
             [...svg.querySelectorAll("text")].map((text) => text.textContent);
           pipeline.querySelector("g").dispatchEvent(new PointerEvent("pointermove",
             {clientX: pipeline.querySelector("path").getBoundingClientRect().left + 3}));
           return [[...all("table")[0].rows].slice(1).map((row) => row.cells[1].textContent),
                   all(".topology").map(words), words(pipeline), texts("#tip")[0]];""",
    )
    assert layouts == [plan["layout"].replace(",", " ") for plan in plans]
    assert "A link for each pair" in machines[0] and "network" not in machines[0]
    assert {"128 nodes", "4 groups of 256", "8 NICs", "400 Gbit/s each"} <= set(machines[1])
    assert {"stage 0", "stage 3", "6"} <= set(pipeline)
    assert tip.startswith("stage 0, chunk 0: forward of micro-batch 1")


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("metrics.jsonl", '{"step":1}\n{"step"\n{"step":3}\n', "metrics.jsonl line 2"),
        ("metrics.jsonl", '{"step":1}\n{"step":2,"lo{"step":3}\n', "metrics.jsonl line 2"),
        ("metrics.jsonl", "not metrics\n", "metrics.jsonl line 1"),
        ("metrics.jsonl", '{"step":2}\n{"step":1}\n', "follows step 2"),
        ("metrics.jsonl", '{"text":"data"}\n', "no `step`"),
        ("metrics.jsonl", '{"step":1,"version":2}\n', "newer weft"),
        ("plan.json", '{"version":1,"model":3}', "/model should be a JSON string"),
        ("plan.json", '{"version":2}', "newer weft"),
        ("other", "", "no metrics.jsonl or plan.json"),
    ],
)
def test_bad_input_is_refused(weft, tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    assert words in weft.refusal("report", tmp_path, "--out", tmp_path / "report.html")
    assert not (tmp_path / "report.html").exists()


def test_tensorboard_reads_each_step_once(train, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def assert_same(tag, field):
        events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars(tag)
        lines = [line for line in read_metrics(tmp_path) if field in line]
        assert lines and [(event.step, event.value) for event in events] == [
            (line["step"], np.float32(line[field])) for line in lines
        ]

    train(tmp_path, "--tensorboard", "--steps", 4, "--save-every", 2)
    shutil.rmtree(tmp_path / "checkpoints/step-00000004")  # As if it had been killed before that.
    train(tmp_path, "--tensorboard", "--steps", 5, "--resume", "--lr", 1e-2)
    for tag in ("train/loss", "train/lr", "train/grad_norm", "train/tokens_per_s", "eval/loss"):
        assert_same(tag, tag.removeprefix("train/").replace("/", "_"))
    train(tmp_path, "--tensorboard", "--steps", 1, "--overwrite")
    assert len(list(tmp_path.glob("tensorboard/*"))) == 1
    assert_same("train/loss", "loss")
