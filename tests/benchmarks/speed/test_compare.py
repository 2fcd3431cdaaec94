from czsl_export import export
from tests.support.image_text import save_transformers


def test_transformers_is_a_baseline_and_every_row_is_timed_from_a_frame_and_a_jpeg(cli, tmp_path):
    (tmp_path / "pairs.csv").write_text("state,object\nred,hat\nold,cat\n")
    backbone = save_transformers(tmp_path / "model", "siglip")
    run = tmp_path / "run"
    assert cli("train", tmp_path / "pairs.csv", "--backbone", backbone, "--out", run).status == 0
    export(run, tmp_path / "b")

    skipped = [f"--skip={name}" for name in ("eager-text", "eager", "compiled", "onnx-dynamic-int8", "openvino")]
    result = cli("compare", run, tmp_path / "b", *skipped, "--seconds", 0.01, "--json").json
    assert result["unavailable"] == {}
    plain, transformers, bundle = result["rows"]
    assert (plain["name"], transformers["name"]) == ("onnx", "transformers")
    assert transformers["error"] is None
    assert bundle["error"] < 1e-4
    for row in result["rows"]:
        assert row["frame_speed_up"] == plain["frame_latency"]["median"] / row["frame_latency"]["median"]
        assert row["jpeg_speed_up"] == plain["jpeg_latency"]["median"] / row["jpeg_latency"]["median"]
    # The model is tiny, so reading the image is most of the work.
    assert plain["latency"]["min"] < plain["frame_latency"]["min"] < plain["jpeg_latency"]["min"]
