import itertools

import numpy as np
import pytest
import torch
from helpers import beeps, metrics, train, weights
from nanoaudio.train_diffusion import Sampler, denoise, log_keep, log_one_hot, mix, posterior

from nanoaudio import infer, models, optimisers, preprocess, train_diffusion

K = 3


def transition(s, t):
    """q(x_t | x_s) as a matrix: the product of the single steps between."""
    matrix = torch.eye(K, dtype=torch.float64)
    for level in range(s + 1, t + 1):
        a = (log_keep(level) - log_keep(level - 1)).double().exp()
        matrix = matrix @ (a * torch.eye(K).double() + (1 - a) / K)
    return matrix


def one_hot(symbol):
    return log_one_hot(torch.tensor(symbol), K)


def test_schedule_has_the_published_values():
    assert log_keep(torch.tensor([-1, 99, 199])).exp().tolist() == pytest.approx([1, 0.7027, 2.46e-4], rel=2e-3)


@pytest.mark.parametrize("t", [0, 1, 100, 199])
def test_marginal_is_the_single_steps(t):
    torch.testing.assert_close(mix(log_keep(t), one_hot(1)).exp(), transition(-1, t)[1].float())


@pytest.mark.parametrize("s, t", [(-1, 0), (0, 1), (99, 100), (198, 199), (40, 160), (-1, 199)])
def test_posterior_is_bayes(s, t):
    before, between = transition(-1, s), transition(s, t)
    for x0, x_t in itertools.product(range(K), repeat=2):
        joint = (before[x0] * between[:, x_t]).float()
        torch.testing.assert_close(
            posterior(one_hot(x0), torch.tensor(x_t), t, s).exp(), joint / joint.sum(), atol=1e-4, rtol=0
        )


def test_a_stride_is_its_single_steps():
    chain = torch.eye(K)
    for t in range(150, 120, -1):
        chain = chain @ posterior(one_hot([2] * K), torch.arange(K), t, t - 1).exp()
    torch.testing.assert_close(posterior(one_hot([2] * K), torch.arange(K), 150, 120).exp(), chain, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "absorbing, sampler, calls",
    [
        (True, Sampler(1), 1),
        (True, Sampler(8), 8),
        (False, Sampler(4), 4),
        (False, Sampler(200), 200),
        (False, Sampler(200, resample=10), 1910),
        (False, Sampler(40, resample=3, progressive=True), 100),
    ],
)
def test_an_oracle_recovers_the_text(absorbing, sampler, calls):
    text, seen = torch.randint(9, (2, 30), generator=torch.Generator().manual_seed(0)), []
    *_, x = denoise(lambda x, t: seen.append(x) or log_one_hot(text, 9), torch.tensor([30, 12]), 9, absorbing, sampler)
    assert x[0].equal(text[0]) and x[1, :12].equal(text[1, :12])
    assert len(seen) == calls and (seen[0] == text).float().mean() < 0.3  # it started from noise


@pytest.fixture(scope="module", params=["absorbing", "uniform"])
def run(request, blobs, ctc_run, tmp_path_factory):
    flags = f"--init {ctc_run} --noise {request.param} --steps 280 --val-every 280"
    flags += " --layers 3-4 --variants 1 --cross-entropy 1" + " --sample-steps 1" * (request.param == "uniform")
    return train("train_diffusion", blobs, tmp_path_factory.mktemp("diffusion"), flags)


def test_learns_over_a_frozen_encoder(run, ctc_run, corpus, capsys):
    assert metrics(run)[-1]["val_wer"] < 0.2
    assert all(w.equal(weights(run)[key]) for key, w in weights(ctc_run, "best.pt").items() if "encoder." in key)
    infer.main([str(run), str(corpus / "0.wav"), "--steps", "4", "--show-steps", "--guidance", "1.2"])
    out, err = capsys.readouterr()
    assert len(err.splitlines()) == 4 and err.splitlines()[-1].replace("·", "").split() == out.split()


@pytest.mark.parametrize("run", ["absorbing"], indirect=True)
def test_long_recordings(run):
    audio = np.concatenate([beeps("ab dac", seed) for seed in range(15)])
    assert infer.load(run).transcribe(audio).count("dac") >= 12


def test_a_seed_gives_the_same_text_in_any_batch_and_a_full_canvas_grows(blobs, tmp_path):
    model = infer.load(train("train_diffusion", blobs, tmp_path, "--noise uniform --align false --steps 1"))
    model.sampler, clips = Sampler(12, jump=3, resample=2, seed=3), [beeps("ab cd bad"), beeps("ab")]
    together = [result["text"] for result in model.apply(clips)]
    assert all(together) and together == [model.transcribe(clip) for clip in clips]
    model.network.out[1].bias[2] = 100  # it never ends its text
    assert len(model.transcribe(clips[0])) > 11 + 3 * train_diffusion.SPARE


def test_muon_leaves_the_output_layer_to_adamw():
    options = train_diffusion.DENOISERS["tiny"] | {"noise": "absorbing", "align": True}
    model = train_diffusion.Diffusion(models.build_encoder("conformer-tiny"), preprocess.Vocab([""] * 40), options)
    cfg = train_diffusion.Config(optimizer="muon", lr=1)
    hidden = set(optimisers.build_optimizer(model, cfg, torch.device("cpu")).param_groups[-1]["params"])
    assert model.layers[0].qkv.weight in hidden and not {model.out[1].weight, model.head.weight} & hidden
