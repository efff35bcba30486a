"""Describes the interpreter's threads, for stall warnings and for the search for deadlocks."""

import faulthandler
import sys
import sysconfig
import threading
import traceback
from types import FrameType

_MAX_FRAMES = 40
_STANDARD_FOLDERS = ("<frozen ", sysconfig.get_path("stdlib"))
_PACKAGE_FOLDERS = ("/site-packages/", "/dist-packages/")


def describe() -> tuple[bytes, tuple[int, ...], tuple[int, ...], bool]:
    """Returns the fields of `roundel_threads`. The extension module calls this by name."""
    innermost = sys._current_frames()
    del innermost[threading.get_ident()]
    threads = {each.ident: each for each in threading.enumerate()}
    paragraphs, program, background, is_active = [], [], [], False
    for ident, frame in innermost.items():
        thread = threads.get(ident)
        frames = [each for each, _ in traceback.walk_stack(frame)]
        # A package's daemon, such as a progress bar's monitor, is not going to call a collective.
        # One of the standard library's, such as a timer or a pool, works for the program.
        is_packages = all(map(is_in_library, frames)) and any(map(_is_in_package, frames))
        if thread and thread.daemon and is_packages:
            background.append(thread.native_id or 0)
            continue
        if thread:
            program.append(thread.native_id or 0)
        else:  # Such as one of TensorFlow's, in a `py_function`. Its kernel id is unknown.
            is_active |= not frame.f_globals.get("__name__", "").startswith("roundel.")
        is_active |= _waits_with_timeout(frame)
        name = thread.name if thread else "Native thread"
        text = "".join(map(_format, frames[:_MAX_FRAMES]))
        paragraphs.append((thread is not threading.main_thread(), name, text))
    stacks = "".join(
        f"{name}, innermost call first:\n{text}" for _, name, text in sorted(paragraphs)
    )
    return stacks.encode(errors="backslashreplace"), tuple(program), tuple(background), is_active


def register_dump(signal_number: int, descriptor: int) -> None:
    """Installs a handler that writes all stacks without the GIL. The extension module calls it."""
    faulthandler.register(signal_number, descriptor, all_threads=True)


def is_in_library(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_STANDARD_FOLDERS) or _is_in_package(frame)


def _is_in_package(frame: FrameType) -> bool:
    return any(folder in frame.f_code.co_filename for folder in _PACKAGE_FOLDERS)


def _waits_with_timeout(frame: FrameType) -> bool:
    """Events, timers, queues and futures all wait in this one method."""
    is_waiting = frame.f_code is threading.Condition.wait.__code__
    return is_waiting and frame.f_locals["timeout"] is not None


def _format(frame: FrameType) -> str:
    code = frame.f_code
    return f'  File "{code.co_filename}", line {frame.f_lineno} in {code.co_name}\n'
