# Four minutes of labels, with or without --init. bench.pretraining makes the blob and chooses the rate.
# python train_ctc.py --config configs/an4-tenth.yaml --data runs/study/tenth --init runs/study/bestrq-an4 --out runs/tenth
steps: 1200
batch_seconds: 12
optimizer: muon
freeze_convs: false
val_every: 200
