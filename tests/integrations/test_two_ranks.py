"""Each framework with two processes, started as its users start them. The scripts are in jobs/."""

import json
import os

import pytest
import torch
from filelock import FileLock
from support import ROOT, free_ports, python, torchrun
from support.numbered import flat, numbered, table

pytestmark = pytest.mark.slow

X = 2 * table(53)[0]  # as the jobs' transform leaves it
FRAMEWORKS = ["lightning", "fabric", "accelerate", "transformers"]
each_framework = pytest.mark.parametrize("framework", FRAMEWORKS)


def launch(framework, folder):
    job, (port,) = (
        [ROOT / "tests" / "support" / "jobs" / f"with_{framework}.py", folder],
        free_ports(1),
    )
    env = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "HF_HOME": str(folder / "home")}
    env = {**os.environ, **env, "HF_HUB_DISABLE_TELEMETRY": "1"}
    if framework == "transformers":
        torchrun(2, *job, env=env, cwd=folder)
    elif framework == "accelerate":
        # Its --cpu starts one process, unless there is MPI.
        flags = ["--multi_gpu", "--num_processes=2", f"--main_process_port={port}"]
        python("-m", "accelerate.commands.accelerate_cli", "launch", *flags, *job, env=env)
    else:
        python(*job, env={**env, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}, cwd=folder)


@pytest.fixture(scope="module")
def ranks_of(tmp_path_factory):
    """Each job runs once, also when several workers share these tests."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def results(framework):
        if framework == "transformers" and torch.__version__ < "2.6":
            pytest.skip("the Trainer refuses to load its checkpoints with an older torch")
        folder = base / f"with-{framework}"
        with FileLock(base / f"{framework}.lock"):
            if not folder.exists():
                folder.mkdir()
                numbered(folder, 53)
                launch(framework, folder)
                (folder / "finished").touch()
        assert (folder / "finished").exists(), "the job failed in an earlier test"
        return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]

    return results


def everyone(ranks, run, epoch):
    return sorted(flat(flat(rank[run]["batches"][epoch] for rank in ranks)))


def steps(notes):
    return flat(notes["batches"].values())


@each_framework
def test_each_sample_comes_once_an_epoch(ranks_of, framework):
    ranks = ranks_of(framework)
    for epoch in "012":
        assert everyone(ranks, "unbroken", epoch) == list(range(53))
    for rank in ranks:
        assert rank["unbroken"]["batches"]["0"] != rank["unbroken"]["batches"]["1"]


@each_framework
def test_an_epochs_end_has_applied_every_transformed_batch_of_both_ranks(ranks_of, framework):
    ranks, expected = ranks_of(framework), torch.zeros(5)
    # Hugging Face's Trainer divides by the batches that a step really has.
    divisors = [3] * 6 + [1 if framework == "transformers" else 3]
    for epoch in range(3):
        for rank in ranks:
            for rows, divisor in zip(
                rank["unbroken"]["batches"][str(epoch)], divisors, strict=True
            ):
                expected -= X[rows].mean(0) / divisor / 2
        for rank in ranks:
            assert rank["unbroken"]["weights"][epoch] == pytest.approx(expected.tolist(), abs=1e-4)


@each_framework
def test_validation_has_each_transformed_sample_once_and_in_order(ranks_of, framework):
    for rank in ranks_of(framework):
        assert rank["unbroken"]["validation"] == rank["resumed"]["validation"] == X[:21, 0].tolist()


@each_framework
def test_a_resume_in_mid_epoch_equals_the_unbroken_run(ranks_of, framework):
    for rank in ranks_of(framework):
        assert steps(rank["resumed"]) == steps(rank["unbroken"])[10:]
        assert rank["resumed"]["weights"][-1] == pytest.approx(rank["unbroken"]["weights"][-1])


@each_framework
def test_other_data_is_divided_where_torchs_loader_would_be(ranks_of, framework):
    assert everyone(ranks_of(framework), "tensors", "0") == list(range(53))


def test_lightning_leaves_it_whole_when_told_to(ranks_of):
    assert everyone(ranks_of("lightning"), "whole tensors", "0") == sorted([*range(53)] * 2)


def test_lightning_resumes_with_another_batch_size(ranks_of):
    ranks = ranks_of("lightning")
    before = flat(flat(steps(rank["fit"])[:6]) for rank in ranks)
    assert sorted(before + everyone(ranks, "wider", "0")) == list(range(53))
    assert everyone(ranks, "wider", "1") == everyone(ranks, "wider", "2") == list(range(53))


def test_lightning_resumes_anywhere_whether_or_not_it_estimated_its_steps(ranks_of):
    for rank in ranks_of("lightning"):
        places = {"step=1": 1, "step=6": 6, "step=7": 7, "step=10": 10, "epoch=0": 7}
        for name, done in places.items():
            for run in (f"{name} False", f"{name} True"):
                assert steps(rank[run]) == steps(rank["fit"])[done:], run


def test_lightning_validates_each_sample_once_and_tells_a_sampler_the_epoch(ranks_of):
    ranks = ranks_of("lightning")
    for run, epoch in [*(("fit", epoch) for epoch in "012"), ("validate", "0")]:
        assert sorted(flat(rank[run]["validated"][epoch] for rank in ranks)) == list(range(21))
    for epoch in "012":
        assert everyone(ranks, "fit", epoch) == list(range(53))
        assert set(everyone(ranks, "foreign", epoch)) == set(range(53))
    for rank in ranks:
        for run in ("fit", "foreign"):
            assert rank[run]["batches"]["0"] != rank[run]["batches"]["1"]


def test_fabric_still_divides_torchs_loader(ranks_of):
    assert [rank["mixed"] for rank in ranks_of("fabric")] == [[27, 27], [27, 26]]


def test_accelerate_gathers_for_metrics_and_sees_a_samplers_end(ranks_of):
    for rank in ranks_of("accelerate"):
        assert rank["for metrics"] == [X[:21, 0].tolist()] * 2
        assert rank["as torch's"] == [[X[:20, 0].div(2).tolist(), [*range(21)], 8]] * 2
        assert rank["direct"] == X[:21, 0].tolist() and {*rank["means"]} == {2}
        assert rank["sampled"] == [7, True] and rank["synced"]


@pytest.mark.parametrize("way", ["registered", "skipped"])
def test_accelerate_resumes_a_plain_loader(ranks_of, way):
    for rank in ranks_of("accelerate"):
        unbroken, resumed = rank[way]
        assert len(resumed) == 4 and resumed == unbroken


def test_the_trainer_predicts_resumes_anywhere_and_still_takes_data_sets(ranks_of):
    ranks = ranks_of("transformers")
    assert set(everyone(ranks, "data sets", "0")) == set(range(53))
    for rank in ranks:
        assert rank["predicted"] == X[:21, 0].tolist()
        assert rank["data sets"]["validation"] == (X[:21, 0] / 2).tolist()
        assert steps(rank["step 2"]) == steps(rank["unbroken"])[6:]
        assert steps(rank["step 3"]) == steps(rank["unbroken"])[7:]
        assert steps(rank["sampled, resumed"]) == steps(rank["sampled"])[10:]


@pytest.mark.parametrize(
    ("framework", "case", "words"),
    [
        ("lightning", "weighted", "follows its WeightedRandomSampler"),
        ("accelerate", "weighted", "follows its RandomSampler"),
        ("accelerate", "skipped twice", "skip again"),
        ("accelerate", "transform", "ignore transform="),
        ("accelerate", "batch_transform", "ignore batch_transform="),
        ("accelerate", "as_dict", "ignore as_dict="),
        ("accelerate", "prepare", "undo prepare"),
        ("accelerate", "split", "per rank"),
        ("accelerate", "uneven", "for_metrics=True"),
        ("accelerate", "rebuilt", "accelerator.prepare"),
        ("transformers", "their resume", "integrations.transformers.Trainer"),
        ("transformers", "their evaluation", "misorder"),
        ("transformers", "batch size", "per_device_train_batch_size"),
    ],
)
def test_what_would_go_wrong_is_said_once(ranks_of, framework, case, words):
    for rank in ranks_of(framework):
        (said,) = rank[case]
        assert words in said
