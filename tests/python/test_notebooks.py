"""The example notebooks, in a real kernel, on a tiny model and a few examples."""

import shutil

import nbclient
import nbformat
import pytest
from byte_model import TEMPLATE
from conftest import BUILD, ROOT

pytestmark = pytest.mark.skipif(
    not (BUILD / "python").exists(), reason="this build has no Python extension"
)


@pytest.mark.parametrize("name", ["sft", "dpo", "grpo"])
def test_a_notebook_shows_progress_and_the_report(name, tiny, tmp_path, monkeypatch):
    model = shutil.copytree(tiny("llama"), tmp_path / "model")
    (model / "chat_template.jinja").write_text(TEMPLATE)
    monkeypatch.setenv("PYTHONPATH", str(BUILD / "python"))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(ROOT / f"examples/notebooks/{name}.ipynb", as_version=4)
    (parameters,) = (c for c in notebook.cells if "parameters" in c.metadata.get("tags", []))
    parameters.source = f"MODEL = {str(model)!r}; EXAMPLES = 10"
    place = {"metadata": {"path": tmp_path}}
    nbclient.NotebookClient(notebook, timeout=300, resources=place).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert not [output for output in outputs if output.get("name") == "stderr"]
    pages = [output.get("data", {}).get("text/html", "") for output in outputs]
    assert sum(page.startswith("<progress value=") for page in pages) == 1
    assert sum(page.startswith("<iframe") for page in pages) == 1
