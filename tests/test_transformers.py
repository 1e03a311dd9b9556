"""The public modules as members of a transformers model, and on the meta device."""

from functools import partial

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from torch.utils.data import default_collate

import lipspline
from lipspline import VisualFrontend
from lipspline.data.dataset import ClipDataset, collate
from lipspline.data.render import render_corpus
from lipspline.encoder import LipEncoder

transformers = pytest.importorskip("transformers")

CONSTRUCTORS = {
    "FCMS": lipspline.FCMS,
    "ActiveShapeModel": lipspline.ActiveShapeModel,
    "LipTracker": lipspline.LipTracker,
    "LipFeatures": lipspline.LipFeatures,
    "LipEncoder": partial(LipEncoder, ["a", "b"]),
    "VisualFrontend": partial(VisualFrontend.preset, "auto_avsr", out_dim=8),
    "VisualFrontend-causal": partial(VisualFrontend, 8, causal=True),
    "VisualFrontend-encoder": lambda: VisualFrontend(8, encoder=make_frozen_encoder()),
    "VisualFrontend-wang2008": partial(VisualFrontend, 8, "wang2008", train_tracker=True),
    "VisualFrontend-luettin1996": partial(VisualFrontend, 8, "luettin1996"),
}
CLASSIFIER_NAMES = [name for name in lipspline.__all__ if name.endswith("Classifier")]


def construct_seeded(construct):
    torch.manual_seed(0)
    return construct()


def make_frozen_encoder():
    with torch.device("cpu"):
        return LipEncoder(lipspline.LipFeatures().feature_names).requires_grad_(False)


class HostConfig(transformers.PreTrainedConfig):
    model_type = "lipspline-host"


class HostModel(transformers.PreTrainedModel):
    config_class = HostConfig

    def __init__(self, config, construct=torch.nn.Identity):
        super().__init__(config)
        self.output = torch.nn.Linear(8, 2)
        self.member = construct_seeded(construct)
        self.post_init()


@pytest.fixture(scope="module")
def video():
    return render_corpus(speakers=1, words=2, takes=1, frames=4, size=(40, 48)).video / 255


def get_tensors(module):
    return dict(module.named_parameters()) | dict(module.named_buffers())


def assert_same_module(actual, expected):
    actual, expected = get_tensors(actual), get_tensors(expected)
    assert_close(actual, expected, atol=0, rtol=0)
    assert all(actual[name].requires_grad == tensor.requires_grad for name, tensor in expected.items())


@pytest.mark.parametrize("name", CONSTRUCTORS)
def test_post_init_keeps_the_constructors_values(name):
    assert_same_module(
        HostModel(HostConfig(), CONSTRUCTORS[name]).member, construct_seeded(CONSTRUCTORS[name])
    )


@pytest.mark.parametrize("name", CONSTRUCTORS)
def test_from_pretrained_restores_values_and_frozen_parameters(name, video, tmp_path):
    model = HostModel(HostConfig(), CONSTRUCTORS[name])
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.01)
    model.save_pretrained(tmp_path)
    loaded = HostModel.from_pretrained(tmp_path, CONSTRUCTORS[name])
    assert_same_module(loaded, model)
    encoder_inputs = torch.rand(1, 4, 2), torch.arange(4)[None] / 25, torch.ones(1, 4)
    inputs = {"ActiveShapeModel": [video[:, :, 0]], "LipEncoder": encoder_inputs}.get(name, [video])
    assert_close(loaded.member(*inputs), model.member(*inputs))


@pytest.mark.parametrize("name", CONSTRUCTORS)
def test_checkpoint_without_the_member_leaves_the_shipped_weights(name, tmp_path):
    HostModel(HostConfig()).save_pretrained(tmp_path)
    assert_same_module(
        HostModel.from_pretrained(tmp_path, CONSTRUCTORS[name]).member, construct_seeded(CONSTRUCTORS[name])
    )


def test_from_pretrained_in_bfloat16(video, tmp_path):
    model = HostModel(HostConfig(), partial(VisualFrontend, 8))
    model.save_pretrained(tmp_path)
    loaded = HostModel.from_pretrained(tmp_path, partial(VisualFrontend, 8), dtype=torch.bfloat16)
    actual, expected = (host.output(host.member(video)) for host in (loaded, model))
    assert actual.dtype == torch.bfloat16
    assert (actual - expected).norm() < 0.2 * expected.norm()


@pytest.mark.parametrize("name", CLASSIFIER_NAMES)
def test_from_pretrained_restores_a_classifier_from_its_layout(name, tmp_path):
    classifier_type, features = getattr(lipspline, name), torch.randn(12, 9, 3)
    classifier = classifier_type().fit(features, torch.arange(12) % 3).make_trainable()
    HostModel(HostConfig(layout=classifier.get_layout()), lambda: classifier).save_pretrained(tmp_path)
    layout = HostConfig.from_pretrained(tmp_path).layout
    loaded = HostModel.from_pretrained(tmp_path, lambda: classifier_type().allocate(layout).make_trainable())
    assert_same_module(loaded.member, classifier)
    assert_close(loaded.member(features), classifier(features))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("name", CONSTRUCTORS)
def test_module_built_on_meta_loads_a_state_dict(name, assign):
    expected = CONSTRUCTORS[name]()
    with torch.device("meta"):
        actual = CONSTRUCTORS[name]()
    assert all(tensor.is_meta for tensor in get_tensors(actual).values())
    (actual if assign else actual.to_empty(device="cpu")).load_state_dict(
        expected.state_dict(), assign=assign
    )
    assert_same_module(actual, expected)


def test_lips_can_be_indexed_collated_moved_and_loaded(video, tmp_path):
    frontend = VisualFrontend(8)
    output, lips = frontend(video, return_lips=True)
    assert_close(frontend.embed(lips[[1]]), output[[1]])
    assert_close(default_collate([lips[0, :], lips[1, :]]), lips)
    assert [field.dtype for field in lips.to("cpu", torch.float64)] == 4 * [torch.float64]
    torch.save(lips, tmp_path / "lips.pt")
    assert_close(torch.load(tmp_path / "lips.pt", weights_only=True), lips)


def test_trainer_updates_the_front_end_and_keeps_the_tracker(rendered_corpus, tmp_path):
    pytest.importorskip("accelerate")

    class Recogniser(HostModel):
        def forward(self, video, lengths, labels, **_):
            return {"loss": cross_entropy(self.output(self.member(video, lengths).amax(1)), labels % 2)}

    model, initial = (Recogniser(HostConfig(), partial(VisualFrontend, 8)) for _ in range(2))
    options = {"max_steps": 2, "per_device_train_batch_size": 2, "use_cpu": True, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(tmp_path, remove_unused_columns=False, **options)
    transformers.Trainer(model, arguments, collate, ClipDataset(rendered_corpus)).train()
    assert_same_module(model.member.lips.tracker, initial.member.lips.tracker)
    assert not torch.equal(model.member.project.weight, initial.member.project.weight)
