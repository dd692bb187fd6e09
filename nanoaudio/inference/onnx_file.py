"""Write a CTC model or an encoder as ONNX, features included, and check it in onnxruntime first."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nanoaudio import SAMPLE_RATE, blobs
from nanoaudio.console import InputError, needs, say
from nanoaudio.nn import hardware
from nanoaudio.nn.layers import Frames, valid_mask

FIRST_BYTES = b"\x08"  # protobuf's tag for the first field, the version
_TRACED_SHAPE = (2, 24_000)
_CHECKED_BATCHES = ([7_001], [40_000, 33_333, 5_000])  # each clip's samples; unlike the traced shape
_TOLERANCE = 0.01  # in probability, or in an encoder's features
_WHOLE_ROW = 2**31  # a length that any clip is shorter than
_ONE_FILE_BYTES = 1_900_000_000  # ONNX allows 2 GB with the graph; larger weights go in a file of their own
_ERRORS_ONLY = 3  # a level of onnxruntime's log


class _Deployed(nn.Module):
    """A network whose `lengths` may be one for all clips, and longer than the audio."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, audio: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        n_clips, n_samples = audio.shape
        rows = torch.arange(n_clips).clamp(max=lengths.shape[0] - 1)
        return self.network(audio, lengths[rows].clamp(max=n_samples))


def _trace(network: nn.Module) -> Any:
    example = torch.zeros(_TRACED_SHAPE), torch.tensor([24_000, 16_000, 8_000])  # three, so that sizes are not tied
    free = torch.export.Dim.DYNAMIC
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(
            _Deployed(network).eval(),
            example,
            input_names=["audio", "lengths"],
            output_names=["log_probs" if hasattr(network, "vocab") else "features", "frames"],
            dynamic_shapes=({0: free, 1: free}, {0: free}),
            dynamo=True,
            verbose=False,
            optimize=False,
        )
    return program


def _tidy(program: Any) -> None:
    import onnx_ir

    program.optimize()
    # An input with a default is optional: with no lengths, every clip fills its row.
    graph = program.model.graph
    lengths = graph.inputs[1]
    lengths.const_value = onnx_ir.tensor([_WHOLE_ROW], onnx_ir.DataType.INT64, name="lengths")
    lengths.shape = onnx_ir.Shape(["batch_or_1"])
    graph.register_initializer(lengths)
    # torch notes on each node the source line that made it, with paths that hold the user's name.
    for holder in [graph, *program.model.functions.values()]:
        holder.metadata_props.clear()
        for node in onnx_ir.traversal.RecursiveGraphIterator(holder):
            node.metadata_props.clear()
    for node in graph:  # so that a quantiser can be told to spare it
        if node.op_type == "MatMul" and node.inputs[1].name.endswith(".filters"):
            node.name = "mel_filters"


def _save(program: Any, path: Path, in_one_file: bool) -> None:
    """Weight by weight, with no copy of them all. In one file too, since protobuf merges messages that follow."""
    import onnx
    import onnx_ir

    as_traced = list(program.model.graph.initializers.values())
    _tidy(program)
    weights = list(program.model.graph.initializers.values())
    if in_one_file:
        program.model.graph.initializers.clear()
        with open(path, "wb") as file:
            file.write(onnx_ir.to_proto(program.model).SerializeToString())
            for weight in weights:
                graph = onnx.GraphProto(initializer=[onnx_ir.to_proto(weight.const_value)])
                graph.initializer[0].name = weight.name
                file.write(onnx.ModelProto(graph=graph).SerializeToString())
    else:
        program.save(path, external_data=True)
    for weight in as_traced + weights:  # onnxscript keeps the last graph that it has seen
        weight.const_value = None


def _examples(network: nn.Module) -> list[tuple[Frames, Frames]]:
    """A few batches, and what torch makes of each."""
    noise = torch.Generator().manual_seed(0)
    batches = [blobs.pad([0.1 * torch.randn(size, generator=noise) for size in sizes]) for sizes in _CHECKED_BATCHES]
    return [(batch, network(*batch)) for batch in batches]


def _agrees(path: Path, examples: list[tuple[Frames, Frames]], is_ctc: bool) -> bool:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ERRORS_ONLY
    options.add_session_config_entry("session.disable_prepacking", "1")  # that would be another copy of the weights
    session = onnxruntime.InferenceSession(path, options)
    for (audio, lengths), (ours, our_frames) in examples:
        theirs, their_frames = session.run(None, {"audio": audio.numpy(), "lengths": lengths.numpy()})
        if theirs.shape != ours.shape or their_frames.tolist() != our_frames.tolist():
            return False
        theirs = torch.tensor(theirs)
        difference = (ours.exp() - theirs.exp() if is_ctc else ours - theirs).abs()
        if not difference[valid_mask(ours, our_frames)].max() < _TOLERANCE:
            return False
    return True


def write(network: Any, window_samples: int, path: Path) -> None:
    """Write `path`, its vocabulary beside it and, for a large model, its weights as `path`.data.

    The network is left without its weights.
    """
    with needs("onnx onnxruntime onnxscript", "--to onnx"):
        import onnx  # noqa: F401
        import onnxruntime  # noqa: F401
        import onnxscript  # noqa: F401
    n_bytes = sum(weight.nbytes for weight in network.state_dict().values())
    say(f"tracing a model of {n_bytes / 1e6:.0f} MB; a large one takes a minute or two")
    _save(_trace(network), path, in_one_file=n_bytes <= _ONE_FILE_BYTES)
    examples = _examples(network)
    network.to("meta")  # onnxruntime needs the room
    hardware.give_memory_back()
    say("checking it in onnxruntime")
    if not _agrees(path, examples, is_ctc=hasattr(network, "vocab")):
        raise InputError(f"{path.name}: not written, for onnxruntime disagrees with torch; upgrade both and try again")
    about = {"sample_rate": SAMPLE_RATE, "hop": getattr(network, "encoder", network).hop, "window": window_samples}
    if hasattr(network, "vocab"):
        about |= {"symbols": network.vocab.symbols, "blank": 0}
    path.with_suffix(".vocab.json").write_text(json.dumps(about, ensure_ascii=False), "utf-8")
