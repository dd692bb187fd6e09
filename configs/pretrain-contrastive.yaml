# wav2vec 2.0's objective on the Conformer, with pretrain-bestrq.yaml's budget. NOT YET RUN to the end, and so not tuned.
# python pretrain_ssl.py --config configs/pretrain-contrastive.yaml --data data/untranscribed --out runs/encoder
objective: wav2vec2
model: conformer-tiny
steps: 6000
batch_seconds: 48
optimizer: muon
lr: 3.0e-3
warmup: 0.05
layer_drop: 0
val_every: 1000
