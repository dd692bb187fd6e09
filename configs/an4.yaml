# CMU AN4 from scratch, in about 6 minutes on two cores.
# python train_ctc.py --config configs/an4.yaml --data data/an4 --out runs/an4
model: conformer-tiny
steps: 2200
batch_seconds: 40
optimizer: muon
lr: 1.0e-2
weight_decay: 0.1
warmup: 0.1
