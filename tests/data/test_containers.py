"""Containers: corruption, several streams, seeking, clocks, and formats that change midway."""

from fractions import Fraction

import av
import numpy as np
import pytest

from lipspline.data.corpora.entry import Entry
from lipspline.data.dataset import ClipDataset
from lipspline.data.media import containers, conversion
from lipspline.data.media.frames import Box
from lipspline.data.video import read_audio, read_clip, read_frames
from lipspline.errors import InputError

CODECS = {
    "webm": "libvpx",
    "mkv": "libx264",
    "mp4": "libx264",
    "mts": "libx264",
    "avi": "mpeg4",
    "wmv": "wmv2",
    "flv": "flv",
    "mpg": "mpeg2video",
}
RATE = 16000


@pytest.fixture(scope="module")
def noise_frames():
    """75 frames that no codec can make small."""
    return np.random.default_rng(0).integers(100, 130, (75, 48, 64, 3), np.uint8)


def add_video(container, codec, height, width):
    stream = container.add_stream(codec, 25)
    context = stream.codec_context
    context.height, context.width, context.thread_count = height, width, 1
    return stream


def mux_frames(container, stream, frames, first=0):
    for number, frame in enumerate(frames, first):
        frame.pts, frame.time_base = number, Fraction(1, 25)
        container.mux(stream.encode(frame))
    container.mux(stream.encode())


def make_flat_frames(level, count):
    return (av.VideoFrame.from_ndarray(np.full((48, 64, 3), level, np.uint8)) for _ in range(count))


@pytest.mark.parametrize("suffix", CODECS)
def test_zeroed_bytes_are_refused_or_keep_frame_times(suffix, tmp_path, noise_frames, encode):
    path = encode(tmp_path / f"a.{suffix}", noise_frames, CODECS[suffix], tags={"gop_size": 12})
    content = path.read_bytes()
    assert len(read_clip(path).times) == 75
    for position in (int(fraction * len(content)) for fraction in np.linspace(0.2, 0.85, 8)):
        path.write_bytes(content[:position].ljust(len(content), b"\0"))
        with pytest.raises(InputError, match="truncated or damaged"):
            read_clip(path)
        path.write_bytes(content[:position] + bytes(4096) + content[position + 4096 :])
        try:
            times = read_clip(path).times
        except InputError as error:
            assert "truncated or damaged" in str(error)
        else:
            # MPEG and ASF give no sign of some holes; the remaining frames then keep their times.
            assert len(times) >= (60 if suffix in ("mpg", "wmv") else 73) and times[-1] == pytest.approx(2.96)


@pytest.mark.parametrize("suffix", ["webm", "mkv", "avi", "wmv", "flv"])
def test_dropped_frames_and_padding_are_not_damage(suffix, tmp_path, noise_frames, encode):
    frame_indices = [*range(20), *range(35, 50), *range(52, 75)]
    millis = None if suffix == "avi" else [40 * frame for frame in frame_indices]
    path = encode(tmp_path / f"a.{suffix}", noise_frames[frame_indices], CODECS[suffix], millis=millis)
    path.write_bytes(path.read_bytes() + bytes(8192))
    assert len(read_clip(path).times) == len(frame_indices)


def test_a_corrupt_frame_is_dropped(tmp_path, noise_frames, encode):
    path = encode(tmp_path / "a.mpg", noise_frames, "mpeg1video")
    whole, content = read_clip(path), bytearray(path.read_bytes())
    position = content.index(b"\0\0\1\1", len(content) // 2) + 200
    content[position : position + 4] = b"\0\0\2\0"
    path.write_bytes(content)
    times = read_clip(path).times.tolist()
    assert len(times) == 74 and set(times) < set(whole.times.tolist())


def test_the_default_stream_is_read(tmp_path):
    with av.open(tmp_path / "a.mkv", "w") as container:
        streams = [add_video(container, "ffv1", 48, 64) for _ in range(2)]
        streams[1].disposition = av.stream.Disposition.default
        for stream, level in zip(streams, (50, 200), strict=True):
            mux_frames(container, stream, make_flat_frames(level, 3))
    assert read_clip(tmp_path / "a.mkv").frames.float().mean() == pytest.approx(200, abs=2)


@pytest.mark.parametrize(("size", "matrix"), [((720, 1280), "itu709"), ((576, 720), "itu601")])
def test_untagged_colour_is_read_as_players_read_it(size, matrix, tmp_path):
    image = np.full((*size, 3), [200, 60, 90], np.uint8)
    planes = av.VideoFrame.from_ndarray(image).reformat(format="yuv420p", dst_colorspace=matrix).to_ndarray()
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = add_video(container, "libx264", *size)
        mux_frames(container, stream, [av.VideoFrame.from_ndarray(planes, "yuv420p")])
    assert read_clip(tmp_path / "a.mp4").frames[0, :, 9, 9].tolist() == pytest.approx([200, 60, 90], abs=3)


@pytest.mark.parametrize(("name", "codec"), [("a.mkv", "pcm_s16le"), ("a.mp4", "aac"), ("a.ts", "aac")])
@pytest.mark.parametrize(("video_start", "audio_start"), [(0, 0), (0, 0.5), (0.4, 0)])
def test_audio_is_synchronised_with_video(name, codec, video_start, audio_start, tmp_path):
    """A beep starts at 1 s on the file's clock."""
    clock = audio_start + np.arange(2 * RATE) / RATE
    samples = (0.5 * np.sin(2 * np.pi * 1000 * clock) * (clock >= 1)).astype(np.float32)
    with av.open(tmp_path / name, "w") as container:
        video, audio = (
            add_video(container, "libx264", 48, 64),
            # At its default bit rate, the AAC encoder of FFmpeg 9.1 never finishes a pure tone.
            container.add_stream(codec, RATE, {"b": "48k"}, layout="mono"),
        )
        mux_frames(container, video, make_flat_frames(99, 40), round(25 * video_start))
        for first in range(0, len(samples), 1000):
            frame = av.AudioFrame.from_ndarray(samples[None, first : first + 1000], "fltp", "mono")
            frame.sample_rate, frame.time_base = RATE, Fraction(1, RATE)
            frame.pts = round(audio_start * RATE) + first
            container.mux(audio.encode(frame))
        container.mux(audio.encode())
    assert containers.read_video_offset(tmp_path / name) == pytest.approx(
        video_start, abs=0.07
    )  # AAC's delay
    cut = ClipDataset([Entry(tmp_path / name, "w", "s", 0.2, 1.4)], audio_rate=RATE)[0].audio
    for samples, start in ((read_audio(tmp_path / name), 0), (cut, 0.2)):
        assert int((samples > 0.2).int().argmax()) / RATE == pytest.approx(1 - video_start - start, abs=0.005)


@pytest.mark.parametrize("suffix", CODECS)
def test_a_late_cut_seeks(suffix, tmp_path, noise_frames, encode, monkeypatch):
    tags = {"gop_size": 12} | ({"max_b_frames": 2} if suffix in ("avi", "mpg") else {})
    path = encode(tmp_path / f"a.{suffix}", np.tile(noise_frames, (5, 1, 1, 1)), CODECS[suffix], tags=tags)
    whole, decoded, picture = read_clip(path).frames, [], conversion.VideoPicture
    monkeypatch.setattr(conversion, "VideoPicture", lambda *args: decoded.append(1) or picture(*args))
    for first in range(110, 366, 17):
        decoded.clear()
        assert read_clip(path, first / 25, (first + 10) / 25).frames.equal(whole[first : first + 10])
        assert len(decoded) < 50


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [("mp4", "aac"), ("mkv", "flac"), ("mts", "ac3"), ("mpg", "mp2"), ("avi", "libmp3lame"), ("flv", "aac")],
)
def test_a_late_cut_of_the_audio_seeks(suffix, codec, tmp_path, monkeypatch):
    rate, path = 44100, tmp_path / f"a.{suffix}"
    clock = np.arange(30 * rate) / rate
    sweep = (0.5 * np.sin(2 * np.pi * (20 + clock) * clock)).astype(np.float32).reshape(30, 1, rate)
    with av.open(path, "w") as container:
        video = add_video(container, CODECS[suffix], 48, 64)
        video.codec_context.gop_size = 12
        audio = container.add_stream(codec, rate, {"b": "64k"}, layout="mono")
        for number, picture in enumerate(make_flat_frames(99, 750)):
            picture.pts, picture.time_base = number, Fraction(1, 25)
            container.mux(video.encode(picture))
            if number % 25 == 0:
                frame = av.AudioFrame.from_ndarray(sweep[number // 25], "fltp", "mono")
                frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), number // 25 * rate
                container.mux(audio.encode(frame))
        container.mux([*video.encode(), *audio.encode()])
    whole, seconds, resample = read_audio(path), [], containers._resample_audio

    def count_and_resample(frames, *others):
        return resample((seconds.append(f.samples / rate) or f for f in frames), *others)

    monkeypatch.setattr(containers, "_resample_audio", count_and_resample)
    for start in (3, 11.3, 20.7, 28):
        seconds.clear()
        cut = read_audio(path, RATE, start, start + 0.5)
        expected = whole[round(start * RATE) :][: RATE // 2]
        assert (cut - expected).square().mean() < 0.15 * expected.square().mean()  # within a millisecond
        assert sum(seconds) < 6


@pytest.mark.parametrize("codec", ["mpeg1video", "mpeg2video"])
def test_cuts_of_an_mpeg_file_with_several_frames_in_a_packet_are_exact(codec, tmp_path, encode):
    frames = np.arange(250, dtype=np.uint8)[:, None, None, None] + np.zeros((32, 48, 3), np.uint8)
    expected = read_clip(path := encode(tmp_path / "a.mpg", frames, codec, tags={"max_b_frames": 2}))
    for start in np.arange(4.21, 9.5, 0.36):
        mask = (start <= expected.times) & (expected.times < start + 0.2)
        assert read_clip(path, start, start + 0.2).frames.equal(expected.frames[mask])


def test_recordings_joined_end_to_end_are_cut_in_order(tmp_path, noise_frames, encode):
    recordings = [
        encode(tmp_path / "a.ts", np.tile(x, (3, 1, 1, 1)), tags={"gop_size": 12}).read_bytes()
        for x in (noise_frames, ~noise_frames)
    ]
    (tmp_path / "a.ts").write_bytes(b"".join(recordings))
    whole = read_clip(tmp_path / "a.ts").frames
    for first in (150, 400):
        assert read_clip(tmp_path / "a.ts", first / 25, (first + 5) / 25).frames.equal(
            whole[first : first + 5]
        )


def test_a_cut_clear_of_a_hole_is_read(tmp_path, noise_frames, encode):
    path = encode(tmp_path / "a.mkv", np.tile(noise_frames, (3, 1, 1, 1)), tags={"gop_size": 25})
    expected, content = read_clip(path).frames, bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 8192] = bytes(8192)
    path.write_bytes(content)
    assert read_clip(path, 2, 3).frames.equal(expected[50:75])
    assert read_clip(path, 7, 8).frames.equal(expected[175:200])
    with pytest.raises(InputError, match="damaged"):
        read_clip(path, 3, 7)


@pytest.mark.parametrize("size", [(48, 48), (24, 64), (96, 128)])
def test_a_change_of_aspect_ratio_is_letterboxed(size, tmp_path, encode):
    def encode_square(height, width, side):
        frames = np.zeros((6, height, width, 3), np.uint8)
        frames[:, (height - side) // 2 : (height + side) // 2, (width - side) // 2 : (width + side) // 2] = (
            255
        )
        return encode(tmp_path / "part.ts", frames).read_bytes()

    (tmp_path / "a.ts").write_bytes(
        encode_square(48, 64, 16) + encode_square(*size, 32 if size[0] > 48 else 16)
    )
    frames = read_clip(tmp_path / "a.ts").frames
    expected = np.zeros((48, 64), bool)
    expected[16:32, 24:40] = True
    assert frames.shape == (12, 3, 48, 64) and ((frames[:, 1] > 128).numpy() == expected).all()
    *_, (last_frame,) = read_frames(tmp_path / "a.ts")
    assert (last_frame.pixels.read_region(Box(18, 26, 12, 12), (6, 6)) > 200).all()


def write_beep(path, codec, layout="mono", first_second=0, keep_packet=lambda index: True):
    """4 s of video and audio, with a beep from 3.5 s. Audio packets before the beep can be dropped."""
    clock = np.arange(4 * 48000) / 48000
    samples = (0.5 * np.sin(2 * np.pi * 1000 * clock) * (clock >= 3.5)).astype(np.float32)
    with av.open(path, "w") as container:
        video = add_video(container, "libx264", 48, 64)
        audio = container.add_stream(
            codec, 48000, {"aac_coder": "fast"} if codec == "aac" else {}, layout=layout
        )
        mux_frames(container, video, make_flat_frames(99, 100), 25 * first_second)
        frame = av.AudioFrame.from_ndarray(
            np.tile(samples, (av.AudioLayout(layout).nb_channels, 1)), "fltp", layout
        )
        frame.sample_rate, frame.time_base, frame.pts = 48000, Fraction(1, 48000), 48000 * first_second
        for index, packet in enumerate([*audio.encode(frame), *audio.encode()]):
            if keep_packet(index) or packet.pts / 48000 > first_second + 3.3:
                container.mux(packet)
    return path


def find_onset(samples):
    return int((samples > 0.2).int().argmax()) / RATE


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.flv"])
@pytest.mark.parametrize("keep_packet", [lambda i: i != 50, lambda i: i % 10 != 5, lambda i: not 40 < i < 90])
def test_audio_does_not_drift_over_gaps(name, keep_packet, tmp_path):
    samples = read_audio(write_beep(tmp_path / name, "aac", keep_packet=keep_packet))
    assert find_onset(samples) == pytest.approx(3.5, abs=0.005)


@pytest.mark.parametrize("first_second", [0, 4])  # the clock restarts, or continues
def test_audio_may_change_its_channel_layout(first_second, tmp_path):
    stereo = write_beep(tmp_path / "stereo.ts", "ac3", "stereo").read_bytes()
    mono = write_beep(tmp_path / "mono.ts", "ac3", "mono", first_second).read_bytes()
    (tmp_path / "a.ts").write_bytes(stereo + mono)
    samples = read_audio(tmp_path / "a.ts")
    assert find_onset(samples) == pytest.approx(3.5, abs=0.005)
    assert find_onset(samples[5 * RATE :]) == pytest.approx(2.5, abs=0.1)


def test_audio_is_found_whatever_the_suffix(tmp_path, noise_frames, encode):
    extensionless = write_beep(tmp_path / "a.mp4", "aac").rename(tmp_path / "recording")
    np.save(tmp_path / "a.npy", noise_frames)
    paths = [extensionless, encode(tmp_path / "silent.mp4", noise_frames), tmp_path / "a.npy", tmp_path]
    assert list(map(containers.has_audio, paths)) == [True, False, False, False]
