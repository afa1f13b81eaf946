"""Write a generator as an ONNX file, which runs without relfast or torch."""

import importlib.util
import json
import logging
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from relfast.cli import command, outputs
from relfast.models import noise_paths
from relfast.models.sampler import Sampler
from relfast.runs import generator_file
from relfast.system import console
from relfast.system.atomic import replacing
from relfast.system.errors import UserError
from relfast.system.progress import counted

_MOST_LISTED = 20


class _Truncated(nn.Module):
    """It takes what the generator takes."""

    def __init__(self, sampler: Sampler, truncation: float) -> None:
        super().__init__()
        self.sampler, self.truncation = sampler, truncation
        count = max(1, len(sampler.classes))
        labels = counted(range(count), count, "Finding typical pictures")
        self.typical = nn.Buffer(torch.stack([sampler.typical_noise(label) for label in labels]))

    def forward(self, noise: Tensor, labels: Tensor | None = None) -> Tensor:
        typical = self.typical if labels is None else self.typical[labels]
        return self.sampler(noise_paths.truncated(noise, typical, self.truncation), labels)


def to_onnx(sampler: Sampler, truncation: float = 1) -> bytes:
    # With fewer than two samples, the exporter would fix the batch size.
    example = tuple(x for x in next(sampler.inputs(2, 0, truncation=truncation, batch=2)) if x is not None)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            sampler if truncation == 1 else _Truncated(sampler, truncation).eval(),
            example,
            input_names=["noise", "labels"][: len(example)],
            output_names=["images"],
            dynamic_shapes=[{0: "batch"}] * len(example),
            dynamo=True,
            verbose=False,
        )
    assert program
    for node in program.model.graph:
        node.metadata_props.clear()  # They hold stack traces, with this machine's paths.
    program.model.doc_string = outputs.signature("export")
    if sampler.classes:
        program.model.metadata_props["classes"] = json.dumps(list(sampler.classes))
    return program.model_proto.SerializeToString()


@console.forgiving()
def main(argv: Sequence[str] | None = None) -> None:
    parser = command.Parser("relfast.export", __doc__)
    command.add_run(parser)
    parser.add_argument(
        "--out", type=command.path, help="default: beside the generator's file, ending in .onnx"
    )
    command.add_truncation(parser)
    outputs.add_overwrite(parser)
    args = parser.parse_args(argv)
    sampler = generator_file.load_generator(args.run)
    out = args.out or (args.run / "generator" if args.run.is_dir() else args.run).with_suffix(".onnx")
    outputs.check(out, [".onnx"], "export", args.overwrite)
    if not importlib.util.find_spec("onnxscript"):
        raise UserError("exporting needs onnxscript. Run: pip install onnx onnxscript")
    model = to_onnx(sampler, args.truncation)
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as file:
        file.write(model)
    a = sampler.architecture
    labels = f", and labels, int64 [batch], from 0 to {a.classes - 1}" if a.classes else ""
    print(f"Model:  {out}")
    print(f"Input:  noise, float32 [batch, {a.noise}], standard normal{labels}")
    if any(name != str(label) for label, name in enumerate(sampler.classes)):
        pairs = [f"{label} is {name!r}" for label, name in enumerate(sampler.classes)]
        print(f"Labels: {', '.join(pairs[:_MOST_LISTED])}" + (", ..." if pairs[_MOST_LISTED:] else ""))
    print(f"Output: images, float32 [batch, {a.channels}, {a.size.height}, {a.size.width}], from -1 to 1")


if __name__ == "__main__":
    command.run(main)
