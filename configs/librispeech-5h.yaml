# Five hours of read books from scratch, in about 23 minutes on two cores.
# python preprocess.py train-speakers --val dev-speakers --out data/libri
# python train_ctc.py --config configs/librispeech-5h.yaml --data data/libri --out runs/libri
model: conformer-tiny
steps: 5600
batch_seconds: 60
optimizer: muon
lr: 1.0e-2
weight_decay: 0.1
warmup: 0.05
