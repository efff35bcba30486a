"""Writes down what comes of a rank's calls. It also runs on Horovod's Python 3.9."""

import json
import sys
from pathlib import Path


class Recorder:
    def __init__(self, known_errors, describe_tensor):
        """`describe_tensor` returns None for anything else."""
        self._known_errors = known_errors
        self._describe_tensor = describe_tensor
        self._results = {}

    def __call__(self, label, function, *arguments, **keywords):
        assert label not in self._results, label
        try:
            self._results[label] = self._describe(function(*arguments, **keywords))
        except Exception as error:  # noqa: BLE001
            classes = [each.__name__ for each in self._known_errors if isinstance(error, each)]
            self._results[label] = {
                "raises": classes,
                "says": repr(error)[:300] + str(error)[-300:],
            }

    def save(self, rank):
        Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(self._results))

    def _describe(self, value):
        if description := self._describe_tensor(value):
            return description
        if isinstance(value, (list, tuple)):
            return {type(value).__name__: [self._describe(each) for each in value]}
        if isinstance(value, dict):
            return {str(key): self._describe(each) for key, each in value.items()}
        return {type(value).__name__: str(value)}
