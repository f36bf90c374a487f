"""A pinned catalog of models: list, fetch, verify, convert and find them."""

from .conversion import convert
from .discovery import LocalModel, find_model, local_models
from .fetching import fetch, missing_files
from .profiles import PinnedFile, Profile, catalog, locate
from .verification import FileCheck, Verification, verify

__all__ = [
    "FileCheck",
    "LocalModel",
    "PinnedFile",
    "Profile",
    "Verification",
    "catalog",
    "convert",
    "fetch",
    "find_model",
    "local_models",
    "locate",
    "missing_files",
    "verify",
]
