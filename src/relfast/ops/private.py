"""All of torch's private names that the closed forms use. A test checks each against the installed torch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

Node = Any  # The attributes of an autograd node depend on its operation.


class Recording(NamedTuple):
    """What a kind of autograd node holds."""

    operation: str  # ATen's name, where the rule calls it.
    tensors: tuple[str, ...]
    settings: tuple[str, ...]  # In the order of ATen's arguments.


def _nodes(names: str, operation: str, tensors: str = "", settings: str = "") -> dict[str, Recording]:
    """Each name is a node's class without "Backward", and without its number where that is 0."""
    tensor_names, setting_names = (tuple(f"_saved_{n}" for n in part.split()) for part in (tensors, settings))
    parts = (name.partition(":") for name in names.split())
    recording = Recording(operation, tensor_names, setting_names)
    return {f"{name}Backward{number or 0}": recording for name, _, number in parts}


_POOL = "kernel_size stride padding ceil_mode count_include_pad divisor_override"
_NEAREST_1D, _SMOOTH_1D = "output_size scales", "output_size align_corners scales"
_NEAREST_2D, _SMOOTH_2D = "output_size scales_h scales_w", "output_size align_corners scales_h scales_w"
_NEAREST_3D = "output_size scales_d scales_h scales_w"
_SMOOTH_3D = "output_size align_corners scales_d scales_h scales_w"

NODES = {
    **_nodes(
        "Convolution",
        "convolution",
        "input weight",
        "stride padding dilation transposed output_padding groups",
    ),
    **_nodes("Addmm", "addmm", "mat1 mat2", "alpha beta"),
    **_nodes("Mm", "mm", "self mat2"),
    **_nodes("Bmm", "bmm", "self mat2"),
    **_nodes("Mv", "mv", "self vec"),
    **_nodes("Mul", "mul", "self other"),
    **_nodes("Div", "div", "other"),
    **_nodes("PreluKernel", "prelu", "self weight"),
    **_nodes("Add", "add", "", "alpha"),
    **_nodes("Sub", "sub", "", "alpha"),
    **_nodes("Relu", "relu", "result"),
    **_nodes("LeakyRelu", "leaky_relu", "self", "negative_slope"),
    **_nodes("LeakyRelu:1", "leaky_relu", "result", "negative_slope"),
    **_nodes("Hardsigmoid", "hardsigmoid", "self"),
    **_nodes("Abs Neg Add:1 Sub:1 Rsub:1 Mul:1 Div:1 NativeDropout MaskedFill Where", "elementwise"),
    **_nodes("Clamp:1 ClampMin ClampMax Hardtanh Threshold Threshold:1 Maximum Minimum", "elementwise"),
    **_nodes("View UnsafeView ReshapeAlias Squeeze Squeeze:1 Squeeze:2 Unsqueeze Alias", "reshape"),
    **_nodes("Squeeze:3 Squeeze:4 Unsqueeze:1 Clone ToCopy", "reshape"),
    **_nodes("AsStrided AsStrided:1", "as_strided", "", "stride storage_offset"),
    **_nodes("Permute", "permute", "", "dims"),
    **_nodes("Transpose", "transpose", "", "dim0 dim1"),
    **_nodes("T", "t"),
    **_nodes("Expand", "expand"),
    **_nodes("Repeat", "repeat", "", "repeats"),
    **_nodes("Cat", "cat", "", "dim"),
    **_nodes("Stack", "stack", "", "dim"),
    **_nodes("Slice", "slice", "", "dim start end step"),
    **_nodes("Select", "select", "", "dim index"),
    **_nodes("Unfold", "unfold", "", "dimension size step"),
    **_nodes("Split", "split", "", "split_size dim"),
    **_nodes("SplitWithSizes", "split_with_sizes", "", "split_sizes dim"),
    **_nodes("Unbind", "unbind", "", "dim"),
    **_nodes("Gather", "gather", "index", "dim"),
    **_nodes("Index", "index", "indices"),
    **_nodes("Flip", "flip", "", "dims"),
    **_nodes("Roll", "roll", "", "shifts dims"),
    **_nodes("Amax Amin Max Min", "extreme", "", "dim keepdim"),
    **_nodes("Sum", "sum"),
    **_nodes("Sum:1", "sum", "", "dim keepdim"),
    **_nodes("Mean", "mean"),
    **_nodes("Mean:1", "mean", "", "dim keepdim"),
    **_nodes("ConstantPadNd", "constant_pad_nd", "", "pad"),
    **_nodes("ReflectionPad1D", "reflection_pad1d", "", "padding"),
    **_nodes("ReflectionPad2D", "reflection_pad2d", "", "padding"),
    **_nodes("ReflectionPad3D", "reflection_pad3d", "", "padding"),
    **_nodes("ReplicationPad1D", "replication_pad1d", "", "padding"),
    **_nodes("ReplicationPad2D", "replication_pad2d", "", "padding"),
    **_nodes("ReplicationPad3D", "replication_pad3d", "", "padding"),
    **_nodes("AvgPool2D", "avg_pool2d", "", _POOL),
    **_nodes("AvgPool3D", "avg_pool3d", "", _POOL),
    **_nodes("AdaptiveAvgPool2D", "adaptive_avg_pool2d"),
    **_nodes("AdaptiveAvgPool3D", "adaptive_avg_pool3d"),
    **_nodes("MaxPool2DWithIndices AdaptiveMaxPool2D", "max_pool2d", "result1"),
    **_nodes("MaxPool3DWithIndices AdaptiveMaxPool3D", "max_pool3d", "result1"),
    **_nodes("PixelShuffle", "pixel_shuffle", "", "upscale_factor"),
    **_nodes("PixelUnshuffle", "pixel_unshuffle", "", "downscale_factor"),
    **_nodes("UpsampleNearest1D", "upsample_nearest1d", "", _NEAREST_1D),
    **_nodes("UpsampleNearest2D", "upsample_nearest2d", "", _NEAREST_2D),
    **_nodes("UpsampleNearest3D", "upsample_nearest3d", "", _NEAREST_3D),
    **_nodes("UpsampleNearestExact2D", "_upsample_nearest_exact2d", "", _NEAREST_2D),
    **_nodes("UpsampleLinear1D", "upsample_linear1d", "", _SMOOTH_1D),
    **_nodes("UpsampleBilinear2D", "upsample_bilinear2d", "", _SMOOTH_2D),
    **_nodes("UpsampleBilinear2DAa", "_upsample_bilinear2d_aa", "", _SMOOTH_2D),
    **_nodes("UpsampleBicubic2D", "upsample_bicubic2d", "", _SMOOTH_2D),
    **_nodes("UpsampleBicubic2DAa", "_upsample_bicubic2d_aa", "", _SMOOTH_2D),
    **_nodes("UpsampleTrilinear3D", "upsample_trilinear3d", "", _SMOOTH_3D),
    **_nodes("GridSampler2D", "grid_sampler_2d", "grid", "interpolation_mode padding_mode align_corners"),
    # Both save the mean and the inverse standard deviation, in this order.
    **_nodes("NativeBatchNorm", "batch_norm", "input weight result1 result2", "training eps"),
    **_nodes("CudnnBatchNorm", "batch_norm", "input weight result1 result2", "training epsilon"),
}
# The operations that resample each channel of each sample, and need nothing but their settings.
RESAMPLINGS = {
    recording.operation
    for name, recording in NODES.items()
    if name.startswith(("Reflection", "Replication", "AvgPool", "Pixel", "Upsample"))
}


@functools.cache
def _raw_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def operation_of(node: Node) -> str | None:
    """The quick part of `recording`."""
    found = NODES.get(type(node).__name__)
    return None if found is None else found.operation


def recording(node: Node) -> Recording | None:
    """None for a node that is unknown, or whose saved tensors may be read only once, as in checkpointing."""
    kind: Any = type(node)
    found = NODES.get(kind.__name__)
    if found is None or isinstance(node, torch.autograd.function.BackwardCFunction):
        return None
    for name in _raw_names(kind):
        raw = getattr(node, name)
        for saved in raw if isinstance(raw, tuple) else (raw,):
            if saved is not None and saved.unpack_hook is not None:
                return None
    return found


def _signed(value: Any) -> Any:
    """A node gives negative integers as unsigned ones."""
    if type(value) is tuple:
        return value if max(value, default=0) < 2**63 else tuple(map(_signed, value))
    return value - 2**64 if type(value) is int and value >= 2**63 else value


def settings(node: Node, recorded: Recording) -> list[Any]:
    values = [getattr(node, name) for name in recorded.settings]
    return values if recorded.operation == "convolution" else [_signed(value) for value in values]


class Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def result(node: Node, output: int) -> Result:
    """What one of the operation's results was."""
    found = node._input_metadata[output]
    return Result(tuple(found.shape), found.dtype, found.device)


def operation_name(node: Node) -> str:
    """Such as "Tanh", or the name of a custom function."""
    return type(node).__name__.partition("Backward")[0] or type(node).__name__


def leaf(node: Node) -> Tensor | None:
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def is_cast(node: Node) -> bool:
    return type(node).__name__ == "ToCopyBackward0"


def is_backward_kernel(node: Node) -> bool:
    """Whether the node's operation is another's backward kernel."""
    return type(node).__name__.endswith("BackwardBackward0")


class Moment(NamedTuple):
    """How many nodes this thread has recorded, and how many hooks the process has registered.

    Autograd does not show a tensor's hooks, so counting them is the only way to learn that there are none.
    """

    nodes: int
    hooks: int

    @staticmethod
    def now() -> "Moment":
        return Moment(torch.autograd._get_sequence_nr(), RemovableHandle.next_id)

    def precedes(self, node: Node) -> bool:
        return node._sequence_nr() >= self.nodes

    def has_later_hooks(self) -> bool:
        return RemovableHandle.next_id != self.hooks


def backward_retains_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def backward_names_inputs() -> bool:
    """Whether the running backward pass is `autograd.grad`, or was given `inputs`."""
    return not torch.autograd._is_checkpoint_valid()


class _Nested(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: Callable[[], None], like: Tensor) -> Tensor:
        ctx.work = work
        return like.detach()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, None]:
        ctx.work()
        return None, None


def with_whole_nodes[T](work: Callable[[], T], like: Tensor) -> T:
    """Does work that calls nodes, from inside a backward pass. `like` is any float tensor on the device.

    In a pass that names its inputs, a node leaves out the gradients that the pass does not need. Inside
    another pass that names none, it gives them all.
    """
    if not backward_names_inputs():
        return work()
    results, records = [], torch.is_grad_enabled()

    def nested() -> None:
        with torch.set_grad_enabled(records):
            results.append(work())

    with torch.enable_grad():
        _Nested.apply(nested, like.detach().requires_grad_()).backward(like)
    return results.pop()
