import json
import signal
import subprocess

import pytest

from tests.workers.installs import PROGRAMS, Venv

RUN = ("mcompat", "run", "--")
EVERYWHERE = dict.fromkeys(["main", "fork", "spawn", "forkserver", "shell"], True)


def test_the_unedited_program_fails_without_the_patches(installed, tmp_path):
    program = (PROGRAMS / "unedited.py", tmp_path / "store")
    done = installed.run("python", *program, MCOMPAT_AUTO="device", MCOMPAT_DEVICE="cpu")
    assert "unexpected keyword argument 'packed_seq_params'" in done.stderr


def test_it_patches_the_ranks_of_torchrun(installed, tmp_path):
    torchrun = ["python", "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    # Files, because torch's TCP store asks the name server about its peers, even on loopback.
    files = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path / 'rendezvous'}"]
    settings = {"MCOMPAT_DEVICE": "cpu", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    printed = installed.output(*RUN, *torchrun, *files, PROGRAMS / "unedited.py", tmp_path / "store", **settings)
    assert sorted(printed.splitlines()) == [f"rank {rank}: [0.0, 1.0, 2.0, 3.0]" for rank in range(2)]


def test_it_survives_a_launch_script_that_sets_its_own_pythonpath(installed):
    script = f"PYTHONPATH=/nowhere python '{PROGRAMS / 'children.py'}' --alone"
    assert installed.output(*RUN, "sh", "-c", script, MCOMPAT_AUTO="0") == "true"


def test_it_patches_every_child_of_a_pythonpath_install(other, unpacked):
    program = ("python", PROGRAMS / "children.py")
    assert other.output(*program, "--alone", MCOMPAT_AUTO="1", PYTHONPATH=unpacked) == "false"
    assert json.loads(other.output("python", "-m", *RUN, *program, PYTHONPATH=unpacked)) == EVERYWHERE


def test_an_interpreter_without_mcompat_runs_until_it_imports_megatron(installed, other):
    program = "print('started')\ntry:\n import megatron.core\nexcept ImportError:\n pass"
    done = installed.run(*RUN, other.python, "-c", program)
    assert (done.returncode, done.stdout) == (1, "started\n")
    assert f"cannot patch megatron in {other.python}: it cannot import mcompat." in done.stderr


def test_an_interpreter_without_the_dependencies_is_told_which(installed, unpacked, tmp_path):
    bare = Venv(tmp_path, shared=False)
    done = installed.run(*RUN, bare.python, "-c", "import megatron", PYTHONPATH=unpacked)
    assert "it cannot import packaging, wrapt." in done.stderr


@pytest.mark.parametrize("own", ["", "NAME = 'theirs'"])
def test_the_program_sees_its_own_sitecustomize_and_path(installed, tmp_path, own):
    if own:
        (tmp_path / "sitecustomize.py").write_text(own)
    program = ("python", "-c", "import sys; print(getattr(sys.modules.get('sitecustomize'), 'NAME', ''), sys.path)")
    nested = installed.run(*RUN, *RUN, *program, PYTHONPATH=str(tmp_path))
    assert (nested.stdout.strip(), nested.stderr) == (installed.output(*program, PYTHONPATH=str(tmp_path)), "")
    assert ("theirs" in nested.stdout) == bool(own)


def test_arguments_input_and_the_exit_code_pass_through(installed):
    arguments = ["--help", "--", "two words", "", "$HOME"]
    program = "import sys; print(sys.argv[1:], input()); sys.exit(37)"
    done = installed.run(*RUN, "python", "-c", program, *arguments, input="typed\n")
    assert (done.returncode, done.stdout) == (37, f"{arguments} typed\n")


@pytest.mark.parametrize(("trap", "code"), [("trap 'exit 42' TERM", 42), (":", -signal.SIGTERM)])
def test_a_signal_reaches_the_command(installed, trap, code):
    command = [*RUN, "sh", "-c", f"{trap}; echo ready; while :; do sleep 0.05; done"]
    with subprocess.Popen(command, env=installed.environment(), stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(60) == code


def test_a_closed_pipe_ends_a_writer_as_it_does_in_a_shell(installed):
    assert installed.run(*RUN, "sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        ([], 2, "give a command"),
        (["no-such-launcher"], 127, "cannot start 'no-such-launcher': No such file"),
        ([PROGRAMS / "unedited.py"], 126, "try `mcompat run -- python "),
    ],
)
def test_a_command_that_cannot_start_is_explained(installed, command, code, message):
    done = installed.run(*RUN, *command)
    assert done.returncode == code
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_a_mistyped_setting_stops_the_launch(installed):
    done = installed.run(*RUN, "echo", "launched", MCOMPAT_ENABLE="cpu-devise")
    assert (done.returncode, done.stdout) == (2, "")
    assert "did you mean 'cpu-device'" in done.stderr
