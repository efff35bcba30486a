"""Makes a CUDA graph that holds collectives raise the job's errors, which a replay cannot see."""

import functools
import weakref
from typing import Any

import torch

from roundel import _job, _native, _waiting

_generations: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # By graph.
_is_capturing_collective = False


def watch_capture() -> None:
    """Records that the graph that is being captured holds a collective."""
    global _is_capturing_collective
    _patch(torch.cuda.CUDAGraph)
    _is_capturing_collective = True


@functools.cache
def _patch(graph_class: Any) -> None:
    plain_end, plain_replay = graph_class.capture_end, graph_class.replay

    def capture_end(graph: Any) -> None:
        global _is_capturing_collective
        _generations.pop(graph, None)
        if _is_capturing_collective:
            _generations[graph], _is_capturing_collective = _job.generation, False
        plain_end(graph)

    def replay(graph: Any) -> None:
        if graph in _generations:
            _native.check_job()
            if _generations[graph] != _job.generation:
                raise RuntimeError("this CUDA graph is from before a reset; capture it again")
            # The runtime learns of a replay only when the GPU reaches it.
            _waiting.streams_to_wait_for.add(torch.cuda.current_stream())
        plain_replay(graph)

    graph_class.capture_end, graph_class.replay = capture_end, replay
