"""The page in headless Chromium."""

import json
import re

import pytest
from playwright.sync_api import expect

from logit_loom.server.workbench import app
from logit_loom.server.workbench.state import describe_model
from tests.support.tiny import LONG, write_tiny

expect.set_options(timeout=60_000)

MARKUP = "<img/src=x/onerror=alert(1)><b>"


@pytest.fixture
def visit(browser):
    """Opens a page, and fails the test on a script's error or a request to anywhere else."""
    page, faults = browser.new_page(viewport={"width": 1440, "height": 960}), []
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on("console", lambda it: "Content Security" in it.text and faults.append(it.text))

    def visit(url):
        page.on("request", lambda it: it.url.startswith(url) or faults.append(it.url))
        page.goto(url)
        expect(page.locator("#map .cell").first).to_be_visible()
        return page

    yield visit
    page.close()
    assert faults == []


def click(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def ids(tokens):
    titles = tokens.evaluate_all("all => all.map(it => it.title)")
    return [int(re.findall(r"#(\d+)", title)[-1]) for title in titles]


def test_from_prompt_to_fork_to_edit_to_compare(serve, visit, tiny_path, tmp_path):
    lens, url = serve(tiny_path)
    page = visit(url)
    page.fill("#prompt", "Why so")
    page.fill("#tokens", "6")
    click(page, "Generate")
    tokens = page.locator("#tree .token")
    expect(tokens).to_have_count(12)
    plain = lens.loom.complete("Why so", max_tokens=6, logprobs=2)
    assert ids(tokens) == [*b"Why so", *plain.tokens]
    colours = tokens.evaluate_all("all => all.map(it => getComputedStyle(it).backgroundColor)")
    assert len(set(colours)) > 6

    tokens.nth(8).click()
    page.locator("#alternatives .alternative").nth(1).click()
    fork = page.locator("#tree li li .token")
    expect(fork).to_have_count(7)
    prefix = [*b"Why so", *plain.tokens[:2], plain.logprobs[2].top[1][0]]
    assert ids(fork) == [prefix[-1], *lens.loom.complete(prefix, max_tokens=6).tokens]
    why = lens.explain(prefix[:-1], prefix[-1])
    expect(page.locator("#attribution h2")).to_contain_text(f"−{-why.difference:.2f} logits")
    expect(page.locator("#attention .token")).to_have_count(8)
    expect(page.locator("#lens td")).to_have_count(2 * 14)

    click(page, "heads")
    worst = lens.sweep(prefix[:-1], last=True).entries[0]
    expect(page.locator("#ranking button").first).to_contain_text(f"KL {worst.kl:.3f}")
    page.locator(f"#map [title^='{worst.edit}: KL']").click()
    expect(page.locator("#map .edited")).to_have_count(1)
    assert [entry.label for entry in lens.edits] == [worst.edit]

    click(page, "Compare")
    edited = page.locator("#comparison .sides > div").nth(1)

    def shows(title):
        expect(edited.locator("h3")).to_have_text(title)
        steered = lens.loom.complete("Why so", max_tokens=6, steering=lens.edits.lowered().edits)
        assert ids(edited.locator(".token")) == steered.tokens != plain.tokens

    shows(f"With {worst.edit}")
    assert ids(page.locator("#comparison .sides > div").first.locator(".token")) == plain.tokens

    page.click("summary")
    page.fill("[name=positive]", "good\n\nfine")
    page.fill("[name=negative]", "bad")
    click(page, "Train")
    click(page, "add mood")
    page.get_by_role("slider").fill("-2.5")
    shows(f"With {worst.edit}; add mood × -2.5")
    with page.expect_download() as download:
        page.get_by_role("link", name="Save").click()
    download.value.save_as(saved := tmp_path / "edits.json")
    assert json.loads(saved.read_text()) == lens.edits.snapshot().to_dict()

    click(page, "Undo")
    shows(f"With {worst.edit}; add mood")
    page.set_input_files("#file", saved)
    shows(f"With {worst.edit}; add mood × -2.5")
    page.fill("#edit", "head 7.0")
    click(page, "Add")
    expect(page.get_by_role("alert")).to_contain_text("from 0 to 1, not 7")
    expect(page.locator("#stack li")).to_have_count(2)


def test_moving_contrasting_and_pruning(serve, visit, tiny_path):
    lens, url = serve(tiny_path)
    page = visit(url)
    page.fill("#tokens", "3")
    click(page, "One, two, three,")
    out = lens.generate("One, two, three,", max_tokens=3)
    prefix = [it.token for it in (*out.prompt, out.generated[0])]
    chosen, heading = page.locator("#tree .chosen"), page.locator("#attribution h2")
    chosen.press("ArrowRight")
    expect(heading).to_contain_text(f"+{lens.explain(prefix).difference:.2f} logits")
    assert ids(chosen) == [out.generated[1].token]

    page.locator("#alternatives .link").last.click()
    why = lens.explain(prefix, against=out.generated[1].alternatives[-1][0])
    expect(heading).to_contain_text(f"+{why.difference:.2f} logits")

    page.select_option("#shade", "entropy")
    heat = page.locator("#lens td").first.evaluate("it => it.style.getPropertyValue('--heat')")
    entropy = lens.trace(prefix).layers[-1].entropy[0]
    assert float(heat.removesuffix("%")) == pytest.approx(100 * entropy / 8, abs=0.2)

    page.locator("#alternatives .alternative").last.click()
    click(page, "Remove this fork")
    expect(page.locator("#tree li")).to_have_count(1)
    assert ids(chosen) == [out.generated[1].token]

    click(page, "blocks")
    page.locator("#ranking button").first.click()
    expect(page.locator("#ranking")).to_contain_text("edits have changed since")

    page.route("**/api/run", lambda route: route.abort())
    click(page, "Generate")
    expect(page.get_by_role("alert")).to_contain_text("still running?")


def test_the_map_of_a_large_model_fits_its_column(serve, visit, tiny_path, monkeypatch):
    def large(lens):
        blocks = [{"head": 64, "neuron": 18432}] + [{"head": 64, "expert": 128}] * 3
        return {**describe_model(lens), "blocks": blocks}

    monkeypatch.setattr(app, "describe_model", large)
    page = visit(serve(tiny_path)[1])
    expect(page.locator("#map td .cell")).to_have_count(4 * 64 + 12 + 3 * 128)
    assert page.locator("#map").evaluate("it => it.scrollWidth - it.clientWidth") == 0


def test_model_text_is_never_markup_and_a_job_can_be_cancelled(serve, visit, tmp_path):
    name = tmp_path / "<b onclick=x>.gguf"
    lens, url = serve(write_tiny(name, kind="mixture-of-experts", tokens={LONG: MARKUP}))
    lens.edits.push(f"bias #{LONG} 99", MARKUP)
    page = visit(url)
    page.fill("#prompt", "<b>")
    page.fill("#tokens", "2")
    page.press("#prompt", "Control+Enter")
    click(page, "Compare")
    for place in ("tree", "alternatives", "lens", "attribution", "comparison", "stack"):
        expect(page.locator(f"#{place}")).to_contain_text(MARKUP)
    expect(page.locator("#model")).to_contain_text("<b onclick=x>")
    expect(page.locator("b, main img, aside img")).to_have_count(0)
    page.locator("#map [title='expert 1.3']").click()
    expect(page.locator("#map .edited")).to_have_attribute("title", "expert 1.3")

    page.fill("#tokens", "2000")
    page.evaluate("document.getElementById('ask').requestSubmit()")
    page.locator("#cancel:visible").click()
    expect(page.locator("#status")).to_be_hidden()
    expect(page.locator("#tree .token")).to_have_count(5)
