# The best on CMU AN4 from scratch, in about 10 minutes on two cores. Nearly every word becomes one subword unit.
# python train_ctc.py --config configs/an4-best.yaml --data data/an4 --out runs/an4-best
model: conformer-tiny
subwords: 256
steps: 4000
batch_seconds: 40
optimizer: muon
lr: 1.0e-2
weight_decay: 0.1
warmup: 0.05
time_mask: 0.12
