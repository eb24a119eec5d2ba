"""Video files as people save them, against PyAV decoding every frame in order; and the files that are refused."""

import base64
import io
import re
import signal
import struct
import threading
from concurrent.futures import CancelledError
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from tests.support.qwen import save_qwen3_vl
from tests.support.videos import pan, save_video
from vlm import RequestError
from vlm.media import fetch
from vlm.media import video as video_module
from vlm.media.parsers import process
from vlm.media.parsers import video as parser
from vlm.prompt import ChatInput, ContextLimit

EVERY = {"fps": 1000}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Its frames keep a size of 96x64, so tiles hold the decoder's own pixels."""
    folder = save_qwen3_vl(path := tmp_path_factory.mktemp("qwen"))
    (path / "video_preprocessor_config.json").write_text('{"size": {"shortest_edge": 1, "longest_edge": 99999999}}')
    return folder


@pytest.fixture(scope="module")
def builder(tokenizing, qwen):
    return tokenizing(qwen, allowed_media_domains=["127.0.0.1"], mm_processor_cache_gb=0).builder


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return save_video(tmp_path_factory.mktemp("clip") / "clip.mp4")


def build(builder, source, length=10**6, kind="video_url", cancelled=None, **sampling):
    chat = [{"role": "user", "content": [{"type": kind, kind: {"url": source}}]}]
    rendered = builder.render(ChatInput(chat, media_io_kwargs={"video": sampling}))
    with builder.load_images(rendered, cancelled) as loading:
        return builder.tokenize(rendered, ContextLimit(length), loading).prompt


def frames_of(prompt):
    tiles = [span.tile for span in prompt.spans]
    return np.concatenate([np.frombuffer(t.pixels, np.uint8).reshape(-1, t.height, t.width, 3) for t in tiles])


def times_of(builder, prompt):
    text = b"".join(map(builder.tokenizer.token_bytes, prompt.token_ids)).decode()
    return [float(time) for time in re.findall(r"<([\d.]+) seconds>", text)]


def decoded(path):
    with av.open(str(path)) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


def assert_sampled_in_order(builder, path):
    every = decoded(path)
    for count in (2, 6, 14, len(every) // 2 * 2):
        wanted = every[np.linspace(0, len(every) - 1, count).round().astype(int)]
        np.testing.assert_array_equal(frames_of(build(builder, path, num_frames=count)), wanted)


def remuxed(source, target, change, **muxer):
    """A copy whose packets are those for which `change`, which may alter them, returns true."""
    with av.open(str(source)) as old, av.open(str(target), "w", options=muxer) as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for number, packet in enumerate(packet for packet in old.demux(video=0) if packet.size):
            if change(number, packet):
                packet.stream = stream
                new.mux(packet)
    return target


def as_hdr(stream):
    """As an iPhone records: ten bits, BT.2020 and HLG."""
    stream.pix_fmt = "yuv420p10le"
    context = stream.codec_context
    context.color_primaries, context.color_trc, context.colorspace = 9, 18, 9


SAVED = {
    "b-frames.mp4": {},
    "open-gop.mp4": {"options": {"x264-params": "keyint=12:scenecut=0:bframes=3:b-adapt=0:open-gop=1"}},
    "refreshed.mp4": {"options": {"x264-params": "keyint=12:intra-refresh=1"}},
    "fragmented.mp4": {"muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "ntsc.mkv": {"rate": Fraction(30000, 1001)},
    "hdr.mov": {"codec": "libx265", "prepare": as_hdr},
    "prores.mov": {"codec": "prores_ks", "prepare": lambda stream: setattr(stream, "pix_fmt", "yuv422p10le")},
    "vp9.webm": {"codec": "libvpx-vp9"},
    "live.webm": {"codec": "libvpx", "muxer": {"live": "1"}},
    "av1.webm": {"codec": "libsvtav1", "options": {"preset": "12", "g": "12", "svtav1-params": "lp=1"}},
    "xvid.avi": {"codec": "mpeg4"},
    "h264.avi": {},
}


@pytest.mark.parametrize("name", SAVED)
def test_sampled_frames_equal_sequential_decoding(builder, tmp_path, name):
    path = save_video(tmp_path / name, **SAVED[name])
    assert_sampled_in_order(builder, path)
    rate = float(SAVED[name].get("rate", 10))
    wanted = [float(f"{(index / rate + (index + 1) / rate) / 2:.1f}") for index in range(0, 40, 2)]
    assert times_of(builder, build(builder, path, **EVERY)) == wanted


def test_only_the_frames_after_a_keyframe_are_decoded(tmp_path):
    """Every other group of pictures is overwritten, which would stop a decoder that read them."""
    whole = save_video(tmp_path / "whole.mp4", 60)
    content = bytearray(whole.read_bytes())
    with av.open(str(whole)) as file:
        for packet in list(file.demux(video=0))[12:48]:
            content[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    _, frames = parser.frames(io.BytesIO(content), [5, 58], [[96, 64]], 3)
    assert frames == [decoded(whole)[index].tobytes() for index in (5, 58)]
    with pytest.raises(RequestError, match="corrupt"):
        parser.frames(io.BytesIO(content), [5, 30], [[96, 64]], 3)


def test_an_edit_list_hides_frames(builder, clip, tmp_path):
    def trimmed(_, packet):
        packet.pts, packet.dts = (stamp - int(Fraction(7, 10) / packet.time_base) for stamp in (packet.pts, packet.dts))
        return True

    path = remuxed(clip, tmp_path / "trimmed.mp4", trimmed)
    np.testing.assert_array_equal(decoded(path), decoded(clip)[7:])
    assert_sampled_in_order(builder, path)
    assert times_of(builder, build(builder, path, num_frames=2)) == [1.6]


@pytest.mark.parametrize(("name", "codec"), [("screen.mp4", "libx264"), ("screen.webm", "libvpx")])
def test_a_variable_rate_gives_true_times(builder, tmp_path, name, codec):
    times = [*range(0, 2000, 100), *range(9000, 29000, 1000)]
    path = save_video(tmp_path / name, codec=codec, times=times)
    assert_sampled_in_order(builder, path)
    wanted = np.mean(np.reshape(times, (-1, 2)), 1) / 1000
    assert times_of(builder, build(builder, path, **EVERY)) == pytest.approx(wanted, abs=0.051)


@pytest.mark.parametrize(("degrees", "mirrored"), [(90, False), (180, False), (-90, False), (0, True), (90, True)])
def test_a_phones_rotation(builder, clip, tmp_path, degrees, mirrored):
    """FFmpeg's degrees are counter-clockwise, and its mirror comes after them."""
    path = save_video(tmp_path / "phone.mov", prepare=lambda s: s.set_display_rotation(degrees, hflip=mirrored))
    wanted = np.rot90(decoded(clip), degrees // 90, (1, 2))[:, :, :: -1 if mirrored else 1]
    np.testing.assert_array_equal(frames_of(build(builder, path, **EVERY)), wanted)


def test_pixels_that_are_not_square(builder, tmp_path):
    def anamorphic(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(90)

    path = save_video(tmp_path / "wide.mp4", 2, prepare=anamorphic)
    wanted = [Image.fromarray(frame).resize((192, 64)).rotate(90, expand=True) for frame in decoded(path)]
    np.testing.assert_allclose(frames_of(build(builder, path)), np.stack(wanted).astype(int), atol=1)


def test_lengths_that_look_cut_off_but_are_not(builder, clip, tmp_path):
    assert build(builder, clip.read_bytes() + b"a phone's own trailer") == build(builder, clip)
    avi = save_video(tmp_path / "piped.avi", codec="mpeg4").read_bytes()
    assert build(builder, b"RIFF\xff\xff\xff\xff" + avi[8:]) == build(builder, avi)


def test_every_source_gives_the_same_prompt(builder, clip, site, monkeypatch):
    monkeypatch.setattr(fetch, "MAX_IMAGE_BYTES", 100)  # a video may be larger than an image
    content, wanted = clip.read_bytes(), build(builder, clip)
    for source in (content, "data:video/mp4;base64," + base64.b64encode(content).decode(), site.url(content)):
        assert build(builder, source) == wanted


def sound_only(path):
    with av.open(str(path), "w") as file:
        stream = file.add_stream("aac", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 2048), np.float32), format="fltp", layout="mono")
        frame.sample_rate = 8000
        file.mux([*stream.encode(frame), *stream.encode()])
    return path.read_bytes()


def picture(kind):
    Image.new("RGB", (32, 32)).save(file := io.BytesIO(), kind)
    return file.getvalue()


def test_refusals(builder, clip, tmp_path):
    def saved(name, **options):
        return save_video(tmp_path / name, **options).read_bytes()

    secret = {"encryption_scheme": "cenc-aes-ctr", "encryption_key": "0" * 32, "encryption_kid": "0" * 32}
    sources = [
        (b"", "is empty"),
        (remuxed(clip, tmp_path / "none.mp4", lambda number, _: 0 < number < 9).read_bytes(), "no frames|corrupt"),
        (saved("secret.mp4", muxer=secret), "is encrypted"),
        (sound_only(tmp_path / "sound.mp4"), "no video stream"),
        (saved("lossless.mkv", codec="ffv1", frames=2), r"codec \(ffv1\) is not supported"),
        *((picture(kind), f"not a video but {kind}") for kind in ("PNG", "GIF", "AVIF", "PDF")),
        (b"just some text", "not an MP4"),
        ("clip.mp4", "never read as a path"),
        ("data:video/jpeg;base64,AAAA,AAAA", "video/jpeg"),
        (["data:,"], "a video is a URL"),
        ((pan(2), {"fps": 0}), "metadata is not valid"),
        ((pan(2), {"frames_indices": [1]}), "2 ascending numbers"),
    ]
    for source, cause in sources:
        with pytest.raises(RequestError, match=rf"^messages\[0\].content\[0\].video_url: .*({cause})"):
            build(builder, source)
    with pytest.raises(RequestError, match="a video; send it as video_url"):
        build(builder, clip, kind="image_url")


@pytest.mark.parametrize(
    "name", ["b-frames.mp4", "streamed.mp4", "fragmented.mp4", "vp9.webm", "live.webm", "xvid.avi"]
)
def test_a_file_that_is_cut_off(tmp_path, name):
    content = save_video(tmp_path / name, **SAVED.get(name, {"muxer": {"movflags": "faststart"}})).read_bytes()
    for share in (0.01, 0.1, 0.3, 0.5, 0.8):
        with pytest.raises(RequestError, match="cut off"):
            parser.probe(io.BytesIO(content[: int(share * len(content))]))


def with_data_reference(content, target):
    """A MOV whose track says that its samples are in the file `target`, by a Macintosh alias."""
    alias = bytes(10) + bytes(28) + bytes(12) + bytes([len(target.name)]) + target.name.encode().ljust(63, b"\0")
    location = f":{target.parent.name}:{target.name}".encode()
    alias += bytes(16) + struct.pack(">HH", 1, 1) + bytes(16) + struct.pack(">HH", 2, len(location)) + location
    alias += bytes(len(location) % 2) + struct.pack(">hH", -1, 0)
    entry = struct.pack(">I4sI", 12 + len(alias), b"alis", 0) + alias
    content, at = bytearray(content), content.rindex(b"dref") + 12
    for box in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        size_at = content.rindex(box, 0, at) - 4
        struct.pack_into(">I", content, size_at, struct.unpack_from(">I", content, size_at)[0] + len(entry) - 12)
    return bytes(content[:at] + entry + content[at + 12 :])


def test_a_container_opens_no_other_file_or_url(builder, site, tmp_path):
    inner = save_video(tmp_path / "inner.mov")
    url = site.url(inner.read_bytes())
    playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\n{}\n#EXT-X-ENDLIST\n"
    files = {
        "local.m3u8": playlist.format(inner.name).encode(),
        "remote.m3u8": playlist.format(f"{url}?.mov").encode(),
        "list.ffconcat": f"ffconcat version 1.0\nfile {inner.name}\n".encode(),
        "reference.mov": with_data_reference(inner.read_bytes(), inner),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(RequestError, match="refers to other files" if "mov" in name else "are not followed"):
            build(builder, tmp_path / name)
    assert site.connections == 0
    # FFmpeg would follow them, if it were let.
    for name in ("list.ffconcat", "reference.mov"):
        with av.open(str(tmp_path / name), options={"enable_drefs": "1"}) as file:
            assert len(list(file.decode(video=0))) == 40


def test_no_frame_is_decoded_unless_the_prompt_fits(builder, clip, monkeypatch):
    calls, run = [], video_module.run_parser
    monkeypatch.setattr(video_module, "run_parser", lambda name, *rest, **more: calls.append(name) or run(name, *rest))
    with pytest.raises(RequestError, match=r"8 video frames included.*num_frames in media_io_kwargs, or max_image_e"):
        build(builder, clip, length=50)
    assert calls == ["video.probe"]


def test_limits(builder, clip, monkeypatch):
    for name, value, cause in [("MAX_SAMPLED_FRAMES", 7, "8 frames are"), ("MAX_SAMPLED_PIXELS", 9999, "8 frames of")]:
        with monkeypatch.context() as patch, pytest.raises(RequestError, match=f"{cause}.*num_frames"):
            patch.setattr(video_module, name, value)
            build(builder, clip)
    with monkeypatch.context() as patch, pytest.raises(RequestError, match="more than 39 frames"):
        patch.setattr(parser, "MAX_FRAMES", 39)
        parser.probe(io.BytesIO(clip.read_bytes()))
    with monkeypatch.context() as patch, pytest.raises(RequestError, match="may have up to 6000 pixels"):
        patch.setattr(parser, "MAX_FRAME_PIXELS", 6000)
        patch.setattr(video_module, "MAX_FRAME_PIXELS", 6000)
        parser.probe(io.BytesIO(clip.read_bytes()))
    for sampling in ({"num_frames": "8"}, {"fps": float("nan")}, {"max_duration": 3}):
        with pytest.raises(RequestError, match="media_io_kwargs"):
            build(builder, clip, **sampling)


@pytest.mark.parametrize("leaves", [True, False])
def test_a_stuck_decoder_ends_with_its_client_or_its_time(builder, clip, monkeypatch, leaves):
    cancelled, run, stuck = threading.Event(), video_module.run_parser, []

    def freezing(name, *arguments, **options):
        if name == "video.frames":
            stuck.append(process._idle[-1].process)
            stuck[0].send_signal(signal.SIGSTOP)
            if leaves:
                cancelled.set()
        return run(name, *arguments, **options)

    monkeypatch.setattr(video_module, "run_parser", freezing)
    monkeypatch.setattr(video_module, "MAX_DECODE_SECONDS", 600 if leaves else 0.1)
    with pytest.raises(CancelledError) if leaves else pytest.raises(RequestError, match="takes more than"):
        build(builder, clip, cancelled=cancelled)
    assert stuck[0].poll() is not None


def test_a_model_that_takes_no_videos(tokenizing, tiny_idefics3, tiny_llama, clip):
    for model in (tiny_idefics3, tiny_llama):
        with pytest.raises(RequestError, match="this model takes no videos"):
            build(tokenizing(model).builder, clip)
