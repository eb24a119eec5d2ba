import socket
import subprocess
import sys

import pytest

from tests.support.server import VLM
from vlm.cli import main

pytestmark = pytest.mark.slow


def fails_before_loading(*argv):
    """The one line of a failed command. The model does not exist, so loading it would give another message."""
    result = subprocess.run([*VLM, *map(str, argv)], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    return line


@pytest.mark.parametrize("command", [[], ["serve"], ["chat"], ["plan"], ["verify"], ["bench"]])
def test_help_imports_neither_torch_nor_transformers(command):
    argv = [sys.executable, "-X", "importtime", "-m", "vlm.cli", *command, "--help"]
    result = subprocess.run(argv, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.stdout.startswith("usage: vlm")
    assert imported & {"vlm.errors", "torch", "transformers"} == {"vlm.errors"}


def test_taken_port(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        message = fails_before_loading("serve", tmp_path, "--port", port)
    assert f"cannot listen on 127.0.0.1:{port}: Address already in use" in message


def test_bad_image_files(tmp_path):
    (text := tmp_path / "notes.jpg").write_text("not a picture")
    assert "gone.jpg: No such file" in fails_before_loading("chat", tmp_path, "--image", tmp_path / "gone.jpg", "Hi")
    assert "notes.jpg: the data is not an image" in fails_before_loading("chat", tmp_path, "--image", text, "Hi")


@pytest.mark.parametrize("flag", ["--model", "--chat-template", "--allowed-local-media-path", "--ssl-certfile"])
def test_a_tilde_that_names_no_user(flag, tiny_pixtral, capsys):
    assert main(["serve", "--model", str(tiny_pixtral), "--port", "0", flag, "~no-such-user/x"]) == 2
    assert "~no-such-user/x" in capsys.readouterr().err


def test_bad_sampling_flag(tmp_path):
    assert "top_p must be" in fails_before_loading("chat", tmp_path, "--top-p", 2, "Hi")


def test_folder_without_a_checkpoint(tmp_path):
    assert str(tmp_path) in fails_before_loading("serve", tmp_path, "--port", 0)
