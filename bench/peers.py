"""Other libraries' networks at our presets' sizes, each with its loss on one of our batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nanoaudio import models, preprocess
from nanoaudio.nn import spectra

LIKE_OURS = {"layerdrop": 0.0, "attention_dropout": 0.0, "activation_dropout": 0.0}  # no work that we do not do
_READY_MASKS = 8


@dataclass
class Peer:
    network: nn.Module
    loss: Callable[[preprocess.Batch], Tensor]
    repeated: Sequence[nn.Module] = ()  # what is worth compiling


def torchaudio_conformer(preset: str, dropout: float = 0) -> Peer:
    """The model and masks of tinyvoice's recipe."""
    from torchaudio import models as their_models
    from torchaudio import transforms

    sizes = models.PRESETS[preset]
    dim, planes = sizes["dim"], sizes["planes"]
    mel = transforms.MelSpectrogram(preprocess.SAMPLE_RATE, 400, hop_length=160, n_mels=80)
    features = nn.Sequential(mel, transforms.FrequencyMasking(15), transforms.TimeMasking(35))
    convs = nn.Sequential(nn.Conv2d(1, planes, 3, 2), nn.ReLU(), nn.Conv2d(planes, planes, 3, 2), nn.ReLU())
    project = nn.Sequential(nn.Linear(planes * 19, dim), nn.Dropout(0.1))
    blocks = their_models.Conformer(dim, sizes["heads"], sizes["hidden"], sizes["layers"], sizes["kernel"], dropout)
    head = nn.Sequential(nn.Dropout(0.5), nn.Linear(dim, 32))

    def loss(batch: preprocess.Batch) -> Tensor:
        device = batch.audio.device
        with torch.autocast(device.type, enabled=False):
            x = (features(batch.audio) + 1e-6).log()
        x = project(convs(x.mT[:, None]).transpose(1, 2).flatten(2))
        lengths = (batch.lengths // 160 - 2) // 4
        x, _ = blocks(x[:, : int(lengths.max())], preprocess.send(lengths, device))
        log_probs = head(x).float().log_softmax(2).transpose(0, 1)
        labels = torch.frombuffer(bytearray("".join(batch.texts), "ascii"), dtype=torch.uint8).long() % 31 + 1
        n_frames: Any = lengths.tolist()
        n_labels: Any = [len(text) for text in batch.texts]
        return nn.functional.ctc_loss(
            log_probs, preprocess.send(labels, device), n_frames, n_labels, zero_infinity=True
        )

    for layer in blocks.conformer_layers:  # if it were compiled, each length would be compiled anew
        layer.conv_module.forward = torch.compiler.disable(layer.conv_module.forward)
    return Peer(nn.ModuleList([features, convs, project, blocks, head]), loss, blocks.conformer_layers)


def transformers_wav2vec2(preset: str, attention: str = "sdpa") -> Peer:
    """Pretraining, on clips of one length. A few masks are drawn once, as a loader's workers would have them ready."""
    from transformers import Wav2Vec2Config, Wav2Vec2ForPreTraining
    from transformers.models.wav2vec2.modeling_wav2vec2 import _compute_mask_indices, _sample_negative_indices

    sizes = models.PRESETS[preset]
    config = Wav2Vec2Config(
        hidden_size=sizes["dim"],
        num_hidden_layers=sizes["layers"],
        num_attention_heads=sizes["heads"],
        intermediate_size=sizes["hidden"],
        conv_dim=sizes.get("conv_dims", [512] * 7),
        conv_bias=sizes.get("conv_bias", False),
        feat_extract_norm=sizes.get("conv_norm", "group"),
        do_stable_layer_norm=sizes.get("pre_norm", False),
        attn_implementation=attention,
        **LIKE_OURS,
    )
    network = Wav2Vec2ForPreTraining(config)
    ready: dict[Any, Any] = {}

    def draw(audio: Tensor) -> tuple[Tensor, Tensor]:
        shape = len(audio), int(network._get_feat_extract_output_lengths(audio.shape[1]))
        masked = _compute_mask_indices(shape, 0.65, 10, min_masks=2)
        negatives = _sample_negative_indices(shape, 100, masked)
        return torch.tensor(masked, device=audio.device), torch.tensor(negatives, device=audio.device).long()

    def loss(batch: preprocess.Batch) -> Tensor:
        if batch.audio.shape not in ready:
            ready[batch.audio.shape] = cycle([draw(batch.audio) for _ in range(_READY_MASKS)])
        masked, negatives = next(ready[batch.audio.shape])
        return network(batch.audio, mask_time_indices=masked, sampled_negative_indices=negatives).loss / masked.sum()

    return Peer(network, loss, [network.wav2vec2.feature_extractor, *network.wav2vec2.encoder.layers])


def transformers_w2v_bert(release: Path) -> Peer:
    """The usual fine-tuning: every layer learns, under a linear one. Our filterbanks spare it a loader's workers."""
    from transformers import Wav2Vec2BertForCTC

    plain = dict(layerdrop=0, conformer_conv_dropout=0, apply_spec_augment=False)
    network = Wav2Vec2BertForCTC.from_pretrained(release, vocab_size=32, **plain)
    filterbanks = spectra.KaldiLogMel(80)

    def loss(batch: preprocess.Batch) -> Tensor:
        x, lengths = filterbanks(batch.audio, batch.lengths)
        pairs = x[:, : x.shape[1] // 2 * 2].reshape(len(x), -1, 160)
        logits = network(pairs, attention_mask=models.valid_mask(pairs, lengths // 2).long()).logits
        labels = [[ord(letter) % 31 + 1 for letter in text] for text in batch.texts]
        return models.summed_ctc(logits.float().log_softmax(2), lengths // 2, labels)

    return Peer(nn.ModuleList([filterbanks, network]), loss, network.wav2vec2_bert.encoder.layers)
