"""Every Python example runs: those in the pages, those in examples/, and the demo."""

import json
import re
import subprocess
import sys

import jsonschema
import pytest

from xtask.environment import ROOT

PAGES = sorted([ROOT / "README.md", *ROOT.glob("packages/*/README.md"), *ROOT.glob("docs/**/*.md")])
# The image runbooks run in tests/diffusion/test_runbooks.py, on image models.
OTHERS = ("README", "image-fork", "latent-transplant")
RUNBOOKS = sorted(p.stem for p in ROOT.glob("docs/runbooks/*.md") if p.stem not in OTHERS)
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)


def name(page):
    return str(page.relative_to(ROOT))


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("page", [p for p in PAGES if "```python" in p.read_text()], ids=name)
def test_a_pages_examples_run_in_order(page, smollm_path, tmp_path, monkeypatch, capsys):
    """A text block straight after an example is what it prints."""
    (tmp_path / "model.gguf").symlink_to(smollm_path)
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {"__name__": "example"}
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```py")
    for block in blocks:
        padding = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(padding + block[1], page, "exec"), names)
        printed = capsys.readouterr().out
        assert block[2] in (None, printed)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", BLOCK.sub("", page.read_text()))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("plan_digest", '"top_k": 40'),
        ("token_bias", "greedy token: 2"),
        ("observe_bytes", "stopped at position 3"),
    ],
)
def test_examples_that_need_no_model(script, expected):
    assert expected in python(f"examples/{script}.py")


@pytest.mark.parametrize("runbook", RUNBOOKS)
def test_a_runbook_passes_with_and_without_its_output(runbook, smollm_path):
    script = f"examples/{runbook.replace('-', '_')}.py"
    full, bare = (
        json.loads(python(script, "smollm2-135m", *flag)) for flag in ([], ["--no-output"])
    )
    for report in (full, bare):
        jsonschema.validate(
            report, json.loads((ROOT / "docs/runbooks/report.schema.json").read_text())
        )
        assert (report["runbook"], report["passed"]) == (runbook, True)
    assert full.keys() - bare.keys() == {"output"}
    assert full["receipts"] == bare["receipts"]


def test_the_demo(smollm_path):
    shown = python("-m", "xtask.demo")
    assert ": True" in shown
    assert ": False" not in shown
