"""Video through a real server and OpenAI's client."""

import base64
from pathlib import Path

import httpx
import openai
import pytest

from tests.support.oracle import Oracle
from tests.support.server import running_server
from tests.support.videos import save_smolvlm2, save_video, watching

pytestmark = pytest.mark.slow


def test_video_url_parts(tmp_path):
    model, clip = save_smolvlm2(tmp_path / "model"), save_video(tmp_path / "clip.mp4", 100)
    oracle, chat = Oracle(model), watching(clip, "What happens?")
    data_url = "data:video/mp4;base64," + base64.b64encode(clip.read_bytes()).decode()

    def messages(url):
        parts = [{"type": "video_url", "video_url": {"url": url}}, {"type": "text", "text": "What happens?"}]
        return [{"role": "user", "content": parts}]

    flags = "--media-io-kwargs", '{"video": {"num_frames": 3}}', "--allowed-local-media-path", str(tmp_path)
    with running_server(model, *flags, "--max-model-len", "256") as server, server.client() as client:

        def ask(url, **video):
            extra = {"return_token_ids": True, "media_io_kwargs": {"video": video}}
            return client.chat.completions.create(model=model, messages=messages(url), max_tokens=2, extra_body=extra)

        with pytest.raises(openai.BadRequestError, match=r"video_url: the video is cut off"):
            ask(data_url[:2002])
        with pytest.raises(openai.BadRequestError, match=r"10 video frames included.*context_length_exceeded"):
            ask(data_url, num_frames=32)
        assert ask(data_url).prompt_token_ids == oracle.inputs(chat, num_frames=3)[0]
        assert ask(clip.as_uri(), fps=0.2).prompt_token_ids == oracle.inputs(chat, fps=0.2)[0]
        body = {"messages": messages(data_url), "media_io_kwargs": {"video": {"num_frames": 5}}}
        assert httpx.post(f"{server.url}/tokenize", json=body).json()["image_tokens"] == [5 * 4]
        libraries = Path(f"/proc/{server.process.pid}/maps").read_text()
        assert "libavcodec" not in libraries and "libtorch" not in libraries
        assert "Traceback" not in server.log()
