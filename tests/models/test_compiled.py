import os
import subprocess
import sys

LOOP = """
from offbeat_models.runtime.compiled import compiled
from package.middle import twice

@compiled
def answer():
    return twice()
"""
MIDDLE = (
    LOOP.replace("middle import twice", "far import NUMBER").replace("twice()", "2 * NUMBER").replace("answer", "twice")
)


def test_the_cache_is_used_and_never_hides_an_edit_to_another_file(tmp_path):
    (package := tmp_path / "package").mkdir()
    for name, text in {"__init__": "", "loop": LOOP, "middle": MIDDLE}.items():
        (package / f"{name}.py").write_text(text)
    script, shown = "from package.loop import answer; print(answer(), len(answer.stats.cache_hits))", []
    for number in (1, 1, 2):
        (package / "far.py").write_text(f"NUMBER = {number}")
        environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
        shown.append(
            subprocess.check_output([sys.executable, "-B", "-c", script], cwd=tmp_path, env=environment).split()
        )
    assert shown == [[b"2", b"0"], [b"2", b"1"], [b"4", b"0"]]
