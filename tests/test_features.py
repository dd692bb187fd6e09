"""The caches of frozen networks' output."""

import torch

from nanoaudio import models, preprocess


def test_the_memory_cache_is_bounded_and_gives_what_the_network_gives(blobs):
    encoder, batch = models.build_encoder("wav2vec2-tiny"), preprocess.load(blobs / "speech").batch(range(6))
    expected, lengths = encoder.lower(batch.audio, batch.lengths)
    valid, calls = models.valid_mask(expected, lengths), []
    for gigabytes in 1, 2e4 / 2**30:
        cache = models.FrozenCache(encoder, lambda *clip: calls.append(1) or encoder.lower(*clip), gigabytes)
        first = cache(batch)
        calls.clear()
        assert cache(batch)[0].equal(first[0]) and first[1].equal(lengths)
        torch.testing.assert_close(first[0][valid], expected[valid], atol=2e-3, rtol=2e-3)
        assert len(calls) == 6 - len(cache.kept) and (len(calls) == 0) == (gigabytes == 1)
    assert 0 < sum(row.nbytes for row in cache.kept.values()) <= 2e4
