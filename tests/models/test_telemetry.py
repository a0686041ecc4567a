import os
import subprocess
import sys


def test_serving_on_the_cpu_stores_no_device_id(tmp_path):
    home = {"HOME": str(tmp_path), "PATH": os.environ["PATH"], "PYTHONPATH": os.pathsep.join(sys.path)}
    script = "from offbeat_models.kafnet import served; served._session('any.onnx')"
    subprocess.run([sys.executable, "-c", script], env=home, check=True)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
