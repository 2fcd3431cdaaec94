"""Reads a Jetson's model, power mode and power draw, where the board offers them."""

import contextlib
import re
import subprocess
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from czsl_runtime.backends.cuda import is_jetson

# Where /proc and /sys are looked for. Tests point it at a mock board.
ROOT = Path("/")

# The power rails that add up to the module's input.
_INPUT_RAILS = (
    ("VDD_IN",),  # Orin Nano and NX
    ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"),  # AGX Orin
    ("VDD_GPU", "VDD_CPU_SOC_MSS", "VIN_SYS_5V0"),  # AGX Thor
)
_SAMPLE_SECONDS = 0.05


@dataclass(frozen=True)
class Jetson:
    """An NVIDIA Jetson board.

    Attributes:
        model: Its name in the device tree.
        power_mode: What nvpmodel reports, such as "15W", or None if that cannot be read.
        power_rails: The rails whose sum is taken as its power draw. Empty if it has no known sensors.
    """

    model: str
    power_mode: str | None
    power_rails: tuple[str, ...]

    @classmethod
    def here(cls) -> "Jetson | None":
        """Detect the board that this process runs on, or return None if it is not a Jetson."""
        model = _read(ROOT / "proc/device-tree/model") or ""
        # A container may lack the release file, and another maker's board may have any name.
        if not (is_jetson() or "Jetson" in model or "Orin" in model):
            return None
        return cls(model, _power_mode(), tuple(_input_rails()))


@dataclass(frozen=True)
class _Rail:
    """The sysfs files of one channel of the INA3221 power monitor."""

    millivolts: Path
    milliamperes: Path

    def microwatts(self) -> int:
        """Read the rail's power now."""
        return int(self.millivolts.read_text()) * int(self.milliamperes.read_text())


@contextlib.contextmanager
def sampling_watts() -> Iterator[list[float]]:
    """Yield a list that a background thread fills with the module's power draw. Without sensors it stays empty."""
    rails = _input_rails().values()
    samples: list[float] = []
    stop = threading.Event()

    def sample() -> None:
        while rails:
            with contextlib.suppress(OSError, ValueError):  # a busy sensor misses one sample
                samples.append(sum(rail.microwatts() for rail in rails) / 1e6)
            if stop.wait(_SAMPLE_SECONDS):
                return

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        stop.set()
        thread.join()


def _input_rails() -> dict[str, _Rail]:
    """Find the first set of `_INPUT_RAILS` that the board has in full."""
    readable = {}
    for label_file in ROOT.glob("sys/bus/i2c/drivers/ina3221/*/hwmon/hwmon*/in[123]_label"):
        channel = label_file.name.removeprefix("in").removesuffix("_label")
        rail = _Rail(label_file.with_name(f"in{channel}_input"), label_file.with_name(f"curr{channel}_input"))
        if _read(rail.millivolts) and _read(rail.milliamperes):
            readable[_read(label_file)] = rail
    for names in _INPUT_RAILS:
        if all(name in readable for name in names):
            return {name: readable[name] for name in names}
    return {}


def _power_mode() -> str | None:
    try:
        output = subprocess.run(["nvpmodel", "-q"], capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    match = re.search(r"NV Power Mode:\s*(.+)", output)
    return match.group(1).strip() if match else None


def _read(path: Path) -> str | None:
    try:
        return path.read_text().strip("\0\n ")
    except OSError:
        return None
