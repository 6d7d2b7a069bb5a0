"""Report whether the patches are on, here and in each kind of child. Imports no torch, to stay quick."""

import json
import multiprocessing
import subprocess
import sys


def patches_on():
    import mcompat

    return any(status.state == "pending" for status in mcompat.status())


if __name__ == "__main__" and sys.argv[1:] == ["--alone"]:
    print(json.dumps(patches_on()))
elif __name__ == "__main__":
    report = {}
    for method in ("fork", "spawn", "forkserver"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            report[method] = pool.apply(patches_on)
    report["shell"] = json.loads(subprocess.check_output(f"python '{__file__}' --alone", shell=True))
    print(json.dumps({**report, "main": patches_on()}))
