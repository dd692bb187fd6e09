"""Tiny random models of transformers', saved as it saves them."""

import json

import torch
import transformers

_SMALL = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=4, intermediate_size=48)
_WAVEFORM = _SMALL | dict(conv_dim=[16] * 7, num_conv_pos_embeddings=16, num_conv_pos_embedding_groups=4)
_WHISPER = dict(d_model=32, encoder_layers=4, encoder_attention_heads=4, encoder_ffn_dim=48)
_DECODER = dict(decoder_layers=1, decoder_attention_heads=1, decoder_ffn_dim=4, vocab_size=4, pad_token_id=0)
SIZES = {"Wav2Vec2Bert": _SMALL | dict(num_hidden_layers=4), "Whisper": _WHISPER | _DECODER}
TOKENS = {"<pad>": 0, "|": 1, "a": 2, "b": 3, "c": 4, "d": 5}


def theirs(family, head, folder, tokens=None, **settings):
    torch.manual_seed(0)
    config = getattr(transformers, family + "Config")(**SIZES.get(family, _WAVEFORM) | settings)
    model = getattr(transformers, family + head)(config).eval()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder, max_shard_size="100KB")
    (folder / "preprocessor_config.json").write_text('{"do_normalize": false}')
    if tokens:
        (folder / "vocab.json").write_text(json.dumps(tokens))
    return model
