"""Train a stack of blocks from CUDA graphs. Python would take longer to launch their kernels than a GPU to run them.

Forward and backward passes are recorded once for each shape of a batch, of which shapes.py leaves few. All of a stack's
graphs share their memory, so only one pass is under way at a time.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

_MOST_SHAPES = 300  # others run as usual
_SPARE_ROOM = 1.25  # in a buffer, for the larger shapes to come

Inputs = Sequence[Tensor | None]


@cache
def _recording_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


class Graphs:
    """Call it as Encoder.through would call the blocks, for the output of each."""

    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        self.blocks = blocks
        self.weights = [weight for block in blocks for weight in block.parameters() if weight.requires_grad]
        self.pool = torch.cuda.graph_pool_handle()
        self.recordings: dict[Any, _Recording] = {}
        self.buffers: dict[Any, Tensor] = {}
        self.under_way: Callable[[], Any] = lambda: None  # the pass that has yet to come back

    def __call__(self, *inputs: Tensor | None) -> Sequence[Tensor] | None:
        """None if the blocks must run as usual."""
        shape = tuple(x is not None and (x.shape, x.dtype, x.requires_grad) for x in inputs)
        if self.under_way() or (shape not in self.recordings and len(self.recordings) >= _MOST_SHAPES):
            return None
        if shape not in self.recordings:
            self.recordings[shape] = _Recording(self, inputs)
        return _Replay.apply(self, self.recordings[shape], *inputs, *self.weights).unbind()

    def buffer(self, name: Any, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Graphs read and write at fixed addresses. Those of all shapes use the same."""
        size = math.prod(shape)
        if len(self.buffers.get((name, dtype), ())) < size:
            self.buffers[name, dtype] = torch.zeros(int(_SPARE_ROOM * size), dtype=dtype, device="cuda")
        return self.buffers[name, dtype][:size].view(shape)


class _Recording:
    def __init__(self, graphs: Graphs, inputs: Inputs) -> None:
        self.inputs = [x if x is None else graphs.buffer(i, x.shape, x.dtype) for i, x in enumerate(inputs)]
        self.load(inputs)
        # Aliases, since autograd ties a weight to the stream that first used it.
        leaves: list[Any] = [own if own is None else own.detach() for own in self.inputs]
        for leaf, x in zip(leaves, inputs, strict=True):
            if x is not None:
                leaf.requires_grad = x.requires_grad
        aliases: list[Any] = [
            {name: nn.Parameter(weight.detach()) for name, weight in block.named_parameters() if weight.requires_grad}
            for block in graphs.blocks
        ]
        self.has_gradient = [x is not None and x.requires_grad for x in inputs] + [True] * len(graphs.weights)
        sources = [x for x in leaves if x is not None and x.requires_grad]
        sources += [weight for weights in aliases for weight in weights.values()]
        self.shapes = [source.shape for source in sources]

        def forward(n_blocks: int) -> Tensor:
            states = [leaves[0]]
            for block, weights in zip(graphs.blocks[:n_blocks], aliases, strict=False):
                states.append(functional_call(block, weights, (states[-1], *leaves[1:])))
            return torch.stack(states[1:])

        def backward(states: Tensor, upstream: Tensor) -> Sequence[Tensor]:
            with torch.autocast("cuda", enabled=False):
                return torch.autograd.grad(states, sources, upstream, materialize_grads=True)

        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        uncached = torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False)
        torch.cuda.synchronize()
        with torch.cuda.stream(_recording_stream()), uncached:
            states = forward(1)  # libraries make their plans for this shape, which they cannot do in a recording
            backward(states, states.detach())
            self.states = graphs.buffer("states", (len(graphs.blocks), *states.shape[1:]), states.dtype)
            self.gradients = graphs.buffer("gradients", [sum(map(math.prod, self.shapes))], torch.float32)

            self.forward.capture_begin(graphs.pool, capture_error_mode="thread_local")
            states = forward(len(graphs.blocks))
            self.states.copy_(states.detach())
            self.forward.capture_end()

            self.backward.capture_begin(graphs.pool, capture_error_mode="thread_local")
            gradients = backward(states, self.states)  # by then that buffer holds their gradient
            torch.cat([gradient.flatten().float() for gradient in gradients], out=self.gradients)
            self.backward.capture_end()
        torch.cuda.synchronize()

    def load(self, inputs: Inputs) -> None:
        for own, x in zip(self.inputs, inputs, strict=False):
            if own is not None and x is not None:
                own.copy_(x.detach())


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphs: Graphs, recording: _Recording, *inputs_and_weights: Any) -> Tensor:
        ctx.graphs, ctx.recording = graphs, recording
        graphs.under_way = weakref.ref(ctx)
        recording.load(inputs_and_weights)
        recording.forward.replay()
        return recording.states.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        recording = ctx.recording
        recording.states.copy_(upstream)
        recording.backward.replay()
        ctx.graphs.under_way = lambda: None
        parts = recording.gradients.clone().split([math.prod(shape) for shape in recording.shapes])
        gradients = map(Tensor.view, parts, recording.shapes)
        return None, None, *(next(gradients) if has_one else None for has_one in recording.has_gradient)


class Replayer(dict[tuple[int, ...], Graphs]):
    """The graphs of each stack of one encoder's blocks."""

    def __call__(self, blocks: Sequence[nn.Module], *inputs: Tensor | None) -> Sequence[Tensor] | None:
        stack = tuple(map(id, blocks))
        if not stack or not torch.is_grad_enabled():
            return None
        if stack not in self:
            self[stack] = Graphs(list(blocks))
        return self[stack](*inputs) if self[stack].weights else None

    def __deepcopy__(self, _: Any) -> "Replayer":
        return Replayer()
