# TransFusion over a frozen WavLM, for LibriSpeech.
# NOT TRAINED TO THE END, and so with no figure: see configs/paper/README.md.
# python train_diffusion.py --config configs/paper/transfusion.yaml --data data/libri960 --out runs/transfusion
# python infer.py runs/transfusion AUDIO --steps 200 --guidance 1.5 --resample 10 --progressive
init: microsoft/wavlm-large
layers: 16-24
denoiser: paper
noise: uniform
align: false
cross_entropy: 0
drop_audio: 0.1
augment: 0
join: 0
variants: 0 # the features of 960 hours would take 350 GB
steps: 462000
batch_seconds: 9740 # 720 clips
optimizer: adam
beta2: 0.999
eps: 1.0e-8
lr: 3.0e-5
schedule: exponential
lr_decay: 1 # a constant rate
warmup: 0.0216 # 10,000 steps
weight_decay: 0
clip: 10
dropout: 0.1
average: clips
val_every: 5000
val_clips: 250
