"""Rewrite the tokenizer's unicode.txt. It needs pip, which fetches unicodedata2, and perl."""

import itertools
import json
import subprocess
import sys
import tempfile
import unicodedata
from pathlib import Path

TARGET = Path(__file__).parents[2] / "packages/tokenizer/src/logit_loom/tokenizer/unicode.txt"
CODES = range(0x110000)
HEADER = """\
# Sets of code points, from the Unicode Character Database (Unicode License v3).
# Written by native/bpe/make_unicode.py. A set is a name, then hexadecimal ranges.
"""


def categories(version):
    """Every code point's general category."""
    script = (
        "import json, unicodedata2 as u; "
        "print(json.dumps([u.category(chr(c)) for c in range(0x110000)]))"
    )
    with tempfile.TemporaryDirectory() as folder:
        install = ["install", "--quiet", "--target", folder, f"unicodedata2=={version}"]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
        return json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=folder))


def having(prop):
    script = f'print join " ", prop_invlist("{prop}")'
    edges = subprocess.check_output(["perl", "-MUnicode::UCD=prop_invlist", "-e", script])
    edges = [*map(int, edges.split()), CODES.stop]
    return {code for span in zip(edges[::2], edges[1::2], strict=False) for code in range(*span)}


def ranges(codes):
    for _, run in itertools.groupby(enumerate(sorted(codes)), lambda pair: pair[1] - pair[0]):
        first, *rest = (code for _, code in run)
        yield f"{first:x}-{rest[-1]:x}" if rest else f"{first:x}"


def main():
    v15, v16, v17 = map(categories, ("15.1.0", "16.0.0", "17.0.1"))

    def among(table, *prefixes):
        return {code for code in CODES if table[code].startswith(prefixes)}

    # Normalisation is stable, so any later version knows how 9.0 treats the characters it had.
    v9 = having("Present_In=9.0")
    combining = {code for code in CODES if unicodedata.combining(chr(code))}
    sets = {
        "upper": among(v16, "Lu", "Lt"),
        "lower": among(v16, "Ll"),
        "caseless": among(v16, "Lm", "Lo"),
        "mark": among(v16, "M"),
        "number": among(v16, "N"),
        "space": having("White_Space"),
        "new-in-16": among(v16, "L", "M", "N") & among(v15, "Cn"),
        "number-in-17": among(v17, "N") - among(v16, "N"),
        "known-to-9": v9,
        "unstable-in-9": v9 & (combining | having("NFC_QC=No") | having("NFC_QC=Maybe")),
    }
    lines = (f"{name} {' '.join(ranges(codes))}\n" for name, codes in sets.items())
    TARGET.write_text(HEADER + "".join(lines), encoding="ascii")


if __name__ == "__main__":
    main()
