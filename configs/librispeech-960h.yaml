# NOT YET RUN at this size, and so not tuned: about 50 epochs of all LibriSpeech, for eight GPUs.
# With fewer, add --accumulate. The blob takes 110 GB.
# python preprocess.py LibriSpeech/train-* --val LibriSpeech/dev-clean --val LibriSpeech/dev-other --out data/libri960
# python train_ctc.py --config configs/librispeech-960h.yaml --data data/libri960 --out runs/libri960
model: conformer-medium
subwords: 500
steps: 80000
batch_seconds: 2400
lr: 1.5e-3
warmup: 0.1
dropout: 0.1
time_mask: 0.2
channel_mask: 0.25
val_every: 2000
