"""Keep a GPU busy: give it batches in a few shapes, and replay each shape's kernels from a CUDA graph.

A training step is thousands of short kernels, and Python starts them more slowly than a GPU ends them. A graph starts
them all at once, but fits one shape only. Libraries too make a plan for each shape, and Apple's GPU keeps them all.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanoaudio.blobs.batches import send
from nanoaudio.console import InputError, is_out_of_memory
from nanoaudio.nn.kernels import round_up

Work = Callable[..., Sequence[Tensor]]

_FRAME_MULTIPLE = 8  # fused attention wants rows of this many
_MOST_GRAPHS = 256
_ALIGNMENT = 256  # bytes


# ---- Few shapes


def in_few_shapes(upper: Any) -> Any:
    """Around Encoder.upper, in training or on a GPU: add clips and frames of padding, and cut them from the result."""

    @wraps(upper)
    def padded(encoder: Any, x: Tensor, lengths: Tensor, masked: Tensor | None = None) -> Any:
        if x.is_cpu and not (encoder.training and torch.is_grad_enabled()):
            return upper(encoder, x, lengths, masked)
        n_clips, n_frames, _ = x.shape
        multiple = (2 if x.is_cpu else _FRAME_MULTIPLE) * encoder.hop // encoder.lower_hop
        more_frames = round_up(n_frames, multiple) - n_frames
        more_clips = round_up(n_clips) - n_clips
        x = F.pad(x, (0, 0, 0, more_frames, 0, more_clips))
        if masked is not None:
            masked = F.pad(masked, (0, more_frames, 0, more_clips))
        added_length = 1 if len(encoder.blocks) else 0  # attention needs a frame, and a batch norm must count none
        states, lengths = upper(encoder, x, F.pad(lengths, (0, more_clips), value=added_length), masked)
        lengths = lengths[:n_clips]
        longest = int(lengths.max())
        return [state[:n_clips, :longest] for state in states], lengths

    return padded


# ---- Graphs


class _Arena:
    """Memory for the graphs' inputs and outputs. Only one graph is in use at a time, so they all share it."""

    def __init__(self) -> None:
        self.memory = torch.empty(0)

    def like(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors]
        if self.memory.nbytes < sum(sizes):  # earlier graphs keep the smaller one
            self.memory = torch.empty(sum(sizes) * 5 // 4, dtype=torch.uint8, device=tensors[0].device)
        parts = self.memory[: sum(sizes)].split(sizes)
        places = [part[: like.nbytes].view(like.dtype) for part, like in zip(parts, tensors, strict=True)]
        # Through .data, a write to one does not count as a change of all the others.
        return [place.view(like.shape).data for place, like in zip(places, tensors, strict=True)]


@dataclass
class _Graph:
    """Both passes for one shape, and the places where they read and write."""

    forward: torch.cuda.CUDAGraph
    backward: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: list[Tensor]  # the backward pass reads their gradients from the same places
    input_gradient: Tensor | None
    weights: list[nn.Parameter]
    weight_gradients: Tensor  # flat


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: _Graph, x: Tensor, lengths: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.graph = graph
        ctx.set_materialize_grads(False)
        for place, value in zip(graph.inputs, (x, lengths), strict=True):
            place.detach().copy_(value)
        graph.forward.replay()
        return tuple(output.clone() for output in graph.outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        graph, ctx.graph = ctx.graph, None
        if graph is None:
            raise InputError("a CUDA graph can run backward only once for each forward pass; give --cuda-graphs false")
        for place, gradient in zip(graph.outputs, upstream, strict=True):
            if gradient is None:
                place.zero_()
            else:
                place.copy_(gradient)
        graph.backward.replay()
        for_x = None if graph.input_gradient is None else graph.input_gradient.clone()
        return None, for_x, None, *_shaped_like(graph.weight_gradients.clone(), graph.weights)


def _shaped_like(flat: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    parts = flat.split([weight.numel() for weight in weights])
    return [part if weight.ndim == 1 else part.view(weight.shape) for part, weight in zip(parts, weights, strict=True)]


class _Call(nn.Module):
    """Lets functional_call swap a network's weights around any function."""

    def __init__(self, network: nn.Module, work: Work) -> None:
        super().__init__()
        self.network = network
        self.work = work

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self.work(*inputs)


class _Recorder:
    """The graphs of one encoder. They share one pool of memory, so a forward pass must be followed by its backward."""

    def __init__(self) -> None:
        self.graphs: dict[Any, _Graph | None] = {}  # None where there can be no graph
        self.pool = torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream()
        self.arena = _Arena()
        self.weight_arena = _Arena()
        self.latest: Callable[[], Any] = lambda: None  # the autograd node of the last replay, while it lives

    def is_busy(self) -> bool:
        node = self.latest()
        return node is not None and node.graph is not None

    def graph_for(self, key: Any, network: nn.Module, work: Work, x: Tensor, lengths: Tensor) -> _Graph | None:
        if key not in self.graphs and len(self.graphs) < _MOST_GRAPHS:
            autocast: Any = {"dtype": torch.get_autocast_dtype("cuda"), "enabled": torch.is_autocast_enabled("cuda")}
            with torch.random.fork_rng([x.device]), torch.autocast("cuda", cache_enabled=False, **autocast):
                self.graphs[key] = self.record(_Call(network, work), x, lengths)
        return self.graphs.get(key)

    def record(self, call: _Call, x: Tensor, lengths: Tensor) -> _Graph | None:
        # The true weights' autograd nodes belong to the stream that is not being recorded.
        learning = {name: weight for name, weight in call.named_parameters() if weight.requires_grad}
        twins: dict[str, Tensor] = {name: nn.Parameter(weight.detach()) for name, weight in learning.items()}
        x = x.detach().contiguous().requires_grad_(x.requires_grad)

        # A plain pass first, in which libraries make their plans and the compiler does its work.
        randomness = torch.get_rng_state()
        outputs = torch.func.functional_call(call, twins, (x, lengths))
        if not twins or not all(output.requires_grad for output in outputs):
            return None
        gradients = _gradients(outputs, list(twins.values()), [output.detach() for output in outputs])
        used = [name for name, gradient in zip(twins, gradients, strict=True) if gradient is not None]
        draws_on_cpu = not torch.equal(randomness, torch.get_rng_state())  # a graph would repeat one draw for ever
        if draws_on_cpu or not _has_room():
            return None

        x_place, lengths_place, input_gradient, *output_places = self.arena.like([x, lengths, x, *outputs])
        x_place.requires_grad_(x.requires_grad)
        weights = [learning[name] for name in used]
        (flat,) = self.weight_arena.like([torch.cat([weight.detach().flatten() for weight in weights])])
        sources = [twins[name] for name in used]
        places = _shaped_like(flat, weights)
        if x.requires_grad:
            sources.append(x_place)
            places.append(input_gradient)
        del outputs, gradients

        with self.recording() as forward:
            outputs = torch.func.functional_call(call, twins, (x_place, lengths_place))
            torch._foreach_copy_(output_places, [output.detach() for output in outputs])
        with self.recording() as backward:
            torch._foreach_copy_(places, [part.contiguous() for part in _gradients(outputs, sources, output_places)])
        inputs = [x_place, lengths_place]
        return _Graph(
            forward, backward, inputs, output_places, input_gradient if x.requires_grad else None, weights, flat
        )

    @contextmanager
    def recording(self) -> Iterator[torch.cuda.CUDAGraph]:
        """torch.cuda.graph would also collect garbage and empty the allocator's cache, which takes far longer."""
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.stream(self.stream):
                graph.capture_begin(self.pool, capture_error_mode="thread_local")  # another thread reads batches
                try:
                    yield graph
                finally:
                    graph.capture_end()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            cause = str(error.__context__ or error).partition("\n")[0]
            raise InputError(
                f"these blocks do not fit a CUDA graph ({cause:.150}); give --cuda-graphs false"
            ) from error


def _gradients(outputs: Sequence[Tensor], sources: Sequence[Tensor], upstream: Sequence[Tensor]) -> tuple[Any, ...]:
    with torch.autocast("cuda", enabled=False):
        return torch.autograd.grad(outputs, sources, upstream, allow_unused=True)


def _has_room() -> bool:
    """The graphs' pool comes on top of what plain passes take. A GPU that is short of memory is busy anyway."""
    free, _ = torch.cuda.mem_get_info()
    return free > torch.cuda.max_memory_allocated()


def _settings_of(blocks: nn.Module) -> tuple[Any, ...]:
    """A graph holds plain numbers, such as a dropout rate, as they were when it was recorded."""
    values = (value for module in blocks.modules() for value in vars(module).values())
    return tuple(value for value in values if type(value) in (bool, int, float))


_RECORDERS: WeakKeyDictionary[nn.Module, _Recorder] = WeakKeyDictionary()


def use_in(encoder: Any) -> None:
    """From now on, this encoder's blocks train from graphs."""
    _RECORDERS[encoder] = _Recorder()


def replayed(through: Any) -> Any:
    """Around Encoder.through: replay it from a graph, for an encoder that was given to use_in."""

    @wraps(through)
    def replay(encoder: Any, blocks: Any, x: Tensor, lengths: Tensor, layer_drop: float = 0) -> list[Tensor]:
        recorder = _RECORDERS.get(encoder)
        if not recorder or not len(blocks) or not torch.is_grad_enabled() or recorder.is_busy():
            return through(encoder, blocks, x, lengths, layer_drop)

        def work(x: Tensor, lengths: Tensor) -> list[Tensor]:
            return through(encoder, blocks, x, lengths, layer_drop)[1:]

        lengths = send(lengths, x.device)
        key = x.shape, x.dtype, x.requires_grad, torch.is_autocast_enabled("cuda"), layer_drop
        graph = recorder.graph_for((*key, *blocks, _settings_of(blocks)), encoder, work, x, lengths)
        if not graph:
            return [x, *work(x, lengths)]
        states = _Replay.apply(graph, x, lengths, *graph.weights)
        recorder.latest = ref(states[0].grad_fn)
        return [x, *states]

    return replay
