"""A pinned catalog of models: list, fetch, verify, convert and find them."""

from .conversion import convert
from .fetching import fetch, missing_files
from .profiles import PinnedFile, Profile, catalog, locate
from .verification import FileCheck, Verification, verify

__all__ = [
    "FileCheck",
    "PinnedFile",
    "Profile",
    "Verification",
    "catalog",
    "convert",
    "fetch",
    "locate",
    "missing_files",
    "verify",
]
