"""The two installations that the nox session built: one trains and saves, the other resumes."""

import contextlib
import json
import os
import random
import socket
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
import transformers

FROM_TRANSFORMERS, FROM_UNINTERRUPTED = 0.02, 0.002

_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
# Those on the path belong to another interpreter. Megatron-LM's Makefile asks the second for a file's suffix.
_TOOLS = {
    "torchrun": '-m torch.distributed.run "$@"',
    "python3-config": """-c 'import sysconfig; print(sysconfig.get_config_var("EXT_SUFFIX"))'""",
}


class Site(NamedTuple):
    python: str
    core: str
    path: dict[str, str]  # the folder of each framework, bridge and checkout

    def script(self, package, name):
        """A console script. Its own first line names an interpreter that lacks torch."""
        return [self.python, Path(self.path[package]).parents[2] / "bin" / name]

    def run(self, command, folder, **settings):
        """Run a command under `mcompat run`, and return what it printed."""
        for name, arguments in _TOOLS.items():
            (folder / name).write_text(f'#!/bin/sh\nexec "{self.python}" {arguments}\n')
            (folder / name).chmod(0o755)
        env = {**os.environ, **_GIVEN["settings"], **_OFFLINE, "MASTER_PORT": _free_port(), **settings}
        env.update(
            HF_HOME=f"{folder}/cache",
            MODELSCOPE_CACHE=f"{folder}/cache",
            PYTHONPATH=os.pathsep.join([*self.path.values(), str(Path(__file__).parents[3])]),
            PATH=os.pathsep.join([str(folder), str(Path(self.python).parent), env["PATH"]]),
        )
        command = [self.python, "-m", "mcompat", "run", "--", *map(str, command)]
        done = subprocess.run(
            command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=900
        )
        assert done.returncode == 0, f"{' '.join(command)}\n{done.stdout[-12000:]}"
        return done.stdout


def _free_port():
    """Below the range that the system hands out, where any connection could take it before the command starts."""
    while True:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port := random.randint(22000, 29000))):
            return str(port)


def torchrun(*arguments):
    return ["torchrun", "--master-port", _free_port(), *arguments]


_GIVEN = json.loads(os.environ.get("MCOMPAT_TEST_PAIR", "null"))
if _GIVEN is None:
    raise RuntimeError("run this test through its session in matrix/commands.py")
FIRST, SECOND = (Site(**site) for site in _GIVEN["sites"])
JOB, FRAMEWORK = _GIVEN["job"], _GIVEN["framework"]


def check(losses, expected, resumed, saved_at):
    """`losses` and `resumed` are what the two runs logged; `expected` maps a step, from 0, to transformers' loss."""
    print(f"trained {losses}\nresumed {resumed}\ntransformers {expected}")
    assert {step: losses[step] for step in expected} == pytest.approx(expected, abs=FROM_TRANSFORMERS)
    assert resumed == pytest.approx(losses[saved_at:], abs=FROM_UNINTERRUPTED)
    gaps = [
        max(abs(losses[step] - loss) for step, loss in expected.items()),
        max(abs(one - other) for one, other in zip(resumed, losses[saved_at:], strict=True)),
    ]
    Path(_GIVEN["record"]).write_text(json.dumps({"gaps": gaps, "transformers": transformers.__version__}))
