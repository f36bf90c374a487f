"""Finding models, in stores laid out as their owners lay them out."""

import hashlib
import json
from pathlib import Path

import pytest

from logit_loom.core import InvalidInput
from logit_loom.lens import Lens
from logit_loom.models import find_model, local_models


def put(path, data=b"GGUF"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def pull(store, name, **layers):
    listed = []
    for kind, data in layers.items():
        digest = hashlib.sha256(data).hexdigest()
        put(store / "blobs" / f"sha256-{digest}", data)
        listed.append(
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
        )
    return put(
        store / "manifests" / name, json.dumps({"schemaVersion": 2, "layers": listed}).encode()
    )


@pytest.fixture(autouse=True)
def stores(tmp_path, monkeypatch, tiny_path):
    for name in ("LOGIT_LOOM_MODELS", "LOGIT_LOOM_PATH", "HF_HUB_CACHE", "OLLAMA_MODELS"):
        monkeypatch.setenv(name, str(tmp_path / name))
    folder = tmp_path / "LOGIT_LOOM_PATH"
    for name in ("a/Big-00001-of-00002", "a/Big-00002-of-00002", "mmproj-f16", ".trash/old"):
        put(folder / f"{name}.gguf")
    (folder / "loop").symlink_to(folder)
    (folder / "dangling.gguf").symlink_to(folder / "gone")

    repository = tmp_path / "HF_HUB_CACHE/models--acme--Weaver-GGUF"
    put(repository / "refs/main", b"aaa")
    for revision, file in (("aaa", "Q4_0"), ("aaa", "Q8_0"), ("bbb", "Q4_0")):
        link = repository / f"snapshots/{revision}/weaver-{file}.gguf"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(put(repository / "blobs" / (revision + file)))

    store = tmp_path / "OLLAMA_MODELS"
    settings = {"system": b"Be brief.", "params": b'{"top_k": 4}', "template": b"{{ .Prompt }}"}
    pull(
        store, "registry.ollama.ai/library/spinner/latest", model=tiny_path.read_bytes(), **settings
    )
    pull(store, "registry.ollama.ai/library/spinner/1b", model=b"GGUF")
    pull(store, "hf.co/acme/shuttle/Q4", model=b"GGUF")
    pull(store, "registry.ollama.ai/library/no-weights/latest", system=b"x")
    pull(store, "registry.ollama.ai/library/bad-params/latest", model=b"GGUF", params=b"[1]")
    for n, broken in enumerate((b"{", b"[]", b'{"layers": [{"digest": "../../x"}]}', b"[" * 9999)):
        put(store / f"manifests/registry.ollama.ai/library/broken/{n}", broken)


def test_the_list():
    assert [(it.store, it.name) for it in local_models()] == [
        ("folder", "Big"),
        ("huggingface", "acme/Weaver-GGUF/weaver-Q4_0"),
        ("huggingface", "acme/Weaver-GGUF/weaver-Q8_0"),
        ("ollama", "hf.co/acme/shuttle:Q4"),
        ("ollama", "spinner:1b"),
        ("ollama", "spinner:latest"),
    ]


def test_short_names(tmp_path):
    assert find_model("spinner").name == "spinner:latest"
    assert find_model("shutt").name == "hf.co/acme/shuttle:Q4"
    assert find_model("big.gguf").path.endswith("Big-00001-of-00002.gguf")
    assert Path(find_model("weaver-q4_0").path).parent.name == "aaa"
    mine = put(tmp_path / "mine/own.gguf")
    assert find_model("own", [mine.parent]).path == find_model(str(mine)).path == str(mine)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("spiner", "did you mean spinner:latest"),
        ("weaver", "could be any of 2 models"),
        ("spin.gguf", "not a file"),
        ("", "lists them"),
        ("smollm2-135m", "loom models fetch smollm2-135m"),
    ],
)
def test_a_name_that_fits_none_or_many(name, message):
    with pytest.raises(InvalidInput, match=message):
        find_model(name)


def test_an_ollama_model_brings_its_settings(tiny, tmp_path):
    with Lens.open("spinner", threads=1) as lens:
        assert lens.inspect().model.go_template == "{{ .Prompt }}"
        turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
        assert lens.chat("Hi") == tiny.chat_tokens(turns)
        recipe = Path(lens.slim(tmp_path / "slim.gguf", "0").modelfile).read_text()
    assert recipe.endswith('SYSTEM """Be brief."""\nPARAMETER top_k 4\n')
