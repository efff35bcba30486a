"""The program that `roundel.run` starts on each rank. The agent opens both descriptors for it."""

import mmap
import os
import pickle
import sys
import traceback

import cloudpickle

_TASK_DESCRIPTOR = 3
_RESULT_DESCRIPTOR = 4


def main() -> None:
    os.set_inheritable(_RESULT_DESCRIPTOR, False)
    with os.fdopen(_RESULT_DESCRIPTOR, "wb") as result:
        try:
            # Map the file instead of reading it, because the ranks of a host share its offset.
            with mmap.mmap(_TASK_DESCRIPTOR, 0, access=mmap.ACCESS_READ) as task:
                os.close(_TASK_DESCRIPTOR)
                sys.path[:0] = [folder for folder in pickle.load(task) if folder not in sys.path]
                function, args, kwargs = pickle.load(task)
            outcome = cloudpickle.dumps(function(*args, **kwargs))
        except BaseException:
            result.write(traceback.format_exc().encode(errors="backslashreplace"))
            raise
        result.write(outcome)


if __name__ == "__main__":
    main()
