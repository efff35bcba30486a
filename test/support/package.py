"""The installed package."""

import shutil
from pathlib import Path

import roundel

PACKAGE = Path(roundel.__file__).parent


def copy_package(folder, *without):
    """A program that runs in the folder then sees none of the libraries that pip has installed."""
    shutil.copytree(PACKAGE, folder / "roundel", ignore=shutil.ignore_patterns(*without))
    (folder / "roundel.libs").symlink_to(PACKAGE.with_name("roundel.libs"))  # The release has it.
