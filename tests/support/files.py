import json
import subprocess
import sys
from pathlib import Path

from safetensors.numpy import load_file, save_file

from czsl_runtime.bundle import BUNDLE_FORMAT, Bundle

ROOT = Path(__file__).parents[2]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def rewrite(bundle, name, change, reseal):
    """Apply `change` to a safetensors file's arrays. `reseal` hides it from the checksums."""
    manifest, arrays = Bundle.open(bundle).manifest, load_file(bundle / name)
    change(arrays)
    save_file(arrays, bundle / name)
    if reseal:
        BUNDLE_FORMAT.write_index(bundle, manifest)


def run_without(modules, *arguments):
    """Run the command in a new process in which `modules` are not installed."""
    code = f"import sys; sys.modules.update(dict.fromkeys({json.dumps(modules)})); import czsl_cli.__main__"
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)
