# Absorbing diffusion over the frozen encoder that an4.yaml trains. Add --noise uniform for TransFusion's noise.
# python train_diffusion.py --config configs/an4-diffusion.yaml --data data/an4 --init runs/an4 --out runs/an4-diffusion
steps: 1500
batch_seconds: 32
variants: 10
