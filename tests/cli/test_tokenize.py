"""``loom tokenize``. Most cases run in this process, which is far quicker than starting one."""

import io
import json
import os
import pty
import subprocess
import sys

import pytest

from logit_loom.cli import main
from tests.tokenizer.support import BYTES, CONTROL, write_gguf, write_ranks


@pytest.fixture
def tokenize(tmp_path, monkeypatch, capsysbinary):
    """Tokens 0 to 255 are the bytes, 256 is "ab" and 257 is special."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("warnings.showwarning", None)  # So that the command's own is undone.
    write_gguf(tmp_path / "v.gguf", [(b"a", b"b")], added=[("<s>", CONTROL)])
    (tmp_path / "one").write_bytes(b"abc")
    (tmp_path / "two").write_bytes(b"\xffab\r\n")

    def run(*arguments, stdin=b"", model="v.gguf", status=0):
        monkeypatch.setattr(sys, "argv", ["loom", "tokenize", str(model), *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as exit:
            main()
        out, error = capsysbinary.readouterr()
        assert exit.value.code == status, error
        run.error = error.decode()
        return out.decode(errors="surrogateescape")

    return run


def lines(output):
    return [json.loads(line) for line in output.splitlines()]


def test_ids(tokenize):
    assert tokenize("one", "-", "two", stdin=b"<s>") == "256 99\n60 115 62\n255 256 13 10\n"
    assert tokenize("--special", stdin=b"<s>") == "257\n"
    assert tokenize() == "\n"


def test_json_of_more_than_one_block(tokenize):
    assert lines(tokenize("--json", "-", "-", stdin=b"ab " * 100_000)) == [
        {"file": "-", "tokens": [256, 32] * 100_000, "count": 200_000},
        {"file": "-", "tokens": [], "count": 0},
    ]


def test_counts(tokenize):
    assert tokenize("--count", stdin=b"abc") == "2\n"
    assert tokenize("--count", "one", "two") == "2\tone\n4\ttwo\n6\ttotal\n"
    assert lines(tokenize("--count", "--json", "one")) == [{"file": "one", "count": 2}]


def test_chunks(tokenize):
    assert lines(tokenize("--chunk", 3, "--overlap", 1, "--json", stdin="abcdé".encode())) == [
        {"file": "-", "start": 0, "end": 4, "count": 3, "text": "abcd"},
        {"file": "-", "start": 3, "end": 6, "count": 3, "text": "dé"},
    ]
    assert tokenize("--chunk", 9, "two") == "==> two, bytes 0 to 5, 4 tokens <==\n\udcffab\r\n\n"


def test_pieces_without_colour(tokenize):
    assert tokenize("--pieces", "two", "one") == "\\xff│ab│\\r│↵\nab│c│\n"
    assert lines(tokenize("--pieces", "--json", "one"))[0]["pieces"] == ["ab", "c"]


def test_a_terminal_gets_colours_and_none_of_the_texts_escapes(tokenize):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "logit_loom.cli", "tokenize", "v.gguf"]
    subprocess.run(
        command, input=b"ab\x1b", stdout=theirs, check=True, env=os.environ | {"NO_COLOR": ""}
    )
    black = b"\x1b[38;5;16m"
    expected = black + b"\x1b[48;5;153mab\x1b[0m" + black + b"\x1b[48;5;223m\\x1b\x1b[0m"
    assert os.read(ours, 999).rstrip() == expected
    os.close(ours), os.close(theirs)


def test_a_profile_and_a_rank_file(tokenize, smollm_path, smollm, tmp_path):
    expected = " ".join(map(str, smollm.tokenize("Hello there"))) + "\n"
    assert tokenize(model="smollm2-135m", stdin=b"Hello there") == expected
    write_ranks(tmp_path / "ranks", [*BYTES, b"bc"])
    assert tokenize("--scheme", "o200k", "one", model="ranks") == "97 256\n"


def test_utf16_gets_a_warning(tokenize):
    assert tokenize("--count", stdin="a".encode("utf-16")) == "4\n"
    assert "UTF-16" in tokenize.error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--json", "absent"], "absent: cannot read it: No such file"),
        (["."], "Is a directory"),
        (["--count", "--chunk", 3], "--count and --chunk print different things"),
        (["--overlap", 3], "--overlap needs --chunk"),
        (["--chunk", 0], "--chunk must be"),
        (["--chunk", 1], "standard input: the character at index 0 takes more"),
        (["--scheme", "gpt2"], "only with a rank file"),
    ],
)
def test_bad_input(arguments, message, tokenize):
    assert tokenize(*arguments, stdin="é".encode(), status=2) == ""
    assert message in tokenize.error


def test_the_missing_extra_is_named(tokenize, monkeypatch):
    monkeypatch.setitem(sys.modules, "logit_loom.tokenizer", None)
    tokenize(status=2)
    assert "logit-loom[tokenizer]" in tokenize.error
