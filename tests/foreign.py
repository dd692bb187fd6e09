"""Tiny random models of transformers', saved as it saves them."""

import torch
import transformers

TINY = dict(
    hidden_size=32,
    num_hidden_layers=2,
    num_attention_heads=4,
    intermediate_size=48,
    conv_dim=[16] * 7,
    num_conv_pos_embeddings=16,
    num_conv_pos_embedding_groups=4,
)


def theirs(family, head, folder, **settings):
    torch.manual_seed(0)
    model = getattr(transformers, family + head)(getattr(transformers, family + "Config")(**TINY, **settings)).eval()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder, max_shard_size="40KB")
    (folder / "preprocessor_config.json").write_text('{"do_normalize": false}')
    return model
