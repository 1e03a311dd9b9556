import os
import wave
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest
import scipy.io
import torch
from PIL import Image

from lipspline.data.corpora.entry import compute_clip_digest
from lipspline.data.corpus import Entry
from lipspline.data.storage import limits
from lipspline.data.video import read_audio, read_chunks, read_clip, write_video
from lipspline.errors import InputError

FORMATS = {
    "a.mp4": {},
    "fast.mp4": {"muxer": {"movflags": "faststart"}},
    "B.MOV": {"codec": "mpeg4"},
    "a.avi": {"codec": "mpeg4"},
    "reordered.avi": {},
    "jpeg.avi": {"codec": "mjpeg", "pix_fmt": "yuvj420p"},
    "a.mpg": {"codec": "mpeg1video"},
    "a.mpeg": {"codec": "mpeg2video", "tags": {"max_b_frames": 2}},
    "a.mkv": {},
    "a.webm": {"codec": "libvpx"},
    "live.webm": {"codec": "libvpx", "muxer": {"live": "1"}},
    "ten.mp4": {"pix_fmt": "yuv420p10le"},
    "full.mp4": {"tags": {"color_range": 2}},
    "full.webm": {"codec": "libvpx-vp9", "tags": {"color_range": 2}},
    "bt709.mp4": {"tags": {"colorspace": 1}},
    "bt2020.mkv": {"pix_fmt": "yuv420p10le", "tags": {"colorspace": 9}},
    "alpha.mov": {"codec": "png", "pix_fmt": "rgba"},
    "да 是 %d #1?.mp4": {},
}


def get_pixels(clip):
    return clip.frames.permute(0, 2, 3, 1).numpy()


def assert_close_to(clip, frames, tolerance=3.4):
    assert clip.frames.dtype == torch.uint8 and clip.frames.is_contiguous()
    assert get_pixels(clip).shape == frames.shape
    assert np.abs(get_pixels(clip) - frames.astype(float)).mean((1, 2, 3)).max() <= tolerance


def get_error_cause(path, *cut):
    with pytest.raises(InputError) as error_info:
        read_clip(path, *cut)
    message = str(error_info.value)
    assert message.startswith(str(path)) and "\n" not in message
    return message.removeprefix(str(path))


def write_wav(path, samples, rate):
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes((samples * 32767).astype("<i2").tobytes())
    return path


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_decodes_to_the_source_frames(name, tmp_path, clean, encode):
    clip = read_clip(encode(tmp_path / name, clean, **FORMATS[name]))
    assert_close_to(clip, clean)
    cast = (get_pixels(clip) - clean.astype(float)).mean((0, 1, 2))  # a wrong colour matrix shifts red by 5
    assert np.ptp(cast) < 2
    torch.testing.assert_close(clip.times, torch.arange(12) / 25)


def test_gif_keeps_its_delays(tmp_path, clean):
    first, *rest = map(Image.fromarray, clean[:4])
    first.save(tmp_path / "a.gif", save_all=True, append_images=rest, duration=[40, 80, 120, 40])
    clip = read_clip(tmp_path / "a.gif")
    assert_close_to(clip, clean[:4])
    assert clip.times.tolist() == pytest.approx([0, 0.04, 0.12, 0.24])
    (tmp_path / "b.gif").write_bytes((tmp_path / "a.gif").read_bytes()[:-3000])
    assert "truncated" in get_error_cause(tmp_path / "b.gif")


@pytest.mark.parametrize(
    ("matrix", "stored"),
    [
        ((0, 1, -1, 0), lambda x: np.rot90(x, 1, (1, 2))),  # a phone held upright: "rotate 90"
        ((0, -1, 1, 0), lambda x: np.rot90(x, -1, (1, 2))),
        ((-1, 0, 0, -1), lambda x: x[:, ::-1, ::-1]),
        ((-1, 0, 0, 1), lambda x: x[:, :, ::-1]),
    ],
)
def test_rotation_tags(matrix, stored, tmp_path, clean, encode):
    assert_close_to(read_clip(encode(tmp_path / "a.mp4", stored(clean), matrix=matrix)), clean)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_variable_rate_and_non_square_pixels(name, tmp_path, clean, encode):
    millis = np.cumsum([500, 20, 90, 33, 33, 17, 120, 40, 40, 25, 60, 30]).tolist()
    squeezed = clean.reshape(12, 64, 44, 2, 3).mean(3).astype(np.uint8)
    clip = read_clip(
        encode(tmp_path / name, squeezed, millis=millis, tags={"sample_aspect_ratio": Fraction(2)})
    )
    assert_close_to(clip, clean, 4.5)
    assert clip.times.tolist() == pytest.approx([(time - 500) / 1000 for time in millis], abs=1e-4)


@pytest.mark.parametrize("width", [65, 66, 72, 74, 87])
def test_odd_sizes_keep_their_last_column(width, tmp_path, clean, encode):
    frames = clean[:2, :63, :width]
    clip = read_clip(encode(tmp_path / "a.mkv", frames, "ffv1"))
    assert np.abs(get_pixels(clip) - frames.astype(float)).mean((0, 1, 3)).max() < 4


def test_hdr_is_mapped_to_standard_range(tmp_path, clean, encode):
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    light = ((clean[:2] / 255) ** 2.4 @ to_bt2020.T * 203 / 10000) ** 0.1593017578125
    pq = ((0.8359375 + 18.8515625 * light) / (1 + 18.6875 * light)) ** 78.84375
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": 16}
    path = encode(tmp_path / "a.mp4", (pq * 65535).astype(np.uint16), pix_fmt="yuv420p10le", tags=tags)
    assert_close_to(read_clip(path), clean[:2], 6)


def test_4k_is_read_in_bounded_chunks(tmp_path, encode):
    frames = np.broadcast_to(np.uint8([200, 120, 90]), (3, 2160, 3840, 3))
    chunks = list(
        read_chunks(
            encode(tmp_path / "a.mp4", frames, tags={"colorspace": 1}, options={"preset": "ultrafast"})
        )
    )
    assert [chunk.frames.shape for chunk in chunks] == [(1, 3, 2160, 3840)] * 3
    assert chunks[2].frames[0, :, -1, -1].tolist() == pytest.approx([200, 120, 90], abs=5)


def test_chunks_concatenate_to_the_clip(tmp_path, clean, encode):
    path = encode(tmp_path / "a.mp4", clean)
    chunks, whole = list(read_chunks(path, 0.04, chunk_bytes=5 * clean[0].size)), read_clip(path, 0.04)
    assert [len(chunk.times) for chunk in chunks] == [5, 5, 1]
    assert all(torch.cat(parts).equal(joined) for *parts, joined in zip(*chunks, whole, strict=True))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.mpg"])
def test_a_cut_is_a_slice_of_the_whole(name, tmp_path, clean, encode):
    path = encode(
        tmp_path / name,
        np.tile(clean, (8, 1, 1, 1)),
        tags={"gop_size": 10},
        **{"codec": "libx264"} | FORMATS[name],
    )
    whole, cut = read_clip(path), read_clip(path, 2.2, 2.6)
    assert cut.frames.equal(whole.frames[55:65])
    torch.testing.assert_close(cut.times, whole.times[:10])
    assert "seconds" in get_error_cause(path, 55, 65) and "seconds" in get_error_cause(path, 1, 65)
    assert "no frame" in get_error_cause(path, 0.01, 0.02) and "cannot cut" in get_error_cause(path, 2, 1)


@pytest.mark.parametrize("suffix", ["png", "JPG", "bmp"])
def test_frame_directories_are_read_in_natural_order(suffix, tmp_path, clean):
    for index, image in enumerate(clean, 1):
        Image.fromarray(image).save(tmp_path / f"{index}.{suffix}", quality=95)
    for junk in (".DS_Store", f"._1.{suffix}", "Thumbs.db", "notes.txt"):
        (tmp_path / junk).write_text("junk")
    assert_close_to(read_clip(tmp_path), clean)
    Image.fromarray(clean[0, :20, :20]).save(tmp_path / f"13.{suffix}")
    assert f"13.{suffix} is 20 and" in get_error_cause(tmp_path)


def test_stills(tmp_path, clean):
    exif, grey = Image.Exif(), clean[0, ..., 1]
    exif[0x0112] = 6
    Image.fromarray(np.rot90(clean[0])).save(tmp_path / "turned.jpg", exif=exif, quality=95)
    Image.fromarray(clean[0]).convert("RGBA").save(tmp_path / "alpha.png")
    Image.fromarray(grey).save(tmp_path / "grey.pgm")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    for name in ("turned.jpg", "alpha.png"):
        assert_close_to(read_clip(tmp_path / name), clean[:1])
    for name in ("grey.pgm", "deep.png"):
        assert_close_to(read_clip(tmp_path / name), clean[:1, ..., [1, 1, 1]], 0)


@pytest.mark.parametrize(
    "stored",
    [
        lambda x: x,
        lambda x: x.transpose(0, 3, 1, 2),
        lambda x: x / 255,
        lambda x: (x / 255 - 0.421) / 0.165,
        lambda x: ((x / 255 - 0.421) / 0.165).astype(np.float16),
        lambda x: (x / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225],
        lambda x: x / 127.5 - 1,
        lambda x: x / 255 - 0.5,
        lambda x: x.astype(np.float32),
        lambda x: x.astype(np.int64),
        lambda x: x.astype(np.uint16) * 257,
        lambda x: np.concatenate([x, x[..., :1]], -1),
    ],
)
def test_arrays(stored, tmp_path, clean):
    np.save(tmp_path / "a.npy", stored(clean))
    np.savez_compressed(tmp_path / "a.npz", data=stored(clean), fps=50)
    assert_close_to(read_clip(tmp_path / "a.npy"), clean, 0)
    assert_close_to(read_clip(tmp_path / "a.npz"), clean, 0)
    assert read_clip(tmp_path / "a.npz").times[1] == pytest.approx(0.02)


def test_normalised_arrays_that_the_range_alone_would_misread(tmp_path, clean):
    bright, grey = clean // 2 + 128, clean.mean(-1)
    np.save(tmp_path / "bright.npy", bright / 127.5 - 1)
    assert_close_to(read_clip(tmp_path / "bright.npy"), bright, 0)
    np.save(tmp_path / "grey.npy", (grey / 255 - 0.421) / 0.165)
    assert_close_to(read_clip(tmp_path / "grey.npy"), grey[..., None].repeat(3, -1), 0.5)
    np.save(tmp_path / "hue.npy", (clean - clean.mean((0, 1, 2))) / clean.std((0, 1, 2)))
    assert "before they are normalised" in get_error_cause(tmp_path / "hue.npy")


def test_avletters_mat(tmp_path, clean):
    grey = clean[..., 1]
    columns = np.stack([frame.T.ravel() for frame in grey], 1)
    scipy.io.savemat(tmp_path / "a.mat", {"vid": columns, "siz": [[64.0, 88.0, 12.0]]})
    assert_close_to(read_clip(tmp_path / "a.mat"), clean[..., [1, 1, 1]], 0)


def test_avletters_mat_matches_its_video(real_data):
    original = read_clip(real_data / "avletters-mat/A1_Anya-lips.mat")
    assert_close_to(original, get_pixels(read_clip(real_data / "avletters/Anya/A/take1.mp4")))


def test_bad_arrays(tmp_path, clean):
    cases = {
        "pickles": np.array([{}]),
        "received (12, 7)": np.zeros((12, 7)),
        "0 to 255": clean - 128.0,
        "nan": clean * np.nan,
    }
    for cause, array in cases.items():
        np.save(tmp_path / "a.npy", array)
        assert cause in get_error_cause(tmp_path / "a.npy")


@pytest.mark.parametrize("suffix", ["mp4", "mpg", "webm", "gif", "png", "npy", "npz", "mat", "txt"])
def test_empty_missing_and_foreign_files(suffix, tmp_path):
    path = tmp_path / f"a.{suffix}"
    assert "no such file" in get_error_cause(path)
    path.touch()
    assert "empty" in get_error_cause(path)
    path.write_text("not a clip at all\n" * 100)
    assert "not " in get_error_cause(path)


@pytest.mark.parametrize("name", ["a.mp4", "fast.mp4", "a.avi", "a.mpg", "a.mkv", "a.webm", "live.webm"])
def test_truncated_file_is_refused(name, tmp_path, clean, encode):
    content = encode(tmp_path / name, clean, **FORMATS[name]).read_bytes()
    for fraction in np.linspace(0.05, 0.9, 25):
        (tmp_path / name).write_bytes(content[: int(fraction * len(content))])
        assert "truncated" in get_error_cause(tmp_path / name)


def test_playlists_are_refused(tmp_path, clean, encode):
    encode(tmp_path / "real.ts", clean)
    playlists = {
        "a.mp4": "ffconcat version 1.0\nfile real.ts\n",
        "a.m3u8": "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nreal.ts\n#EXT-X-ENDLIST\n",
    }
    for name, text in playlists.items():
        (tmp_path / name).write_text(text)
        assert "not a video" in get_error_cause(tmp_path / name)


@pytest.mark.skipif(os.name == "nt", reason="Windows has neither such names nor named pipes as files")
def test_file_names_are_not_interpreted_as_protocols(tmp_path, clean, encode, monkeypatch):
    monkeypatch.chdir(tmp_path)
    encode(tmp_path / "concat:other.mp4", clean)
    assert_close_to(read_clip("concat:other.mp4"), clean)
    os.mkfifo("pipe.mp4")
    assert "pipe" in get_error_cause("pipe.mp4")


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_PIXELS", 5000), ("MAX_FRAMES", 11), ("MAX_MEMORY_BYTES", 50_000)]
)
def test_limits(limit, value, tmp_path, clean, encode, monkeypatch):
    np.save(tmp_path / "a.npy", clean)
    paths = [
        tmp_path / "a.npy",
        encode(tmp_path / "a.mp4", clean),
        encode(tmp_path / "a.mpg", clean, "mpeg1video"),
    ]
    monkeypatch.setattr(limits, limit, value)
    assert all("over the limit" in get_error_cause(path) for path in paths)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_huge_image_is_refused_from_its_header(tmp_path):
    for side in (9_000, 11_000, 60_000):
        (tmp_path / "a.pgm").write_bytes(f"P5 {side} {side} 255 ".encode() + bytes(10))
        assert "over the limit" in get_error_cause(tmp_path / "a.pgm")


def test_audio_is_resampled_to_mono(tmp_path, clean, encode):
    tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(44100) / 44100)
    path = write_wav(tmp_path / "a.mp4", np.stack([tone, tone], 1), 44100)
    assert "audio only" in get_error_cause(path)
    samples = read_audio(path)
    expected = 0.5 * torch.sin(2 * torch.pi * 440 * torch.arange(16000) / 16000)
    torch.testing.assert_close(samples[100:-100], expected[100:-100], atol=2e-3, rtol=0)
    assert read_audio(path, start=0.25, end=0.5).equal(samples[4000:8000])
    with pytest.raises(InputError, match="no audio"):
        read_audio(encode(tmp_path / "b.mp4", clean))


def test_write_video_round_trip(tmp_path, clean):
    frames = torch.tensor(clean[:, :63]).permute(0, 3, 1, 2)
    write_video(tmp_path / "new/a.mp4", frames.split(5), 30000 / 1001)
    clip = read_clip(tmp_path / "new/a.mp4")
    assert_close_to(clip, clean[:, [*range(63), 62]], 3.6)
    assert clip.times[-1] == pytest.approx(11 * 1001 / 30000)
    with pytest.raises(InputError, match="uint8"):
        write_video(tmp_path / "new/a.mp4", frames.float())
    assert read_clip(tmp_path / "new/a.mp4").frames.equal(clip.frames)


def test_write_video_replaces_a_recording_only_with_overwrite(tmp_path, clean, encode):
    path, frames = encode(tmp_path / "a.mp4", clean), torch.zeros(3, 3, 16, 16, dtype=torch.uint8)
    with pytest.raises(InputError, match="overwrite"):
        write_video(path, frames)
    assert len(read_clip(path).times) == 12
    write_video(path, frames, overwrite=True)
    assert len(read_clip(path).times) == 3


def test_face_crops_of_different_sizes_are_resized_to_the_first(tmp_path, clean):
    for index, image in enumerate(clean):
        Image.fromarray(image).resize((88 + 4 * index, 64 + 3 * index)).save(tmp_path / f"{index}.png")
    assert_close_to(read_clip(tmp_path), clean)
    assert read_clip(tmp_path, 0.2).frames.equal(read_clip(tmp_path).frames[5:])


def test_tight_lip_crops_are_padded_and_not_stretched(tmp_path, clean):
    for index, height in enumerate((12, 40, 20)):
        Image.fromarray(clean[0, 20 : 20 + height]).save(tmp_path / f"{index}.png")
    frames = get_pixels(read_clip(tmp_path))
    assert frames.shape == (3, 40, 88, 3) and (frames[0, 14:26] == clean[0, 20:32]).all()
    assert (frames[0, :14] == clean[0, 20]).all()


def test_concurrent_reads_match_serial_reads(tmp_path, clean, encode):
    paths = [encode(tmp_path / f"{width}.mp4", clean[:, :, :width]) for width in (64, 72, 88)] * 8
    with ThreadPoolExecutor(4) as pool:
        clips = list(pool.map(read_clip, paths))
    assert all(clip.frames.equal(read_clip(path).frames) for clip, path in zip(clips, paths, strict=True))


def test_digest_follows_content_and_cut(tmp_path):
    def compute_digest(name, content, *cut):
        (tmp_path / name).write_bytes(content)
        return compute_clip_digest(Entry(tmp_path / name, name, name, *cut))

    assert (
        compute_digest("a.mp4", b"1")
        == compute_digest("b.mp4", b"1")
        == compute_digest("b.mp4", b"1", 0, None)
    )
    assert len({compute_digest("a.mp4", *case) for case in ([b"1"], [b"2"], [b"1", 0, 1], [b"1", 1, 2])}) == 4


def test_non_utf8_metadata_is_ignored(tmp_path):
    write_video(tmp_path / "a.mp4", torch.zeros(3, 3, 16, 16, dtype=torch.uint8))
    content = (tmp_path / "a.mp4").read_bytes()
    assert b"VideoHandler" in content
    (tmp_path / "b.mp4").write_bytes(content.replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert len(read_clip(tmp_path / "b.mp4").frames) == 3


@pytest.mark.parametrize("bits", [10, 12, 16])
def test_arrays_of_more_than_eight_bits(bits, tmp_path):
    levels = np.random.default_rng(0).integers(20, 220, (4, 16, 16))
    np.save(tmp_path / "a.npy", (levels << (bits - 8)).astype(np.uint16))
    assert abs(read_clip(tmp_path / "a.npy").frames[:, 0].numpy() - levels).max() <= 1
