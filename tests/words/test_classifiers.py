"""Behaviour that all the classifiers share."""

import copy
import json

import pytest
import safetensors.torch
import torch
from torch.nn.functional import cross_entropy, pad
from torch.testing import assert_close

from lipspline.errors import InputError
from lipspline.words.classifier import LOG_ZERO
from lipspline.words.registry import CLASSIFIERS, make_classifier
from lipspline.words.training import Training, gather_members, make_inner_folds


@pytest.fixture(params=["spline", "multi-spline", "hmm", "rda"])
def name(request):
    return request.param


@pytest.fixture
def corpus(make_corpus):
    return make_corpus()


@pytest.fixture
def model(name, corpus):
    return make_classifier(name).fit(*corpus)


@pytest.mark.parametrize("take_count", [1, 5])
def test_classifies_new_clips(name, make_corpus, take_count, device):
    features, labels, lengths = (x.to(device) for x in make_corpus(takes=20, noise=0.1))
    model = make_classifier(name).fit(
        features[: 3 * take_count], labels[: 3 * take_count], lengths[: 3 * take_count]
    )
    assert (model(features, lengths).argmax(-1) == labels).float().mean() > 0.95


@pytest.mark.parametrize(
    ("name", "options"),
    [("spline", {}), ("multi-spline", {}), ("rda", {}), ("hmm", {}), ("hmm", {"best_features": 2})],
)
def test_a_split_depends_on_its_training_clips_alone(name, options, make_corpus):
    features, labels, lengths = make_corpus(takes=16, features=4, noise=1, dtype=torch.float64)
    speakers = torch.arange(48) // 12
    train = torch.stack([torch.rand(48) < 0.5, speakers != 0, torch.arange(48) < 9])
    batched = make_classifier(name, **options).fit(features, labels, lengths, train=train, speakers=speakers)
    for scores, mask in zip(batched(features, lengths), train, strict=True):
        single = make_classifier(name, **options)
        single.fit(features[mask], labels[mask], lengths[mask], speakers=speakers[mask])
        assert_close(scores, single(features, lengths))


def test_test_clips_do_not_affect_the_model(name, corpus):
    features, labels, lengths = corpus
    train = (torch.arange(24) >= 6)[None]
    corrupted = torch.cat([1e30 * torch.randn(6, 14, 2), features[6:]])
    clean, other = (make_classifier(name).fit(x, labels, lengths, train=train) for x in (features, corrupted))
    assert_close(other.state_dict(), clean.state_dict(), atol=0, rtol=0)


def test_a_clip_is_independent_of_padding_and_batch(model, corpus):
    features, _, lengths = corpus
    padded = pad(features, (0, 0, 0, 3)).masked_fill((torch.arange(17) >= lengths[:, None])[..., None], 1e20)
    single = torch.cat([model(features[clip, None, : lengths[clip]]) for clip in range(4)])
    assert_close(model(padded, lengths)[:4], single, atol=1e-3, rtol=1e-4)
    assert model(features[:0]).shape == (0, 3)


def test_missing_frames_are_ignored(model, corpus):
    features, frame_indices = corpus.features[:, :9], torch.tensor([1, 2, 4, 5, 7, 8])
    weights = torch.zeros(24, 9).index_fill(1, frame_indices, 1)
    expected = model(features[:, frame_indices], times=frame_indices.expand(24, -1) / 25)
    assert_close(model(features, weights=weights), expected, atol=1e-3, rtol=1e-4)
    assert_close(model(features.where(weights[..., None] > 0, torch.nan)), expected, atol=1e-3, rtol=1e-4)


def test_float32_agrees_with_float64_in_any_units(name, corpus):
    features, labels, lengths = corpus
    expected = make_classifier(name).fit(features.double(), labels, lengths)(features.double(), lengths)
    features = features * torch.tensor([1e-4, 10]) + torch.tensor([0, 1000])
    actual = make_classifier(name).fit(features, labels, lengths)(features, lengths)
    assert_close(actual.double(), expected, atol=0.05, rtol=1e-3)


@pytest.mark.parametrize("kind", ["zeros", "flat", "one constant", "short"])
def test_degenerate_clips_give_finite_scores_and_gradients(name, kind, make_corpus):
    features, labels, lengths = make_corpus(takes=5)
    if kind == "short":
        lengths = torch.arange(15) % 4
    else:
        features[..., : 1 if kind == "one constant" else 2] = 0 if kind == "zeros" else 0.3
    model = make_classifier(name).fit(features.requires_grad_(), labels, lengths)
    scores = torch.cat([model(features, lengths), model(torch.randn(2, 3, 2))])
    assert (scores.abs() < 1e12).all()
    assert torch.autograd.grad(scores.sum(), features)[0].isfinite().all()
    assert_close(copy.deepcopy(model)(features), model(features))


def test_word_without_training_clips_scores_log_zero(name, corpus):
    features, labels, lengths = corpus
    scores = make_classifier(name).fit(*corpus, train=torch.stack([labels != 1, labels != 0]))(
        features, lengths
    )
    assert (scores[0, :, 1] == LOG_ZERO).all()
    assert (scores[0].argmax(-1) == labels)[labels != 1].all()


def test_gradient(name, make_corpus):
    features, labels, lengths = make_corpus(dtype=torch.float64)
    model = make_classifier(name).fit(features, labels, lengths)
    assert torch.autograd.gradcheck(model, (features[:2].requires_grad_(), lengths[:2]), fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_and_narrow_weights(name, corpus, dtype, device):
    features, labels, lengths = corpus.features.to(device, dtype), corpus.labels, corpus.lengths
    model = make_classifier(name).fit(features.float(), labels, lengths)
    with torch.autocast(device.type, dtype):
        actual = make_classifier(name).fit(features, labels, lengths)(features, lengths)
    assert_close(actual, model(features.float(), lengths))
    assert model.to(dtype)(features, lengths).argmax(-1).tolist() == labels.tolist()


def test_compiles_whole_exports_and_reads_no_values(model, corpus):
    inputs = corpus.features[:3, :7], torch.tensor([7, 4, 6])
    expected = model(*inputs)
    assert_close(torch.compile(model, fullgraph=True, backend="eager")(*inputs), expected)
    assert_close(torch.export.export(model, inputs).module()(*inputs), expected)
    assert model.to("meta")(*[x.to("meta") for x in inputs]).shape == expected.shape


def test_options_and_state_rebuild_it(name, model, corpus):
    rebuilt = torch.nn.Sequential(make_classifier(name, **json.loads(json.dumps(model.options))))
    rebuilt.load_state_dict(
        safetensors.torch.load(safetensors.torch.save(torch.nn.Sequential(model).state_dict()))
    )
    assert_close(rebuilt(corpus.features), model(corpus.features), atol=0, rtol=0)


def test_make_trainable_keeps_scores_and_trains(name, make_corpus):
    features, labels, lengths = make_corpus(takes=20, noise=2)
    model = make_classifier(name).fit(features[:12], labels[:12], lengths[:12])
    fitted = model(features, lengths)
    assert not list(model.parameters())
    assert_close(model.make_trainable()(features, lengths), fitted)
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(10):
        optimiser.zero_grad()
        loss = cross_entropy(model(features, lengths), labels)
        loss.backward()
        optimiser.step()
    assert loss < 0.8 * cross_entropy(fitted, labels)
    assert all(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("name", ["spline", "multi-spline", "hmm"])
def test_adaptation_changes_only_words_with_clips(model, make_corpus):
    features, labels, lengths = make_corpus()
    features = 0.5 * features + 0.8
    before = model(features, lengths)
    after = model.adapt(features[:2], labels[:2], lengths[:2])(features, lengths)
    assert ((after - before)[range(24), labels][labels < 2] > 0).all()
    assert_close(after[:, 2], before[:, 2])


@pytest.mark.parametrize("name", ["spline", "multi-spline", "hmm"])
def test_adaptation_keeps_a_trainable_model_trainable(model, corpus):
    names = dict(model.make_trainable().named_parameters()).keys()
    assert dict(model.adapt(*corpus).named_parameters()).keys() == names


def test_works_in_inference_mode(name, model, corpus):
    with torch.inference_mode():
        actual = make_classifier(name).fit(*corpus)(corpus.features)
    assert_close(actual, model(corpus.features))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": torch.zeros(24, 14)}, r"features: expected .* got \(24, 14\)"),
        ({"features": torch.full((24, 14, 2), torch.nan)}, "no training clip has a usable frame"),
        ({"labels": torch.zeros(23, dtype=torch.int64)}, r"labels: expected shape \(24,\), got \(23,\)"),
        ({"labels": torch.full((24,), 0.5)}, "labels: expected whole numbers"),
        ({"labels": torch.arange(24) - 1}, "got -1 to 22"),
        ({"times": torch.zeros(14)}, "times: expected shape"),
        ({"train": torch.ones(24, dtype=torch.bool)}, r"train: expected bool of shape \(splits, 24\)"),
    ],
)
def test_invalid_training_input_raises_named_error(corpus, change, message):
    with pytest.raises(InputError, match=message):
        make_classifier("spline").fit(**corpus._asdict() | change)


def test_invalid_calls_raise_named_errors(corpus):
    with pytest.raises(InputError, match="expected one of"):
        make_classifier("svm")
    with pytest.raises(InputError, match="states: not an option of the spline classifier"):
        make_classifier("spline", states=3)
    with pytest.raises(InputError, match="not fitted"):
        make_classifier("hmm")(corpus.features)
    model = make_classifier("rda").fit(*corpus)
    with pytest.raises(InputError, match=r"expected shape \(1, 5, 2\), got \(1, 5, 3\)"):
        model(torch.zeros(1, 5, 3))
    with pytest.raises(InputError, match="cannot be adapted"):
        model.adapt(*corpus)


def test_inner_folds_partition_the_training_speakers():
    labels, speakers = torch.arange(40) % 2, torch.arange(40) // 8
    train = (speakers != 2)[None]
    fitted, validation = make_inner_folds(
        Training(labels, train, gather_members(labels, train, 2), speakers), 2, True
    )
    fold_speakers = [
        [speakers[m.index[i][m.valid_mask[i]]].unique().tolist() for i in range(2)]
        for m in (fitted, validation)
    ]
    assert fold_speakers == [[[0, 3], [1, 4]], [[1, 4], [0, 3]]]


@pytest.mark.parametrize("name", ["spline", "multi-spline", "hmm", "rda", "warped"])
def test_each_split_scores_only_its_test_clips(name, corpus, device):
    features, labels, lengths = (x.to(device) for x in corpus)
    model = make_classifier(name).fit(features, labels, lengths, train=torch.rand(3, 24) < 0.8)
    test = torch.randint(24, (3, 5))
    expected = model(features, lengths).cpu().take_along_dim(test[..., None], 1)
    assert_close(model(features, lengths, test=test).cpu(), expected, atol=1e-3, rtol=1e-4)
    for invalid in (test[:2], test[0], test > 3):
        with pytest.raises(InputError, match=r"test: expected int64 of shape \(3, clips\)"):
            model(features, lengths, test=invalid)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_loading_keeps_the_parameters_of_an_optimiser(name, corpus):
    source = make_classifier(name).fit(*corpus)
    other_size = make_classifier(name).fit(corpus.features, corpus.labels % 2)
    for model in (make_classifier(name), other_size):
        optimiser = torch.optim.SGD(model.make_trainable().parameters(), 0.1)
        model.load_state_dict(source.state_dict())
        assert_close(model(corpus.features), source(corpus.features), atol=0, rtol=0)
        model(corpus.features).sum().backward()
        assert all(parameter.grad is not None for parameter in optimiser.param_groups[0]["params"])


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_lightning_resumes_training_of_an_unfitted_head(name, corpus, tmp_path):
    import lightning

    class Head(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.classifier = make_classifier(name)

        def training_step(self, batch):
            return -self.classifier(batch.features, batch.lengths).mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    def train(module, step_count, **options):
        trainer = lightning.Trainer(accelerator="cpu", max_steps=step_count, barebones=True)
        trainer.fit(module, torch.utils.data.DataLoader([corpus], batch_size=None), **options)
        return trainer

    module, resumed, path = Head(), Head(), tmp_path / "head.ckpt"
    module.classifier.fit(*corpus).make_trainable()
    train(module, 1).save_checkpoint(path)
    reloaded = Head.load_from_checkpoint(path, map_location="cpu")
    train(resumed, 2, ckpt_path=path)
    train(reloaded, 1)
    for continued in (resumed, reloaded):
        assert not torch.equal(next(continued.parameters()), next(module.parameters()))


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_single_word_scores_its_clips_above_other_words(name, corpus):
    features, labels, lengths = corpus
    model = make_classifier(name).fit(features[:12:3], labels[:12:3], lengths[:12:3])
    scores, is_word = model(features[12:], lengths[12:]), labels[12:] == 0
    assert scores.shape == (12, 1)
    assert scores[is_word].min() > scores[~is_word].max()
