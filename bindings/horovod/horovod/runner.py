import os
import sys

from roundel import run as run
from roundel._run import find_launcher


def run_commandline() -> None:
    """The entry point of `horovodrun`, which replaces this process with `roundelrun`."""
    os.execvp(find_launcher(), ["roundelrun", *sys.argv[1:]])
