# CMU AN4 from scratch, in about 10 minutes on two cores.
# python train_ctc.py --config configs/an4.yaml --data data/an4 --out runs/an4
model: conformer-tiny
steps: 4500
batch_seconds: 24
warmup: 0.1
