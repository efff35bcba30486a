"""Does for a CUDA graph that holds collectives what a replay cannot do by itself.

It raises the job's errors, and records which gradients the replay has reduced.
"""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from roundel import _job, _native, _waiting

_generations: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # By graph.
_is_capturing_collective = False
_captured_gradients = weakref.WeakSet[_native.GradientState]()
# By graph: the gradients that it reduces, and leaves for a step outside it.
_results: weakref.WeakKeyDictionary[Any, list[tuple[Any, Any]]] = weakref.WeakKeyDictionary()


def watch_capture() -> None:
    """Records that the graph that is being captured holds a collective."""
    global _is_capturing_collective
    _patch(torch.cuda.CUDAGraph)
    _is_capturing_collective = True


def note_reduced(gradients: Iterable[_native.GradientState]) -> None:
    if _is_capturing_collective:
        _captured_gradients.update(gradients)


@functools.cache
def _patch(graph_class: Any) -> None:
    plain_end, plain_replay = graph_class.capture_end, graph_class.replay

    def capture_end(graph: Any) -> None:
        global _is_capturing_collective
        _generations.pop(graph, None)
        if _is_capturing_collective:
            _generations[graph], _is_capturing_collective = _job.generation, False
        waiting = [each for each in _captured_gradients if each.awaits_step()]
        _results[graph] = [(weakref.ref(each), each.result) for each in waiting]
        _captured_gradients.clear()
        plain_end(graph)

    def replay(graph: Any) -> None:
        if graph in _generations:
            _native.check_job()
            if _generations[graph] != _job.generation:
                raise RuntimeError("this CUDA graph is from before a reset; capture it again")
            # The runtime learns of a replay only when the GPU reaches it.
            _waiting.streams_to_wait_for.add(torch.cuda.current_stream())
        plain_replay(graph)
        for gradient, result in _results.get(graph, ()):
            each, grad = gradient(), result()
            if each is not None and grad is not None and each.param.grad is grad:
                each.note_result(grad)

    graph_class.capture_end, graph_class.replay = capture_end, replay
