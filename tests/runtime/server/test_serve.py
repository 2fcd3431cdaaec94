import contextlib
import http.client
import io
import json
import socket
import time
from urllib.parse import quote

import pytest
from PIL import Image

from benchmarks.scripts.serving import get, running, soak
from czsl import serve
from czsl_core import CzslError
from czsl_core.limits import MAX_REQUEST_BYTES, MAX_WAITING_REQUESTS
from czsl_runtime import Predictor

BOXES = [[0, 0, 64, 90], [30, 30, 128, 128]]


@pytest.fixture(scope="module")
def port(confident_bundle):
    with running(confident_bundle) as number:
        yield number


def call(port, body=None, path="/predict", method="POST", **headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=20)) as connection:
        connection.request(method, path, body, {name.replace("_", "-"): value for name, value in headers.items()})
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def form(port, **fields):
    """Bytes go as a file, and text as a field."""
    body = b""
    for name, value in fields.items():
        filename = '; filename="a.jpg"' if isinstance(value, bytes) else ""
        body += f'--edge\r\nContent-Disposition: form-data; name="{name}"{filename}\r\n\r\n'.encode()
        body += (value if filename else value.encode()) + b"\r\n"
    return call(port, body + b"--edge--\r\n", Content_Type="multipart/form-data; boundary=edge")


def test_a_body_or_a_form_gets_the_answer_of_predict(port, confident_bundle, pictures):
    photo = pictures[0].read_bytes()
    with Predictor(confident_bundle, "onnx-cpu") as predictor:
        (whole,) = predictor.predict([photo])
        parts = [answer.to_dict() for answer in predictor.predict_boxes(photo, BOXES)]
    assert call(port, photo) == (200, {"image": "request", **whole.to_dict()})
    assert form(port, file=photo) == (200, {"image": "a.jpg", **whole.to_dict()})
    assert form(port, image=photo, boxes=json.dumps(BOXES)) == (200, [{"image": "a.jpg", **part} for part in parts])
    assert [each["box"] for each in call(port, photo, f"/predict?boxes={quote(json.dumps(BOXES))}")[1]] == BOXES
    assert call(port, photo, "/predict?boxes=[]") == (200, [])

    health = json.loads(get(port, "/health"))
    assert (health["model"], health["drift"]) == (whole.model, None)
    assert f'czsl_answers_total{{object="{whole[0].object}"' in get(port, "/metrics")
    schemas = json.loads(get(port, "/openapi.json"))["components"]["schemas"]
    assert schemas["Answer"]["properties"].keys() == {"image", *parts[0]}


def test_junk_gets_a_400_and_no_path_is_opened(port, pictures):
    photo, path = pictures[0].read_bytes(), str(pictures[0])
    postscript = io.BytesIO()
    Image.new("RGB", (8, 8)).save(postscript, "EPS")
    replies = [
        *(call(port, body) for body in (b"", b"junk", photo[:300], path, json.dumps({"image": path}))),
        call(port, b"", f"/predict?image={quote(path)}"),
        call(port, photo, "/predict?top_k=1"),
        call(port, b"--x", Content_Type="multipart/form-data"),
        form(port, image=path),
        form(port, image=photo, other=photo),
        *(form(port, image=photo, boxes=boxes) for boxes in (path, "[[1, 2]]", "[[500, 500, 600, 600]]", "[" * 9999)),
        call(port, postscript.getvalue()),
    ]
    assert [(status, list(body)) for status, body in replies] == [(400, ["error"])] * len(replies)
    assert "it is EPS" in replies[-1][1]["error"]
    assert call(port, photo)[0] == 200


def test_too_much_gets_a_413(port, pictures):
    assert call(port, Content_Length=str(MAX_REQUEST_BYTES + 1))[0] == 413  # before any of it is sent
    assert call(port, (bytes(MAX_REQUEST_BYTES // 4 + 1) for _ in range(4)))[0] == 413  # in chunks
    assert form(port, image=pictures[0].read_bytes(), boxes=json.dumps(BOXES * 200))[0] == 413


def test_a_full_queue_gets_a_503_and_recovers(port, pictures):
    def wait_for(count):
        deadline = time.monotonic() + 20
        while f"czsl_requests_waiting {count}.0" not in get(port, "/metrics"):
            assert time.monotonic() < deadline

    with contextlib.ExitStack() as stack:
        for _ in range(MAX_WAITING_REQUESTS):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            client.sendall(b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n")
        wait_for(MAX_WAITING_REQUESTS)
        assert call(port, pictures[0].read_bytes())[0] == 503
    wait_for(0)
    assert call(port, pictures[0].read_bytes())[0] == 200


def test_with_no_token_it_is_for_this_machines_programs_only(port, stored_bundle, monkeypatch):
    assert call(port, path="/health", method="GET", Host="shop.example")[0] == 403
    assert call(port, b"junk", Origin="https://shop.example")[0] == 403
    monkeypatch.delenv("CZSL_TOKEN", raising=False)
    with pytest.raises(CzslError, match="Set CZSL_TOKEN"):
        serve(stored_bundle, "0.0.0.0", 0)
    with pytest.raises(CzslError, match="cannot be listened on"):
        serve(stored_bundle, port=port)


def test_a_token_is_required_and_objects_are_found_and_collected(confident_bundle, pictures, tmp_path, monkeypatch):
    scene = Image.new("RGB", (320, 200), (20, 20, 90))
    scene.save(tmp_path / "empty.png")
    scene.paste(Image.open(pictures[0]), (40, 30))
    scene.save(tmp_path / "scene.png")
    monkeypatch.setenv("CZSL_TOKEN", "open sesame")
    flags = ("--find", tmp_path / "empty.png", "--collect", tmp_path / "unsure", "--min-confidence", 1)
    with running(confident_bundle, *flags) as port:
        photo = (tmp_path / "scene.png").read_bytes()
        assert call(port, photo)[0] == call(port, photo, Authorization="Bearer other")[0] == 401
        assert call(port, path="/metrics", method="GET")[0] == 401
        _, (answer,) = call(port, photo, Authorization="Bearer open sesame")
        assert answer["box"] == [40, 30, 168, 158]
        assert call(port, (tmp_path / "empty.png").read_bytes(), Authorization="Bearer open sesame") == (200, [])
    assert len(list((tmp_path / "unsure" / "unsorted").iterdir())) == 1


def test_swaps_under_load_fail_no_request_and_mix_up_no_answer(confident_bundle, pictures):
    result = soak(confident_bundle, [path.read_bytes() for path in pictures], requests=256, swaps=4)
    assert (result["failed"], result["wrong answers"]) == (0, 0)
    assert (result["models"], result["swapped"]) == (2, 3)
    assert result["refused"] >= 1
