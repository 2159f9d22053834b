"""Converts a built-in network to ONNX through `torch.fx`.

`torch.export` spends most of its time on the symbolic sizes of these networks' capped grids. An fx
graph holds no sizes, so it traces in a fraction of a second and is valid for every input.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import evaluator, opset18
from torch import Tensor, fx, nn

import derainops
from derainmodels.runtime.onnx_translations import TRANSLATIONS
from derainops.onnx import MAX_DYNAMIC_SIZE, build_irnn

_DYNAMIC_SHAPE = ("batch", 3, "height", "width")


class _InliningTracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return False


class _NodeRecorder:
    """An onnxscript evaluator that appends each operator call to a graph."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph

    def eval_op(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        attributes = ir.convenience.convert_attributes(
            {name: value for name, value in kwargs.items() if value is not None}
        )
        inputs = [self._convert_input(value) for value in args]
        node = ir.Node("", op.name, inputs, attributes, num_outputs=kwargs.get("num_outputs") or 1)
        self.graph.append(node)
        return node.outputs if len(node.outputs) > 1 else node.outputs[0]

    def _convert_input(self, value: Any) -> ir.Value | None:
        if value is None or isinstance(value, ir.Value):
            return value
        array = torch.as_tensor(value).detach().contiguous().numpy()
        return opset18.Constant(value=ir.tensor(array))


class _MetaInterpreter(fx.Interpreter):
    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Tensor:
        return super().get_attr(target, args, kwargs).to("meta")


class _Translator(fx.Interpreter):
    """Runs an fx graph on ONNX values. Calls that involve only weights run in torch."""

    def __init__(self, module: fx.GraphModule, max_values: Mapping[fx.Node, Any]) -> None:
        super().__init__(module)
        self.max_values = max_values

    def run_node(self, node: fx.Node) -> Any:
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        is_constant = not any(isinstance(self.env[x], ir.Value) for x in node.all_input_nodes)
        if node.op == "output" or is_constant:
            return super().run_node(node)
        if node.target is derainops.irnn:
            x, weight, bias = args
            return build_irnn(x, weight, bias, self.max_values[node].shape[2:])
        return TRANSLATIONS[node.target](*args, **kwargs)


def convert_with_fx(module: nn.Module, size: tuple[int, int] | None) -> ir.Model:
    """The graph of a folded built-in network, for a fixed (height, width) or for any."""
    traced = fx.GraphModule(module, _InliningTracer().trace(module))
    # The shapes at the largest input bound the number of rounds in each IRNN's scan.
    propagation = _MetaInterpreter(traced, garbage_collect_values=False)
    propagation.run(torch.empty(1, 3, *(size or [MAX_DYNAMIC_SIZE] * 2), device="meta"))

    image = ir.val("rainy", ir.DataType.FLOAT, (1, 3, *size) if size else _DYNAMIC_SHAPE)
    graph = ir.Graph([image], [], nodes=[], opset_imports={"": 18}, name="derain")
    with evaluator.default_as(_NodeRecorder(graph)):
        result = _Translator(traced, propagation.env).run(image)
    result.name, result.type, result.shape = "clean", image.type, image.shape
    graph.outputs.append(result)
    return ir.Model(graph, ir_version=10, producer_name="derainops")
