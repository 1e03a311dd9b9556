"""`lipspline crop` and `MouthCropper`, from file to file."""

import pickle
import shutil
import wave
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from lipspline import InputError, MouthCropper, crop_videos
from lipspline.data.corpus import list_corpus, list_sentences
from lipspline.data.dataset import ClipDataset, clip_loader
from lipspline.data.media.encoding import write_video
from lipspline.data.render import render_corpus
from lipspline.data.transforms import augmentation, centre_crop
from lipspline.data.video import read_audio, read_clip
from lipspline.errors import BadClipsError
from lipspline.pipeline import sources
from lipspline.pipeline.cropping import run, tracking_pass

RATE = 16000


@pytest.fixture(scope="module")
def mouth():
    """30 frames, and their contours."""
    rendered = render_corpus(speakers=1, words=1, takes=1)
    return rendered.video[0], rendered.contours[0]


@pytest.fixture(scope="module")
def cropper():
    return MouthCropper(framing="crop")


@pytest.fixture
def clips(tmp_path, mouth):
    """At 30 frames/s. One has a click at 0.5 s, and audio that ends early."""
    click = np.zeros(RATE * 3 // 4, np.float32)
    click[RATE // 2 : RATE // 2 + 8] = 0.9
    write_video(tmp_path / "in/anna/a.mov", mouth[0], 30, [click])
    write_video(tmp_path / "in/ben/deep/b.mp4", mouth[0], 30)
    (tmp_path / "in/anna/a.txt").write_text("Text: HELLO\n")
    (tmp_path / "in/anna/participants.txt").write_text("Not a transcript, so never copied\n")
    return tmp_path / "in"


def get_modification_times(directory):
    return {
        path.relative_to(directory).as_posix(): path.stat().st_mtime_ns for path in directory.rglob("*.*")
    }


def test_the_tree_is_mirrored_with_synchronised_audio(cli, clips, tmp_path):
    assert "Cropped 2 clips" in cli("crop", clips, "-o", "out").out
    out = tmp_path / "out"
    assert set(get_modification_times(out)) == {"anna/a.mp4", "anna/a.wav", "anna/a.txt", "ben/deep/b.mp4"}
    frames, times = read_clip(out / "anna/a.mp4")
    assert frames.shape == (25, 3, 96, 96) and times[-1] == pytest.approx(0.96)
    for name in ("a.mp4", "a.wav"):
        assert abs(int(read_audio(out / "anna" / name).abs().argmax()) - RATE // 2) < 16
    with wave.open(str(out / "anna/a.wav")) as audio:
        assert audio.getparams()[:4] == (1, 2, RATE, RATE)


def test_size_rate_and_contours(cli, clips, tmp_path, mouth):
    cli("crop", clips / "anna/a.mov", "-o", "out/word", "--size", 64, "--fps", 30, "--contours")
    assert read_clip(tmp_path / "out/word/a.mp4").frames.shape == (30, 3, 64, 64)
    saved = np.load(tmp_path / "out/word/a.contours.npz")
    corner_vector = saved["contours"][:, 7] - saved["contours"][:, 0]
    assert (
        np.median(corner_vector[:, 0]) == pytest.approx(30, rel=0.03)
        and abs(corner_vector[:, 1].mean()) < 0.5
    )
    assert abs(saved["contours"][:, 14:].mean((0, 1)) - 31.5).max() < 0.5
    in_frame = saved["contours"] @ saved["maps"][:, :, :2].transpose(0, 2, 1) + saved["maps"][:, None, :, 2]
    assert np.linalg.norm(in_frame - mouth[1].numpy(), axis=-1).mean() < 2.5
    assert [entry.path.name for entry in list_corpus(tmp_path / "out")] == ["a.mp4"]


def test_a_second_run_does_only_what_is_missing_or_changed(clips, cropper, mouth):
    def find_new_crops(cropper=cropper):
        return [crop.path.name for crop in crop_videos(clips, out, cropper).crops if crop.tracked]

    out = clips / "crops"  # inside the input, and yet no input
    assert find_new_crops() == ["a.mp4", "b.mp4"]
    before = get_modification_times(out)
    assert find_new_crops() == [] and get_modification_times(out) == before
    (out / "anna/a.wav").unlink()
    assert find_new_crops() == ["a.mp4"]
    write_video(clips / "ben/deep/b.mp4", mouth[0][:20])
    assert find_new_crops() == ["b.mp4"]
    assert find_new_crops(MouthCropper(48, framing="crop")) == ["a.mp4", "b.mp4"]


def test_inputs_and_foreign_files_are_not_replaced(clips, cropper, tmp_path):
    shutil.copytree(clips, tmp_path / "other")
    (tmp_path / "other/anna/a.wav").write_text("mine")
    (tmp_path / "other/anna/a.txt").write_text("mine")
    (tmp_path / "link").symlink_to(clips)
    before = get_modification_times(tmp_path)
    for source, output in [(clips, clips), (clips, "link"), (clips / "ben/deep/b.mp4", "link/ben/deep")]:
        with pytest.raises(InputError, match="one of the inputs"):
            crop_videos(source, tmp_path / output, cropper)
    with pytest.raises(InputError, match=r"a\.wav: exists.*--overwrite"):
        crop_videos(clips, tmp_path / "other", cropper)
    assert get_modification_times(tmp_path) == before


def test_bad_clips_are_reported_and_other_clips_are_cropped(cli, clips, tmp_path):
    (clips / "broken.mp4").write_text("x")
    write_video(clips / "blank.mp4", torch.zeros(5, 3, 64, 64, dtype=torch.uint8))
    shutil.copy(clips / "ben/deep/b.mp4", clips / "ben/deep/b.m4v")
    errors = cli("crop", clips, "-o", "out", "--framing", "crop", code=1).error_lines
    assert len(errors) == 2 and "no mouth" in errors[0] and "broken.mp4" in errors[1]
    assert set(get_modification_times(tmp_path / "out/ben/deep")) == {"b.mp4.mp4", "b.m4v.mp4"}
    result = cli("crop", clips, "-o", "out", "--framing", "crop", "--skip-bad", "--json").json
    assert len(result["crops"]) == 3 and result["skipped"] == errors


def test_manifest_is_rewritten_for_the_crops(clips, cropper, tmp_path):
    rows = "anna/a.mov,=go home,0.1,0.5,train\nanna/a.mov,stay,0.5,0.9,test\nben/deep/b.mp4,no,,,test\n"
    (clips / "m.csv").write_text("path,text,start,end,split\n" + rows)
    assert len(crop_videos(clips / "m.csv", tmp_path / "out", cropper).crops) == 2
    assert [(e.path, e.text, e.end, e.split) for e in list_sentences(tmp_path / "out/m.csv")] == [
        (tmp_path / "out/anna/a.mp4", "=go home", 0.5, "train"),
        (tmp_path / "out/anna/a.mp4", "stay", 0.9, "test"),
        (tmp_path / "out/ben/deep/b.mp4", "no", None, "test"),
    ]


def test_crop_does_not_replace_that_of_another_source(clips, cropper, tmp_path):
    shutil.copy(clips / "anna/a.mov", clips / "anna/b.mp4")
    out = tmp_path / "out"
    crop_videos(clips / "ben/deep/b.mp4", out, cropper)
    before = get_modification_times(out)
    with pytest.raises(InputError, match=r"b\.mp4: exists.*--overwrite"):
        crop_videos(clips / "anna", out, cropper, skip_bad=True)
    assert get_modification_times(out) == before
    assert crop_videos(clips / "anna/b.mp4", out, cropper, overwrite=True).crops[0].tracked


def test_rerun_keeps_edits_foreign_contours_and_a_complete_manifest(clips, cropper, tmp_path):
    (clips / "m.csv").write_text("path,word\nanna/a.mov,yes\nben/deep/b.mp4,no\n")
    out = tmp_path / "out"
    (out / "anna").mkdir(parents=True)
    (out / "anna/a.contours.npz").write_text("foreign")
    crop_videos(clips / "m.csv", out, cropper)
    assert (out / "anna/a.contours.npz").read_text() == "foreign"
    manifest = (out / "m.csv").read_bytes()

    with pytest.raises(InputError, match="no such file"):
        crop_videos([clips / "m.csv", clips / "typo.mp4"], out, cropper, skip_bad=True)
    (clips / "ben/deep/b.mp4").write_text("damaged")
    with pytest.raises(BadClipsError, match=r"m\.csv: .*incomplete"):
        crop_videos(clips / "m.csv", out, cropper)
    assert (out / "m.csv").read_bytes() == manifest

    (out / "m.csv").write_bytes(manifest.replace(b"yes", b"yeah"))
    with pytest.raises(InputError, match=r"m\.csv: exists.*--overwrite"):
        crop_videos(clips / "m.csv", out, cropper)
    assert b"yeah" in (out / "m.csv").read_bytes()


def test_copied_output_tree_resumes(clips, cropper, tmp_path):
    crop_videos(clips, tmp_path / "out", cropper)
    shutil.copytree(tmp_path / "out", tmp_path / "copy", copy_function=shutil.copy)
    assert [crop.tracked for crop in crop_videos(clips, tmp_path / "copy", cropper).crops] == [None, None]


def test_audio_is_kept_from_a_file_with_no_suffix(clips, cropper, tmp_path):
    crop_videos(shutil.copy(clips / "anna/a.mov", tmp_path / "take"), tmp_path / "out", cropper)
    assert read_audio(tmp_path / "out/take.wav").abs().max() > 0.1


def test_cuts_of_a_file_over_the_frame_limit_are_cropped_separately(clips, cropper, tmp_path, monkeypatch):
    monkeypatch.setattr("lipspline.data.storage.limits.MAX_FRAMES", 20)
    (clips / "m.csv").write_text("path,word,start,end\nanna/a.mov,no,0,0.4\nanna/a.mov,yes,0.4,0.8\n")
    crop_videos(clips / "m.csv", tmp_path / "out", cropper)
    no, yes = list_corpus(tmp_path / "out/m.csv")
    assert (yes.path.name, yes.word, yes.start, yes.end) == ("a_0.400-0.800.mp4", "yes", None, None)
    assert len(read_clip(no.path).frames) == len(read_clip(yes.path).frames) == 10
    assert abs(int(read_audio(yes.path.with_suffix(".wav")).abs().argmax()) - RATE // 10) < 16


def test_the_work_is_shared_between_cores(rendered_corpus, cropper, tmp_path, monkeypatch, request):
    alone = crop_videos(rendered_corpus / "s1/one", tmp_path / "alone", cropper).crops
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    monkeypatch.setattr("lipspline.parallel.runner.get_core_count", lambda: 2)
    monkeypatch.setattr(run, "_MIN_CLIPS_PER_WORKER", 1)
    shared = crop_videos(rendered_corpus / "s1/one", tmp_path / "shared", cropper).crops
    for one, other in zip(alone, shared, strict=True):
        difference = read_clip(one.path).frames.float() - read_clip(other.path).frames
        assert one.source == other.source and difference.abs().mean() < 1.5


def test_lost_frames_are_bridged(mouth):
    cropper, hidden = MouthCropper(contours=True, framing="crop"), mouth[0].clone()
    hidden[12:18] = 0
    whole, bridged = cropper(mouth[0]), cropper(hidden)
    assert bridged.contours[:, 0, 0].isnan().nonzero()[:, 0].tolist() == list(range(12, 18))
    centre = torch.tensor([47.5, 47.5, 1])
    assert ((bridged.maps - whole.maps) @ centre).norm(dim=1).max() < 3


def test_a_long_recording_is_cut_in_a_second_pass(clips, cropper, monkeypatch):
    whole = cropper(clips / "anna/a.mov")
    monkeypatch.setattr(tracking_pass, "_MAX_CACHED_PIXELS", 0)
    monkeypatch.setattr(sources, "CHUNK_FRAMES", 6)
    ((_, plan),) = cropper.iter_plans(list_corpus(clips / "anna/a.mov"))
    assert plan.tracking.regions is None
    assert (torch.cat(list(plan.iter_crops())).float() - whole.frames).abs().mean() < 3


@pytest.mark.parametrize("matrix", [None, (0, 1, -1, 0)], ids=["upright", "turned"])
def test_the_kept_parts_of_large_frames_give_the_crops_of_a_second_pass(real_data, tmp_path, encode, matrix):
    frames = read_clip(real_data / "grid-sentences/bbaf2n.mpg").frames[25:45]
    images = F.interpolate(frames, (720, 900), mode="bilinear").permute(0, 2, 3, 1).numpy()
    stored = np.rot90(images, 1, (1, 2)) if matrix else images
    path = encode(tmp_path / "large.mp4", stored, matrix=matrix, options={"preset": "ultrafast"})
    ((_, plan),) = MouthCropper().iter_plans(list_corpus(path))
    assert (
        plan.is_cached
        and 10 * sum(region.frames.pixel_count for region in plan.tracking.regions) < 20 * 720 * 900
    )
    from_cache = torch.cat(list(plan.iter_crops()))
    assert not plan.tracking.regions[0].covers(
        plan.transforms._replace(step=2 * plan.transforms.step), plan.size
    )
    plan.is_cached = False
    assert (from_cache.float() - torch.cat(list(plan.iter_crops()))).abs().mean() < 1.5


def test_the_dataset_crops_on_the_fly_and_augments_whole_clips(clips, cropper):
    plain = ClipDataset(clips / "anna", RATE, centre_crop(), crop=pickle.loads(pickle.dumps(cropper)))
    batch = next(iter(clip_loader(plain, 1)))
    assert batch.video[0].equal(cropper(clips / "anna/a.mov").frames[..., 4:92, 4:92])
    still = batch.video[0, :1].expand(5, -1, -1, -1)
    draws = [augmentation(80)(still) for _ in range(2)]
    assert draws[0].shape == (5, 3, 80, 80) and (draws[0] == draws[0][0]).all() and not torch.equal(*draws)


@pytest.mark.parametrize("options", [{"size": 95}, {"size": 0}, {"fps": float("nan")}, {"mouth_width": 200}])
def test_bad_settings(options):
    with pytest.raises(InputError, match="expected"):
        MouthCropper(**options)


def test_a_real_face_gives_one_crop_however_it_is_filmed(real_data):
    frames = read_clip(real_data / "grid-sentences/bbaf2n.mpg").frames[25:50]
    cropper = MouthCropper(contours=True)
    plain = cropper(frames)
    scale = plain.maps[:, :, 0].norm(dim=1)
    widths = (plain.contours[:, 7] - plain.contours[:, 0]).norm(dim=1)
    assert 38 < widths.nanmedian() < 52 and scale.max() / scale.min() < 1.03

    cos, sin = np.cos(0.25), np.sin(0.25)
    turn = torch.tensor([[cos, -sin * 0.8, 0], [sin / 0.8, cos, 0]]).float().expand(25, 2, 3)
    grid = F.affine_grid(turn, (25, 3, 576, 720), align_corners=False)
    turned = cropper(F.grid_sample(frames.float(), grid, align_corners=False).round().byte())
    assert (turned.frames.float() - plain.frames).abs().mean() < 5


def test_loader_worker_uses_the_cpu_and_frees_none_of_its_parents_networks(mouth, monkeypatch):
    cropper = MouthCropper(framing="crop", device="cpu")
    parent = cropper._extractors.pop("cpu")
    cropper.device, cropper._extractors = "cuda", {"cuda": parent}
    monkeypatch.setattr("lipspline.pipeline.cropping.cropper.get_worker_info", object)
    assert cropper(mouth[0]).frames.shape == (30, 3, 96, 96)
    assert cropper._extractors["cuda"] is parent and not pickle.loads(pickle.dumps(cropper))._extractors
