"""The operators that onnxruntime-gpu 1.23.2, the last for Python 3.10, runs on CUDA at opset 18.

Before adding one, check that the real 1.23.2 opens a graph that has it with `enable_cuda_graph`, which it refuses if
any tensor operator is left on the CPU.
"""

import onnx

OPSET = 18
OPERATORS = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Min", "Max", "Clip", "Floor", "Sqrt", "Exp", "Log", "Erf"),
    *("Relu", "Sigmoid", "Tanh", "Softmax", "Greater", "GreaterOrEqual", "Less"),
    *("Conv", "Gemm", "MatMul", "AveragePool", "MaxPool", "BatchNormalization", "LayerNormalization"),
    *("ReduceL2", "ReduceMax", "ReduceMean", "ReduceSum", "TopK"),
    *("Cast", "Concat", "Expand", "Flatten", "Gather", "GatherElements", "Range", "Reshape", "Shape", "Slice"),
    *("Squeeze", "Transpose", "Unsqueeze"),
}


def assert_runs_on_every_gpu_runtime(bundle):
    for path in bundle.glob("*.onnx"):
        model = onnx.load(path)
        assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", OPSET)], path.name
        assert {node.op_type for node in model.graph.node} - OPERATORS == set(), path.name
        # TensorRT documents uint8 for casts alone.
        images = {
            value.name for value in model.graph.input if value.type.tensor_type.elem_type == onnx.TensorProto.UINT8
        }
        assert {node.op_type for node in model.graph.node if images & set(node.input)} <= {"Cast"}, path.name
