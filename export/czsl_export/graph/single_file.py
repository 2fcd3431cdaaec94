"""Merges a bundle's encoder, scorer, matrices and confidence into one ONNX model, from pixels to predictions."""

import json
from dataclasses import asdict

import numpy as np
import onnx
from onnx import TensorProto, compose, helper, numpy_helper

from czsl_core.errors import CheckFailed, CzslError
from czsl_core.types import Array
from czsl_export.graph.builder import GraphBuilder
from czsl_export.graph.resizer import add_resize
from czsl_runtime.backends.base import Outputs
from czsl_runtime.backends.onnx_cpu import cpu_session
from czsl_runtime.bundle import DATA_SUFFIX, SCORER, Bundle
from czsl_runtime.frame_size import FrameSize
from czsl_runtime.scoring.confidence import Confidence
from czsl_runtime.scoring.rejection import Gate, Rejection
from czsl_runtime.selfcheck import Check, check_outputs, check_resizer

_MOST_BYTES = 2040 << 20
_SCORER_PREFIX = "scorer/"
_TOLERANCE = 1e-3


def single_file_graph(bundle: Bundle) -> onnx.ModelProto:
    """Merge a bundle into one model, and check that against the bundle's golden outputs.

    Its metadata holds the vocabulary and the preprocessing. docs/serving.md lists its outputs.
    """
    scorer_inputs = bundle.scorer.graph_inputs()
    encoder_bytes = (bundle.folder / bundle.encoder).stat().st_size
    scorer_bytes = sum(array.nbytes for array in scorer_inputs.values())
    if bundle.encoder + DATA_SUFFIX in bundle.checksums or encoder_bytes + scorer_bytes > _MOST_BYTES:
        raise CzslError("One ONNX file cannot pass 2 GiB, and this would. Use --precision fp16, or --scorer int8.")

    model = onnx.load(bundle.folder / bundle.encoder)
    _append_scorer(model.graph, onnx.load(bundle.folder / SCORER).graph, scorer_inputs)
    _append_outputs(model.graph, bundle)
    _name_nodes(model.graph)
    _check_against_bundle(model, bundle)
    del model.graph.output[0]  # the queries, which only the check reads

    metadata = {**asdict(bundle.scorer.vocabulary), "framing": asdict(bundle.manifest.framing)}
    helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    return model


def take_float_planes(model: onnx.ModelProto, bundle: Bundle) -> None:
    """Change a single-file model's input to `planes`, float32 NCHW from 0 to 255, and check its outputs.

    This adds a transpose, which engines cancel against the encoder's own.
    """
    graph = model.graph
    pixels = bundle.expected().pixels
    before = _run(model, bundle, {"pixels": pixels})

    shape = (_batch_dimension(graph), 3, *bundle.manifest.framing.shape)
    nchw_input = helper.make_tensor_value_info("planes", TensorProto.FLOAT, shape)
    graph.input[0].CopyFrom(nchw_input)
    graph.node.insert(0, helper.make_node("Transpose", ["planes"], ["pixels"], name="to_pixels", perm=[0, 2, 3, 1]))

    nchw_pixels = pixels.transpose(0, 3, 1, 2).astype(np.float32)
    after = _run(model, bundle, {"planes": nchw_pixels})
    _require_close(after, before)


def take_frames(model: onnx.ModelProto, bundle: Bundle, frame_size: FrameSize) -> None:
    """Change a single-file model's input to `frames`, uint8 RGB of a camera's size, and check how it resizes them."""
    graph = model.graph
    op = GraphBuilder("resizer/")
    op.output(add_resize(op, bundle.manifest.framing, frame_size), "pixels")
    frames = helper.make_tensor_value_info("frames", TensorProto.UINT8, [_batch_dimension(graph), *frame_size.shape])
    graph.input[0].CopyFrom(frames)
    for position, node in enumerate(op.nodes):
        graph.node.insert(position, node)
    graph.initializer.extend(op.constants)

    graph.output.append(helper.make_tensor_value_info("pixels", TensorProto.FLOAT, None))  # only for the check
    check = check_resizer(bundle, frame_size, lambda frame: _run(model, bundle, {"frames": frame[None]})["pixels"][0])
    del graph.output[-1]
    _require_passed(check)


def _name_nodes(graph: onnx.GraphProto) -> None:
    """Give every node a name of its own. ONNX Runtime before 1.22 refuses a graph in which two share one."""
    taken = set()
    for position, node in enumerate(graph.node):
        if not node.name or node.name in taken:
            node.name = f"{node.name}{node.op_type.lower()}_at_{position}"
        taken.add(node.name)


def _append_scorer(graph: onnx.GraphProto, scorer_graph: onnx.GraphProto, scorer_inputs: dict[str, Array]) -> None:
    """Feed the encoder's queries to the scorer, and turn the scorer's other inputs into initializers."""
    prefixed = compose.add_prefix_graph(scorer_graph, _SCORER_PREFIX)
    graph.node.append(helper.make_node("Identity", ["queries"], [f"{_SCORER_PREFIX}queries"]))
    graph.node.extend(prefixed.node)
    graph.initializer.extend(prefixed.initializer)
    for value in prefixed.input[1:]:
        array = scorer_inputs[value.name.removeprefix(_SCORER_PREFIX)]
        graph.initializer.append(numpy_helper.from_array(array, value.name))


def _append_outputs(graph: onnx.GraphProto, bundle: Bundle) -> None:
    """Add the top pairs and their scores as outputs, and the confidences if the bundle has them."""
    scorer = bundle.scorer
    top_k = bundle.manifest.top_k
    op = GraphBuilder("answer/")
    scores = op("Identity", f"{_SCORER_PREFIX}scores")
    pairs = op("Gather", scorer.pairs.astype(np.int32), f"{_SCORER_PREFIX}columns")

    # Each output's name, value, element type, and shape after the batch.
    outputs = [
        ("pairs", pairs, TensorProto.INT32, [top_k, 2]),
        ("scores", scores, TensorProto.FLOAT, [top_k]),
    ]
    if scorer.confidence:
        confidences = _confidences(op, scorer.confidence, scores, top_k)
        if scorer.rejection:
            confidences = _reject(op, scorer.rejection, confidences, scores)
        outputs.append(("confidences", confidences, TensorProto.FLOAT, [top_k]))
        for column, (name, words) in enumerate(asdict(scorer.vocabulary).items()):
            marginals = _marginals(op, confidences, pairs, column, len(words))
            outputs.append((name, marginals, TensorProto.FLOAT, [len(words)]))

    for name, value, element_type, shape in outputs:
        op.output(value, name)
        graph.output.append(helper.make_tensor_value_info(name, element_type, [_batch_dimension(graph), *shape]))
    graph.node.extend(op.nodes)
    graph.initializer.extend(op.constants)


def _confidences(op: GraphBuilder, confidence: Confidence, scores: str, top_k: int) -> str:
    """Add the nodes of `Confidence.of`, which is temperature scaling with a reject class: [B, top_k]."""
    if confidence.floor is not None:
        above_floor = op("Relu", op("Sub", scores, np.array(confidence.floor, np.float32)))
        scores = op("Log", op("Add", above_floor, np.array(confidence.margin, np.float32)))
    logits = op("Mul", scores, np.array(confidence.scale, np.float32))
    with_reject_class = op("Pad", logits, [0, 0, 0, 1], np.array(confidence.rest, np.float32))
    probabilities = op("Softmax", with_reject_class, axis=1)
    return op("Slice", probabilities, [0], [top_k], [1])


def _reject(op: GraphBuilder, rejection: Rejection, confidences: str, scores: str) -> str:
    """Multiply the confidences by `Rejection.relevance`."""
    if rejection.poor_fit:
        top_score = op("Slice", scores, [0], [1], [1])
        confidences = op("Mul", confidences, _gate(op, rejection.poor_fit, top_score))
    mean_query = op("ReduceMean", "queries", [1], keepdims=0) if rejection.reads_queries else ""
    if rejection.distance:
        centre, axes = rejection.distance.vectors[0], rejection.distance.vectors[1:]
        offset = op("Sub", op("Div", mean_query, op("ReduceL2", mean_query, [1])), centre)
        along_axes = op("MatMul", offset, np.ascontiguousarray(axes.T))
        forgiven, whole = (op("ReduceSum", op("Mul", value, value), [1]) for value in (along_axes, offset))
        confidences = op("Mul", confidences, _gate(op, rejection.distance.gate, op("Sub", forgiven, whole)))
    if rejection.background:
        product = op("MatMul", mean_query, rejection.background.vector[:, None])
        confidences = op("Mul", confidences, _gate(op, rejection.background.gate, product))
    return confidences


def _gate(op: GraphBuilder, gate: Gate, values: str) -> str:
    above_threshold = op("Sub", values, np.array(gate.threshold, np.float32))
    return op("Sigmoid", op("Div", above_threshold, np.array(gate.width, np.float32)))


def _marginals(op: GraphBuilder, confidences: str, pairs: str, column: int, word_count: int) -> str:
    """Sum the pairs' confidences by state (column 0) or by object (column 1): [B, word_count]."""
    # One-hot, because TensorRT cannot build a scatter that adds.
    words = op("Slice", pairs, [column], [column + 1], [2])
    is_word = op("Equal", words, np.arange(word_count, dtype=np.int32))
    one_hot = op("Cast", is_word, to=TensorProto.FLOAT)
    shares = op("Mul", one_hot, op("Unsqueeze", confidences, [2]))
    return op("ReduceSum", shares, [1], keepdims=0)


def _batch_dimension(graph: onnx.GraphProto) -> str:
    return graph.input[0].type.tensor_type.shape.dim[0].dim_param


def _check_against_bundle(model: onnx.ModelProto, bundle: Bundle) -> None:
    scorer = bundle.scorer
    actual = _run(model, bundle, {"pixels": bundle.expected().pixels})
    pairs = actual["pairs"]
    columns = scorer.vocabulary.locate(pairs.reshape(-1, 2), scorer.pairs)
    outputs = Outputs(actual["scores"], columns.reshape(pairs.shape[:2]), actual["queries"])
    for check in check_outputs(bundle, [outputs]):
        _require_passed(check)

    if scorer.confidence:
        confidences = scorer.confidences(actual["scores"], actual["queries"])
        expected = {"confidences": confidences}
        rows = np.arange(len(pairs))[:, None]
        for column, name in enumerate(("states", "objects")):
            expected[name] = np.zeros(actual[name].shape)
            np.add.at(expected[name], (rows, pairs[..., column]), confidences)
        _require_close(actual, expected)


def _run(model: onnx.ModelProto, bundle: Bundle, inputs: dict[str, Array]) -> dict[str, Array]:
    int8 = bundle.manifest.int8
    is_cpu_int8 = int8 is not None and int8.form == "cpu"
    session = cpu_session(model.SerializeToString(), fuse=is_cpu_int8)
    names = [value.name for value in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def _require_passed(check: Check) -> None:
    if not check.passed:
        raise CheckFailed(f"The single-file model fails the {check.name} check ({check.detail}), so none was written.")


def _require_close(actual: dict[str, Array], expected: dict[str, Array]) -> None:
    for name, values in expected.items():
        if not np.allclose(actual[name], values, atol=_TOLERANCE):
            raise CheckFailed(f"The single-file model's {name} are not the bundle's, so none was written.")
