"""Video whose frames encode their own number, as a file and as a network camera."""

import contextlib
import io
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import av
import numpy as np
from PIL import Image


def numbered(number):
    """Red above, and the number's ten bits below."""
    pixels = np.zeros((64, 160, 3), np.uint8)
    pixels[:32, :, 0] = 255
    bits = (number >> np.arange(10)) & 1
    pixels[32:] = np.repeat(255 * bits, 16)[:, None]
    return pixels


def number_of(pixels):
    bits = pixels[48, 8::16, 1] > 127
    return int(bits @ (1 << np.arange(10)))


def write_video(path, count, *, times=None, images=None, codec=None, options=None, **settings):
    """Ten numbered frames a second, unless their `times` in tenths are given. `settings` are the encoder's."""
    images = images or [numbered(number) for number in range(count)]
    with av.open(str(path), "w", options=options) as video:
        stream = video.add_stream(codec or ("mjpeg" if path.suffix == ".avi" else "mpeg4"), rate=10)
        stream.height, stream.width, _ = images[0].shape
        stream.pix_fmt = settings.pop("pix_fmt", "yuvj420p" if path.suffix == ".avi" else "yuv420p")
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        for tenths, image in zip(times or range(count), images, strict=True):
            colours = {"dst_colorspace": settings.get("colorspace"), "dst_color_range": settings.get("color_range")}
            frame = av.VideoFrame.from_ndarray(image).reformat(format=stream.pix_fmt, **colours)
            frame.pts = tenths
            video.mux(stream.encode(frame))
        video.mux(stream.encode())
    return path


@contextlib.contextmanager
def network_camera(count, damaged=None):
    """Sends `count` frames as MJPEG, 100 a second, whether or not they are read. `sent` is the last one's number."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            with contextlib.suppress(OSError):
                for number in range(count):
                    file = io.BytesIO()
                    Image.fromarray(numbered(number)).save(file, "JPEG")
                    if number == damaged:
                        file.seek(30)
                        file.truncate()
                    head = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % file.tell()
                    self.wfile.write(head + file.getvalue() + b"\r\n")
                    server.sent = number
                    time.sleep(0.01)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/live.mjpg"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
