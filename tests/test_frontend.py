"""`VisualFrontend`: its conventions, its padding, and where its gradients go."""

import pytest
import torch
from torch.nn.functional import cross_entropy, pad
from torch.testing import assert_close

from lipspline import InputError, LipFeatures, VisualFrontend, WarpedSplineClassifier
from lipspline.data.render import render_corpus
from lipspline.data.video import read_clip
from lipspline.encoder import LipEncoder

LENGTHS = torch.tensor([8, 5])
TOLERANCES = {"atol": 2e-3, "rtol": 1e-3}


@pytest.fixture(scope="module")
def video():
    return render_corpus(speakers=1, words=2, takes=1, frames=8, size=(88, 88)).video


def copy_weights(frontend, **options):
    """A front end with the same weights and other conventions."""
    other = VisualFrontend(frontend.out_dim, **options)
    other.load_state_dict(frontend.state_dict())
    return other


def zero_padding(video):
    return video * (torch.arange(8) < LENGTHS[:, None])[..., None, None, None]


@pytest.mark.parametrize("recipe", ["default", "wang2008", "luettin1996"])
@pytest.mark.parametrize("channels", [1, 3])
def test_each_valid_frame_gets_a_vector(video, recipe, channels, device):
    output = VisualFrontend(24, recipe).to(device)(video[:, :, :channels].to(device), LENGTHS)
    assert output.shape == (2, 8, 24)
    assert output.any(2).sum(1).tolist() == LENGTHS.tolist()


@pytest.mark.parametrize(
    ("mean", "std"), [(0, 1), (0, 1 / 255), (0.421, 0.165), ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
)
def test_stated_normalisations_agree_with_uint8(video, mean, std):
    frontend = VisualFrontend(16, mean=mean, std=std)
    normalised = (video / 255 - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(std).view(-1, 1, 1)
    assert_close(frontend(normalised), copy_weights(frontend)(video), **TOLERANCES)
    assert_close(frontend(video), copy_weights(frontend)(video))


def test_auto_avsr_preset_infers_padding_from_zero_frames(video):
    frontend, grey = VisualFrontend.preset("auto_avsr"), video[:, :, 1:2]
    output = frontend(zero_padding((grey / 255 - 0.421) / 0.165))
    assert output.shape == (2, 8, 512)
    assert_close(output, copy_weights(frontend)(grey, LENGTHS), **TOLERANCES)


def test_av_hubert_preset_is_channels_first_and_accepts_masks(video):
    frontend, grey = VisualFrontend.preset("av_hubert"), video[:, :, 1:2]
    expected = copy_weights(frontend)(grey, LENGTHS).mT
    normalised = (grey / 255 - 0.421) / 0.165
    assert expected.shape == (2, frontend.backend_out, 8)
    assert_close(frontend(zero_padding(normalised).transpose(1, 2)), expected, **TOLERANCES)
    mask = torch.arange(8) >= LENGTHS[:, None]
    assert_close(frontend(normalised.transpose(1, 2), padding_mask=mask), expected, **TOLERANCES)
    assert_close(frontend(normalised.transpose(1, 2), attention_mask=(~mask).long()), expected, **TOLERANCES)


def test_only_zero_frames_at_the_end_are_padding(video):
    frontend, video = VisualFrontend(16), zero_padding(video)
    video[:, [0, 3]] = 0
    assert_close(frontend(video), frontend(video, LENGTHS))
    assert frontend(video, torch.tensor([8, 8])).any(2).all()
    assert not frontend(0 * video).any()


def test_uint8_output_is_invariant_to_padding_values(video):
    frontend = VisualFrontend(16)
    garbage, black = (frontend(pad(video, [0] * 7 + [3], value=value), LENGTHS) for value in (200, 0))
    assert torch.equal(garbage, black)
    assert_close(garbage[:, :8], frontend(video, LENGTHS), atol=1e-3, rtol=0)  # other sizes round otherwise


def test_masked_frame_barely_affects_distant_frames():
    video = render_corpus(speakers=1, words=1, takes=1).video
    frontend, masked = VisualFrontend(), video.index_fill(1, torch.tensor([25, 26]), 0)
    expected, actual = frontend(video)[0], frontend(masked)[0]
    assert (actual - expected)[:20].norm() < 0.2 * expected[:20].norm()
    assert actual[25:27].norm() < expected[25:27].norm()


def test_returned_lips_equal_lip_features(video):
    frontend = VisualFrontend.preset("av_hubert", out_dim=16)
    output, lips = frontend(video.transpose(1, 2), LENGTHS, return_lips=True)
    assert_close(output, frontend(video.transpose(1, 2), LENGTHS))
    assert_close(lips, LipFeatures()(video, LENGTHS))
    assert lips.features.shape[2] == len(frontend.feature_names)


@pytest.mark.parametrize("causal", [False, True])
def test_whole_faces_give_near_zero_output_and_warning(real_data, causal):
    frontend = VisualFrontend(64, causal=causal)
    torch.nn.init.ones_(frontend.mix.bias)  # as training may leave it
    paths = sorted((real_data / "grid-sentences").glob("*.mpg"))[:4]
    faces = torch.stack([read_clip(path)[0][20:28] for path in paths])
    with pytest.warns(UserWarning, match="found no lips.*lipspline crop"):
        assert frontend(faces).abs().max() < 0.05


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("causal", [False, True])
def test_resting_mouth_is_not_amplified(causal):
    speech = render_corpus(speakers=1, words=1, takes=1).video / 255
    resting = speech[:, :1] + 0.01 * torch.randn_like(speech)
    frontend = VisualFrontend(64, causal=causal)
    assert frontend(resting).std(1).mean() < 0.15 * frontend(speech).std(1).mean()


@pytest.mark.parametrize("causal", [False, True])
def test_embed_reproduces_forward(video, causal):
    frontend = VisualFrontend.preset("av_hubert", out_dim=16, causal=causal)
    output, lips = frontend(video.transpose(1, 2), LENGTHS, return_lips=True)
    assert_close(frontend.embed(lips, LENGTHS), output)
    assert_close(frontend.embed(lips), output)


@torch.no_grad()
@pytest.mark.parametrize(
    ("recipe", "sizes"),
    [("default", [1, 1, 2, 40, 3, 38, 1, 4]), ("wang2008", [2, 5, 1, 4]), ("luettin1996", [2, 5, 1, 4])],
)
def test_chunked_output_equals_whole_clip_output(recipe, sizes):
    video = render_corpus(speakers=1, words=2, takes=1, frames=sum(sizes), size=(40, 48)).video.double() / 255
    video[0, 6] = 0  # a lost frame, at the end of a chunk or inside it
    video[1, -3:] = 0  # a stream that ends early
    frontend = VisualFrontend(16, recipe, causal=True).double()
    outputs, state = [], None
    for chunk in video.split(sizes, 1):
        buffer = chunk.clone()
        output, state = frontend.step(buffer, state)
        buffer.zero_()
        outputs.append(output)
    assert_close(torch.cat(outputs, 1), frontend(video))


@torch.no_grad()
def test_causal_output_ignores_later_frames_and_state_is_bounded(video):
    frontend, pixels = VisualFrontend(16, causal=True).double(), video.double() / 255
    assert_close(frontend(pixels)[:, :4], frontend(pixels[:, :4]))
    chunk, state, sizes = pixels[:1, :1, :, ::2, ::2].expand(-1, 90, -1, -1, -1), None, []
    for _ in range(2):
        state = frontend.step(chunk, state)[1]
        sizes.append([field.shape for field in (*state.tracker, *state.lips, state.valid_mask)])
    assert sizes[0] == sizes[1]


def test_encoder_is_frozen_changes_the_output_and_ignores_padding(video, tmp_path):
    LipEncoder(LipFeatures().feature_names).save(tmp_path / "encoder.safetensors")
    frontend = VisualFrontend(16, encoder=tmp_path / "encoder.safetensors")
    assert not any(parameter.requires_grad for parameter in frontend.encoder.parameters())
    output, lips = frontend(video, LENGTHS, return_lips=True)
    assert_close(frontend(video[1:, :5]), output[1:, :5], **TOLERANCES)
    frontend.encoder.output.weight.neg_()
    assert not torch.allclose(frontend.embed(lips, LENGTHS), output, **TOLERANCES)


def step_twice(first, second):
    frontend = VisualFrontend(causal=True)
    frontend.step(second, frontend.step(first)[1])


@pytest.mark.parametrize("recipe", ["default", "wang2008", "luettin1996"])
@pytest.mark.parametrize("train_tracker", [False, True])
def test_gradients_reach_pixels_and_trainable_parameters(video, recipe, train_tracker, device):
    frontend = VisualFrontend(16, recipe, train_tracker=train_tracker).to(device)
    pixels = (video[:1, :4].to(device) / 255).requires_grad_()
    frontend(pixels).sin().sum().backward()
    assert pixels.grad.flatten(2).any(2).all()
    trained_names = {
        name for name, value in frontend.named_parameters() if value.grad is not None and value.grad.any()
    }
    assert trained_names == {name for name, value in frontend.named_parameters() if value.requires_grad}
    assert any(name.startswith("lips.tracker") for name in trained_names) == train_tracker
    if recipe == "wang2008":
        names = "fcms.log_settings", "region_fit.log_settings", "region_fit.points.modes"
        assert {f"lips.measure.{field}" for field in names} <= trained_names


def test_episodic_training_through_em_lowers_the_loss():
    video = render_corpus(speakers=3, words=3, takes=1, frames=10, size=(40, 48)).video
    frontend, labels = VisualFrontend(8), torch.arange(9) % 3
    optimiser, losses = torch.optim.Adam(frontend.parameters(), 1e-3), []
    for _ in range(6):
        features = frontend(video)
        losses.append(
            cross_entropy(WarpedSplineClassifier().fit(features[:6], labels[:6])(features[6:]), labels[6:])
        )
        optimiser.zero_grad()
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: VisualFrontend(0), "out_dim: expected"),
        (lambda _: VisualFrontend(std=0), "std: expected 1 or 3 numbers above 0"),
        (lambda _: VisualFrontend(mean=(0, 1)), "mean: expected 1 or 3"),
        (lambda _: VisualFrontend.preset("avsr"), "choose from auto_avsr, av_hubert"),
        (lambda x: VisualFrontend()(x.transpose(1, 2)), r"expected shape \(B, T, 1 or 3, H, W\)"),
        (lambda x: VisualFrontend.preset("av_hubert")(x), r"\(B, 1 or 3, T, H, W\), received \(2, 8, 3"),
        (lambda x: VisualFrontend()(x.long()), "expected uint8, or float"),
        (lambda x: VisualFrontend(mean=(0, 0, 0))(x[:, :, :1] / 255), "for 3 channels"),
        (lambda x: VisualFrontend()(x, LENGTHS[:1]), r"lengths: expected shape \(2,\)"),
        (lambda x: VisualFrontend()(x, padding_mask=LENGTHS), "padding_mask: expected shape"),
        (lambda x: VisualFrontend()(x, LENGTHS, padding_mask=torch.zeros(2, 8)), "at most one of"),
        (lambda x: VisualFrontend()(x, padding_mask=torch.ones(2, 8).long()), "as attention_mask"),
        (lambda _: VisualFrontend(encoder=LipEncoder(["width"])), "features of the recipe default"),
        (lambda _: VisualFrontend(encoder=LipEncoder(["width"]), causal=True), "reads later frames"),
        (lambda x: VisualFrontend().step(x), "causal=True"),
        (lambda x: step_twice(x, x[:1]), "expected 2 streams .* received 1 streams"),
        (lambda x: VisualFrontend().embed(LipFeatures("wang2008")(x)), "lips.features: expected shape"),
    ],
)
def test_invalid_arguments_raise_named_errors(video, call, message):
    with pytest.raises(InputError, match=message):
        call(video)
