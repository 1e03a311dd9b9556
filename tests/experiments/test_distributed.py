import sys

from lipspline.experiments import runner
from lipspline.experiments.comparison import compare


def test_two_ranks_give_the_result_of_one(corpus, monkeypatch, capfd):
    """The 9 models of each trial do not divide evenly between the ranks."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    options = {"classifier": "spline,rda", "protocol": "speaker-independent", "splits": 3, "device": "cpu"}
    assert compare(corpus, devices=2, **options).to_json() == compare(corpus, **options).to_json()
    assert capfd.readouterr() == ("", "")


def test_forked_workers_give_the_result_of_one_process(corpus, monkeypatch):
    options = {"classifier": "spline,rda", "train_per_word": [1, 2, 3], "splits": 2, "device": "cpu"}
    expected = compare(corpus, **options).to_json()
    monkeypatch.setattr(runner, "_MIN_TRIALS_PER_WORKER", 1)
    monkeypatch.setattr("lipspline.parallel.runner.get_core_count", lambda: 2)
    monkeypatch.setattr("torch.get_num_threads", lambda: 2)
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)
    assert compare(corpus, **options).to_json() == expected
