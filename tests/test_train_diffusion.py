import itertools

import numpy as np
import pytest
import torch
from foreign import theirs
from helpers import beeps, metrics, train, weights
from nanoaudio.train_diffusion import Sampler, denoise, log_keep, log_one_hot, mix, posterior, unmask

from nanoaudio import infer, models, preprocess, train_diffusion
from nanoaudio.audiofiles.silence import quiet_spans
from nanoaudio.training import feature_cache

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


@pytest.mark.slow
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

    def oracle(x, t):
        seen.append(x)
        return log_one_hot(text, 9)

    if absorbing:
        *_, x = unmask(oracle, torch.full_like(text, 9), 9, sampler.steps)
    else:
        *_, x = denoise(oracle, torch.tensor([30, 12]), 9, sampler)
    assert x[0].equal(text[0]) and x[1, :12].equal(text[1, :12])
    assert len(seen) == calls and (seen[0] == text).float().mean() < 0.3  # it started from noise


def test_unmasking_keeps_the_surest_symbols_and_never_changes_them():
    sureness, canvases = torch.tensor([3.0, 8, 1, 6, 2, 7, 4, 5]), []

    def predict(x, t):
        canvases.append(x[0].tolist())
        return (sureness[:, None] * torch.eye(9)[len(canvases)])[None]  # each call wants another symbol everywhere

    *_, x = unmask(predict, torch.full((1, 8), 9), 9, 4)
    assert canvases[1] == [9, 1, 9, 9, 9, 1, 9, 9] and x[0].tolist() == [3, 1, 4, 2, 4, 1, 3, 2]


@pytest.mark.parametrize("sampler", [Sampler(20, jump=5), Sampler(20, jump=5, resample=3)])
def test_every_canvas_is_as_noisy_as_its_level_says(sampler):
    text, errors = torch.randint(9, (1, 4000), generator=torch.Generator().manual_seed(0)), []

    def oracle(x, t):
        keep = float(log_keep(t).exp())
        errors.append(abs(float((x == text).float().mean()) - keep - (1 - keep) / 9))
        return log_one_hot(text, 9)

    list(denoise(oracle, torch.tensor([4000]), 9, sampler))
    assert max(errors) < 0.03


def test_progressive_noise_spares_the_start_of_the_text():
    x, slots, move = torch.zeros(1, 200, dtype=torch.long), torch.tensor([200]), train_diffusion.Move(50, 150, 0.5)
    plain, spared = (train_diffusion.renoised(x, slots, 9, move, on).softmax(2)[0, :, 0] for on in (False, True))
    assert plain.max() < 0.6 and spared[:40].min() > 0.99 and spared[-40:] == pytest.approx(plain[-40:], abs=0.01)


def test_guidance_moves_away_from_what_the_model_says_without_audio(monkeypatch):
    options = train_diffusion.DENOISERS["tiny"] | {"noise": "absorbing", "align": False, "slots_per_frame": 1}
    model = train_diffusion.Diffusion(models.build_encoder("conformer-tiny"), preprocess.Vocab(["", *"abc"]), options)
    logits = {True: torch.tensor([-9, 2, 1.9, 0]), False: torch.tensor([-9, 2, 0, 3.0])}  # with the audio, and without
    monkeypatch.setattr(model, "forward", lambda x, n, t, audio, heard: logits[bool(heard)].expand(*x.shape, 4))
    encoded = torch.zeros(1, 1, 128), torch.tensor([1])
    texts = [train_diffusion.transcribe(model, encoded, Sampler(1, weight), None)[0] for weight in (1, 1.5, 0)]
    assert [text[0] for text in texts] == ["a", "b", "c"]


def heard(*frames):
    """A draft of the symbols 1, 2 and 3, from each frame's probabilities by symbol. The rest is the blank's."""
    probs = torch.tensor([[frame.get(symbol, 0.0) for symbol in range(4)] for frame in frames])
    probs[:, 0] = 1 - probs.sum(1)
    return train_diffusion.draft_of(torch.nn.Identity(), probs.clamp(min=1e-9).log()[None], torch.tensor([len(probs)]))


def test_a_draft_has_slots_for_its_symbols_and_for_doubtful_blanks():
    draft = heard({1: 1}, {1: 0.9}, {}, {1: 1}, {}, {2: 0.3}, {}, {2: 0.4, 3: 0.6}, {})
    assert draft.log_p.argmax(2).tolist() == [[1, 1, 0, 3, 0]]
    assert train_diffusion.is_doubtful(draft).tolist() == [[False, False, True, True, False]]
    assert draft.places.tolist() == [[0, 0, 0.5, 1, 2, 2, 2, 3, 3.5]]


def test_doubt_about_when_a_symbol_is_said_opens_no_slot():
    draft = heard({}, {1: 0.4}, {1: 1}, {1: 0.3}, {}, {2: 1})
    assert draft.counts == 2 and not train_diffusion.is_doubtful(draft).any()


@pytest.mark.parametrize(
    "text, slots", [([1, 2, 3], [1, 2, 3, 0]), ([1, 3], [1, 0, 3, 0]), ([1, 2, 1], [1, 2, 1, 0]), ([], [0] * 4)]
)
def test_the_true_text_fills_empties_and_changes_a_drafts_slots(text, slots):
    assert train_diffusion.corrected(torch.tensor([[1, 2, 3, 1]]), torch.tensor([3]), [text]).tolist() == [slots]


@pytest.mark.parametrize("is_frozen, canvas", [(True, [1, 3, 0]), (False, [1, 2, 3])])
def test_a_label_that_a_frozen_head_misses_does_not_move_the_later_ones(is_frozen, canvas):
    options = train_diffusion.DENOISERS["tiny"] | {"noise": "uniform", "align": True}
    model = train_diffusion.Diffusion(models.build_encoder("conformer-tiny"), preprocess.Vocab(["", *"abc"]), options)
    model.head.weight.data = 9 * torch.eye(4, 128)
    model.head.requires_grad_(not is_frozen)
    encoded = torch.eye(128)[None, [1, 1, 0, 3, 0]], torch.tensor([5])  # it hears "ac"
    x0, slots = train_diffusion.clean_canvas(model, encoded, model.condition(*encoded), [[1, 2, 3]])
    assert x0[0, :3].tolist() == canvas and not x0[0, 3:].any() and slots.tolist() == [x0.shape[1]]


def test_a_few_strides_end_at_the_likeliest_text():
    def unsure_but_trusting(x, level):
        """It leans to symbol 1, and at low noise believes what it is shown."""
        return torch.tensor([0, 0.5, 0]) + (level < 100) * 2.0 * torch.nn.functional.one_hot(x, K)

    *_, x = denoise(unsure_but_trusting, torch.tensor([2000]), K, Sampler(16))
    assert (x == 1).float().mean() > 0.65


def test_revising_changes_only_what_is_doubtful(monkeypatch):
    options = train_diffusion.DENOISERS["tiny"] | {"noise": "absorbing", "align": True, "draft": True}
    model = train_diffusion.Diffusion(models.build_encoder("conformer-tiny"), preprocess.Vocab(["", *"abc"]), options)
    draft = heard({1: 1}, {2: 0.3}, {3: 0.6, 2: 0.4})
    monkeypatch.setattr(train_diffusion, "draft_of", lambda *_: draft)
    monkeypatch.setattr(model, "forward", lambda x, *_: torch.tensor([0, 0, 99.0, 0]).expand(*x.shape, 4))
    encoded = torch.zeros(1, 3, 128), torch.tensor([3])
    assert train_diffusion.transcribe(model, encoded, Sampler(), None) == ["abb"]
    assert train_diffusion.transcribe(model, encoded, Sampler(trust=1), None) == ["ac"]


@pytest.mark.slow
def test_a_ctc_model_is_revised_by_default_and_stays_as_it_is(blobs, ctc_run, tmp_path):
    model = infer.load(train("train_diffusion", blobs, tmp_path, f"--init {ctc_run} --steps 30 --val-every 30"))
    trained = weights(tmp_path)
    assert all(weight.equal(trained[key]) for key, weight in weights(ctc_run, "best.pt").items())
    clips = [beeps("ab dac", seed) for seed in range(15)]
    long = np.concatenate([*clips[:7], np.zeros(160_000, np.float32), *clips[7:]])
    assert model.transcribe(clips[0]) == "ab dac" and model.transcribe(long).count("dac") == 15
    with pytest.raises(SystemExit, match="--draft masks"):
        train("train_diffusion", blobs, tmp_path / "b", f"--init {ctc_run} --draft --noise uniform")


@pytest.mark.slow
def test_a_head_on_a_released_encoder_is_revised_from_the_features_of_its_own_run(blobs, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("NANOAUDIO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(feature_cache, "ON_DISK_FROM_PARAMETERS", 0)
    theirs("Wav2Vec2Bert", "Model", tmp_path / "release")
    head = train("train_ctc", blobs, tmp_path / "ctc", f"--init {tmp_path}/release --steps 2")
    assert "the encoder hears all the audio" in capsys.readouterr().err
    run = train("train_diffusion", blobs, tmp_path / "run", f"--init {head} --steps 2")
    assert "the encoder hears all the audio" not in capsys.readouterr().err and infer.load(run).network.drafts


@pytest.fixture(scope="module", params=["absorbing", "uniform"])
def run(request, blobs, ctc_run, tmp_path_factory):
    flags = f"--init {ctc_run} --noise {request.param} --steps 280 --val-every 280"
    flags += " --layers 3-4 --variants 1" + " --cross-entropy 1 --sample-steps 1" * (request.param == "uniform")
    return train("train_diffusion", blobs, tmp_path_factory.mktemp("diffusion"), flags)


@pytest.mark.slow
def test_learns_over_a_frozen_encoder(run, ctc_run, corpus, capsys):
    assert metrics(run)[-1]["val_cer"] < 0.3  # up to 0.1 by the CPU and the torch, and about 1 untrained
    trained = weights(run)
    assert all(w.equal(trained[key]) for key, w in weights(ctc_run, "best.pt").items() if "encoder." in key)
    infer.main([str(run), str(corpus / "0.wav"), "--steps", "4", "--show-steps", "--guidance", "1.2"])
    out, err = capsys.readouterr()
    _, *canvases = err.splitlines()  # after the line that names the arithmetic
    assert len(canvases) == 4 and canvases[-1].replace("·", "").split() == out.split()


@pytest.mark.slow
@pytest.mark.parametrize("run", ["absorbing"], indirect=True)
def test_a_long_recording_is_read_piece_by_piece(run):
    said = ["ab dac", "cd bad", "bad ab"] * 5
    audio = np.concatenate([beeps(text, seed) for seed, text in enumerate(said)])
    model = infer.load(run)
    pieces = [audio[span] for span in quiet_spans(audio, model.window_samples)]
    heard = model.transcribe(audio)
    assert len(pieces) > 2 and heard == " ".join(map(model.transcribe, pieces))
    # Which letters so small a model gets wrong differs from CPU to CPU. Untrained, it gets nearly all wrong.
    assert preprocess.error_rates([" ".join(said)], [heard])["cer"] < 0.4


@pytest.mark.slow
def test_a_seed_gives_the_same_text_in_any_batch_and_a_full_canvas_grows(blobs, tmp_path):
    model = infer.load(train("train_diffusion", blobs, tmp_path, "--noise uniform --align false --steps 1"))
    model.sampler, clips = Sampler(12, jump=3, resample=2, seed=3), [beeps("ab cd bad"), beeps("ab")]
    together = [result["text"] for result in model.apply(clips)]
    assert all(together) and together == [model.transcribe(clip) for clip in clips]
    model.network.out[1].bias[2] = 100  # it never ends its text
    assert len(model.transcribe(clips[0])) > 11 + 3 * train_diffusion.SPARE
