"""Rewrite constraints.txt: names and versions only, with no download address.

Arguments are further requirements, such as ``torch==2.13.0`` to hold one back.
"""

import json
import subprocess
import sys

from .environment import CONSTRAINTS, PYTHON, libraries, tools

HEADER = "# The versions that development and CI use. `python -m xtask pin` rewrites this file.\n"


def main() -> None:
    resolve = [str(PYTHON), "-m", "pip", "install", "-q", "--dry-run", "--ignore-installed"]
    wanted = ["pip", *libraries(), *tools(), *sys.argv[1:]]
    report = json.loads(subprocess.check_output([*resolve, "--report", "-", *wanted]))
    pins = (
        f"{found['name'].lower().replace('_', '-')}=={found['version'].partition('+')[0]}\n"
        for found in (item["metadata"] for item in report["install"])
    )
    CONSTRAINTS.write_text(HEADER + "".join(sorted(pins)))


if __name__ == "__main__":
    main()
