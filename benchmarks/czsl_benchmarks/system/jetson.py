"""A Jetson's model, power mode and power draw, where the board offers them."""

import contextlib
import re
import subprocess
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path("/")

# The rails that add up to the module's input: on Orin Nano and NX, and on AGX Orin.
_INPUT_RAILS = (("VDD_IN",), ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"))
_SAMPLE_SECONDS = 0.05


@dataclass(frozen=True)
class Jetson:
    model: str
    power_mode: str | None
    power_rails: tuple[str, ...]

    @classmethod
    def here(cls) -> "Jetson | None":
        model = _read(ROOT / "proc/device-tree/model") or ""
        return cls(model, _power_mode(), tuple(_rails())) if "Jetson" in model or "Orin" in model else None


@contextlib.contextmanager
def sampling_watts() -> Iterator[list[float]]:
    """Yield a list that fills with the module's power until the block ends. Without sensors it stays empty."""
    rails, samples, stop = _rails(), list[float](), threading.Event()

    def sample() -> None:
        while rails:
            with contextlib.suppress(OSError, ValueError):  # a busy sensor misses one sample
                samples.append(sum(int(mv.read_text()) * int(ma.read_text()) for mv, ma in rails.values()) / 1e6)
            if stop.wait(_SAMPLE_SECONDS):
                return

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        stop.set()
        thread.join()


def _rails() -> dict[str, tuple[Path, Path]]:
    """The files with each input rail's millivolts and milliamperes, from the INA3221 driver."""
    found = {}
    for label in ROOT.glob("sys/bus/i2c/drivers/ina3221/*/hwmon/hwmon*/in[123]_label"):
        files = label.with_name(f"in{label.name[2]}_input"), label.with_name(f"curr{label.name[2]}_input")
        if all(_read(file) for file in files):
            found[_read(label)] = files
    names = next((names for names in _INPUT_RAILS if found.keys() >= set(names)), ())
    return {name: found[name] for name in names}


def _power_mode() -> str | None:
    try:
        answer = subprocess.run(["nvpmodel", "-q"], capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.search(r"NV Power Mode:\s*(.+)", answer)
    return found.group(1).strip() if found else None


def _read(path: Path) -> str | None:
    try:
        return path.read_text().strip("\0\n ")
    except OSError:
        return None
