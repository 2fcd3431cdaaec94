"""A bundle's encoder, scorer, matrices and confidence as one ONNX graph, from pixels to answers."""

import json
from dataclasses import asdict

import numpy as np
import onnx
from onnx import TensorProto, compose, helper, numpy_helper

from czsl_core.errors import CheckFailed, CzslError
from czsl_core.types import Array
from czsl_export.graph.builder import GraphBuilder
from czsl_runtime.backends.base import Outputs
from czsl_runtime.backends.onnx_cpu import cpu_session
from czsl_runtime.bundle import ENCODER, ENCODER_DATA, SCORER, Bundle
from czsl_runtime.scoring.confidence import Confidence
from czsl_runtime.selfcheck import check_outputs

_MOST_BYTES = 2040 << 20
_SCORER, _CONFIDENCE_TOLERANCE = "scorer/", 1e-3
Shape = tuple[int, ...]


def single_file_graph(bundle: Bundle) -> onnx.ModelProto:
    """docs/serving.md lists its outputs. It is checked against the bundle."""
    scorer, manifest, constants = bundle.scorer, bundle.manifest, bundle.scorer.graph_inputs()
    size = (bundle.folder / ENCODER).stat().st_size + sum(array.nbytes for array in constants.values())
    if ENCODER_DATA in bundle.checksums or size > _MOST_BYTES:
        raise CzslError("One ONNX file cannot pass 2 GiB, and this would. Use --precision fp16, or --scorer int8.")
    model, scoring = onnx.load(bundle.folder / ENCODER), onnx.load(bundle.folder / SCORER)
    graph, part = model.graph, compose.add_prefix_graph(scoring.graph, _SCORER)
    graph.node.extend([helper.make_node("Identity", ["queries"], [f"{_SCORER}queries"]), *part.node])
    graph.initializer.extend(part.initializer)
    for value in part.input[1:]:
        graph.initializer.append(numpy_helper.from_array(constants[value.name.removeprefix(_SCORER)], value.name))

    op, top_k = GraphBuilder("answer/"), manifest.top_k
    pairs = op("Gather", scorer.pairs.astype(np.int32), f"{_SCORER}columns")
    outputs: dict[str, tuple[str, int, Shape]] = {
        "pairs": (pairs, TensorProto.INT32, (top_k, 2)),
        "scores": (f"{_SCORER}scores", TensorProto.FLOAT, (top_k,)),
    }
    if scorer.confidence:
        confidences = _confidences(op, scorer.confidence, f"{_SCORER}scores", top_k)
        outputs["confidences"] = confidences, TensorProto.FLOAT, (top_k,)
        for kind, (name, names) in enumerate(asdict(scorer.vocabulary).items()):
            outputs[name] = _totals(op, confidences, pairs, kind, len(names)), TensorProto.FLOAT, (len(names),)
    batch = graph.input[0].type.tensor_type.shape.dim[0].dim_param
    for name, (source, element, shape) in outputs.items():
        op.output(source, name)
        graph.output.append(helper.make_tensor_value_info(name, element, [batch, *shape]))
    graph.node.extend(op.nodes)
    graph.initializer.extend(op.constants)

    _check(model, bundle)
    del graph.output[0]  # the queries, which only the check reads
    facts = {**asdict(scorer.vocabulary), "framing": asdict(manifest.framing)}
    helper.set_model_props(model, {key: json.dumps(value) for key, value in facts.items()})
    return model


def take_float_planes(model: onnx.ModelProto, bundle: Bundle) -> None:
    """Make the input float32 [B, 3, H, W], from 0 to 255. Engines cancel this transpose against the encoder's own."""
    graph, pixels = model.graph, bundle.expected().pixels
    before = _run(model, bundle, {"pixels": pixels})
    batch, size = graph.input[0].type.tensor_type.shape.dim[0].dim_param, bundle.manifest.framing.size
    graph.input[0].CopyFrom(helper.make_tensor_value_info("planes", TensorProto.FLOAT, [batch, 3, size, size]))
    graph.node.insert(0, helper.make_node("Transpose", ["planes"], ["pixels"], perm=[0, 2, 3, 1]))
    _require_close(_run(model, bundle, {"planes": pixels.transpose(0, 3, 1, 2).astype(np.float32)}), before)


def _confidences(op: GraphBuilder, confidence: Confidence, scores: str, top_k: int) -> str:
    if confidence.floor is not None:
        above = op("Relu", op("Sub", scores, np.array(confidence.floor, np.float32)))
        scores = op("Log", op("Add", above, np.array(confidence.margin, np.float32)))
    logits = op("Mul", scores, np.array(confidence.scale, np.float32))
    padded = op("Pad", logits, [0, 0, 0, 1], np.array(confidence.rest, np.float32))
    return op("Slice", op("Softmax", padded, axis=1), [0], [top_k], [1])


def _totals(op: GraphBuilder, confidences: str, pairs: str, kind: int, count: int) -> str:
    """Each state's or object's confidence [B, count]. TensorRT cannot build a scatter that adds."""
    has_name = op("Equal", op("Slice", pairs, [kind], [kind + 1], [2]), np.arange(count, dtype=np.int32))
    shares = op("Mul", op("Cast", has_name, to=TensorProto.FLOAT), op("Unsqueeze", confidences, [2]))
    return op("ReduceSum", shares, [1], keepdims=0)


def _check(model: onnx.ModelProto, bundle: Bundle) -> None:
    scorer, expected = bundle.scorer, bundle.expected()
    found = _run(model, bundle, {"pixels": expected.pixels})
    pairs = found["pairs"]
    columns = scorer.vocabulary.locate(pairs.reshape(-1, 2), scorer.pairs).reshape(pairs.shape[:2])
    for check in check_outputs(bundle, [Outputs(found["scores"], columns, found["queries"])]):
        if not check.passed:
            raise CheckFailed(f"The joined graph fails the {check.name} check ({check.detail}), so none was written.")
    if scorer.confidence:
        wanted = {"confidences": scorer.confidence.of(found["scores"])}
        for kind, name in enumerate(("states", "objects")):
            wanted[name] = np.zeros(found[name].shape)
            np.add.at(wanted[name], (np.arange(len(pairs))[:, None], pairs[..., kind]), wanted["confidences"])
        _require_close(found, wanted)


def _run(model: onnx.ModelProto, bundle: Bundle, inputs: dict[str, Array]) -> dict[str, Array]:
    int8 = bundle.manifest.int8
    session = cpu_session(model.SerializeToString(), fuse=int8 is not None and int8.form == "cpu")
    return dict(zip((value.name for value in session.get_outputs()), session.run(None, inputs), strict=True))


def _require_close(found: dict[str, Array], wanted: dict[str, Array]) -> None:
    for name, values in wanted.items():
        if not np.allclose(found[name], values, atol=_CONFIDENCE_TOLERANCE):
            raise CheckFailed(f"The joined graph's {name} are not the bundle's, so none was written.")
